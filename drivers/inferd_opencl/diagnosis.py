"""Tells apart the ways in which OpenCL can be missing. This file must import without a loader."""

import ctypes
import grp
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from inferd.driver import DriverError, Finding
from inferd_opencl.options import OpenclOptions

#: These are the GPUs' nodes below /dev, each with what brings its OpenCL. `systemd/inferd.service` allows the same.
_NODES = {
    "mali[0-9]*": "Rockchip's or Arm's libmali",
    "kgsl-3d0": "Qualcomm's Adreno libraries",
    "galcore": "Vivante's libraries",
    "kfd": "ROCm's OpenCL",
    "nvidiactl": "NVIDIA's OpenCL",
    "nvidia[0-9]*": "NVIDIA's OpenCL",
    "nvidia-uvm": "NVIDIA's OpenCL",
    "dri/renderD*": "intel-opencl-icd, or mesa-opencl-icd with RUSTICL_ENABLE set to the GPU's driver",
}


def diagnose(options: OpenclOptions, dev: Path = Path("/dev")) -> Iterator[Finding]:
    """No finding is a fault, since models then run on the CPU."""
    try:
        from inferd_opencl.runtime import device
    except DriverError as error:
        yield Finding(str(error), "install ocl-icd-libopencl1, or PyOpenCL's own wheel, which has a loader")
        return
    nodes = {node: maker for pattern, maker in _NODES.items() for node in sorted(dev.glob(pattern))}
    inaccessible = [node for node in nodes if not os.access(node, os.R_OK | os.W_OK)]
    platforms = device.platforms()
    devices = device.devices_of(platforms)
    for each in devices:
        half = ", half arithmetic" if "cl_khr_fp16" in each.extensions else ""
        yield Finding(f"{device.full_name(each)}: {each.version.strip()}, {each.global_mem_size >> 20} MiB{half}")
    yield from map(_inaccessible_node, inaccessible)
    if (dev / "nvidiactl").exists() and not (dev / "nvidia-uvm").exists():
        fix = "install nvidia-modprobe, then restart the service, or run `sudo nvidia-modprobe -u -c 0`"
        yield Finding(f"NVIDIA's OpenCL needs {dev / 'nvidia-uvm'}, which does not exist", fix)
    broken = list(_broken_icds())
    yield from broken
    wanted = next(iter(nodes.values()), None)
    remedy = f"install {wanted}, and see that an .icd file in {_vendors()} names its library"
    if not wanted:
        remedy = "none is needed if the board has no GPU; if it has one, its kernel driver is not loaded"
    if not (platforms or broken or any(_vendors().glob("*.icd"))):
        yield Finding("there is no ICD, which is the vendor's part of OpenCL", remedy)
    elif not devices:
        if not (inaccessible or broken):
            yield _unwritable_home() or Finding("an ICD is installed, and it shows no device", remedy)
    elif all(map(device.is_cpu, devices)) and not options.allow_cpu_device:
        fix = "see above" if inaccessible or broken else remedy
        yield Finding("the only device is the CPU, where XNNPACK is faster, so it is not used", fix)
    else:
        try:
            yield Finding(f"models are tried on {device.open_device(options.device, options.allow_cpu_device).name}")
        except DriverError as error:
            yield Finding(str(error), "correct drivers.opencl.device, or else update the GPU's libraries")


def _unwritable_home() -> Finding | None:
    """PoCL shows no device if it cannot make its cache."""
    home = Path(os.environ.get("HOME", "/"))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache").absolute()
    nearest_existing = next(folder for folder in (cache, *cache.parents) if os.access(folder, os.F_OK))
    if os.access(nearest_existing, os.W_OK):
        return None
    text = f"OpenCL shows no device, perhaps since this user cannot write to {cache}"
    return Finding(text, "set HOME to a directory that it can write to; the service makes its own at its first start")


def _inaccessible_node(node: Path) -> Finding:
    status = node.stat()
    fix = f'add the udev rule KERNEL=="{node.name}", GROUP="video", MODE="0660", and join the group video'
    if status.st_gid and status.st_mode & stat.S_IWGRP:
        with suppress(KeyError):
            fix = f"run `usermod -aG {grp.getgrgid(status.st_gid).gr_name} USER`, and log in again"
    return Finding(f"this user has no access to the device node {node}", fix)


def _vendors() -> Path:
    return Path(os.environ.get("OCL_ICD_VENDORS") or "/etc/OpenCL/vendors")


def _broken_icds() -> Iterator[Finding]:
    """A loader passes over these without a word."""
    for file in sorted(_vendors().glob("*.icd")):
        try:
            ctypes.CDLL(file.read_text(errors="replace").strip() or file.name)
        except (OSError, ValueError) as error:
            yield Finding(f"the ICD {file} does not load: {error}", "install that library, or correct the path in it")

"""A Debian 12 machine under qemu-system, with no network. Making its image needs root and debootstrap."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

from support.daemon import put
from support.models import ROOT
from support.packaging import call, copy_source

_PACKAGES = (
    *("linux-image-cloud-amd64", "systemd-sysv", "udev", "dbus", "sudo", "procps", "pocl-opencl-icd"),
    *("build-essential", "crossbuild-essential-arm64", "curl", "python3-venv"),  # so apt-get has nothing to fetch
)
_AGENT_UNIT = b"[Service]\nExecStart=/usr/bin/python3 /opt/guest_agent.py\nRestart=always\nRestartSec=1\n"


class Guest:
    def __init__(self, process):
        self._process = process

    def attempt(self, command):
        """Its status, and what it printed."""
        self._process.stdin.write(json.dumps(command) + "\n")
        self._process.stdin.flush()
        status, text = json.loads(self._process.stdout.readline())
        print(f"$ {command}\n{text}")
        return status, text.strip()

    def run(self, command):
        status, text = self.attempt(command)
        assert status == 0, text
        return text


def _base_system():
    """It is kept, since it takes minutes. The mirror is this machine's own."""
    if not (root := ROOT / "build" / "debian").exists():
        mirror = re.search(r"(?m)^(\S+)/dists/[a-z]+/main/", call("apt-get", "indextargets", "--format=$(URI)"))[1]
        shutil.rmtree(unfinished := root.with_suffix(".part"), ignore_errors=True)
        call("debootstrap", "--variant=minbase", f"--include={','.join(_PACKAGES)}", "bookworm", unfinished, mirror)
        call("chroot", unfinished, "apt-get", "clean")
        call("chroot", unfinished, "useradd", "--create-home", "--uid=1000", "--shell=/bin/bash", "pi")
        unfinished.rename(root)
    return root


def _download_wheels(folder):
    """In the place of the package index."""
    download = (sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--python-version=3.11")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    call(*download, "--dest", folder, *project["project"]["dependencies"], *project["build-system"]["requires"])
    call(*download, "--dest", folder, "wyoming")
    version = re.search(r'EXECUTORCH_VERSION = "(.+)"', (ROOT / "hatch_build.py").read_text())[1]
    for machine in ("x86_64", "aarch64"):
        call(*download, "--dest", folder, "--no-deps", f"--platform=manylinux_2_28_{machine}", f"executorch=={version}")


def _make_image(folder):
    call("cp", "--archive", "--link", _base_system(), root := folder / "root")
    _download_wheels(root / "opt/wheels")
    put(root / "etc/pip.conf", b"[global]\nno-index = true\nfind-links = /opt/wheels\n")
    put(root / "etc/profile.d/quick.sh", b"export CFLAGS=-Og\n")  # an emulated compiler takes long to optimise
    put(root / "etc/sudoers.d/pi", b"Defaults !fqdn\npi ALL=(ALL) NOPASSWD: ALL\n")
    put(root / "etc/systemd/system/agent.service", _AGENT_UNIT)
    shutil.copy(Path(__file__).with_name("guest_agent.py"), root / "opt")
    shutil.copytree(ROOT / "examples", copy_source(root / "home/pi/checkout") / "examples")
    call("chown", "--recursive", "1000:1000", root / "home/pi/checkout")
    call("mkfs.ext4", "-q", "-d", root, folder / "disk", "8G")
    return root


@contextmanager
def booted(folder):
    root = _make_image(folder)
    options = {
        "-accel": "tcg",  # some virtual machines have a /dev/kvm under which no guest boots
        "-cpu": "max",
        "-smp": "2",
        "-m": "3G",
        "-nic": "none",
        "-display": "none",
        "-monitor": "none",
        "-kernel": next(root.glob("boot/vmlinuz-*")),
        "-initrd": next(root.glob("boot/initrd.img-*")),
        "-append": "root=/dev/vda rw console=ttyS0 systemd.wants=agent.service systemd.hostname=localhost",
        "-drive": f"file={folder}/disk,format=raw,if=virtio,cache=unsafe",
        "-serial": f"file:{folder}/console",
        "-chardev": "stdio,id=agent",
    }
    devices = ("-device", "virtio-serial", "-device", "virtserialport,chardev=agent,name=agent")
    command = ["qemu-system-x86_64", *(part for option in options.items() for part in option), *devices]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Guest(process)
        finally:
            process.kill()
            (folder / "disk").unlink()

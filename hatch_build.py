"""Build hook: takes XNNPACK out of PyTorch's `executorch` wheel, and compiles our own C.

That wheel is the one published binary with XNNPACK's whole C API for x86-64 and aarch64. Its requirements come to
several gigabytes, so it cannot be a dependency; the three libraries that we need depend on none of them.
"""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cffi
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

EXECUTORCH_VERSION = "1.6.0"
PLATFORM = "manylinux_2_28"
OLDEST_GLIBC = (2, 28)
# These are the digests of the cp311 wheels. The libraries do not link to Python, so they serve every version of it.
WHEEL_SHA256 = {
    "x86_64": "b63361e9d0b4702f4ff9a4e01471595f3913aa40e05160ae164ad7594dccc72f",
    "aarch64": "74ab544352a6c8034fac51f16855c9b07d50c48ea3c2fb9953e49c4991d4a11f",
}
MEMBERS = (
    "executorch/lib/libexecutorch_backend_xnnpack.so",
    "executorch/lib/libexecutorch_threadpool.so",
    "executorch/lib/libexecutorch.so",
    f"executorch-{EXECUTORCH_VERSION}.dist-info/licenses/LICENSE",
)
LOCAL_WHEEL_VARIABLE = "INFERD_EXECUTORCH_WHEEL"
# This variable names another processor to build for.
MACHINE_VARIABLE = "INFERD_MACHINE"
LIBRARIES = "inferd_xnnpack/lib"
# `inferd install-service` writes the files in these folders.
SHIPPED = ("config", "systemd")
KERNEL_SOURCES = "drivers/inferd_xnnpack/kernels/csrc"
DECLARED = ("xnnpack_api.h", "interface.h")
RESAMPLER_SOURCES = "daemon/inferd/tasks/vision/csrc"
RESAMPLER = "inferd/tasks/vision/lib"
KERNEL_FLAGS = "-std=gnu11 -O3 -fwrapv -ffp-contract=fast -fno-math-errno -fno-trapping-math"
LIBRARY_FLAGS = "-fvisibility=hidden -Wall -Wextra -shared -fPIC -Wl,-z,defs"
#: Every processor with AVX2 also has F16C.
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = "-mfma -mavx512bw -mavx512dq -mavx512vl"
# GCC's early scheduling would move loads up until the sums of a matrix product no longer fit the registers.
NEON = "-fno-schedule-insns"
# The driver loads the widest that the processor can run.
KERNEL_VARIANTS = {
    "x86_64": {"base": "", "avx2": AVX2, "avx512": AVX512, "vnni": f"{AVX512} -mavx512vnni"},
    "aarch64": {
        "base": NEON,
        "dotprod": f"{NEON} -march=armv8.2-a+dotprod",
        "half": f"{NEON} -march=armv8.2-a+dotprod+fp16 -DIN_HALF",
    },
}
# The build for half precision has only the layers.
HALF_SOURCES = ("blocking", "dense", "depthwise", "epilogue", "gemm", "machine", "patches", "winograd", "winograd_line")


class XnnpackHook(BuildHookInterface):  # type: ignore[type-arg]
    """Hatchling calls this before it builds a wheel or installs the checkout."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        is_editable = version == "editable"
        machine = target_machine(is_editable)
        self._scratch = tempfile.TemporaryDirectory()
        # A wheel's libraries stay out of the checkout, which may be running on another processor's.
        libraries = root / "drivers" / LIBRARIES if is_editable else Path(self._scratch.name, "lib")
        local = os.environ.get(LOCAL_WHEEL_VARIABLE)
        wheel = Path(local) if local else _download(machine, Path(self._scratch.name))
        _verify(wheel, machine)
        _extract(wheel, libraries)
        compile_kernels(root / KERNEL_SOURCES, libraries, machine)
        write_declarations([root / KERNEL_SOURCES / name for name in DECLARED], libraries)
        resampler = root / "daemon" / RESAMPLER if is_editable else Path(self._scratch.name, "resampler")
        compile_resampler(root / RESAMPLER_SOURCES, resampler, machine)
        if not is_editable:
            shipped = {str(root / folder): f"inferd/shipped/{folder}" for folder in SHIPPED}
            build_data["force_include"] |= {str(libraries): LIBRARIES, str(resampler): RESAMPLER, **shipped}
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{PLATFORM}_{machine}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def target_machine(is_editable: bool) -> str:
    wanted = None if is_editable else os.environ.get(MACHINE_VARIABLE)
    machine = wanted or platform.machine()
    libc, release = platform.libc_ver()
    if sys.platform != "linux" or machine not in WHEEL_SHA256:
        found = f"{sys.platform} on {machine}"
    elif sys.maxsize < 2**32:  # A 32-bit Raspberry Pi OS has a kernel that says aarch64.
        found = "a 32-bit system"
    elif libc != "glibc":
        found = "a system with another C library"
    elif tuple(map(int, release.split(".")[:2])) < OLDEST_GLIBC:
        found = f"a system with glibc {release}"
    else:
        return machine
    raise SystemExit(f"inferd needs 64-bit Linux on x86_64 or aarch64, with glibc 2.28 or later, and this is {found}")


def _download(machine: str, folder: Path) -> Path:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += ["--python-version=3.11", f"--platform={PLATFORM}_{machine}", f"--dest={folder}"]
    if subprocess.run([*command, f"executorch=={EXECUTORCH_VERSION}"], check=False).returncode:
        raise SystemExit(
            f"could not download executorch {EXECUTORCH_VERSION}; "
            f"to build offline, set {LOCAL_WHEEL_VARIABLE} to a copy of its cp311 {machine} wheel"
        )
    return next(folder.glob("*.whl"))


def _verify(wheel: Path, machine: str) -> None:
    try:
        with wheel.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise SystemExit(f"{LOCAL_WHEEL_VARIABLE}: {error}") from None
    if digest != WHEEL_SHA256[machine]:
        raise SystemExit(
            f"{wheel} is not the cp311 {machine} wheel of executorch {EXECUTORCH_VERSION}: "
            f"its SHA-256 is {digest}, not {WHEEL_SHA256[machine]}"
        )


def _extract(wheel: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(wheel) as archive:
        for member in MEMBERS:
            target = folder / Path(member).name
            # A daemon that runs from this checkout has the old file mapped, and writing into it would crash that.
            target.unlink(missing_ok=True)
            target.write_bytes(archive.read(member))


def write_declarations(headers: list[Path], folder: Path) -> None:
    """Parses the headers that Python uses. To do so at each start would cost a daemon 4 MB, for the parser."""
    ffi = cffi.FFI()
    ffi.cdef("".join(header.read_text() for header in headers))
    ffi.set_source("declarations", None)
    ffi.emit_python_code(str(folder / "declarations.py"))


def compile_resampler(sources: Path, folder: Path, machine: str) -> None:
    """Builds the picture task's one routine, which needs no more than SSE2 or NEON."""
    folder.mkdir(exist_ok=True)
    _compile([str(sources / "resample.c")], folder / "libresample.so", machine)
    write_declarations([sources / "resample.h"], folder)


def _compile(arguments: list[str], target: Path, machine: str) -> None:
    """Builds one shared library. `CC` and `CFLAGS` are obeyed."""
    default = "cc" if machine == platform.machine() else f"{machine}-linux-gnu-gcc"
    compiler = shlex.split(
        f"{os.environ.get('CC', default)} {KERNEL_FLAGS} {LIBRARY_FLAGS} {os.environ.get('CFLAGS', '')}"
    )
    target.unlink(missing_ok=True)
    try:
        subprocess.run([*compiler, *arguments, "-o", str(target)], check=True)
    except (OSError, subprocess.CalledProcessError):
        raise SystemExit(f"building inferd needs GCC or Clang, and '{compiler[0]}' failed; set CC") from None


def compile_kernels(sources: Path, folder: Path, machine: str) -> None:
    """Builds each variant of our kernels into the folder that has XNNPACK."""
    libraries = [f"-L{folder}", "-lexecutorch_backend_xnnpack", "-lexecutorch_threadpool", "-lm", "-Wl,-rpath,$ORIGIN"]

    def build(variant: str, flags: str) -> None:
        files = [path for path in sorted(sources.glob("*.c")) if variant != "half" or path.stem in HALF_SOURCES]
        arguments = [*flags.split(), *map(str, files), *libraries]
        _compile(arguments, folder / f"libkernels_{variant}.so", machine)

    with ThreadPoolExecutor() as threads:
        list(threads.map(build, KERNEL_VARIANTS[machine], KERNEL_VARIANTS[machine].values()))

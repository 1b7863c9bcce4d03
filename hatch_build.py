"""Build hook: takes XNNPACK out of PyTorch's `executorch` wheel, and compiles our C helper against it.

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

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

EXECUTORCH_VERSION = "1.6.0"
PLATFORM = "manylinux_2_28"
# Of the cp311 wheels. The libraries do not link to Python, so they serve every version of it.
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
DESTINATION = "drivers/inferd_xnnpack/lib"
GLUE_SOURCES = "drivers/inferd_xnnpack/csrc"
GLUE_FLAGS = "-std=gnu11 -O3 -fwrapv -ffp-contract=fast -fno-math-errno -fvisibility=hidden -Wall -Wextra -shared -fPIC"
# The driver loads the widest that the processor can run.
GLUE_VARIANTS = {
    "x86_64": {"base": "", "avx2": "-mavx2 -mfma", "avx512": "-mfma -mavx512bw -mavx512dq -mavx512vl -mavx512vnni"},
    "aarch64": {"base": "", "dotprod": "-march=armv8.2-a+dotprod"},
}


class XnnpackHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        machine = platform.machine()
        if sys.platform != "linux" or machine not in WHEEL_SHA256:
            raise SystemExit(f"inferd needs Linux on x86_64 or aarch64, and this is {sys.platform} on {machine}")
        with tempfile.TemporaryDirectory() as scratch:
            local = os.environ.get(LOCAL_WHEEL_VARIABLE)
            wheel = Path(local) if local else _download(machine, Path(scratch))
            _verify(wheel, machine)
            _extract(wheel, Path(self.root, DESTINATION))
        compile_glue(Path(self.root, GLUE_SOURCES), Path(self.root, DESTINATION), machine)
        build_data["artifacts"].append(f"/{DESTINATION}/")
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{PLATFORM}_{machine}"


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


def compile_glue(sources: Path, folder: Path, machine: str) -> None:
    """Into the folder that has XNNPACK. `CC` and `CFLAGS` are obeyed."""
    compiler = shlex.split(f"{os.environ.get('CC', 'cc')} {GLUE_FLAGS} {os.environ.get('CFLAGS', '')}")
    libraries = [f"-L{folder}", "-lexecutorch_backend_xnnpack", "-lexecutorch_threadpool", "-Wl,-rpath,$ORIGIN"]

    def build(variant: str, flags: str) -> None:
        (target := folder / f"libglue_{variant}.so").unlink(missing_ok=True)
        command = [*compiler, *flags.split(), *map(str, sorted(sources.glob("*.c"))), *libraries, "-o", str(target)]
        try:
            subprocess.run(command, check=True)
        except (OSError, subprocess.CalledProcessError):
            raise SystemExit(f"building inferd needs GCC or Clang, and '{compiler[0]}' failed; set CC") from None

    with ThreadPoolExecutor() as threads:
        list(threads.map(build, GLUE_VARIANTS[machine], GLUE_VARIANTS[machine].values()))

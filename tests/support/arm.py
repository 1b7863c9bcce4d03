"""The aarch64 wheel, installed for Debian's aarch64 Python, which runs under qemu-user."""

import compileall
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from support.packaging import build_wheel, call, copy_source, debian_packages

QEMU = "qemu-aarch64-static"
TOOLS = (QEMU, "aarch64-linux-gnu-gcc", "apt-get")
#: Each one's part number and features.
PROCESSORS = {
    "cortex-a53": ("0xd03", "fp asimd crc32 cpuid"),
    "cortex-a76": ("0xd0b", "fp asimd crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp"),
}
_PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux2014")


@dataclass
class Arm:
    folder: Path
    wheel: Path

    def program(self, processor, name="python"):
        return self.folder / processor / name


def install(folder):
    wheel = build_wheel(copy_source(folder / "source"), folder, "aarch64")
    root = debian_packages(folder, "arm64", "python3", "libstdc++6")
    python = (root / "usr/bin/python3").resolve()
    compileall.compile_dir(root / "usr/lib" / python.name, quiet=2)  # far quicker here than under emulation
    call(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--target", folder / "site", "--only-binary=:all:"),
        *("--python-version", python.name.removeprefix("python")),
        *(f"--platform={platform}_aarch64" for platform in _PLATFORMS),
        *(wheel, "hypothesis", "pytest", "pytest-timeout", "threadpoolctl"),
    )
    for processor in PROCESSORS:
        _write_programs(folder, processor, root, python)
    return Arm(folder, wheel)


def _write_programs(folder, processor, root, python):
    """qemu seeks each absolute path below its prefix first, and would otherwise show the host's /proc/cpuinfo."""
    (prefix := folder / processor / "prefix").joinpath("proc").mkdir(parents=True)
    for name in ("lib", "usr/lib/aarch64-linux-gnu"):
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).symlink_to(root / name)
    part, features = PROCESSORS[processor]
    core = f"Features\t: {features}\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\n"
    core += f"CPU part\t: {part}\nCPU revision\t: 1\n\n"
    count = Path("/proc/cpuinfo").read_text().count("processor\t:")
    (prefix / "proc/cpuinfo").write_text("".join(f"processor\t: {number}\n{core}" for number in range(count)))
    own = folder / processor / "python"
    scripts = {
        own: f"unset PYTHONDONTWRITEBYTECODE; export PYTHONHOME={root}/usr PYTHONPATH={folder}/site\n"
        f'exec ${{QEMU:-{shutil.which(QEMU)}}} -cpu {processor} -L {prefix} -0 {own} {python} "$@"',
        own.with_name("inferd"): f'exec {own} -m inferd "$@"',
    }
    for path, text in scripts.items():
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)


if __name__ == "__main__":
    (target := Path(sys.argv[1]).resolve()).mkdir(parents=True)
    install(target)

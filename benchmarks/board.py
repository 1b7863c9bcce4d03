"""Describes the machine that a benchmark runs on, and measures the most that its cores can multiply."""

import ctypes
import platform
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import version
from pathlib import Path

from inferd.machine.kernel_files import read_text
from inferd_xnnpack.runtime.native import widest_variant

_PACKAGES = ("inferd", "onnxruntime", "openvino", "ncnn", "ai-edge-litert", "executorch")
_TURNS = 2_000_000
_TRIES = 30


@cache
def peak_multiply_adds(threads: int) -> float:
    """Gives the float32 multiply-adds a second of so many threads together, at their best."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "peak.so")
        command = ["cc", "-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-o", str(library)]
        subprocess.run([*command, Path(__file__).with_name("peak.c")], check=True)
        multiply_add = ctypes.CDLL(str(library)).multiply_add
    multiply_add.argtypes = [ctypes.c_size_t]
    multiply_add.restype = ctypes.c_size_t

    def rate() -> float:
        start = time.perf_counter()
        return float(sum(pool.map(multiply_add, [_TURNS] * threads)) / (time.perf_counter() - start))

    with ThreadPoolExecutor(threads) as pool:
        return max(rate() for _ in range(_TRIES))


def description(threads: tuple[int, ...]) -> list[str]:
    """Gives lines for a report. They hold nothing that names the machine or its owner."""
    about = subprocess.run(["lscpu"], capture_output=True, text=True, check=False, env={"LC_ALL": "C"}).stdout
    processors = " and ".join(re.findall(r"Model name: +(.*)", about))
    cores = "".join(re.findall(r"(?m)^CPU\(s\): +(\d+)", about))
    memory = int(read_text(Path("/proc/meminfo")).split()[1]) / 2**20
    governor = read_text(Path("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")) or "none"
    heat = read_text(Path("/sys/class/thermal/thermal_zone0/temp"))
    board = read_text(Path("/proc/device-tree/model")).rstrip("\0") or "not named"
    peaks = ", ".join(f"{2 * peak_multiply_adds(count) / 1e9:.0f} on {count}" for count in threads)
    commit = subprocess.run(["git", "describe", "--always", "--dirty"], capture_output=True, text=True, check=False)
    return [
        f"- Board: {board}, {memory:.1f} GiB, Linux {platform.release()}",
        f"- Processor: {cores} cores of {processors}; governor: {governor}; kernels: {widest_variant()}",
        f"- Temperature at the end: {f'{int(heat) / 1000:.0f} °C' if heat else 'unknown'}",
        f"- Measured float32 peak in GFLOP/s, by threads: {peaks}",
        f"- Versions: {', '.join(f'{name} {version(name)}' for name in _PACKAGES)}; commit {commit.stdout.strip()}",
    ]

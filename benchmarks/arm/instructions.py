"""Counts the instructions of one inference on an emulated Cortex-A76, for inferd and for ncnn's aarch64 wheel.

A count is no time: it knows nothing of caches, and takes all instructions for alike.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from exports import NCNN, exported, input_shape
from inferd.graph import Array
from peers import INFERD, RUNTIMES

#: The static build of qemu-user takes no plugins.
_QEMU = "qemu-aarch64"
_HERE = Path(__file__).parent


def report_instructions(folder: Path, models: Sequence[str]) -> None:
    _install_ncnn(folder / "site")
    plugin = _built_counter(folder)
    print("\n| Model | Precision | ncnn, millions | inferd, millions | Ratio | Error: ncnn; inferd |")
    print("|---|---|--:|--:|--:|---|")
    for model in models:
        x = np.random.default_rng(0).normal(size=input_shape(model)).astype(np.float32)
        wanted = RUNTIMES["ONNX Runtime"](exported(f"{model}.onnx"), 1)([x])[0]
        for precision in ("float32", "float16"):
            with ThreadPoolExecutor() as threads:
                files = {"ncnn": exported(model + NCNN), INFERD: exported(f"{model}.onnx")}
                jobs = [
                    threads.submit(_count, folder, plugin, name, precision, file, x) for name, file in files.items()
                ]
                (theirs, their_output), (ours, our_output) = (job.result() for job in jobs)
            errors = "; ".join(f"{np.abs(y - wanted).max() / np.ptp(wanted):.0e}" for y in (their_output, our_output))
            counts = f"{theirs / 1e6:.0f} | {ours / 1e6:.0f} | {ours / theirs:.2f}"
            print(f"| {model} | {precision} | {counts} | {errors} |", flush=True)


def _install_ncnn(site: Path) -> None:
    if not (site / "ncnn").exists():
        platform = ["--only-binary=:all:", "--platform=manylinux_2_28_aarch64", "--python-version=3.11"]
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={site}", *platform]
        subprocess.run([*command, "ncnn"], check=True)


def _built_counter(folder: Path) -> Path:
    about = subprocess.run([_QEMU, "--version"], check=True, capture_output=True, text=True).stdout
    major = int(re.findall(r"version (\d+)", about)[0])
    plugin = folder / "counter.so"
    version = f"-DAPI_VERSION={1 if major < 9 else 2}"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", version, _HERE / "counter.c", "-o", plugin], check=True)
    return plugin


def _count(folder: Path, plugin: Path, runtime: str, precision: str, model: Path, x: Array) -> tuple[int, Array]:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "x.npy")
        target = Path(scratch, "y.npy")
        np.save(source, x)
        python = folder / "cortex-a76" / "python"
        command = [*map(str, (python, "-m", "arm.guest", runtime, precision, model, source, target))]
        environment = os.environ | {"QEMU": _QEMU, "QEMU_PLUGIN": str(plugin), "OPENBLAS_NUM_THREADS": "1"}
        result = subprocess.run(command, cwd=_HERE.parent, env=environment, capture_output=True, text=True, check=False)
        if result.returncode:
            raise SystemExit(result.stderr)
        *_, before, after = map(int, re.findall(r"instructions: (\d+)", result.stderr))
        return after - before, np.load(target)

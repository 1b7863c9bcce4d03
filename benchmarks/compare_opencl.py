"""Times the OpenCL driver beside tinygrad's OpenCL backend, on one device and in one process. Transfers count."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

from exports import exported
from inferd.compiler.compiler import Compiler
from inferd.config import ModelSettings
from inferd.files import ModelFiles
from inferd_opencl.runtime.api import cl
from inferd_opencl.runtime.execution import Execution
from peers import Arrays, Run
from timing import check_agreement, in_turns, ratio_of, seconds_per_call


def tinygrad(path: Path) -> tuple[str, Run]:
    """Returns the name of tinygrad's device, and a function that runs the model on it."""
    os.environ["DEV"] = "CL"
    from tinygrad import Device, Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    runner = OnnxRunner(path)
    (name,) = runner.graph_inputs
    jitted = TinyJit(lambda x: [y.realize() for y in runner({name: x}).values()])
    return Device["CL"].device_name.strip(), lambda inputs: [y.numpy() for y in jitted(Tensor(inputs[0]).realize())]


def inferd(path: Path, device: str) -> Run:
    settings = ModelSettings(drivers=("opencl",), options={"opencl": {"allow_cpu_device": True, "device": device}})
    executor = Compiler(ModelFiles(path), settings).compile().executor
    return lambda inputs: executor.run("forward", inputs)


def host_time(run: Run, inputs: Arrays) -> str:
    """Gives the calling thread's processor time for each launch, and for the rest of a run. Waiting is left out."""
    with patch.object(cl, "enqueue_nd_range_kernel", wraps=cl.enqueue_nd_range_kernel) as launch:
        run(inputs)
    enqueue = Execution._enqueue
    launching = list[float]()
    whole = list[float]()
    with patch.object(Execution, "_enqueue", lambda self: launching.append(thread_seconds(lambda: enqueue(self)))):
        whole += [thread_seconds(lambda: run(inputs)) for _ in range(51)]
    rest = statistics.median(np.subtract(whole, launching))
    return f"{launch.call_count} | {statistics.median(launching) / launch.call_count * 1e6:.1f} | {rest * 1e6:.0f}"


def thread_seconds(action: Callable[[], object]) -> float:
    start = time.thread_time()
    action()
    return time.thread_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    rounds = parser.parse_args().rounds
    inputs = [np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype(np.float32)]
    print(
        "| Model | tinygrad, ms | inferd, ms | Ratio (quartiles) | Launches | Host, us a launch | Other host time, us |"
    )
    print("|---|--:|--:|---|--:|--:|--:|")
    for name in ("mobilenet_v2", "resnet_18"):
        device, theirs = tinygrad(path := exported(f"{name}.onnx"))
        ours = inferd(path, device)
        for _ in range(3):  # From its third call on, tinygrad replays its kernels.
            check_agreement(ours(inputs), theirs(inputs))
        times = in_turns(
            {"theirs": partial(seconds_per_call, theirs, inputs), "ours": partial(seconds_per_call, ours, inputs)},
            rounds,
        )
        medians = " | ".join(f"{statistics.median(each) * 1e3:.1f}" for each in times.values())
        print(f"| {name} | {medians} | {ratio_of(times['ours'], times['theirs'])} | {host_time(ours, inputs)} |")
    print(f"\nOn {device}")


if __name__ == "__main__":
    main()

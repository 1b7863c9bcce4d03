"""Runs one inference between two marks for the counter: `python -m arm.guest RUNTIME PRECISION MODEL INPUT OUTPUT`."""

import os
import sys
from pathlib import Path

import numpy as np

from peers import INFERD, Run, ncnn_network


def _inferd(path: Path, precision: str) -> Run:
    """Gives the plan that serves first. Times mean nothing under emulation, so nothing here is decided by them."""
    from inferd.compiler.compiler import Compiler
    from inferd.config import ModelSettings
    from inferd.files import ModelFiles
    from inferd.runtime.half_precision import HalfProbation, HalfRun, Precision

    settings = ModelSettings(options={"xnnpack": {"threads": 1, "precision": precision}})
    executor = Compiler(ModelFiles(path), settings).compile().executor
    HalfProbation.begin = lambda *_: HalfRun(Precision.HALF)  # type: ignore[method-assign]
    return lambda inputs: executor.run(executor.description.method(None), inputs)


def main(runtime: str, precision: str, model: str, source: str, target: str) -> None:
    inputs = [np.load(source)]
    if runtime == INFERD:
        run = _inferd(Path(model), precision)
    else:
        run = ncnn_network(Path(model), 1, in_half=precision == "float16")
        run(inputs)  # Our plan has had its trial run too.
    os.getppid()
    outputs = run(inputs)
    os.getppid()
    np.save(target, outputs[0])


main(*sys.argv[1:])

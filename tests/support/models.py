"""Model files for tests: the recorded fixtures, and small ONNX models made on the spot."""

import os
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from inferd.compiler.compiler import Compiler
from inferd.config import ModelSettings
from inferd.files import ModelFiles

ROOT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("INFERD_SHARED", ROOT.parent / "shared"))
FIXTURES = ROOT / "tests" / "fixtures" / "models"
RUNNABLE = sorted(folder.name for folder in FIXTURES.iterdir() if folder.name != "pte_refused")


def model_file(name):
    return next(path for path in (FIXTURES / name).glob("model.*") if path.suffix != ".ptd")


def recorded_cases(name):
    """The tolerance, and each case as (method, inputs, the maker's outputs)."""
    with np.load(FIXTURES / name / "cases.npz") as arrays:

        def side(prefix):
            return [arrays[f"{prefix}_{i}"] for i in range(sum(key.startswith(f"{prefix}_") for key in arrays))]

        cases = [(str(method), side(f"{n}_in"), side(f"{n}_out")) for n, method in enumerate(arrays["methods"])]
        return float(arrays["tolerance"]), cases


def assert_close(got, want, tolerance):
    """Types and shapes are equal, and values are within a share of the wanted range."""
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]
    for index, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        finite = theirs[np.isfinite(theirs)]
        span = (np.ptp(finite) or max(abs(finite[0]), 1)) if finite.size else 0
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * span, err_msg=f"output {index}")


def with_cpu_device(settings):
    """Tests take the OpenCL device that there is."""
    options = settings.get("options", {})
    return settings | {"options": options | {"opencl": {"allow_cpu_device": True, **options.get("opencl", {})}}}


def load(path, tune_at=None, **settings):
    """The executor of a model file, in strict mode. A driver that fails its trial is a failure, not a fallback."""
    compiler = Compiler(ModelFiles(path), ModelSettings(strict_slices=True, **with_cpu_device(settings)))
    if "opencl" in settings.get("drivers", ()):
        compiler.open_devices()
        assert "opencl" in compiler.drivers, compiler.passed_over
    executor = compiler.compile(None, tune_at)[1]
    assert not [why for why in executor.description.passed_over.values() if "trial" in why]
    return executor


def onnx_model(nodes, inputs, outputs, constants=None, opset=17):
    """`inputs` maps names to shapes of float32, or to (type, shape)."""

    def declare(name, spec):
        kind, shape = spec if isinstance(spec, tuple) else (TensorProto.FLOAT, spec)
        return helper.make_tensor_value_info(name, kind, shape)

    graph = helper.make_graph(
        nodes,
        "test",
        [declare(*entry) for entry in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def adder(amount):
    """The bytes of a model with y = x + amount, for any number of elements."""
    nodes = [helper.make_node("Add", ["x", "amount"], ["y"])]
    return onnx_model(nodes, {"x": ["n"]}, ["y"], {"amount": np.float32(amount)}).SerializeToString()


def endless_counter(stacks=False):
    """Counts up to its input in float32, and so never ends for one over 2**24. It may stack 100 floats at each turn."""
    declare = helper.make_tensor_value_info
    nodes = [helper.make_node("Add", ["count", "one"], ["next"]), helper.make_node("Less", ["next", "limit"], ["more"])]
    taken = [
        declare("turn", TensorProto.INT64, []),
        declare("go", TensorProto.BOOL, []),
        declare("count", TensorProto.FLOAT, []),
    ]
    given = [declare("more", TensorProto.BOOL, []), declare("next", TensorProto.FLOAT, [])]
    constants = {"one": np.float32(1), "zero": np.float32(0), "true": True}
    if stacks:
        nodes.append(helper.make_node("Mul", ["next", "ones"], ["row"]))
        given.append(declare("row", TensorProto.FLOAT, [100]))
        constants["ones"] = np.ones(100, np.float32)
    outputs = ["y", "rows"][: 1 + stacks]
    loop = helper.make_node("Loop", ["", "true", "zero"], outputs, body=helper.make_graph(nodes, "body", taken, given))
    return onnx_model([helper.make_node("Squeeze", ["x"], ["limit"]), loop], {"x": [1]}, outputs, constants)

"""Small ONNX models, from one node or from ONNX's text syntax, and how we do on them beside ONNX Runtime."""

from itertools import product

import numpy as np
import onnx
import onnxruntime
from onnx import helper, parser

from inferd.graph.enums import OptimizationLevel
from inferd.registry import installed_drivers
from support.models import assert_close, load, onnx_model

EACH_DRIVER = [tuple(dict.fromkeys((name, "reference"))) for name in sorted(installed_drivers())]
_RANDOM = np.random.default_rng(0)


def noise(*shape, dtype=np.float32):
    return np.asarray(_RANDOM.normal(size=shape), dtype)


def whole(low, high, *shape, dtype=np.int64):
    return np.asarray(_RANDOM.integers(low, high, shape), dtype)


def ints(*values):
    return np.array(values, np.int64)


def one_node(kind, *operands, opset=21, outputs=1, given=1, free=0, **attributes):
    """The model and its inputs. The first `given` operands are inputs, and the first `free` have only free dimensions.

    The others are constants, or None to be left out.
    """
    named = {f"x{at}": np.asarray(x) for at, x in enumerate(operands) if x is not None}
    inputs = {name: x for name, x in named.items() if int(name[1:]) < given}
    results = [f"y{at}" for at in range(outputs)]
    node = helper.make_node(
        kind, ["" if x is None else f"x{at}" for at, x in enumerate(operands)], results, **attributes
    )
    declared = {
        name: (helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim if int(name[1:]) < free else x.shape)
        for name, x in inputs.items()
    }
    model = onnx_model([node], declared, results, {name: named[name] for name in named.keys() - inputs}, opset)
    model.ir_version = 10
    return model, list(inputs.values())


def parsed(text, opset=21):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]> {text}')


def saved(folder, model):
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def onnx_runtime(model):
    """A function from inputs to outputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda inputs: session.run(None, dict(zip((x.name for x in session.get_inputs()), inputs, strict=True)))


def assert_same(got, want):
    """Integers exactly, and real numbers to a share of their range that suits their type."""
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]
    for ours, theirs in zip(got, want, strict=True):
        if theirs.dtype.kind == "f":
            assert_close([ours], [theirs], 2e-3 if theirs.dtype == np.float16 else 1e-5)
        else:
            np.testing.assert_array_equal(ours, theirs)


def each_executor(folder, model):
    """On every driver, at every optimisation level."""
    path = saved(folder, model)
    for drivers, level in product(EACH_DRIVER, OptimizationLevel):
        yield load(path, drivers=drivers, optimization=level, placement="ordered")


def assert_answers(folder, model, requests, answers=None):
    """On every driver and at every level. Without `answers`, they are ONNX Runtime's."""
    answers = answers or [*map(onnx_runtime(model), requests)]
    for executor in each_executor(folder, model):
        for inputs, want in zip(requests, answers, strict=True):
            assert_same(executor.run("forward", inputs), want)


def assert_like_onnx_runtime(folder, model, *requests):
    theirs, path = onnx_runtime(model), saved(folder, model)
    for drivers in EACH_DRIVER:
        executor = load(path, drivers=drivers)
        for request in requests:
            inputs = [*map(np.asarray, request)]
            assert_same(executor.run("forward", inputs), theirs(inputs))

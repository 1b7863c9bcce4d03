"""What the recorded answers in test_fixtures.py cannot show of the ATen operators."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy import float32, int32, int64, uint8

from inferd.files import ModelFiles
from inferd.formats import read_model
from inferd.formats.pte import aten
from inferd.formats.pte.aten.complex_numbers import from_interleaved, magnitude
from inferd.formats.pte.aten.table import KernelContext
from inferd.formats.pte.container import Container
from inferd.formats.pte.program import SCALAR_TYPES, KernelCall, Program
from inferd.graph import ElementType, OperandError, ops
from inferd.graph.errors import ModelError
from inferd.registry import evaluate
from support.flat import flatbuffer
from support.graphs import build, executor_of, real
from support.models import RUNNABLE, assert_close, load, model_file, recorded_cases

COMPLEX64 = 9
X = float32([[1, -2], [3, 8]])
IMAGE = X.reshape(1, 1, 2, 2)

_DROPPED, _NO_DEVICE = "the exporter drops it", "it needs a delegate on another device"
_RESPELLED = "the exporter writes another operator for it"
#: The reason, and the arguments and results for a file made by hand.
NEVER_EXPORTED = {
    "aten::alias_copy.out": (_DROPPED, [X], [X]),
    "aten::detach_copy.out": (_DROPPED, [X], [X]),
    "aten::lift_fresh_copy.out": (_DROPPED, [X], [X]),
    "et_copy::_h2d_copy.out": (_NO_DEVICE, [X], [X]),
    "et_copy::_d2h_copy.out": (_NO_DEVICE, [X], [X]),
    "aten::sym_numel": ("the exporter multiplies the sizes", [X], [4]),
    "executorch_prim::floordiv.int": (_RESPELLED, [-7, 2], [-4]),
    "executorch_prim::mod.int": (_RESPELLED, [7, 4], [3]),
    "executorch_prim::sym_int.Scalar": (_RESPELLED, [-2.7], [-2]),
    "aten::_native_batch_norm_legit.out": (
        _RESPELLED,
        [X, None, None, float32([1, 2]), float32([3, 15]), False, 0.1, 1.0],
        [float32([[0, -1], [1, 1.5]]), float32([]), float32([])],
    ),
}


def test_the_fixtures_use_every_operator_that_an_export_can_hold():
    files = (ModelFiles(model_file(name)) for name in RUNNABLE if name.startswith("pte_"))
    programs = (Program(table) for file in files for table in Container(file).methods)
    used = {call.operator for program in programs for call in program.instructions if isinstance(call, KernelCall)}
    assert aten.OPERATORS.keys() - used == NEVER_EXPORTED.keys()


def one_call(name, arguments, outputs):
    """A program of one operator. Arrays among the arguments are its inputs; those in `outputs` stand for results."""
    values = []

    def declare(value):
        match value:
            case None:
                tag, fields = 1, {}
            case bool():
                tag, fields = 3, {0: uint8(value)}
            case int():
                tag, fields = 2, {0: int64(value)}
            case float():
                tag, fields = 4, {0: np.float64(value)}
            case str():
                tag, fields = 6, {0: value}
            case list():
                tag, fields = 7, {0: int64([*map(declare, value)])}
            case _:
                code = COMPLEX64 if value.dtype == np.complex64 else SCALAR_TYPES.encode(ElementType.of(value.dtype))
                tag, fields = 5, {0: np.int8(code), 2: int32(value.shape), 3: np.arange(value.ndim, dtype=uint8)}
        values.append({0: uint8(tag), 1: fields})
        return len(values) - 1

    slots, results = [*map(declare, arguments)], [declare(0 * x) for x in outputs]
    inputs = [slot for slot, value in zip(slots, arguments, strict=True) if isinstance(value, np.ndarray)]
    returned = results[:1] if isinstance(outputs[0], np.ndarray) else []
    call = {0: uint8(1), 1: {1: int32([*slots, *results, *returned])}}
    operator = dict(enumerate(name.split(".")))
    method = {0: "forward", 2: values, 3: int32(inputs), 4: int32(results), 5: [{2: [call]}], 6: [operator]}
    return flatbuffer({1: [method]}, b"ET12")


@pytest.fixture
def run(tmp_path):
    def run(name, arguments, outputs):
        (tmp_path / "model.pte").write_bytes(one_call(name, arguments, outputs))
        return load(tmp_path / "model.pte").run("forward", [x for x in arguments if isinstance(x, np.ndarray)])

    return run


@pytest.mark.parametrize("name", NEVER_EXPORTED)
def test_operators_that_are_never_exported(run, name):
    _, arguments, outputs = NEVER_EXPORTED[name]
    assert_close(run(name, arguments, outputs), [*map(np.asarray, outputs)], 1e-6)


@pytest.mark.parametrize(
    ("name", "arguments", "outputs", "reason"),
    [
        ("aten::gelu.out", [X, "fast"], [X], "the approximation 'fast'"),
        ("aten::scatter_reduce.two_out", [X, 0, int64(X > 0), X, "median", True], [X], "the reduction 'median'"),
        ("aten::_native_batch_norm_legit.out", [X, None, None, X[0], X[1], True, 0.1, 0.0], [X] * 3, "training"),
        ("aten::grid_sampler_2d.out", [IMAGE, IMAGE, 3, 0, False], [IMAGE], "interpolation mode 3"),
        ("aten::_upsample_bilinear2d_aa.out", [uint8(IMAGE > 0), [2, 2], False, None, None], [IMAGE], "integers"),
        ("aten::avg_pool2d.out", [int64(IMAGE), [1], [1], [0], False, True, 3], [int64(IMAGE)], "integers"),
        ("quantized_decomposed::mixed_mm.out", [X, np.int8(X), X[0], X[0]], [X], "zero points"),
        ("llama::custom_sdpa.out", [IMAGE, IMAGE, IMAGE, 0, None, 0.5, False, None], [IMAGE], "dropout"),
        ("aten::exp.out", [X], [np.complex64(X)], "complex numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_we_lack_is_refused_by_name(run, name, arguments, outputs, reason):
    with pytest.raises(ModelError, match=f"unsupported {name} with {reason}"):
        run(name, arguments, outputs)


def test_a_magnitude_neither_overflows_nor_vanishes():
    parts = float32([[3e37, 4e37], [2e38, -1e38], [3e-30, -4e-30], [0, 0], [-np.inf, 1], [np.nan, 1]])

    def magnitudes(builder, x):
        call = KernelContext(builder, [SimpleNamespace(dtype=x.dtype)])
        return magnitude(call, from_interleaved(call, x)).tensor

    (got,) = executor_of(build(magnitudes, real(6, 2))).run("forward", [parts])
    np.testing.assert_allclose(got, np.hypot(*parts.T), rtol=1e-6)


def test_repeats_of_another_rank_are_refused(run):
    with pytest.raises(ModelError, match="the repeats must be a list"):
        run("aten::repeat_interleave.Tensor_out", [np.zeros((0, 2), int64), None], [int64([0])])


@pytest.mark.parametrize(("x", "result", "role"), [(np.complex64(X), X, "input"), (X, np.complex64(X), "output")])
def test_complex_numbers_are_no_input_or_output(run, x, result, role):
    with pytest.raises(ModelError, match=f"unsupported complex numbers as an {role}"):
        run("aten::_to_copy.out", [x, False, None], [result])


@pytest.mark.parametrize(
    ("family", "method", "position", "value", "reason"),
    [
        ("attention", "with_its_own_cache", 3, 7, "index 8 is out of range"),
        ("indexing", "scatters", 1, -1, "index -1 is out of range"),
        ("indexing", "repeats", 1, 1, "do not add up"),
        ("quantized", "embeddings", 0, 6, "index 6 is out of range"),
    ],
)
def test_a_bad_value_in_a_request_is_an_error(family, method, position, value, reason):
    inputs = next(inputs for name, inputs, _ in recorded_cases(f"pte_aten_{family}")[1] if name == method)
    inputs[position].flat[0] = value
    with pytest.raises(OperandError, match=reason):
        load(model_file(f"pte_aten_{family}")).run(method, inputs, {})


@pytest.fixture(scope="module")
def quantized():
    return read_model(ModelFiles(model_file("pte_aten_quantized")), evaluate).methods


@pytest.mark.parametrize("method", ["embeddings", "embedding_of_dequantized_weights"])
def test_a_quantised_table_is_only_looked_up(quantized, method):
    nodes = quantized[method].graph.nodes
    readers = [node for node in nodes if any(x.is_constant and x.rank == 2 and x.shape[0] == 6 for x in node.inputs)]
    assert {type(node.op) for node in readers} == {ops.Gather}
    assert ElementType.INT8 in {node.inputs[0].dtype for node in readers}


def test_static_quantisation_is_conversion_and_reinterpretation(quantized):
    assert {type(node.op) for node in quantized["per_tensor"].graph.nodes} == {ops.Clamp, ops.Convert, ops.Reinterpret}

"""Programs that today's exporter does not write: old layouts, rare nodes, and faults."""

import numpy as np
import pytest
from numpy import float32, int16, int32, uint8

from inferd.graph.errors import ModelError
from support.models import assert_close, load
from support.pte import (
    INPUT,
    INT32,
    NONE,
    OUTPUT,
    QBINT4,
    QCINT8,
    QDINT8,
    bare,
    delegated,
    kernel,
    node,
    program,
    tensor,
    value,
    with_header,
)

WEIGHTS = np.array([[1, 2], [3, 4], [5, -6]], float32)
X = np.array([[1, 0.5]], float32)


def linear(x=None, weights=None, data=WEIGHTS, flags=0, wrap=bare):
    values = [
        x or value(7, [1, 2], flags=INPUT),
        weights or value(3, [3, 2], constant=1),
        value(5, [1, 3], flags=OUTPUT, external=1),
    ]
    return wrap([node(2, 7, 3, NONE, 5, flags)], values, data)


@pytest.fixture(params=["xnnpack", "reference"])
def run(tmp_path, request):
    def run(content, *inputs):
        (tmp_path / "model.pte").write_bytes(content)
        return load(tmp_path / "model.pte", drivers=(request.param, "reference")).run("forward", inputs)

    return run


@pytest.mark.parametrize("wrap", [bare, with_header])
def test_constants_inside_the_payload(run, wrap):
    assert_close(run(delegated(linear(wrap=wrap), tensor(1, 2), tensor(1, 3)), X), [X @ WEIGHTS.T], 1e-6)


def test_an_input_marked_for_dynamic_quantisation(run):
    x = value(7, [1, 2], flags=INPUT, extra={7: int16(3)})
    weights = value(3, [3, 2], QCINT8, constant=1, quantization=(1, {0: float32([1, 1, 1])}))
    (got,) = run(
        delegated(linear(x, weights, WEIGHTS.astype(np.int8)), tensor(1, 2), tensor(1, 3)), float32([[1, 0.301]])
    )
    assert_close([got], [float32([[1, 77 / 255]]) @ WEIGHTS.T], 1e-6)


def test_old_group_scales_are_rounded_to_bfloat16(run):
    values = [
        value(0, [1, 32], flags=INPUT),
        value(1, [1, 32], QDINT8, quantization=(3, {0: int32(1)})),
        value(2, [2, 32], QBINT4, constant=1, quantization=(4, {0: float32([0.1, 1]), 2: int32(32)})),
        value(3, [1, 2], flags=OUTPUT, external=1),
    ]
    nibbles = np.full((2, 16), 0x8B, uint8)  # 3 at even indexes, 0 at odd ones
    payload = bare([node(18, 0, 1), node(2, 1, 2, NONE, 3)], values, nibbles)
    (got,) = run(delegated(payload, tensor(1, 32), tensor(1, 2)), np.tile(float32([[1, 0]]), 16))
    assert_close([got], [float32([[48 * 0.10009765625, 48]])], 1e-6)


def test_arg_max_pooling_counts_down_the_columns_of_a_window(run):
    values = [
        value(0, [1, 2, 5, 1], flags=INPUT),
        value(1, [1, 1, 2, 1], flags=OUTPUT, external=1),
        value(2, [1, 1, 2, 1], INT32, flags=OUTPUT, external=2),
    ]
    tensors = (tensor(1, 2, 5, 1), tensor(1, 1, 2, 1), tensor(1, 1, 2, 1, scalar_type=4))
    image = float32([[0, 7, 1, 2, 9], [3, 4, 5, 0, 9]]).reshape(1, 2, 5, 1)
    largest, where = run(delegated(bare([node(21, 0, 0, 0, 0, 2, 2, 0, 1, 2)], values), *tensors), image)
    assert (largest.ravel().tolist(), where.ravel().tolist(), where.dtype) == ([7, 5], [2, 1], np.int64)


def test_elu(run):
    values = [value(0, [2], flags=INPUT), value(1, [2], flags=OUTPUT, external=1)]
    got = run(delegated(bare([node(29, float32(0.5), 0, 1)], values), tensor(2), tensor(2)), float32([-1, 2]))
    assert_close(got, [float32([0.5 * np.expm1(-1), 2])], 1e-6)


PLAIN = (tensor(1, 2), tensor(1, 3))
JUMP_BACK = {0: uint8(4), 1: {0: int32(0), 1: int32(0)}}


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (delegated(linear(), *PLAIN, backend="VulkanBackend"), "unsupported delegate VulkanBackend"),
        (delegated(bare([node(36), node(99)], []), *PLAIN), "ScaledDotProductAttention, XNNPACK node kind 99"),
        (delegated(linear(flags=0x400), *PLAIN), "unsupported flags 0x400"),
        (delegated(linear(data=WEIGHTS[:2]), *PLAIN), r"float32\[3, 2\] needs 24 bytes and has 16"),
        (delegated(linear(), tensor(1, 2)), "no delegate argument 1"),
        (delegated(linear(), tensor(1, 2), tensor(1, 4)), r"float32\[1, 3\], where the file says \[1, 4\]"),
        (delegated(linear(wrap=with_header).replace(b"XH00", b"XH01"), *PLAIN), "identifier is 'XH01', not XN00"),
        (delegated(b"XH00", *PLAIN), "truncated XNNPACK payload"),
        (program([tensor(2)], [JUMP_BACK], [0]), "neither a map nor a scan"),
        (program([tensor(2), tensor(2, offset=0)], [], [1]), "value 1 is read and never written"),
        (program([tensor(4, offset=0), tensor(2, offset=8)], [], [1]), "view of a part of a tensor's memory"),
        (program([tensor(2), {0: uint8(6), 1: {}}], [kernel(0, 1, 0, 0)], [0], ["aten::sin"]), "'x' cannot be ''"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_are_refused_by_name(run, content, reason):
    with pytest.raises(ModelError, match=reason):
        run(content)

"""Pools that are wider than their input, and convolutions whose weights have free sizes, against ONNX Runtime."""

import numpy as np
import pytest

from inferd.graph.errors import OperandError
from support.models import load
from support.onnx_graphs import assert_answers, one_node, parsed, saved
from support.onnx_layers import Fed, check, check_at_every_level, each, node, noise, steps

LINE, IMAGE, VOLUME = Fed(noise(2, 4, 11)), Fed(noise(2, 4, 7, 6)), Fed(noise(2, 4, 4, 5, 3))
POOLS = [
    ("MaxPool", {"opset": 12}),
    ("MaxPool", {"opset": 12, "outputs": 2}),
    ("AveragePool", {"opset": 11}),
    ("AveragePool", {"opset": 11, "count_include_pad": 1}),
    ("AveragePool", {"opset": 19, "count_include_pad": 1}),
    ("LpPool", {"opset": 18}),
]


@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize(("kind", "settings"), POOLS, ids=str)
def test_a_pool_wider_than_its_input(kind, settings, ceil_mode, tmp_path):
    """The heights give no window, then one that overhangs, then whole ones."""
    window = {"kernel_shape": [7, 2], "strides": [3, 2], "pads": [1, 0, 0, 1], "ceil_mode": ceil_mode}
    images = [noise(1, 2, height, 4) for height in (1, 3, 4, 5, 6, 10)]
    assert_answers(tmp_path, one_node(kind, images[0], free=1, **window, **settings)[0], [[x] for x in images])
    for x in images[1:3]:
        assert_answers(tmp_path, one_node(kind, x, **window, **settings)[0], [[x]])


@each(
    node("MaxPool", LINE, kernel_shape=[5], dilations=[3], strides=[4]),
    node("MaxPool", Fed(steps(np.uint8, 1, 2, 2, 3)), kernel_shape=[3, 4], strides=[2, 2]),
    node("LpPool", LINE, kernel_shape=[5], dilations=[3], strides=[4], p=3),
    node("AveragePool", VOLUME, kernel_shape=[5, 2, 4], strides=[2, 2, 4], auto_pad="VALID", opset=11),
    node("AveragePool", VOLUME, kernel_shape=[5, 2, 4], strides=[2, 2, 4], count_include_pad=1, opset=11),
)
def test_other_wide_pools(case, tmp_path):
    check_at_every_level(case, tmp_path)


def test_a_pool_two_strides_wider_than_its_input_is_an_error(tmp_path):
    model, inputs = one_node("MaxPool", noise(1, 1, 3), free=1, kernel_shape=[7], strides=[2])
    with pytest.raises(OperandError, match="axis 2 is 3, and this model takes at least 4"):
        load(saved(tmp_path, model)).run("forward", inputs)


def weights(*shape):
    return Fed(noise(*shape))


FREE_WEIGHTS = [
    node("Conv", IMAGE, weights(6, 2, 3, 2), weights(6), group=2, pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2]),
    node("Conv", IMAGE, Fed(noise(4, 1, 3, 3), free=(0,)), noise(4), group=4, kernel_shape=[3, 3]),
    node("Conv", LINE, weights(3, 4, 4), auto_pad="SAME_LOWER", strides=[2]),
    node("Conv", VOLUME, weights(2, 4, 2, 3, 2), pads=[1, 0, 1, 0, 1, 1]),
    node("Conv", Fed(LINE.value.astype(np.float16)), Fed(noise(3, 4, 2).astype(np.float16))),
    node("ConvTranspose", IMAGE, weights(4, 3, 3, 2), weights(6), group=2, strides=[2, 3], output_padding=[1, 2]),
    node("ConvTranspose", IMAGE, weights(4, 2, 3, 4), strides=[2, 2], auto_pad="SAME_UPPER"),
    node("ConvTranspose", LINE, weights(4, 2, 2), pads=[3, 0], dilations=[2]),
]


@each(*FREE_WEIGHTS)
def test_weights_with_free_sizes(case, tmp_path):
    check_at_every_level(case, tmp_path)


@each(
    FREE_WEIGHTS[0],
    node("ConvInteger", Fed(steps(np.uint8, 1, 3, 5, 4)), Fed(steps(np.uint8, 2, 3, 2, 2)), accelerated=False),
    node("DeformConv", IMAGE, weights(3, 4, 2, 2), Fed(noise(2, 8, 6, 5)), accelerated=False),
)
def test_layers_with_free_weights(case, tmp_path):
    check(case, tmp_path)


def test_a_tracker_correlates_a_template_of_any_size(tmp_path):
    model = parsed("""g (float[N, 3, H, W] scene, float[N, 3, h, w] template) => (y) { y = Conv(scene, template) }""")
    requests = [[noise(1, 3, 9, 8), noise(1, 3, 4, 3)], [noise(2, 3, 6, 7), noise(2, 3, 2, 5)]]
    assert_answers(tmp_path, model, requests)

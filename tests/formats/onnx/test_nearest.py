"""Nearest resizing at ties, against exact fractions and against ONNX Runtime."""

import math
from fractions import Fraction
from itertools import product

import numpy as np
import pytest

from support.models import load
from support.onnx_graphs import assert_answers, ints, one_node, onnx_runtime, saved

HALF = Fraction(1, 2)
REGION = Fraction(1, 10), Fraction(7, 10)
#: From an index, the scale, and the sizes of input and output.
POSITIONS = {
    "half_pixel": lambda at, scale, source, target: (at + HALF) / scale - HALF,
    "half_pixel_symmetric": lambda at, scale, source, target: (source - 1) * HALF + (at - (target - 1) * HALF) / scale,
    "pytorch_half_pixel": lambda at, scale, source, target: (at + HALF) / scale - HALF if target > 1 else 0,
    "tf_half_pixel_for_nn": lambda at, scale, source, target: (at + HALF) / scale,
    "asymmetric": lambda at, scale, source, target: at / scale,
    "align_corners": lambda at, scale, source, target: Fraction(at * (source - 1), max(target - 1, 1)),
    "tf_crop_and_resize": lambda at, scale, source, target: (
        (source - 1) * (REGION[0] + (REGION[1] - REGION[0]) * (Fraction(at, target - 1) if target > 1 else HALF))
    ),
}
ROUNDINGS = {
    "round_prefer_floor": lambda position: math.ceil(position - HALF),
    "round_prefer_ceil": lambda position: math.floor(position + HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}
#: Float32 misses a tie in most of these.
SIZES = [(20, 6), (14, 4), (14, 38), (20, 12), (30, 9), (36, 21), (40, 26), (40, 6), (21, 49), (7, 1), (1920, 1026)]
SCALES = [(20, "0.3"), (50, "0.6"), (33, "0.7"), (31, "1.2"), (45, "1.4"), (29, "2/3"), (25, "7/3"), (9, "41")]


def exact(positions, rounding, source, target, scale):
    pixels = (ROUNDINGS[rounding](POSITIONS[positions](at, scale, source, target)) for at in range(target))
    return np.clip([*pixels], 0, source - 1).astype(np.float32)


def resize(positions, rounding, source, scales=None, sizes=None, **settings):
    attributes = {"coordinate_transformation_mode": positions, "nearest_mode": rounding}
    return one_node("Resize", ramp(source), np.float32(REGION), scales, sizes, **attributes, **settings)[0]


def ramp(size):
    return np.arange(size, dtype=np.float32)


@pytest.mark.parametrize(("positions", "rounding"), list(product(POSITIONS, ROUNDINGS)))
def test_sizes_and_scales_from_the_request(positions, rounding, tmp_path):
    region = np.float32(REGION)
    executor = load(saved(tmp_path, resize(positions, rounding, 1, sizes=ints(1), given=4, free=1)))
    for source, target in SIZES:
        (got,) = executor.run("forward", [ramp(source), region, ints(target)])
        np.testing.assert_array_equal(got, exact(positions, rounding, source, target, Fraction(target, source)))
    executor = load(saved(tmp_path, resize(positions, rounding, 1, scales=np.float32([1]), given=3, free=1)))
    for source, scale in SCALES:
        (got,) = executor.run("forward", [ramp(source), region, np.float32([Fraction(scale)])])
        np.testing.assert_array_equal(got, exact(positions, rounding, source, len(got), Fraction(scale)))


@pytest.mark.parametrize("free", [0, 1])
@pytest.mark.parametrize(
    ("positions", "rounding", "source", "target"),
    [
        ("half_pixel", "round_prefer_ceil", 40, 6),
        ("half_pixel", "round_prefer_floor", 40, 26),
        ("asymmetric", "floor", 20, 12),
        ("asymmetric", "floor", 2, 82),
        ("asymmetric", "ceil", 14, 38),
    ],
)
def test_constant_sizes_and_scales(positions, rounding, source, target, free, tmp_path):
    want = exact(positions, rounding, source, target, Fraction(target, source))
    for operand in ({"sizes": ints(target)}, {"scales": np.float32([target / source])}):
        model = resize(positions, rounding, source, free=free, **operand)
        assert_answers(tmp_path, model, [[ramp(source)]], [[want]])


@pytest.mark.parametrize(("positions", "rounding"), list(product(list(POSITIONS)[:-1], ROUNDINGS)))
def test_onnx_runtime_agrees_away_from_ties(positions, rounding):
    """It holds the fractions above to ONNX Runtime, whose float32 may fall to either side of a tie."""
    theirs = onnx_runtime(resize(positions, rounding, 1, sizes=ints(1), given=4, free=1))
    for source, target in SIZES:
        scale = Fraction(target, source)
        is_tie = np.array([2 * POSITIONS[positions](at, scale, source, target) % 1 == 0 for at in range(target)])
        (got,) = theirs([ramp(source), np.float32(REGION), ints(target)])
        np.testing.assert_array_equal(got[~is_tie], exact(positions, rounding, source, target, scale)[~is_tie])


@pytest.mark.parametrize(
    ("kind", "opset", "scale"), [("Upsample", 9, "7/3"), ("Resize", 10, "1.2"), ("Resize", 10, "0.7")]
)
def test_old_opsets_round_down_when_they_enlarge_and_up_when_they_shrink(kind, opset, scale, tmp_path):
    scale = Fraction(scale)
    model, inputs = one_node(kind, ramp(91), np.float32([scale]), opset=opset)
    want = exact("asymmetric", "floor" if scale > 1 else "ceil", 91, int(91 * scale), scale)
    assert_answers(tmp_path, model, [inputs], [[want]])


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("outside", ["zeros", "border", "reflection"])
def test_a_grid_of_ties(outside, align_corners, tmp_path):
    height, width = 7, 10

    def halves(size):
        positions = np.arange(-2 * size, 4 * size) / 2
        return 2 * positions / (size - 1) - 1 if align_corners else (2 * positions + 1) / size - 1

    grid = np.float32(np.stack(np.meshgrid(halves(width), halves(height)), -1)[None])
    image = ramp(height * width).reshape(1, 1, height, width) + 1
    settings = {"mode": "nearest", "padding_mode": outside, "align_corners": align_corners}
    model, inputs = one_node("GridSample", image, grid, given=2, **settings)
    assert_answers(tmp_path, model, [inputs])

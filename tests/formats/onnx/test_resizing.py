"""Resize, Upsample and GridSample, against ONNX Runtime."""

from itertools import product

import numpy as np
import pytest
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

from support.onnx_graphs import ints
from support.onnx_layers import Case, Fed, check, each, node, noise, pinned, reals, steps, uniform

IMAGE = Fed(noise(2, 3, 7, 10), free=(0, 2, 3))
POSITIONS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


def resize(mode, positions="half_pixel", x=IMAGE, roi=None, scales=None, sizes=None, **settings):
    return node("Resize", x, roi, scales, sizes, mode=mode, coordinate_transformation_mode=positions, **settings)


@each(
    *(resize("linear", positions, scales=reals(1, 1, 1.1, 0.7)) for positions in POSITIONS),
    *(resize("linear", positions, scales=reals(1, 1, 0.2, 1.75)) for positions in POSITIONS),
    *(resize("linear", positions, sizes=ints(2, 3, 12, 1)) for positions in POSITIONS),
    *(resize("cubic", positions, scales=reals(1, 1, 0.2, 1.75)) for positions in POSITIONS[::2]),
    *(
        resize("nearest", positions, nearest_mode=rounding, scales=reals(1, 1, 2, 3))
        for positions, rounding in product((*POSITIONS, "tf_half_pixel_for_nn"), ROUNDINGS)
    ),
    *(resize("nearest", "asymmetric", nearest_mode=rounding, scales=reals(1, 1, 0.4, 1.7)) for rounding in ROUNDINGS),
    resize("nearest", "asymmetric", scales=reals(1, 1, 2, 2)),
    resize("nearest", "asymmetric", sizes=pinned(ints(4, 2, 13, 25)), nearest_mode="floor"),
    resize("nearest", x=Fed(steps(np.uint8, 1, 2, 3, 4)), scales=reals(1, 2, 2, 2)),
    resize("nearest", x=Fed(steps(np.int32, 5, 4)), scales=reals(2, 1.5), tolerance=0),
    resize("linear", scales=pinned(reals(1, 1, 2.5, 0.6))),
    resize("linear", sizes=pinned(ints(2, 3, 9, 4)), roi=reals(), scales=reals(), opset=11),
    resize("linear", x=Fed(noise(2, 5, 6, 3)), scales=reals(1, 2, 3, 1)),
    resize("linear", x=Fed(noise(2, 3, 9)), scales=reals(1, 1, 2)),
    resize("linear", x=Fed(noise(1, 2, 3, 4, 5)), sizes=ints(1, 2, 5, 9, 3)),
    resize("linear", sizes=ints(5, 5), axes=[3, 2], keep_aspect_ratio_policy="not_larger"),
    resize("linear", sizes=ints(12, 12), axes=[2, 3], keep_aspect_ratio_policy="not_smaller"),
    resize("cubic", sizes=ints(2, 3, 11, 4), exclude_outside=1, cubic_coeff_a=-0.5),
    resize("cubic", sizes=ints(2, 3, 3, 14), antialias=1, exclude_outside=1, cubic_coeff_a=-0.5),
    resize("linear", scales=reals(1, 1, 0.45, 0.3), antialias=1),
    resize("linear", scales=reals(1, 1, 2, 2), antialias=1),
    resize(
        "linear",
        "tf_crop_and_resize",
        roi=reals(0, 0, -0.2, 0.3, 1, 1, 0.8, 1.4),
        sizes=ints(2, 3, 5, 6),
        extrapolation_value=9.0,
    ),
    node("Resize", IMAGE, reals(1, 1, 0.6, 1.5), opset=10),
    node("Resize", IMAGE, reals(1, 1, 2, 1.5), mode="linear", opset=10),
    node("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], opset=7),
    node("Upsample", IMAGE, reals(1, 1, 3, 2), mode="linear", opset=9),
)
def test_resize(case, tmp_path):
    check(case, tmp_path)


@each(
    resize("nearest", "asymmetric", nearest_mode="floor", scales=reals(1, 1, 2, 2)),
    resize("nearest", scales=reals(1, 1, 4, 3)),
    resize("linear", "pytorch_half_pixel", sizes=ints(2, 3, 20, 4)),
    resize("linear", "align_corners", scales=reals(1, 1, 1.3, 0.5)),
    resize("linear", scales=reals(1, 1, 2, 2)),
    resize("linear", scales=reals(1, 1, 2, 0.25)),
    resize("linear", "asymmetric", scales=reals(1, 1, 0.5, 0.5)),
    resize("linear", "pytorch_half_pixel", scales=reals(1, 1, 0.25, 0.25)),
    node("Upsample", IMAGE, reals(1, 1, 2, 2), opset=9),
)
def test_common_resizes_run_on_xnnpack(case, tmp_path):
    assert [[step.driver for step in plan] for plan in check(case, tmp_path)] == [["xnnpack"]] * 2


@each(
    resize("linear", x=Fed(steps(np.uint8, 1, 2, 3, 4)), scales=reals(1, 1, 1.4, 2.3), tolerance=0),
    resize("cubic", x=Fed(steps(np.int8, 3, 2, 4)), sizes=ints(5, 3, 7), tolerance=0),
)
def test_integers_are_rounded_as_onnx_says(case, tmp_path):
    check(case, tmp_path, ReferenceEvaluator(case.model()).run(None, case.inputs))


@each(
    *(
        node(
            "GridSample",
            IMAGE,
            Fed(uniform(-2.5, 2.5, 2, 9, 8, 2)),
            mode=mode,
            padding_mode=outside,
            align_corners=align,
        )
        for mode, outside, align in product(("nearest", "linear", "cubic"), ("zeros", "border", "reflection"), (0, 1))
        if outside == "reflection" or align == (mode == "linear")
    ),
    node("GridSample", IMAGE, Fed(uniform(-1, 1, 2, 3, 4, 2)), mode="bicubic", opset=16),
    node("GridSample", Fed(noise(2, 2, 3, 1, 5)), Fed(uniform(-2, 2, 2, 3, 4, 2, 3)), padding_mode="reflection"),
)
def test_grid_sample(case, tmp_path):
    check(case, tmp_path)


@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_sizes_that_are_copied_from_the_input_are_not_resized(mode, tmp_path):
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Slice", ["shape", "zero", "two"], ["kept"]),
        make_node("Concat", ["kept", "size"], ["sizes"], axis=0),
        make_node("Resize", ["x", "", "", "sizes"], ["y"], mode=mode),
    ]
    operands = {"x": Fed(noise(2, 3, 7, 10)), "zero": ints(0), "two": ints(2), "size": ints(9, 4)}
    for plan in check(Case(nodes, operands, ["y"]), tmp_path):
        counts = {placement.operation: placement.count for step in plan for placement in step.placements}
        assert counts["resize"] == 1 if mode == "linear" else counts["gather"] == 2

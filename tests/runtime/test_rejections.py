"""Sizes that a model rejects are explained in its file's names, and a limit that is stated is true."""

import re

import numpy as np
import pytest
from onnx import helper

from inferd.graph import OperandError
from support.models import load, onnx_model
from support.onnx_graphs import parsed, saved

TABLE = "<float[8] table = {0, 1, 2, 3, 4, 5, 6, 7}, int64[1] zero = {0}, int64 one = {1}, int64 first = {0}>"
#: Adds a row of a table to each position, as an encoder does.
ENCODER = f"""
g (float[batch, length] tokens, float[batch, length] mask) => (float[batch, length] y) {TABLE} {{
    length = Shape <start = 1> (tokens)
    rows = Slice(table, zero, length)
    [embed] placed = Add(tokens, rows)
    [masking] y = Mul(placed, mask)
}}
"""
#: Its positions go on from those of its cache.
DECODER = f"""
g (float[new] x, float[past] cache) => (float[new] y, float[total] grown) {TABLE} {{
    grown = Concat <axis = 0> (cache, x)
    start = Size(cache)
    stop = Size(grown)
    positions = Range(start, stop, one)
    y = Gather(table, positions)
}}
"""
JOINED = DECODER.replace("[new]", "[n]").replace("[past]", "[n]")
#: Halves its input and doubles it again.
SKIP = """
g (float[1, 1, ?] x) => (float[1, 1, ?] y) <float[1, 1, 4] w = {1, 1, 1, 1}> {
    coarse = Conv <strides = [4]> (x, w)
    fine = ConvTranspose <strides = [4]> (coarse, w)
    [skip] y = Add(x, fine)
}
"""


def rejection(executor, *shapes, state=None):
    try:
        executor.run("forward", [np.zeros(shape, np.float32) for shape in shapes], state)
    except OperandError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("text", "shapes", "message"),
    [
        (ENCODER, [(2, 9), (2, 9)], "tokens: length is 9, and this model takes at most 8"),
        (ENCODER, [(1, 5000), (1, 3)], "tokens: length is 5000, and this model takes at most 8"),
        (
            ENCODER,
            [(1, 5), (1, 3)],
            "length of tokens is 5 and length of mask is 3, which do not fit each other at node 'masking' (multiply)",
        ),
        (DECODER, [20, 0], "x: new is 20, and this model takes at most 8"),
        (DECODER, [5, 6], "x: new is 5, and this model takes at most 2 when past of cache is 6"),
        (DECODER, [1, 8], "cache: past is 8, and this model takes at most 7"),
        (JOINED, [6, 6], "x and cache: n is 6 in each, and this model takes at most 4 in each"),
        (SKIP, [(1, 1, 2)], "x: axis 2 is 2, and this model takes at least 4"),
        (SKIP, [(1, 1, 10)], "x: axis 2 is 10, which does not fit node 'skip' (add); 8 or 12 would"),
    ],
)
def test_the_reason(text, shapes, message, tmp_path):
    assert rejection(load(saved(tmp_path, parsed(text))), *shapes) == message


def test_a_sequence_that_outgrows_its_positions(tmp_path):
    executor, state = load(saved(tmp_path, parsed(DECODER)), state={"cache": "grown"}), {}
    assert rejection(executor, 6, state=state) is None
    message = "x: new is 3, and this model takes at most 2 when past of the state cache is 6"
    assert rejection(executor, 3, state=state) == message
    assert rejection(executor, 2, state=state) is None
    message = "the sequence is too long to go on: past is 8, and this model takes at most 7"
    assert rejection(executor, 1, state=state) == message


def test_a_bad_value_is_not_blamed_on_a_size(tmp_path):
    model = parsed(f"g (float[n] x) => (float[n] y) {TABLE} {{ at = Cast <to = 7> (x) y = Gather(table, at) }}")
    with pytest.raises(OperandError, match="index 9 is out of range"):
        load(saved(tmp_path, model)).run("forward", [np.float32([9])])


@pytest.mark.parametrize("seed", range(8))
def test_the_least_picture_is_the_least_that_runs(seed, tmp_path):
    random, nodes, weights = np.random.default_rng(seed), [], {}
    for at in range(3):
        kernel, strides = random.integers(2, 5, 2).tolist(), random.integers(1, 4, 2).tolist()
        weights[f"w{at}"] = np.ones((1, 1, *kernel), np.float32)
        nodes.append(helper.make_node("Conv", [f"x{at}", f"w{at}"], [f"x{at + 1}"], strides=strides))
    model = onnx_model(nodes, {"x0": [1, 1, "height", "width"]}, ["x3"], weights)
    executor = load(saved(tmp_path, model), drivers=("reference",))
    message = rejection(executor, (1, 1, 1, 64))
    least = int(re.fullmatch(r"x0: height is 1, and this model takes at least (\d+)", message)[1])
    assert [size for size in range(1, least + 1) if not rejection(executor, (1, 1, size, 64))] == [least]

"""A slice at a given start becomes a gather only where no request can tell."""

import numpy as np
import pytest

from inferd.compiler.compiler import Compiler
from inferd.config import ModelSettings
from inferd.files import ModelFiles
from inferd.graph import OperandError
from support.graphs import labels
from support.models import load
from support.onnx_graphs import noise, parsed, saved

TABLE = noise(6, 2)


def narrowed(folder, rows):
    model = parsed(f"""
        g (float[6, 2] table, float[n] x, int64 start) => (float[] y)
        <int64 first = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] any = {{-1}}>
        {{
            size = Shape(x) length = Gather(size, first) stop = Add(start, length)
            starts = Reshape(start, one) stops = Reshape(stop, one) part = Slice(table, starts, stops)
            shape = Concat<axis=0>(one, {rows}, two) y = Reshape<allowzero={int(rows == "size")}>(part, shape)
        }}""")
    path = saved(folder, model)
    return load(path), labels(Compiler(ModelFiles(path), ModelSettings()).model.methods["forward"].graph)


def test_a_length_that_is_demanded(tmp_path):
    executor, found = narrowed(tmp_path, "size")
    assert "slice" not in found
    for start in range(-8, 9):
        for length in (0, 1, 3):
            inputs, want = [TABLE, noise(length), np.array(start)], TABLE[None, start : start + length]
            if want.shape[1] == length:
                np.testing.assert_array_equal(executor.run("forward", inputs)[0], want, strict=True)
            else:
                with pytest.raises(OperandError):
                    executor.run("forward", inputs)


def test_a_slice_that_may_be_shorter_stays(tmp_path):
    executor, found = narrowed(tmp_path, "any")
    assert "slice" in found
    np.testing.assert_array_equal(executor.run("forward", [TABLE, noise(3), np.array(4)])[0], TABLE[None, 4:])

"""The passes that keep a short-time Fourier transform lean, against ONNX Runtime."""

import pytest

from inferd.compiler.compiler import Compiler
from inferd.config import ModelSettings
from inferd.files import ModelFiles
from inferd.graph import ElementType, OperandError
from support.graphs import labels
from support.models import load, model_file
from support.onnx_graphs import assert_like_onnx_runtime, noise, parsed, saved


def methods_of(path):
    return Compiler(ModelFiles(path), ModelSettings()).model.methods


def moves_in(graph):
    return [node.op.label for node in graph.nodes if node.output.dtype.is_float and node.op.label != "reshape"]


def reflection(size, before=3, shorter_by=1):
    return parsed(f"""
        g (float[2, {size}] x) => (float[] y)
        <int64 one = {{1}}, int64 start = {{{-before}}}, int64 after = {{2}}, int64 less = {{{shorter_by}}}>
        {{
            shape = Shape(x) length = Gather(shape, one) last = Sub(length, less) stop = Add(length, after)
            places = Range(start, stop, one) a = Abs(places) b = Sub(last, a) c = Abs(b) indices = Sub(last, c)
            y = Gather<axis=1>(x, indices)
        }}""")


@pytest.mark.parametrize(
    ("size", "length", "settings", "is_padding"),
    [
        ("n", 4, {}, True),
        (2000, 2000, {}, True),
        ("n", 9, {"shorter_by": 2}, False),
        ("n", 9, {"before": -1}, False),
        (2000, 2000, {"before": 2000}, False),
    ],
)
def test_reflection(size, length, settings, is_padding, tmp_path):
    assert_like_onnx_runtime(tmp_path, reflection(size, **settings), [noise(2, length)])
    assert ("pad" in labels(methods_of(tmp_path / "model.onnx")["forward"].graph)) == is_padding


def test_an_axis_must_be_longer_than_its_reflection(tmp_path):
    with pytest.raises(OperandError, match="too short for its reflection"):
        load(saved(tmp_path, reflection("n"))).run("forward", [noise(2, 3)])


@pytest.mark.parametrize(
    ("parts", "stop", "is_rejoined"), [((0, 1), 3, True), ((1, 0), 3, False), ((0, 0), 3, False), ((0, 1), 9, False)]
)
def test_complex_pairs(parts, stop, is_rejoined, tmp_path):
    def moved(name, part, start, stop):
        return f"""
            {name}0 = Constant<value_int={part}>() {name}1 = Gather<axis=2>(x, {name}0)
            {name}2 = Constant<value_ints=[{start}]>() {name}3 = Constant<value_ints=[{stop}]>()
            {name}4 = Slice({name}1, {name}2, {name}3, axis) {name}5 = Transpose({name}4)
            {name} = Unsqueeze({name}5, last)"""

    model = parsed(f"""
        g (float[n, 9, 2] x) => (float[] y) <int64[1] axis = {{1}}, int64[1] last = {{-1}}>
        {{ {moved("a", parts[0], 0, 3)} {moved("b", parts[1], stop - 3, stop)} y = Concat<axis=-1>(a, b) }}""")
    assert_like_onnx_runtime(tmp_path, model, [noise(4, 9, 2)])
    assert (moves_in(methods_of(tmp_path / "model.onnx")["forward"].graph) == ["slice", "transpose"]) == is_rejoined


def test_an_exported_spectrogram_has_no_float64_and_no_index_for_each_sample():
    graph = methods_of(model_file("pte_aten_spectral"))["spectrogram_free"].graph
    assert ElementType.FLOAT64 not in {x.dtype for node in graph.nodes for x in node.tensors}
    framing = next(node for node in graph.nodes if node.op.label == "gather" and node.output.dtype.is_float)
    assert framing.inputs[1].shape == (None, 2)  # runs of 4 samples, in frames of 8

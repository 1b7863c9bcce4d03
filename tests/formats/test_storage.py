"""Whole files and incomplete ones that parse: holes, and the tail that an overwrite has not reached."""

import os
import subprocess

import numpy as np
import pytest
from onnx import TensorProto, helper

from formats.tflite.network import Net, Spec, constant
from inferd.extents import BLOCK, find_gaps
from inferd.files import ModelFiles
from inferd.formats import read_model
from inferd.formats.storage import MAX_NON_WEIGHT_BYTES, tail_digest, weight_spans
from inferd.graph.errors import ModelError
from inferd.registry import evaluate
from support import pte
from support.daemon import put
from support.models import FIXTURES, onnx_model
from support.versions import COLUMNS, ROWS, checksums, one_file, two_files


def weights(seed):
    return np.random.default_rng(seed).normal(size=(2, ROWS, COLUMNS)).astype(np.float32)


def as_listed_doubles(first, last):
    """`make_tensor` lists the numbers, as the converters of scikit-learn do."""
    nodes = [helper.make_node("Add", ["x", "first"], ["sum"]), helper.make_node("Mul", ["sum", "last"], ["y"])]
    model = onnx_model(nodes, {"x": (TensorProto.DOUBLE, first.shape)}, ["y"])
    for name, values in (("first", first), ("last", last)):
        model.graph.initializer.append(helper.make_tensor(name, TensorProto.DOUBLE, values.shape, values.ravel()))
    return {"model.onnx": model.SerializeToString()}


def as_tflite(first, last):
    net = Net()
    net.returns(net.add("MUL", net.add("ADD", Spec(shape=(ROWS, COLUMNS)), first), last))
    return {"model.tflite": net.content()}


def as_delegate(first, last):
    add, multiply, shape = 1, 15, (ROWS, COLUMNS)
    values = [
        pte.value(0, shape, flags=pte.INPUT),
        pte.value(1, shape, constant=2),
        pte.value(2, shape),
        pte.value(3, shape, constant=1),
        pte.value(4, shape, flags=pte.OUTPUT, external=1),
    ]
    # A flatbuffer is written from its end, so the constant that is given first lies last.
    payload = pte.bare([pte.node(add, 0, 1, 2), pte.node(multiply, 2, 3, 4)], values, last, first)
    return {"model.pte": pte.delegated(payload, pte.tensor(*shape), pte.tensor(*shape))}


def two_products(first, last, constants=()):
    """Takes the keywords that say where each constant is."""
    values = [pte.tensor(ROWS, COLUMNS, **where) for where in ({}, first, {}, last, {})]
    calls = [pte.kernel(0, 0, 1, 2, 2), pte.kernel(0, 2, 3, 4, 4)]
    return pte.program(values, calls, [4], ["aten::mul"], constants=constants)


def as_kernel_calls(first, last):
    return {"model.pte": two_products({"constant": 2}, {"constant": 1}, (last, first))}


def as_data_file(first, last):
    program = two_products({"external": "first"}, {"external": "last"})
    return {"model.pte": program, "model.ptd": pte.data_file(first=first, last=last)}


#: The last file of each has the weights.
FORMATS = {
    "onnx": lambda first, last: {"model.onnx": one_file(first, last)},
    "external": lambda first, last: two_files(first, last, ("first", "last")),
    "tflite": as_tflite,
    "delegate": as_delegate,
    "kernels": as_kernel_calls,
    "ptd": as_data_file,
}
each_format = pytest.mark.parametrize("export", FORMATS.values(), ids=FORMATS)


def placed(folder, files):
    """The paths of the model and of its weights."""
    for name, content in files.items():
        put(folder / name, content)
    return folder / next(iter(files)), folder / [*files][-1]


def read(path):
    return read_model(ModelFiles(path), evaluate)


def leave_out(path, start, stop, reserve=os.ftruncate):
    """As a download that was given its size first, and broke off. With no `stop`, all the rest is missing."""
    content = path.read_bytes()
    with path.open("wb", buffering=0) as file:
        reserve(file.fileno(), len(content))
        file.write(content[:start])
        if stop:
            os.pwrite(file.fileno(), content[stop:], stop)


def copy_sparsely(path, *flags):
    source = path.rename(path.with_name("source"))
    subprocess.run(["cp", "--sparse=always", *flags, source, path], check=True)
    if not find_gaps(path).holes:
        pytest.skip("the file system keeps no holes")


@each_format
@pytest.mark.parametrize(
    "zeros",
    [np.s_[0, 5:18], np.s_[0, 4:12], np.s_[0, 20:], np.s_[1, :11], np.s_[0], np.s_[:, 1:9]],
    ids=["rows", "aligned rows", "last rows", "first rows", "a matrix", "in both"],
)
def test_a_sparse_copy_of_a_model_with_zero_weights_loads(tmp_path, export, zeros):
    values = weights(0)
    values[zeros] = 0
    model, path = placed(tmp_path, export(*values))
    copy_sparsely(path)
    assert list(read(model).methods)


@each_format
def test_a_copy_that_has_its_source_s_time_loads_also_with_odd_zeros(tmp_path, export):
    values = weights(0)
    values.reshape(-1)[5000:14000] = 0
    model, path = placed(tmp_path, export(*values))
    os.utime(path, ns=(1, 1))
    copy_sparsely(path, "--preserve=timestamps")
    assert list(read(model).methods)


@each_format
@pytest.mark.parametrize(
    "reserve", [os.ftruncate, lambda file, size: os.posix_fallocate(file, 0, size)], ids=["truncate", "fallocate"]
)
@pytest.mark.parametrize("gap", [(2 * BLOCK, 13 * BLOCK), (5000, 17777), (9001, None), (59368, None)], ids=str)
def test_an_abandoned_download_is_refused_unless_a_checksum_vouches_for_its_zeros(tmp_path, export, reserve, gap):
    model, path = placed(tmp_path, export(*weights(0)))
    leave_out(path, *gap, reserve)
    path.chmod(0o600)
    with pytest.raises(ModelError, match=f"{path.name} has bytes that were never written"):
        read(model)
    put(path.with_name(f"{path.name}.sha256"), checksums({path.name: path.read_bytes()}))
    files = ModelFiles(model)
    assert (files.beside(path.name), files.holes) == (path.read_bytes(), {})


@each_format
def test_a_gap_is_refused_also_if_it_ends_where_a_tensor_could_be_aligned(tmp_path, export):
    model, path = placed(tmp_path, export(*weights(0)))
    start = path.read_bytes().index(weights(0)[0].tobytes()) // 16 * 16
    leave_out(path, start + BLOCK + 320, start + 4 * BLOCK + 640)
    with pytest.raises(ModelError, match="its copy is incomplete"):
        read(model)


def test_a_gap_among_listed_doubles_is_refused(tmp_path):
    model, path = placed(tmp_path, as_listed_doubles(*weights(0)))
    leave_out(path, 5000, 17777)
    with pytest.raises(ModelError, match="its copy is incomplete"):
        read(model)


def test_a_gap_among_the_tables_of_a_flatbuffer_is_refused(tmp_path):
    """The values that are lost here are not needed, so the rest parses."""
    unused = {0: np.uint8(6), 1: {0: "x" * 4 * BLOCK}}
    content = pte.program([pte.tensor(2), pte.tensor(2), unused], [pte.kernel(0, 0, 1, 1)], [1], ["aten::sin"])
    model, path = placed(tmp_path, {"model.pte": content})
    leave_out(path, 1000, 3 * BLOCK + 1000)
    with pytest.raises(ModelError, match="its copy is incomplete"):
        read(model)


def test_a_sparse_copy_loads_if_its_segments_are_aligned_to_large_pages(tmp_path):
    first, last = weights(0)
    files = as_data_file(first, last) | {"model.ptd": pte.data_file(first=first, last=last, base=4 * BLOCK)}
    model, path = placed(tmp_path, files)
    copy_sparsely(path)
    assert list(read(model).methods)


def test_a_sparse_copy_loads_if_its_only_zeros_are_zero_points(tmp_path):
    net, channels = Net(), 2 * BLOCK
    quantized = constant(np.ones((channels, 2), np.int8), scale=np.linspace(1, 2, channels))
    net.returns(net.add("ADD", Spec(shape=(channels, 2)), net.add("DEQUANTIZE", quantized, out=Spec())))
    model, path = placed(tmp_path, {"model.tflite": net.content()})
    copy_sparsely(path)
    assert list(read(model).methods)


def test_missing_blocks_are_refused_also_if_they_are_whole_rows(tmp_path):
    first, last = weights(0)
    files = as_data_file(first, last)
    files["model.ptd"] = pte.data_file(first=first, last=last, base=first[0].nbytes)
    model, path = placed(tmp_path, files)
    leave_out(path, 2 * BLOCK, 5 * BLOCK)
    with pytest.raises(ModelError, match="its copy is incomplete"):
        read(model)


@pytest.mark.parametrize("name", ["pte_conv", "pte_conv_int8", "pte_external_weights"])
def test_the_weights_of_an_exported_program_are_found_in_its_files(name):
    files = ModelFiles(FIXTURES / name / "model.pte")
    found = [
        files.beside(file)[span.start : span.stop] for file, spans in weight_spans(files).items() for span in spans
    ]
    nodes = [node for method in read(files.path).methods.values() for node in method.graph.nodes]
    matrices = [each.value for node in nodes for each in node.inputs if each.is_constant and each.rank > 1]
    # The reader transposes some, so their bytes are compared in any order.
    wanted = [sorted(matrix.tobytes()) for matrix in matrices if matrix.nbytes > MAX_NON_WEIGHT_BYTES]
    assert wanted
    assert not [each for each in wanted if each not in map(sorted, found)]


def tail_of(folder, files):
    model, path = placed(folder, files)
    return tail_digest(ModelFiles(model), path.name)


@each_format
def test_only_an_overwrite_that_reaches_the_last_weights_changes_the_tail(tmp_path, export):
    old, new = export(*weights(0)), export(*weights(1))
    name, tail = [*old][-1], tail_of(tmp_path, old)
    for share in (0.1, 0.5, 0.97):
        cut = int(len(new[name]) * share)
        assert tail_of(tmp_path, new | {name: new[name][:cut] + old[name][cut:]}) == tail
    assert tail_of(tmp_path, new) not in (tail, None)


def test_anchors_at_the_end_of_a_file_are_not_its_last_weights(tmp_path):
    anchors = np.arange(COLUMNS) + 0.5
    tails = {tail_of(tmp_path, {"model.onnx": one_file(weights(seed)[0], anchors)}) for seed in (0, 1)}
    assert len(tails) == 2


def test_the_tail_of_a_damaged_file_is_its_last_data_and_not_its_padding(tmp_path):
    content = (FIXTURES / "pte_external_weights/model.ptd").read_bytes().rstrip(b"\0")
    changed = content[:-1] + bytes([content[-1] ^ 1])
    tails = [tail_of(tmp_path, {"model.pte": each + bytes(64)}) for each in (content, b"x" + content[1:], changed)]
    assert tails[0] == tails[1] != tails[2]

"""Whole files and incomplete ones that parse: holes, and the tail that an overwrite has not reached."""

import os
import subprocess

import numpy as np
import pytest

from formats.tflite.network import Net, Spec
from inferd.extents import BLOCK, find_gaps
from inferd.files import ModelFiles
from inferd.formats import read_model
from inferd.formats.storage import tail_digest
from inferd.graph.errors import ModelError
from inferd.registry import evaluate
from support.daemon import put
from support.models import FIXTURES
from support.versions import COLUMNS, ROWS, checksums, one_file, two_files


def weights(seed):
    return np.random.default_rng(seed).normal(size=(2, ROWS, COLUMNS)).astype(np.float32)


def as_tflite(first, last):
    net = Net()
    net.returns(net.add("MUL", net.add("ADD", Spec(shape=(ROWS, COLUMNS)), first), last))
    return {"model.tflite": net.content()}


#: The last file of each has the weights.
FORMATS = {
    "onnx": lambda first, last: {"model.onnx": one_file(first, last)},
    "external": lambda first, last: two_files(first, last, ("first", "last")),
    "tflite": as_tflite,
}
each_format = pytest.mark.parametrize("export", FORMATS.values(), ids=FORMATS)


def placed(folder, files):
    """The paths of the model and of its weights."""
    for name, content in files.items():
        put(folder / name, content)
    return folder / next(iter(files)), folder / [*files][-1]


def read(path):
    return read_model(ModelFiles(path), evaluate)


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
    content, (start, stop) = path.read_bytes(), gap
    with path.open("wb", buffering=0) as file:
        reserve(file.fileno(), len(content))
        file.write(content[:start])
        if stop:
            os.pwrite(file.fileno(), content[stop:], stop)
    path.chmod(0o600)
    with pytest.raises(ModelError, match=f"{path.name} has bytes that were never written"):
        read(model)
    put(path.with_name(f"{path.name}.sha256"), checksums({path.name: path.read_bytes()}))
    files = ModelFiles(model)
    assert (files.beside(path.name), files.holes) == (path.read_bytes(), {})


@pytest.mark.parametrize("start", [BLOCK + 1448, 4 * BLOCK, 5 * BLOCK + 32])
def test_an_abandoned_download_of_a_ptd_is_refused(tmp_path, start):
    files = {name: (FIXTURES / "pte_external_weights" / name).read_bytes() for name in ("model.pte", "model.ptd")}
    files["model.ptd"] = (files["model.ptd"] + weights(0).tobytes())[:start]
    model, path = placed(tmp_path, files)
    os.truncate(path, start + 2 * BLOCK)
    with pytest.raises(ModelError, match=r"model\.ptd has bytes that were never written"):
        read(model)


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


def test_the_tail_of_a_pte_is_its_last_data_and_not_its_padding(tmp_path):
    content = (FIXTURES / "pte_external_weights/model.ptd").read_bytes().rstrip(b"\0")
    changed = content[:-1] + bytes([content[-1] ^ 1])
    tails = [tail_of(tmp_path, {"model.pte": each + bytes(64)}) for each in (content, b"x" + content[1:], changed)]
    assert tails[0] == tails[1] != tails[2]

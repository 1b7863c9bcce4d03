"""Whatever is wrong with a file, the result is a `ModelError` that names the cause."""

import os
import shutil
from contextlib import suppress

import numpy as np
import pytest

from inferd.files import ModelFiles
from inferd.formats import read_model
from inferd.graph.errors import ModelError
from inferd.registry import evaluate
from support.models import FIXTURES, ROOT, RUNNABLE, load, model_file

SAMPLES = [*map(model_file, RUNNABLE), ROOT / "examples" / "models" / "digits.onnx"]
MUTATIONS = int(os.environ.get("INFERD_MUTATIONS", "40"))


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    return read_model(ModelFiles(tmp_path / name), evaluate)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.pte", b"", "a.pte is empty"),
        ("a.pte", b"ET1", "3 bytes are too few for an ExecuTorch program"),
        ("a.pte", model_file("tflite_int8").read_bytes(), "identifier is 'TFL3', not ET12"),
        ("a.tflite", b"version https://git-lfs", "not a TFLite model"),
        ("a.onnx", b"<!DOCTYPE html>", "does not parse as an ONNX model"),
        ("a.pb", b"x", "must end in .pte, .tflite, .onnx"),
        (
            "a.pte",
            model_file("pte_refused").read_bytes(),
            "aten::_adaptive_avg_pool2d_backward.out, operator aten::avg_pool2d_backward.grad_input",
        ),
        ("a.pte", model_file("pte_external_weights").read_bytes(), "a.ptd does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_reasons(tmp_path, name, content, reason):
    with pytest.raises(ModelError, match=reason):
        read(tmp_path, name, content)


def test_a_truncated_data_file_is_named(tmp_path):
    shutil.copytree(FIXTURES / "pte_external_weights", tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / "model.ptd", (tmp_path / "model.ptd").stat().st_size - 1)
    with pytest.raises(ModelError, match=r"model\.ptd: truncated"):
        load(tmp_path / "model.pte")


def test_a_pipe_is_refused_without_waiting_on_it(tmp_path):
    os.mkfifo(tmp_path / "a.onnx")
    with pytest.raises(ModelError, match="not a regular file"):
        load(tmp_path / "a.onnx")


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.parent.name)
def test_truncation_is_noticed(tmp_path, path):
    content = path.read_bytes()
    for share in np.linspace(0.01, 0.97, 12):
        with pytest.raises(ModelError, match="truncated"):
            read(tmp_path, path.name, content[: int(share * len(content))])


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.parent.name)
def test_damage_gives_a_model_or_a_model_error_and_nothing_else(tmp_path, path):
    """Set INFERD_MUTATIONS for a longer search."""
    shutil.copytree(path.parent, tmp_path, dirs_exist_ok=True)
    original, random, refused = np.fromfile(path, np.uint8), np.random.default_rng(0), 0
    # Small numbers are offsets, sizes and indices; the rest is mostly weights.
    structure = np.flatnonzero((original > 0) & (original < 64))
    for _ in range(MUTATIONS // 10 if "_aten_" in path.parent.name else MUTATIONS):  # those are slow to read
        damaged = original.copy()
        places = random.choice(structure, 2) + random.choice([0, 0, 0, 1, 3], 2)
        damaged[places % len(damaged)] = random.choice([0, 1, 2, 3, 4, 5, 8, 127, 255], 2)
        refused += 1
        with suppress(ModelError):
            read(tmp_path, path.name, damaged.tobytes())
            refused -= 1
    assert refused or path.suffix == ".onnx"

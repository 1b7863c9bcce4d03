"""Ultralytics' `metadata.yaml` beside a `.pte`."""

import numpy as np
import pytest

from formats.test_pte_by_hand import program, tensor
from inferd.compiler.compiler import Compiler
from inferd.config.schema import ModelSettings
from inferd.errors import SetupError
from inferd.files import METADATA_FILE, ModelFiles
from support.vision import picture, predicted, saved

METADATA = """\
description: 'Ultralytics YOLO11n-cls model '
stride: 1
task: classify
imgsz:
- 8
- 8
names:
  0: no
  1: 010
  2: béret
args:
  batch: 1
end2end: false
"""
RED = saved(picture((8, 8), (0, 0, 8, 8)))


def colour_program():
    """Its three scores are the means of its input's channels."""
    null, number, flag, numbers = map(np.uint8, (1, 2, 3, 7))
    values = [
        tensor(1, 3, 8, 8),
        tensor(1, 3, offset=0),
        *({0: number, 1: {0: np.int64(axis)}} for axis in (2, 3)),
        {0: numbers, 1: {0: np.int64([2, 3])}},
        {0: flag, 1: {}},
        {0: null, 1: {}},
    ]
    call = {0: np.uint8(1), 1: {0: np.int32(0), 1: np.int32([0, 4, 5, 6, 1, 1])}}
    return program(values, [call], [1], operators=["aten::mean"])


def written(folder, name, metadata):
    (folder / name).write_bytes(colour_program())
    (folder / METADATA_FILE).write_bytes(metadata if isinstance(metadata, bytes) else metadata.encode())
    return folder / name


@pytest.mark.parametrize("name", ["model.pte", "yolo11n.pte"])
@pytest.mark.parametrize(
    "metadata",
    [METADATA, METADATA.replace("\n", "\r\n").encode("utf-8-sig"), METADATA.encode("utf-16")],
    ids=["plain", "windows", "utf-16"],
)
def test_it_is_all_that_the_model_needs(tmp_path, name, metadata):
    found = predicted(written(tmp_path, name, metadata), RED)
    assert [(each.label, each.confidence) for each in found] == [("no", 1), ("010", 0), ("béret", 0)]


def test_it_is_among_the_sources_also_while_it_is_missing(tmp_path):
    (tmp_path / "model.pte").write_bytes(colour_program())
    files = ModelFiles(tmp_path / "model.pte")
    Compiler(files, ModelSettings(drivers=("reference",))).compile(None, None)
    assert files.sources[METADATA_FILE] is None


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (METADATA.replace("- 8", "- 640"), "do not fit this model's shapes"),
        (METADATA.replace("  2: béret\n", ""), "do not fit this model's shapes"),
        (METADATA.replace("task: classify", "task: detect"), "do not fit this model's shapes"),
        (METADATA.encode("cp1252"), "not YAML in UTF-8"),
        ("names: [a", "not YAML"),
        ("owner: me", "lacks the 'names'"),
        ("stride: 1\nnames: [[a], [b], [c]]", "lacks the 'names'"),
    ],
    ids=["size", "names", "task", "cp1252", "broken", "foreign", "nested"],
)
def test_one_that_is_not_the_model_s_is_named_and_does_no_harm(tmp_path, metadata, message):
    file = written(tmp_path, "model.pte", metadata)
    with pytest.raises(SetupError, match=f"{METADATA_FILE} is not used: .*{message}"):
        predicted(file, RED)
    assert predicted(file, RED, mean=0, std=255)[0].label is None


def test_among_several_programs_it_is_only_model_pte_s(tmp_path):
    first, second = (written(tmp_path, name, METADATA) for name in ("model.pte", "other.pte"))
    assert predicted(first, RED)[0].label == "no"
    with pytest.raises(SetupError, match=r"may be that of another \.pte"):
        predicted(second, RED)

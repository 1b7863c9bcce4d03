"""Which graph stands for a folder that was downloaded or exported."""

import os
import time

import pytest

from inferd.repository.source import downloads
from inferd.repository.source.layout import scan_directory
from support.daemon import put

WHISPER = ["config.json", "decoder_model.onnx", "decoder_model_merged.onnx", "encoder_model.onnx"]
VARIANTS = [
    "config.json",
    "onnx/model.onnx",
    "onnx/model_q4.onnx",
    "onnx/model_qint8_arm64.onnx",
    "1_Pooling/config.json",
]
VOICE = "en/en_US/a/medium/en_US-a-medium.onnx"


def scanned(root, files, variant=None):
    for file in files:
        put(root / "m" / file)
    return scan_directory(root, lambda name: None, lambda name: variant)


@pytest.mark.parametrize("version", ["", "3/"])
@pytest.mark.parametrize(
    ("files", "variant", "served"),
    [
        (VARIANTS, None, "onnx/model.onnx"),
        (VARIANTS, "Q4", "onnx/model_q4.onnx"),
        (VARIANTS, "qint8_arm64", "onnx/model_qint8_arm64.onnx"),
        (["config.json", "onnx/model_q4.onnx", ".cache/huggingface/x.onnx"], None, "onnx/model_q4.onnx"),
        (WHISPER, None, "encoder_model.onnx"),
        ([*WHISPER, "encoder_model_int8.onnx", "decoder_model_int8.onnx"], "int8", "encoder_model_int8.onnx"),
        ([VOICE, f"{VOICE}.json"], None, VOICE),
        (["cpu/int4/model.onnx", "cpu/int4/genai_config.json"], None, "cpu/int4/model.onnx"),
    ],
)
def test_the_graph_that_is_served(tmp_path, version, files, variant, served):
    scan = scanned(tmp_path, [version + file for file in files], variant)
    assert [found.path for found in scan.models["m"].values()] == [tmp_path / "m" / (version + served)]
    assert scan.problems() == []


@pytest.mark.parametrize(
    ("files", "variant", "problem"),
    [
        (VARIANTS, "fp16", "models.m.variant is 'fp16', and m has q4, qint8_arm64"),
        (["model.onnx"], "fp16", "m has no variants"),
        (["config.json", "model_a.onnx", "model_b.onnx"], None, "keep one, or choose one with models.m.variant"),
        (["config.json", "model.safetensors"], None, "make one with `optimum-cli export onnx`"),
        (["onnx/model.onnx"], None, "its folder's name is not a version number"),
        (["a/b/model.onnx"], None, "it lies too deep"),
        (["config.json", "model.onnx", "other.onnx"], None, "m/other.onnx is skipped"),
    ],
)
def test_what_is_not_served_is_reported(tmp_path, files, variant, problem):
    (reported,) = scanned(tmp_path, files, variant).problems()
    assert problem in reported


def test_a_download_is_under_way_only_while_it_writes(tmp_path, monkeypatch):
    assert not downloads.is_downloading(tmp_path)
    put(file := tmp_path / ".cache/huggingface/download/onnx/a.1f.incomplete")
    os.utime(file)
    assert downloads.is_downloading(tmp_path)
    later = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)
    assert not downloads.is_downloading(tmp_path)

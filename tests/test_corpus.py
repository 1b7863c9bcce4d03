"""The model corpus, through the daemon and its own checker. It is not part of this repository."""

import json
import sys

import pytest

from support.corpus import CHECKER, check, needs_corpus
from support.models import SHARED, load

PATTERNS = ["pte_*", "tflite_mobilenet_v2_uint8", "onnx_ultraface_rfb320"]
TUNED = [
    *("onnx_ultraface_rfb320", "onnx_vit_tracker", "onnx_yunet_dynamic", "onnx_yunet_qdq_int8"),
    *("pte_resnet18_pretrained_int8", "tflite_deeplab_v3_uint8", "tflite_mobilenet_v2_uint8"),
    *("tflite_movenet_lightning_int8", "tflite_ssd_mobilenet_v1_uint8", "tflite_vww_int8", "tflite_yunet_fp16"),
]

pytestmark = needs_corpus


def test_every_model_is_right_and_mostly_on_xnnpack():
    check("--mostly-on", "xnnpack", count=42)


def test_every_model_is_right_and_mostly_on_opencl():
    on_device = ("--set", "drivers.opencl.allow_cpu_device=true", "--set", "defaults.placement=ordered")
    check("--mostly-on", "opencl", *on_device, count=42)


@pytest.mark.on_demand
@pytest.mark.parametrize(
    "setting", ['drivers=["reference"]', "optimization=none", "optimization=basic", "optimization=extended"]
)
def test_every_model_is_right_with(setting):
    check("--set", f"defaults.{setting}", count=42)


@pytest.mark.parametrize("name", TUNED)
def test_a_tuned_plan_is_right(monkeypatch, name):
    """The checker's requests may all come before the daemon has tuned a model."""
    monkeypatch.syspath_prepend(CHECKER.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    import check_corpus

    folder = SHARED / "corpus" / name
    executor = load(next(folder.glob("model.*")), tune_at={})
    assert executor.description.tuning == "done"
    for case in sorted(folder.glob("case*.npz")):
        inputs, wanted = check_corpus.load_case(case)
        outputs = executor.run(executor.description.method(None), inputs)
        check_corpus.compare(outputs, wanted, json.loads((folder / "about.json").read_text()))


@pytest.mark.on_demand
@pytest.mark.parametrize("cap", [1, 2, 3])
def test_a_capped_driver_gives_the_same_answers(cap):
    check(*PATTERNS, "--set", f"drivers.xnnpack.feature_level={cap}", "--set", "defaults.strict_slices=true", count=27)


@pytest.mark.parametrize("cap", [1, 2, 3])
def test_heavy_work_leaves_xnnpack_only_for_its_level_and_the_plan_says_so(cap):
    paths = [path for name in PATTERNS for path in SHARED.glob(f"corpus/{name}/model.*") if path.suffix != ".ptd"]
    reasons = [
        placement.reason
        for path in paths
        for step in load(path, options={"xnnpack": {"feature_level": cap}}).report("forward")
        for placement in step.placements
        if step.driver != "xnnpack" and placement.operation in ("conv", "conv_transpose", "fully_connected", "matmul")
    ]
    assert reasons
    assert all(reason.endswith(f", and it is at level {cap}") for reason in reasons)

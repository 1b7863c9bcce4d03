"""The model corpus, through the daemon and its own checker. It is not part of this repository."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.daemon import INFERD
from support.models import ROOT, load

SHARED = Path(os.environ.get("INFERD_SHARED", ROOT.parent / "shared"))
CHECKER = SHARED / "tools" / "check_corpus.py"
PATTERNS = ["pte_*", "tflite_mobilenet_v2_uint8", "onnx_ultraface_rfb320"]

pytestmark = pytest.mark.skipif(not CHECKER.exists(), reason="the model corpus is not there")


def check(*arguments, count):
    environment = os.environ | {"INFERD": INFERD, "PYTHONDONTWRITEBYTECODE": "1"}
    result = subprocess.run(
        [sys.executable, CHECKER, *arguments], capture_output=True, text=True, env=environment, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("ok  ") >= count


def test_every_model_is_right_and_mostly_on_xnnpack():
    check("--mostly-on", "xnnpack", count=42)


def test_every_model_is_right_and_mostly_on_opencl():
    on_device = ("--set", "drivers.opencl.allow_cpu_device=true", "--set", "defaults.placement=ordered")
    check("--mostly-on", "opencl", *on_device, count=42)


@pytest.mark.parametrize(
    "setting", ['drivers=["reference"]', "optimization=none", "optimization=basic", "optimization=extended"]
)
def test_every_model_is_right_with(setting):
    check("--set", f"defaults.{setting}", count=42)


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

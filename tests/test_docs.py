"""The manual lists what the code has."""

import re

import pytest

from inferd.formats.onnx import operators as onnx
from inferd.formats.pte import aten
from inferd.formats.tflite import operators as tflite
from support.models import ROOT

ATEN = {re.split("::|[.]", name)[1] for name in aten.OPERATORS if not name.startswith("executorch_prim::")}


@pytest.mark.parametrize(
    ("heading", "names"),
    [("Operators outside a delegate", ATEN), ("Builtins", tflite.OPERATORS), ("Operators", onnx.OPERATORS)],
)
def test_the_lists_of_operators(heading, names):
    section = (ROOT / "docs" / "formats.md").read_text().split(f"### {heading}\n")[1].split("\n#")[0]
    assert set(re.findall(r"`(\w+)`", section)) - {"executorch_prim"} == set(names)

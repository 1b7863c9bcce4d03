"""The manual says what the code has."""

import re

import pytest

from inferd.graph import limits
from support.models import ROOT
from support.operator_page import page

DOCS = ROOT / "docs"


def test_the_page_of_operators_is_current():
    assert (DOCS / "operators.md").read_text() == page(), "run `make docs`"


def test_the_limits_are_stated():
    table = (DOCS / "formats.md").read_text().split("## Limits")[1]
    stated = [int(number.replace(",", "")) for number in re.findall(r"\| ([\d,]+)(?: GiB)? \|", table)]
    assert stated == [
        limits.MAX_FILE_BYTES >> 30,
        limits.MAX_ELEMENTS,
        limits.MAX_RANK,
        limits.MAX_NODES,
        limits.MAX_NESTING,
    ]


@pytest.mark.parametrize("path", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    targets = re.findall(r"\]\((?!http)([^)#]+)", path.read_text())
    assert [target for target in targets if not (path.parent / target).exists()] == []

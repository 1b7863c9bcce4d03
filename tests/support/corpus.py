"""The model corpus and its own checker, which are not part of this repository."""

import sys

import pytest

from support.daemon import INFERD
from support.models import SHARED
from support.packaging import call

CHECKER = SHARED / "tools" / "check_corpus.py"

needs_corpus = pytest.mark.skipif(not CHECKER.exists(), reason="the model corpus is not there")


def check(*arguments, count, command=INFERD):
    report = call(sys.executable, "-B", CHECKER, *arguments, environment={"INFERD": str(command)})
    assert report.count("ok  ") >= count

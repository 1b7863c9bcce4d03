"""Reads the frozen copies from release 0.1.0, and runs its examples."""

import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from support.daemon import INFERD
from support.packaging import call

FIRST = Path(__file__).with_name("first")
DIGITS = FIRST / "examples/models/digits.onnx"
SEVEN = (FIRST / "examples/seven.json").read_bytes()
#: The model `dense` multiplies by these, and then applies a ReLU.
WEIGHTS = np.float32([[1, 2, -3], [4, -5, 6]])


def table(name):
    return tomllib.loads((FIRST / name).read_text())


MANUAL = table("manual.toml")


@dataclass
class Shell:
    """Runs a command line in a folder, with today's `inferd` on the path, and gives what it prints."""

    folder: Path
    #: These keep an example to the test's own ports and folders.
    replacements: dict = field(default_factory=dict)
    environment: dict = field(default_factory=dict)

    def __call__(self, line):
        for old, new in self.replacements.items():
            line = line.replace(old, new)
        assert "localhost:8000" not in line
        variables = {"PATH": f"{Path(INFERD).parent}:{os.environ['PATH']}", "no_proxy": "*", **self.environment}
        return call("bash", "-c", line, cwd=self.folder, environment=variables)


def assert_keeps(old, new, place="reply"):
    """Asserts that `new` has all that `old` has. It may have more keys, and "*" in `old` stands for any value."""
    if isinstance(old, dict):
        assert old.keys() <= new.keys(), f"{place} lacks {old.keys() - new.keys()}"
        for key, value in old.items():
            assert_keeps(value, new[key], f"{place}.{key}")
    elif isinstance(old, list):
        assert len(old) == len(new), f"{place} is {new}, and was {old}"
        for index, pair in enumerate(zip(old, new, strict=True)):
            assert_keeps(*pair, f"{place}[{index}]")
    elif old != "*":
        assert new == old, f"{place} is {new!r}, and was {old!r}"

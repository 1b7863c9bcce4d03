"""Prints the estimates for a Cortex-A76. The folder is one into which `tests/support/arm.py` has installed."""

import argparse
from pathlib import Path

from arm.inner_loops import report_inner_loops
from arm.instructions import report_instructions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=["yolo11n", "mobilenet_v3"])
    arguments = parser.parse_args()
    report_inner_loops(arguments.folder / "site" / "inferd_xnnpack" / "lib")
    report_instructions(arguments.folder.resolve(), arguments.models)


main()

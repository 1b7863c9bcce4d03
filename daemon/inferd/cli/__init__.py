"""The `inferd` command."""

import os


def main() -> None:
    # Before NumPy loads: its BLAS would start a spinning thread for each core, and those are XNNPACK's to share out.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from inferd.cli.commands import commands

    commands(prog_name="inferd")

"""The `inferd` command."""

import os


def main() -> None:
    # This must come before NumPy loads, or its BLAS starts a spinning thread on each of the cores that XNNPACK uses.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from inferd.cli.commands import commands

    commands(prog_name="inferd")

"""Installs an example driver as a package of its own, and runs the common cases on it."""

import os
import re
import subprocess
import sys

from support.models import ROOT
from support.packaging import call


def install(source, folder):
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--target", folder)
    call(sys.executable, "-m", "pip", "install", *options, source)
    return folder


def environment_with(*folders):
    """Puts the folders in front of the module search path that the tests have."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))}


def conformance(*folders):
    """Gives the exit status, and the numbers of right and of wrong cases."""
    command = [sys.executable, "-m", "support.conformance", "example"]
    environment = environment_with(*folders)
    result = subprocess.run(command, cwd=ROOT / "tests", env=environment, capture_output=True, text=True, check=False)
    return result.returncode, *map(int, re.match(r"(\d+) right, (\d+) wrong", result.stdout).groups())

"""Builds the package as users do."""

import os
import shutil
import subprocess
import sys

from support.models import ROOT


def call(*command, environment=None, **options):
    variables = os.environ | (environment or {})
    result = subprocess.run(command, capture_output=True, text=True, check=False, env=variables, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_source(folder):
    """The files that the package is made of, and none that a build left."""
    for name in ("config", "daemon", "drivers", "systemd"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("lib", "__pycache__"))
    for name in (".gitignore", "Makefile", "README.md", "THIRD_PARTY.md", "hatch_build.py", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    return folder


def build_wheel(source, folder, machine, **environment):
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source]  # by way of the sdist
    call(*command, environment={"INFERD_MACHINE": machine, **environment})
    (wheel,) = folder.glob(f"inferd-*-py3-none-manylinux_2_28_{machine}.whl")
    return wheel


def debian_packages(folder, architecture, *names):
    """Unpacks them, with all that they need, into `folder/root`. It changes nothing else, and needs no root."""
    for name in ("lists/partial", "cache/archives/partial", "root"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "status").touch()
    settings = {
        **dict.fromkeys(("APT::Architecture", "APT::Architectures"), architecture),
        "Dir::State::lists": folder / "lists",
        "Dir::State::status": folder / "status",
        "Dir::Cache": folder / "cache",
        "Debug::NoLocking": "true",
        "APT::Install-Recommends": "false",
    }
    apt = ["apt-get", "--yes", *(f"--option={key}={value}" for key, value in settings.items())]
    call(*apt, "update")
    call(*apt, "install", "--download-only", *names)
    for package in (folder / "cache/archives").glob("*.deb"):
        call("dpkg", "--extract", package, folder / "root")
    return folder / "root"

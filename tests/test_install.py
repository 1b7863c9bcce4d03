"""The package, built and installed as users do it. These tests download its dependencies."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from support.daemon import serving
from support.models import ROOT


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository with the files that the package is made of, and none that a build left."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("daemon", "drivers"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("lib", "__pycache__"))
    for name in (".gitignore", "README.md", "THIRD_PARTY.md", "hatch_build.py", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "test"]):
        call(*git, *arguments)
    return folder


@pytest.mark.timeout(900)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_serves_a_model(source, tmp_path, origin):
    requirement = f"git+{source.as_uri()}"
    if origin == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path, source)  # by way of the source distribution
        (requirement,) = tmp_path.glob("inferd-*-py3-none-manylinux_2_28_*.whl")
        assert {"inferd_xnnpack/lib/LICENSE", "inferd/py.typed"} <= set(zipfile.ZipFile(requirement).namelist())
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    call(tmp_path / "venv/bin/pip", "install", "--no-compile", requirement)
    assert "torch" not in call(tmp_path / "venv/bin/pip", "list")

    models = shutil.copytree(ROOT / "examples" / "models", tmp_path / "models")
    with serving(models, tmp_path, command=tmp_path / "venv/bin/inferd") as daemon:
        assert daemon.infer("digits", (ROOT / "examples" / "seven.json").read_bytes()).json["outputs"][0]["data"] == [7]
        assert daemon.get("/v2/models/digits/plan").json["steps"][0]["driver"] == "xnnpack"


def test_a_local_wheel_with_another_hash_stops_the_build(source, tmp_path):
    (tmp_path / "other.whl").write_bytes(b"something else")
    result = subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source],
        env=os.environ | {"INFERD_EXECUTORCH_WHEEL": str(tmp_path / "other.whl")},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode
    assert "other.whl is not the cp311" in result.stdout + result.stderr

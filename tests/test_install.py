"""The package, built and installed as users do it. These tests download its dependencies."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import zipfile

import pytest

from support.daemon import serving
from support.models import ROOT
from support.packaging import build_wheel, call, copy_source

pytestmark = pytest.mark.timeout(900)

OWN_PYTHON = f"python3.{sys.version_info.minor}"
PYTHONS = [
    pytest.param(name, marks=() if name == OWN_PYTHON else pytest.mark.on_demand)
    for name in sorted({OWN_PYTHON, "python3.11", "python3.12", "python3.13"})
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = copy_source(tmp_path_factory.mktemp("source"))
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "test"]):
        call(*git, *arguments)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """The other tests run the optimised helper, which takes far longer to compile."""
    return build_wheel(source, tmp_path_factory.mktemp("wheel"), platform.machine(), CFLAGS="-Og")


def check_serving(folder):
    assert "torch" not in call(folder / "venv/bin/pip", "list")
    models = shutil.copytree(ROOT / "examples" / "models", folder / "models")
    with serving(models, folder, command=folder / "venv/bin/inferd") as daemon:
        assert daemon.infer("digits", (ROOT / "examples" / "seven.json").read_bytes()).data == [7]
        assert daemon.get("/v2/models/digits/plan").json["steps"][0]["driver"] == "xnnpack"
        assert b"<script>" in daemon.get("/").body
    call(folder / "venv/bin/inferd", "install-service", "--board=pi5", "--root", folder / "image")
    assert f"ExecStart={folder}/venv/bin/python" in (folder / "image/etc/systemd/system/inferd.service").read_text()


def megabytes(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def test_the_wheel_has_its_licences_and_its_units(wheel):
    wanted = {"inferd_xnnpack/lib/LICENSE", "inferd/py.typed", "inferd/shipped/systemd/inferd.socket"}
    wanted |= {f"inferd/tasks/vision/lib/{name}" for name in ("libresample.so", "declarations.py")}
    assert wanted <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.parametrize("python", PYTHONS)
def test_the_wheel_installs_with_no_compiler_in_200_megabytes(wheel, tmp_path, python):
    call(sys.executable if python == OWN_PYTHON else python, "-m", "venv", tmp_path / "venv")
    empty = megabytes(tmp_path / "venv")
    call(tmp_path / "venv/bin/pip", "install", "--only-binary=:all:", wheel, environment={"PATH": ""})
    print(f"{python}: {(size := megabytes(tmp_path / 'venv') - empty):.0f} MB")
    assert size <= 200
    check_serving(tmp_path)


@pytest.mark.on_demand
def test_a_git_url_installs(source, tmp_path):
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    call(tmp_path / "venv/bin/pip", "install", "--no-compile", f"git+{source.as_uri()}")
    check_serving(tmp_path)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"INFERD_EXECUTORCH_WHEEL": __file__}, "test_install.py is not the cp311"),
        ({"INFERD_MACHINE": "armv7l"}, "with glibc 2.28 or later, and this is linux on armv7l"),
    ],
)
def test_a_build_that_cannot_work_says_why(source, tmp_path, variables, message):
    command = [sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", tmp_path, source]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert result.returncode
    assert message in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("name", "value", "found"),
    [
        ("sys.platform", "darwin", "darwin on"),
        ("sys.maxsize", 2**31 - 1, "a 32-bit system"),
        ("platform.libc_ver", lambda: ("", ""), "a system with another C library"),
        ("platform.libc_ver", lambda: ("glibc", "2.9"), "a system with glibc 2.9"),
    ],
)
def test_an_unsupported_platform_is_named(monkeypatch, name, value, found):
    specification = importlib.util.spec_from_file_location("hatch_build", ROOT / "hatch_build.py")
    specification.loader.exec_module(hook := importlib.util.module_from_spec(specification))
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=f"and this is {found}"):  # noqa: PT012
        patch.setattr(name, value)
        hook.target_machine(is_editable=False)

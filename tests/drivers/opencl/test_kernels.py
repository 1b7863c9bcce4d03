"""Every kernel on other runtimes: Oclgrind, which finds overruns and races, and any that has half arithmetic."""

import shutil

import pytest

from inferd_opencl.kernels.library import PROGRAMS
from inferd_opencl.runtime.api import cl
from support.kernel_cases import check_all, kernels_used
from support.opencl import in_own_process, tampered

needs_oclgrind = pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")


def oclgrind_log(folder, precision, **options):
    """It exits with 0 whatever it finds."""
    code = f"from support.kernel_cases import check_all; print(check_all({precision!r}, **{options}))"
    flags = ["--data-races", "--uniform-writes", "--log", folder / "log"]
    assert "Oclgrind" in in_own_process(code, "oclgrind", *flags)
    return (folder / "log").read_text()


def test_the_cases_reach_every_kernel():
    assert kernels_used() == PROGRAMS.keys()


@needs_oclgrind
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_oclgrind_finds_nothing(tmp_path, precision):
    assert oclgrind_log(tmp_path, precision) == ""


@needs_oclgrind
def test_oclgrind_would_find_an_overrun(tmp_path):
    path = tampered(tmp_path / "kernels", "if (bias[slice + 1].x == 12345.0f) return;")
    assert "Invalid read" in oclgrind_log(tmp_path, "float32", kernel_path=path)


def test_half_storage():
    assert check_all("float16")


def test_half_arithmetic():
    devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    if not (names := [device.name.strip() for device in devices if "cl_khr_fp16" in device.extensions]):
        pytest.skip("no OpenCL device has half arithmetic")
    assert check_all("float16", device=names[0]) == names[0]

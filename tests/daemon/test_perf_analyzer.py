"""Triton's load generator, and with it Triton's C++ client. These tests download it."""

import csv
import ctypes.util
import platform
import sys

import pytest

from support.daemon import put, serving
from support.packaging import call
from support.vision import colour_classifier

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not ctypes.util.find_library("b64"), reason="it needs x86-64 and libb64-0d"
)


@pytest.fixture(scope="module")
def perf_analyzer(tmp_path_factory):
    """This release of the client has it in its wheel. It links to CUDA's runtime, and needs no GPU."""
    folder, packages = tmp_path_factory.mktemp("perf"), ("tritonclient==2.51.0", "nvidia-cuda-runtime-cu12")
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder, *packages)
    libraries = {"LD_LIBRARY_PATH": str(folder / "nvidia/cuda_runtime/lib")}
    return lambda *arguments: call(folder / "bin/perf_analyzer", *arguments, environment=libraries)


@pytest.mark.parametrize("memory", ["none", "system"])
def test_a_run_completes(perf_analyzer, models, tmp_path, memory):
    put(models / "m.onnx", colour_classifier())
    with serving(models, tmp_path, "server.shared_memory=true") as daemon:
        target = ("-u", f"127.0.0.1:{daemon.port}", "-m", "m", "--shape=x:1,3,8,8", f"--shared-memory={memory}")
        printed = perf_analyzer(*target, "--request-count=200", "-f", report := tmp_path / "report.csv")
        assert daemon.get("/v2/models/m/stats").json["model_stats"][0]["inference_stats"]["success"]["count"] == 200
    assert "error" not in printed.lower()
    (row,) = csv.DictReader(report.read_text().splitlines())
    assert float(row["Inferences/Second"]) > 0

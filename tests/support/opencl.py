"""For tests of the OpenCL driver."""

import os
import subprocess
import sys

from inferd.driver import DriverCache, Host, OptionsMap, PackedWeights
from inferd.registry import open_driver
from inferd_opencl.kernels.library import PACKAGED
from inferd_opencl.lowering.graph import lower_graph
from inferd_opencl.runtime.lowered_graph import LoweredGraph
from support.graphs import random_inputs, run
from support.models import ROOT, assert_close

_STORE = "    STORE_ROWS(value, result, row, slice, channels);"


class MemoryCache(DriverCache):
    def __init__(self):
        self.entries = {}

    def get(self, key):
        return self.entries.get(key)

    def put(self, key, content):
        self.entries[key] = content


def opencl(cache=None, **options):
    host = Host(cache=cache or DriverCache())
    return open_driver("opencl", OptionsMap({"opencl": {"allow_cpu_device": True, **options}}), host)


def kernels(graph):
    """The kernels that the graph launches, without the transfers."""
    lower_graph(graph, lowered := LoweredGraph([], PackedWeights()))
    return [launch.kernel for launch in lowered.launches if not launch.kernel.startswith(("take_", "give_"))]


def agrees(graph, driver=None, tolerance=1e-5):
    executable = (driver or opencl()).prepare(graph)
    for seed in range(2):
        inputs = random_inputs(graph, seed)
        assert_close(executable.run(inputs), run(graph, inputs), tolerance)


def tampered(folder, statement):
    """A kernel path in which every layer runs this statement on its `value`, just before the store."""
    source = (PACKAGED / "layer.cl").read_text()
    assert _STORE in source
    folder.mkdir(exist_ok=True)
    (folder / "layer.cl").write_text(source.replace(_STORE, f"    {statement}\n{_STORE}"))
    return str(folder)


def in_own_process(code, *prefix, **environment):
    """An OpenCL loader reads its settings once. Returns what the code prints."""
    paths = [str(ROOT / folder) for folder in ("tests", "daemon", "drivers")]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment
    result = subprocess.run([*prefix, sys.executable, "-c", code], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout

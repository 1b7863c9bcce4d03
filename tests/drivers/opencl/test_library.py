"""The kernel library, and the cache of what is compiled from it."""

import logging
import re

import numpy as np
import pytest

from inferd.driver import DriverError
from inferd.graph import ops
from inferd_opencl.kernels.library import PACKAGED, PROGRAMS, KernelLibrary
from inferd_opencl.runtime.device import open_device
from support.graphs import build, constant, random_inputs, real, run
from support.opencl import MemoryCache, opencl, tampered

LAYER = build(lambda builder, x: builder.add(ops.FullyConnected(), x, constant(3, 5)), real(4, 5))
INPUTS = random_inputs(LAYER)


def excess(driver):
    """Of the driver's answer over the right one."""
    difference = driver.prepare(LAYER).run(INPUTS)[0] - run(LAYER, INPUTS)[0]
    assert np.ptp(difference) < 1e-5
    return round(difference.mean().item(), 4)


@pytest.fixture
def builds(caplog):
    """Gives the programs that were built since it was last called, and has the process forget them."""

    def since_last_time():
        open_device("", True).programs.clear()
        built = [message.split()[-1] for message in caplog.messages if message.startswith("building")]
        caplog.clear()
        return built

    caplog.set_level(logging.DEBUG, "inferd.opencl")
    since_last_time()
    return since_last_time


def test_the_table_names_every_kernel_of_the_package():
    files = {path.stem: path.read_text() for path in PACKAGED.glob("*.cl")}
    assert {name: program for program in files for name in re.findall(r"kernel void (\w+)", files[program])} == PROGRAMS


def test_what_is_unknown_is_named(tmp_path):
    with pytest.raises(DriverError, match="unknown kernel 'conv'"):
        KernelLibrary().program_of("conv")
    with pytest.raises(DriverError, match=f"unknown program 'conv': there is no conv.cl in {tmp_path} or the package"):
        KernelLibrary(tmp_path).source("conv")
    with pytest.raises(DriverError, match=r"cannot read the kernels in .*/none: No such file"):
        KernelLibrary(tmp_path / "none")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'#include "convolution.cl"', "convolution.cl includes itself"),
        (b'#include "missing.cl"', "unknown program 'missing'"),
        ("// é".encode("utf-16"), "convolution.cl is not UTF-8 text"),
        (b"kernel void other() {}", "has no kernel 'convolve'"),
        (b"kernel void convolve(int a) {}", r"the kernel convolve takes 1 arguments, not \d+"),
        (b'#include "layer.cl"\n\nnonsense', r"does not build: .*convolution.cl:3"),
    ],
)
def test_a_bad_program_gets_a_clear_error(tmp_path, content, message):
    (tmp_path / "convolution.cl").write_bytes(content)
    with pytest.raises(DriverError, match=message):
        opencl(kernel_path=str(tmp_path)).prepare(LAYER)


def test_the_kernel_path_overrides_the_package_however_its_file_was_saved(tmp_path):
    path = tampered(tmp_path, "value += 1.0f;")
    (file := tmp_path / "layer.cl").write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert (excess(opencl()), excess(opencl(kernel_path=path))) == (0, 1)
    assert opencl().build != opencl(kernel_path=path).build


def test_the_kernel_path_can_supply_a_binary(tmp_path, builds):
    excess(opencl(cache := MemoryCache(), kernel_path=tampered(tmp_path / "source", "value += 1.0f;")))
    (binary,) = (content for key, content in cache.entries.items() if "kernel void convolve" in key)
    (file := tmp_path / "convolution.POINTWISE.bin").write_bytes(binary)
    builds()
    assert (excess(opencl(kernel_path=str(tmp_path))), builds()) == (1, ["transfer"])
    file.write_bytes(b"not a program")
    with pytest.raises(DriverError, match=r"convolution.POINTWISE.bin in kernel_path cannot be loaded"):
        excess(opencl(kernel_path=str(tmp_path)))


def test_a_program_is_built_again_only_for_another_source_option_or_device(tmp_path, builds, monkeypatch):
    both, cache = ["transfer", "convolution.POINTWISE"], MemoryCache()
    assert [(excess(opencl(cache)), builds()) for _ in range(2)] == [(0, both), (0, [])]
    assert (excess(opencl(cache, kernel_path=tampered(tmp_path, "value += 1.0f;"))), builds()) == (1, both[1:])
    opencl(cache, precision="float16").prepare(LAYER)
    assert len(builds()) == 2
    monkeypatch.setattr(open_device("", True), "identity", "a newer driver")
    assert (excess(opencl(cache)), builds()) == (0, both)


def test_a_binary_that_the_device_rejects_is_built_again(builds):
    excess(opencl(cache := MemoryCache()))
    cache.entries = dict.fromkeys(cache.entries, b"of another driver")
    assert (len(builds()), excess(opencl(cache)), len(builds())) == (2, 0, 2)

"""Runs one executable of the XNNPACK driver on changing sizes. Nothing stands behind it to take over a run."""

import numpy as np

from inferd.driver import Host
from inferd_xnnpack.driver import XnnpackDriver, XnnpackOptions
from support.graphs import build, executor_of
from support.models import assert_close


def driver_with(threads=1):
    return XnnpackDriver(XnnpackOptions(), Host(threads, threads))


def resizable(graph, threads=1, driver=None):
    program = (driver or driver_with(threads)).prepare_resizable(graph, {})
    assert program, "the driver cannot prepare it for every size"
    return program


def reference_of(graph):
    executor = executor_of(graph, drivers=("reference",))
    return lambda inputs: executor.run("forward", inputs)


def graph_of(op, *operands, encoding=None):
    """Its inputs are the operands that are not constant."""
    inputs = dict.fromkeys(x for x in operands if not x.is_constant)
    return build(lambda builder, *_: builder.add(op, *operands, encoding=encoding), *inputs)


def values_for(x, shape, random):
    """Integers cover their whole type."""
    if x.dtype.is_integer:
        whole = np.uint64 if x.dtype.limits[1] >= 2**63 else np.int64
        return np.asarray(random.integers(*x.dtype.limits, shape, whole, endpoint=True)).astype(x.dtype.numpy)
    values = np.asarray(random.normal(size=shape))
    return values.astype(x.dtype.numpy) if x.dtype.is_float else np.asarray(values > 0)


def requests_for(graph, series):
    """Each entry of the series has the free sizes of all inputs, in their order. They begin again if they run out."""
    random = np.random.default_rng(5)
    for sizes in series:
        free = iter(np.resize(sizes, 64).tolist())
        shapes = [[next(free) if size is None else size for size in x.shape] for x in graph.inputs]
        yield [values_for(x, shape, random) for x, shape in zip(graph.inputs, shapes, strict=True)]


def assert_agree(graph, got, want, tolerance):
    """With a tolerance, a quantised result may be one step off. With none, results must be equal."""
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]
    for y, ours, theirs in zip(graph.outputs, got, want, strict=True):
        if tolerance and y.quantization:
            assert np.abs(ours.astype(int) - theirs).max(initial=0) <= 1
        elif y.dtype.is_float:
            assert_close([ours], [theirs], tolerance)
        else:
            np.testing.assert_array_equal(ours, theirs)


def check_requests(graph, requests, tolerance=0, threads=1):
    """Returns the executable."""
    program, reference = resizable(graph, threads), reference_of(graph)
    for inputs in requests:
        assert_agree(graph, program.run(inputs), reference(inputs), tolerance)
    return program


def check_sizes(graph, series, tolerance=0, threads=1):
    return check_requests(graph, requests_for(graph, series), tolerance, threads)


def kernels_of(program):
    """Those that compute nodes."""
    return [stage.kernel for stage in program.stages if stage.nodes]

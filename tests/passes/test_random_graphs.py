"""Random graphs give one answer at every optimisation level and on every driver. `make fuzz` tries many more."""

import os
from contextlib import suppress

import numpy as np
import pytest

from inferd.graph import OperandError
from inferd.graph.enums import OptimizationLevel
from inferd.graph.validation import validate
from inferd.passes.pipeline import optimize
from inferd.registry import evaluate
from support.driver_cases import DRIVERS
from support.graphs import executor_of, stored_executor_of
from support.random_graphs import HalfMaker, Maker, QdqMaker, SizesMaker

GRAPHS = 5 * int(os.environ.get("INFERD_MUTATIONS", "40"))
#: The length of a series of requests.
SIZES = 8
MAX_DRAWS = 20


def requests_of(maker, graph):
    """Draws requests of changing sizes, and returns those that the graph takes, with the reference driver's answers."""
    plain, requests = None, []
    for index in range(SIZES if any(not x.is_fixed for x in graph.inputs) else 2):
        sizes = [maker.pick(maker.other_sizes) for _ in maker.sizes] if index else maker.sizes
        # A size that one input fixes is mostly the only one that the other may have.
        sizes = [
            own if index % 2 and any(x.shape[axis] for x in graph.inputs) else size
            for axis, (own, size) in enumerate(zip(maker.sizes, sizes, strict=True))
        ]
        shapes = ([own or size for own, size in zip(x.shape, sizes, strict=True)] for x in graph.inputs)
        inputs = [maker.constant(*shape).value for shape in shapes]
        with suppress(OperandError):  # not every size fits
            plain = plain or executor_of(graph, drivers=("reference",))
            requests.append((inputs, [*map(np.array, plain.run("forward", inputs))]))
    return requests


def draw_case(kind, seed):
    """Returns a graph and its requests. The first two, which every driver gets, include one with numbers to compare.

    About one random graph in seven rejects all its requests. The seed then draws another.
    """
    for attempt in range(MAX_DRAWS):
        maker = kind(seed + attempt * 2**32)
        graph = maker.graph()
        requests = requests_of(maker, graph)
        if any(np.isfinite(output).any() for _, answer in requests[:2] for output in answer):
            return graph, requests
    pytest.fail(f"none of {MAX_DRAWS} graphs answers a request")


def structure_of(graph):
    """Returns a value that is equal for two graphs only if they have the same nodes, edges and constants."""
    numbers = {}

    def describe(x):
        identity = x.value.tobytes() if x.is_constant else numbers.setdefault(x, len(numbers))
        return identity, x.encoding, x.shape, x.known

    inputs = [*map(describe, graph.inputs)]
    nodes = [(node.op, [*map(describe, node.tensors)], [*map(structure_of, node.bodies)]) for node in graph.nodes]
    return inputs, nodes, [*map(describe, graph.outputs)]


def check_answer(executor, inputs, want, tolerance, message):
    got = executor.run("forward", inputs)
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in want]
    for ours, theirs in zip(got, want, strict=True):
        # Reducing an empty axis can lead to NaN, which XNNPACK does not carry through everything.
        at = ~np.isnan(theirs) if any(not x.size for x in inputs) else ...
        np.testing.assert_allclose(ours[at], theirs[at], tolerance, tolerance, err_msg=message)


@pytest.mark.parametrize(
    ("kind", "seed"),
    [(Maker, seed) for seed in range(GRAPHS)]
    + [(kind, seed) for kind in (HalfMaker, QdqMaker, SizesMaker) for seed in range(GRAPHS // 4)],
)
def test_answers_agree(kind, seed):
    original, requests = draw_case(kind, seed)
    tested = []
    for level in OptimizationLevel:
        graph = optimize(original, level, evaluate)
        validate(graph)
        for old, new in zip(original.outputs, graph.outputs, strict=True):
            assert all(size in (None, kept) for size, kept in zip(old.shape, new.shape, strict=True))
        structure = structure_of(graph)
        if structure in tested:  # this level has changed nothing
            continue
        tested.append(structure)
        for driver in DRIVERS:
            executor = stored_executor_of(graph, drivers=(driver, "reference"))
            # OpenCL builds its kernels again for each shape, which is slow.
            for inputs, want in requests if driver == "xnnpack" else requests[:2]:
                check_answer(executor, inputs, want, kind.tolerance, f"{level} on {driver}: {original.nodes}")


@pytest.mark.parametrize("kind", [Maker, SizesMaker])
def test_most_new_shapes_need_no_new_preparation(kind):
    are_prepared = []
    for seed in range(40):
        maker = kind(seed)
        original = maker.graph()
        by_shapes = {tuple(x.shape for x in inputs): inputs for inputs, _ in requests_of(maker, original)}
        if len(by_shapes) < 2:
            continue
        executor = executor_of(optimize(original, OptimizationLevel.ALL, evaluate))
        first, *others = by_shapes.values()
        executor.run("forward", first)
        for inputs in others:
            before = executor.preparations
            executor.run("forward", inputs)
            are_prepared.append(executor.preparations == before)
    assert len(are_prepared) > 50
    assert np.mean(are_prepared) > 0.9

"""Random graphs give one answer at every optimisation level and on every driver. `make fuzz` tries many more."""

import os
from contextlib import suppress

import numpy as np
import pytest

from inferd.graph import OperandError
from inferd.graph.enums import OptimizationLevel
from inferd.graph.validation import validate
from inferd.passes import optimize
from inferd.registry import evaluate
from support.driver_cases import DRIVERS
from support.graphs import executor_of, stored_executor_of
from support.random_graphs import HalfMaker, Maker, QdqMaker, SizesMaker

GRAPHS = 5 * int(os.environ.get("INFERD_MUTATIONS", "40"))


@pytest.mark.parametrize(
    ("kind", "seed"),
    [(Maker, seed) for seed in range(GRAPHS)]
    + [(kind, seed) for kind in (HalfMaker, QdqMaker, SizesMaker) for seed in range(GRAPHS // 4)],
)
def test_answers_agree(kind, seed):
    maker = kind(seed)
    original, plain = maker.graph(), None
    requests = []
    for sizes in (maker.sizes, [maker.pick(maker.other_sizes) for _ in maker.sizes]):
        shapes = ([own or size for own, size in zip(x.shape, sizes, strict=True)] for x in original.inputs)
        inputs = [maker.constant(*shape).value for shape in shapes]
        with suppress(OperandError):  # not every size fits
            plain = plain or executor_of(original, drivers=("reference",))
            requests.append((inputs, [*map(np.array, plain.run("forward", inputs))]))
    for level in OptimizationLevel if requests else ():
        graph = optimize(original, level, evaluate)
        validate(graph)
        for old, new in zip(original.outputs, graph.outputs, strict=True):
            assert all(size in (None, kept) for size, kept in zip(old.shape, new.shape, strict=True))
        for driver in DRIVERS:
            executor = stored_executor_of(graph, drivers=(driver, "reference"))
            for inputs, want in requests:
                got = executor.run("forward", inputs)
                assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in want]
                message = f"{level} on {driver}: {original.nodes}"
                for ours, theirs in zip(got, want, strict=True):
                    # Reducing an empty axis can lead to NaN, which XNNPACK does not carry through everything.
                    at = ~np.isnan(theirs) if any(not x.size for x in inputs) else ...
                    np.testing.assert_allclose(ours[at], theirs[at], kind.tolerance, kind.tolerance, err_msg=message)

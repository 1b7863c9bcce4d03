"""Where the time of one run goes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from inferd.driver import Driver, Timing
from inferd.graph import Array, Graph
from inferd.graph.shapes import Shape
from inferd.runtime.executor import Executor

_RUNS = 15


class OperationTime(msgspec.Struct, frozen=True):
    driver: str
    #: Several if they are computed as one.
    operations: list[str]
    #: Of the last one's first result.
    shape: Shape
    #: Empty unless the driver has several.
    method: str
    #: More than one within a loop. The rest is for all of them.
    calls: int
    macs: int
    seconds: float


def profile(executor: Executor, method: str, inputs: Sequence[Array]) -> list[OperationTime]:
    """In the order of their first call. Each driver times its steps on the values that reach them."""
    timed: dict[Graph, tuple[str, list[Timing]]] = {}
    calls = Counter[Graph]()

    def observe(name: str, driver: Driver[Any], graph: Graph, operands: Sequence[Array]) -> None:
        calls[graph] += 1
        if graph not in timed:
            timed[graph] = name, driver.profile(graph, operands, _RUNS)

    executor.observed(observe).run(method, inputs)
    return [
        OperationTime(
            driver,
            [str(node.op.label) for node in nodes],
            nodes[-1].outputs[0].shape,
            str(how),
            calls[graph],
            calls[graph] * sum(node.multiply_adds for node in nodes),
            calls[graph] * seconds,
        )
        for graph, (driver, timings) in timed.items()
        for nodes, seconds, how in timings
    ]

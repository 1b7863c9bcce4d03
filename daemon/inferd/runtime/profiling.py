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
    """One row of a profile: an operation, or several that a driver has fused."""

    driver: str
    operations: list[str]
    #: The shape of the last operation's first result.
    shape: Shape
    #: The algorithm that the driver chose, if it has several.
    method: str
    #: A loop calls an operation more than once. `macs` and `seconds` are the sums over all calls.
    calls: int
    macs: int
    seconds: float


def profile(executor: Executor, method: str, inputs: Sequence[Array]) -> list[OperationTime]:
    """Lists the operations in the order of their first call. Each is timed on the values that reach it."""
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

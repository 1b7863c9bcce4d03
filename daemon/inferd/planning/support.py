"""Asks each driver about the slice for its feature level."""

from typing import Any

from inferd.driver import Driver, DriverError
from inferd.graph import Graph, Node
from inferd.planning.shapes import depends_on_data
from inferd.planning.slices import Slicer


def ask(driver: Driver[Any], graph: Graph, slicer: Slicer, arithmetic: set[Node]) -> list[str | None]:
    """For each node of the whole graph, None if the driver takes it, or else why not."""
    level = min(driver.feature_level, driver.options.feature_level)
    refusals: list[str | None] = []
    for need in slicer.needs:
        if need.level > level:
            refusals.append(f"{need.feature} needs feature level {need.level}, and it is at level {level}")
        else:  # The driver's answer replaces this if the slice is valid.
            refusals.append(f"the slice for feature level {level} is invalid")
    if (part := slicer.slice(level)) is None:
        return refusals
    for origin, answer in zip(part.origins, _answers(driver, part.graph), strict=True):
        refusals[origin] = answer
        if not driver.handles_data_dependent_shapes and depends_on_data(graph.nodes[origin], graph, arithmetic):
            refusals[origin] = answer or "it takes no shapes that depend on data"
    return refusals


def _answers(driver: Driver[Any], graph: Graph) -> list[str | None]:
    """A driver that fails to answer supports nothing."""
    try:
        answers = list(driver.refusals(graph))
        if len(answers) != len(graph.nodes):
            raise DriverError(f"it gave {len(answers)} answers for {len(graph.nodes)} operations")
    except DriverError as error:
        return [str(error)] * len(graph.nodes)
    return answers

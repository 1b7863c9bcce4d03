"""Plans every method of a model on a list of drivers."""

from collections.abc import Mapping
from typing import Any

from inferd.config import ModelSettings
from inferd.driver import Driver
from inferd.graph import Graph, Node
from inferd.graph.errors import ModelError
from inferd.graph.model import Model
from inferd.planning.partition import Refusals, partition
from inferd.planning.plan import CompiledModel, Description
from inferd.planning.slices import Slicer
from inferd.planning.support import ask


def plan_model(
    model: Model, drivers: Mapping[str, Driver[Any]], passed_over: Mapping[str, str], settings: ModelSettings
) -> CompiledModel:
    """`drivers` are in the order of preference; `passed_over` says why each other listed one is not among them."""

    def ask_all(graph: Graph, arithmetic: set[Node]) -> Refusals:
        slicer = Slicer(graph, settings.strict_slices)
        return {name: ask(driver, graph, slicer, arithmetic) for name, driver in drivers.items()}

    try:
        plans = {
            name: partition(method.graph, ask_all, merge_islands=settings.placement == "auto")
            for name, method in model.methods.items()
        }
    except ModelError as error:
        raise ModelError("; ".join([str(error), *(f"{name}: {why}" for name, why in passed_over.items())])) from None
    signatures = {name: method.signature for name, method in model.methods.items()}
    return CompiledModel(Description(model.platform, signatures, dict(passed_over)), plans, model.initial_state)

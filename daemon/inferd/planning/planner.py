"""Plans every method of a model on a list of drivers."""

from collections.abc import Mapping
from typing import Any

from inferd.config import ModelSettings
from inferd.driver import CpuOptions, Driver
from inferd.graph import Graph, Node
from inferd.graph.errors import ModelError
from inferd.graph.model import Model
from inferd.planning.partition import Refusals, partition
from inferd.planning.plan import CompiledModel, CpuLimits, Description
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
    limits = _cpu_limits(drivers, {name for plan in plans.values() for name in plan.drivers})
    return CompiledModel(Description(model.platform, signatures, dict(passed_over), limits), plans, model.initial_state)


def _cpu_limits(drivers: Mapping[str, Driver[Any]], used: set[str]) -> CpuLimits:
    """A model's steps run in one process, so the first driver that has such options sets them for all."""
    for name, driver in drivers.items():
        if isinstance(options := driver.options, CpuOptions):
            threads = None if options.threads == "auto" else options.threads
            return CpuLimits(threads if name in used else 1, options.cpus)
    return CpuLimits()

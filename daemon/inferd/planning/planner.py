"""Plans every method of a model on a list of drivers."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from inferd.config import ModelSettings
from inferd.driver import CpuOptions, Driver
from inferd.graph import Graph, Node
from inferd.graph.enums import OptimizationLevel
from inferd.graph.levels import required_level
from inferd.graph.model import Model
from inferd.passes.decomposition import DECOMPOSED_LEVEL, decompose
from inferd.passes.pipeline import optimize, run_pass
from inferd.planning.batching import prove_batching
from inferd.planning.partition import NoDriverError, Refusals, partition
from inferd.planning.plan import CompiledModel, CpuLimits, Description
from inferd.planning.slices import Slicer
from inferd.planning.support import ask
from inferd.registry import evaluate

#: Plans of one model must have the same nodes, since `off_devices` refers to them.
_SPELLED_OUT: WeakKeyDictionary[Graph, Graph] = WeakKeyDictionary()


def plan_model(
    model: Model,
    drivers: Mapping[str, Driver[Any]],
    passed_over: Mapping[str, str],
    settings: ModelSettings,
    off_devices: Mapping[Node, str] = MappingProxyType({}),
) -> CompiledModel:
    """`drivers` are in the order of preference; `passed_over` says why each other listed one is not among them.

    `off_devices` are nodes that no device may take, each with the reason. They come from an earlier plan of the model.
    """
    levels = (min(driver.feature_level, driver.options.feature_level) for driver in drivers.values())
    needs_decomposing = any(level <= DECOMPOSED_LEVEL for level in levels)
    graphs = {name: method.graph for name, method in model.methods.items()}
    if needs_decomposing:
        graphs = {name: _decomposed(graph) for name, graph in graphs.items()}

    def ask_all(graph: Graph, arithmetic: set[Node]) -> Refusals:
        slicer = Slicer(graph, settings.strict_slices)
        answers = {name: ask(driver, graph, slicer, arithmetic) for name, driver in drivers.items()}
        for name, driver in drivers.items():
            if driver.uses_device:
                own = zip(graph.nodes, answers[name], strict=True)
                answers[name] = [refusal or off_devices.get(node) for node, refusal in own]
        return answers

    try:
        plans = {
            name: partition(graph, ask_all, merge_islands=settings.placement == "auto")
            for name, graph in graphs.items()
        }
    except NoDriverError as error:
        reasons = [str(error), *(f"{name}: {why}" for name, why in passed_over.items())]
        raise NoDriverError("; ".join(reasons)) from None
    signatures = {name: method.signature for name, method in model.methods.items()}
    used = {name for plan in plans.values() for name in plan.drivers}
    needs_device = any(drivers[name].uses_device for name in used)
    # The device's process is granted no cores, so the steps that it leaves to the CPU get one thread.
    limits = _cpu_limits(drivers, set() if needs_device else used)
    steps = (step for plan in plans.values() for step in plan.all_steps())
    description = Description(
        model.platform,
        signatures,
        dict(passed_over),
        limits,
        drivers=tuple(filter(used.__contains__, drivers)),
        needs_device=needs_device,
        is_statically_quantized=model.is_statically_quantized,
        batching={name: prove_batching(method) for name, method in model.methods.items()},
    )
    if not needs_device and any(step.driver and drivers[step.driver].can_tune(step.graph) for step in steps):
        description = replace(description, tuning="due")
    return CompiledModel(description, plans, model.initial_state)


def _decomposed(graph: Graph) -> Graph:
    """Gives the graph with its newest operations decomposed, for drivers of a lower feature level."""
    if all(required_level(node).level <= DECOMPOSED_LEVEL for node in graph.nodes):
        return graph
    if graph not in _SPELLED_OUT:
        _SPELLED_OUT[graph] = optimize(run_pass(decompose, graph, evaluate), OptimizationLevel.BASIC, evaluate)
    return _SPELLED_OUT[graph]


def _cpu_limits(drivers: Mapping[str, Driver[Any]], used: set[str]) -> CpuLimits:
    """A model's steps run in one process, so the first driver that has such options sets them for all."""
    for name, driver in drivers.items():
        if isinstance(options := driver.options, CpuOptions):
            threads = None if options.threads == "auto" else options.threads
            return CpuLimits(threads if name in used else 1, options.cpus)
    return CpuLimits()

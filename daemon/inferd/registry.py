"""Finds drivers through their entry points. The daemon imports none by name."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import msgspec

from inferd.driver import Driver, DriverError, Host, OptionsMap
from inferd.graph import Array, Graph, Node

#: This driver runs every operation, so it also folds constants, whatever drivers a model lists.
REFERENCE = "reference"


@cache
def installed_drivers() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group="inferd.drivers")}


def driver_type(driver: str) -> type[Driver[Any]]:
    if driver not in installed_drivers():
        raise DriverError("it is not installed")
    try:
        loaded: type[Driver[Any]] = installed_drivers()[driver].load()
    except Exception as error:  # This is another party's code, and a broken driver must not stop the others.
        raise DriverError(f"it cannot be imported: {error!r}") from error
    return loaded


def open_driver(driver: str, options: OptionsMap, host: Host | None = None) -> Driver[Any]:
    """Makes a new instance of a driver, which sees only its own part of the options."""
    kind = driver_type(driver)
    return kind(msgspec.convert(dict(options.get(driver)), kind.options_type), host or Host())


def evaluate(node: Node) -> list[Array]:
    """Compute a node whose operands are constant."""
    return run_on_reference(Graph((), (node,), node.outputs), ())


def run_on_reference(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    return list(reference_driver().prepare(graph).run(inputs))


@cache
def reference_driver() -> Driver[Any]:
    return open_driver(REFERENCE, OptionsMap())

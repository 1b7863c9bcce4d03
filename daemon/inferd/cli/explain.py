"""`inferd explain`."""

from collections import defaultdict

import click
import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from inferd.cli.offline import OfflineModel
from inferd.graph.model import Port
from inferd.graph.shapes import format_shape
from inferd.machine.memory import format_size
from inferd.planning.plan import StepReport


def explain(model: OfflineModel, as_json: bool) -> None:
    description, steps = model.executor.description, model.executor.report(model.method)
    if as_json:
        view = {"name": model.name, **description.plan_view(model.method, steps, model.verdict)}
        click.echo(msgspec.json.format(msgspec.json.encode(view)))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    others = [name for name in description.methods if name != model.method]
    console.print(f"{model.name}: {description.platform}, method {model.method}", style="bold")
    if others:
        console.print(f"other methods: {', '.join(others)}")
    for role, ports in (("input", model.signature.inputs), ("output", model.signature.outputs)):
        for port in ports:
            console.print(f"{role:6} {port.name}: {_described(port)}")
    weights, activations, on_device = map(format_size, msgspec.structs.astuple(description.footprint))
    console.print(f"memory: {weights} of packed weights, and about {activations} of activations in each worker")
    if description.needs_device:
        console.print(f"memory on the device: {on_device}")
    if verdict := model.verdict:
        console.print(str(verdict))
        for candidate, seconds in verdict.seconds.items():
            console.print(f"  {candidate}: {seconds * 1e3:.3g} ms")
    for driver, why in description.passed_over.items():
        console.print(f"without {driver}: {why}")
    console.print(_table(steps))


def _described(port: Port) -> str:
    text = f"{port.dtype}{format_shape(port.shape)}"
    if port.max_shape:
        text += f" up to {format_shape(port.max_shape)}"
    if port.mean or port.std:
        mean, std = (" ".join(f"{value:g}" for value in values) for values in (port.mean, port.std))
        text += f", normalised by mean {mean} and std {std}"
    if port.labels:
        text += f", {len(port.labels)} labels from {port.labels[0]!r} to {port.labels[-1]!r}"
    return text


def _table(steps: list[StepReport]) -> Table:
    table = Table("step", "driver", "multiply-adds", "operations", "why", box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[2].justify = "right"
    for number, step in enumerate(steps, 1):
        by_reason = defaultdict(list)
        for placement in step.placements:
            by_reason[placement.reason].append(f"{placement.count} {placement.operation}")
        lead = [" ".join([str(number), *step.within]), step.driver, f"{step.macs:,}"]
        for reason, operations in by_reason.items():
            table.add_row(*lead, ", ".join(operations), reason)
            lead = [""] * len(lead)
    return table

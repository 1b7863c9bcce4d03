"""`inferd explain`."""

from collections import defaultdict
from collections.abc import Sequence

import click
import msgspec
import numpy as np
from numpy.typing import ArrayLike
from rich import box
from rich.console import Console
from rich.table import Table

from inferd.cli.inputs import given_or_invented
from inferd.compiler.model_file import ModelFile, OfflineModel
from inferd.graph.model import Port
from inferd.graph.shapes import format_shape
from inferd.machine.memory import format_size
from inferd.planning.plan import StepReport
from inferd.runtime.profiling import OperationTime, profile
from inferd.runtime.trials import Shapes

_MAX_NUMBERS_SHOWN = 8


def explain(file: ModelFile, method: str | None, arguments: Sequence[str], with_profile: bool, as_json: bool) -> None:
    inputs = None
    shapes = {}
    if arguments or with_profile:
        untuned = file.load(method)
        inputs = given_or_invented(untuned.executor, untuned.method, arguments)
        shapes[untuned.method] = [value.shape for value in inputs]
        del untuned
    model = file.load(method, shapes)
    times = profile(model.executor, model.method, inputs) if with_profile and inputs is not None else None
    steps = model.executor.report(model.method, shapes.get(model.method))
    if as_json:
        plan = model.executor.description.plan_view(model.method, steps, model.verdict, model.executor.half_precision)
        view = {"name": model.name, **plan}
        if times is not None:
            view["profile"] = times
        click.echo(msgspec.json.format(msgspec.json.encode(view)))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    _print_summary(console, model, steps, shapes.get(model.method) or model.executor.warm_shapes.get(model.method))
    _print_ports(console, model)
    console.print(_table(steps))
    if times:
        console.print(_profile_table(times))


def _print_summary(console: Console, model: OfflineModel, steps: Sequence[StepReport], shapes: Shapes | None) -> None:
    description = model.executor.description
    others = [name for name in description.public_methods if name != model.method]
    console.print(f"{model.name}: {description.platform}, method {model.method}", style="bold")
    if others:
        console.print(f"other methods: {', '.join(others)}")
    total = sum(step.macs for step in steps)
    console.print(f"plan: {_counts(steps)}, with {total:,} multiply-adds")
    for driver in dict.fromkeys(step.driver for step in steps):
        own = [step for step in steps if step.driver == driver]
        share = f", with {sum(step.macs for step in own) / total:.1%} of the multiply-adds" if total else ""
        console.print(f"  {driver}: {_counts(own)}{share}")
    if shapes and any(None in port.shape for port in model.signature.inputs):
        console.print(f"counted for inputs of {', '.join(dict.fromkeys(map(format_shape, shapes)))}")
    weights, activations, on_device = map(format_size, msgspec.structs.astuple(description.footprint))
    console.print(f"memory: {weights} of packed weights, and about {activations} of activations in each worker")
    if description.needs_device:
        console.print(f"memory on the device: {on_device}")
    if verdict := model.verdict:
        console.print(str(verdict))
        for candidate, seconds in verdict.seconds.items():
            console.print(f"  {candidate}: {seconds * 1e3:.3g} ms")
    if half := model.executor.half_precision:
        console.print(str(half))
    for driver, why in description.passed_over.items():
        console.print(f"without {driver}: {why}")


def _counts(steps: Sequence[StepReport]) -> str:
    operations = sum(step.operations for step in steps)
    return f"{_counted(operations, 'operation')} in {_counted(len(steps), 'step')}"


def _counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _print_ports(console: Console, model: OfflineModel) -> None:
    console.print()
    for role, ports in (("input", model.signature.inputs), ("output", model.signature.outputs)):
        for port in ports:
            console.print(f"{role:6} {port.name}: {_described(port)}")
    if vision := model.signature.vision.decoder or model.signature.vision.problem:
        console.print(f"decoder: {vision}")


def _described(port: Port) -> str:
    dims = ((name or "?") if dim is None else str(dim) for dim, name in zip(port.shape, port.dim_names, strict=True))
    text = f"{port.dtype}[{', '.join(dims)}]"
    if port.max_shape:
        text += f" up to {format_shape(port.max_shape)}"
    if quantization := port.quantization:
        scale = np.asarray(quantization.scale, np.float32)
        text += f", scale {_numbers(scale)} and zero point {_numbers(quantization.zero_point)}"
        text += "" if quantization.axis is None else f" along axis {quantization.axis}"
    if port.mean or port.std:
        mean, std = (" ".join(f"{value:g}" for value in values) for values in (port.mean, port.std))
        text += f", normalised by mean {mean} and std {std}"
    if port.labels:
        text += f", {len(port.labels)} labels from {port.labels[0]!r} to {port.labels[-1]!r}"
    if port.calibration:
        text += ", with calibrated scores"
    if port.score_threshold is not None:
        text += f", with a threshold of {port.score_threshold:g}"
    return text


def _numbers(values: ArrayLike) -> str:
    """Shows each number with all the digits that its type has. A long list is cut short."""
    numbers = np.ravel(values)
    shown = " ".join(map(str, numbers[:_MAX_NUMBERS_SHOWN]))
    return f"{shown} ..." if len(numbers) > _MAX_NUMBERS_SHOWN else shown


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


def _profile_table(times: Sequence[OperationTime]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_footer=True)
    total = sum(each.seconds for each in times)
    for title in ("driver", "operation", "result"):
        table.add_column(title, no_wrap=title != "operation")
    for title, footer in (("ms", f"{total * 1e3:.3f}"), ("share", ""), ("GMAC/s", "")):
        table.add_column(title, footer, justify="right", no_wrap=True)
    for each in times:
        operations = ", ".join(each.operations)
        if each.method:
            operations += f" ({each.method})"
        if each.calls > 1:
            operations += f" ({each.calls} calls)"
        what = [each.driver, operations, format_shape(each.shape)]
        rate = f"{each.macs / each.seconds / 1e9:.1f}" if each.macs and each.seconds else ""
        table.add_row(*what, f"{each.seconds * 1e3:.3f}", f"{each.seconds / (total or 1):.1%}", rate)
    return table

"""`inferd bench`."""

import time
from collections.abc import Sequence

import click
import msgspec
import numpy as np
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from inferd.cli.sizes import SizeFlags
from inferd.cli.workload import Workload, workload_for
from inferd.compiler.model_file import ModelFile
from inferd.graph import InferdError

_MIN_RUNS = 5
_PERCENTILES = (50, 90, 99)


class Result(msgspec.Struct, omit_defaults=True):
    """What was measured on one driver. `--json` prints these fields."""

    driver: str
    #: Why the driver was not measured, if it was not.
    reason: str | None = None
    threads: int = 0
    runs: int = 0
    runs_per_second: float = 0
    #: The latency at each percentile, under a key such as "p50".
    seconds: dict[str, float] = {}
    #: This driver's share of the time in all drivers. The drivers after it in the list did the rest.
    share: float = 0


def bench(
    file: ModelFile, method: str | None, arguments: Sequence[str], flags: SizeFlags, seconds: float, as_json: bool
) -> None:
    untuned = file.compiler().compile().executor
    method = untuned.description.method(method)
    workload = workload_for(untuned, method, arguments, flags)
    results = []
    del untuned
    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=4) as progress:
        for driver in file.settings.drivers:
            try:
                results.append(_measure(file, driver, workload, seconds, progress))
            except InferdError as error:
                results.append(Result(driver, str(error)))
    if as_json:
        view = {"name": file.name, "method": method, **workload.view, "drivers": results}
        click.echo(msgspec.json.format(msgspec.json.encode(view)))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"{file.name}: {method} on {workload}, one run at a time", style="bold")
    console.print(_table([result for result in results if not result.reason]))
    for result in results:
        if result.reason:
            console.print(f"without {result.driver}: {result.reason}")


def _measure(file: ModelFile, driver: str, workload: Workload, seconds: float, progress: Progress) -> Result:
    task = progress.add_task(driver, total=None)
    executor = file.on_driver(driver, {workload.method: workload.shapes})
    workload.run(executor, workload.first)
    progress.update(task, total=seconds)
    times = list[float]()
    share_sum = 0.0
    start = time.perf_counter()
    for inputs in workload.timed():
        before = time.perf_counter()
        workload.run(executor, inputs)
        times.append(time.perf_counter() - before)
        share_sum += executor.seconds.get(driver, 0) / (sum(executor.seconds.values()) or 1)
        progress.update(task, advance=times[-1])
        if len(times) >= _MIN_RUNS and time.perf_counter() - start >= seconds:
            break
    progress.remove_task(task)
    if not share_sum:
        return Result(driver, "it runs no part of the model")
    percentiles = {f"p{rank}": float(np.percentile(times, rank)) for rank in _PERCENTILES}
    return Result(
        driver,
        threads=executor.host.threads,
        runs=len(times),
        runs_per_second=len(times) / sum(times),
        seconds=percentiles,
        share=share_sum / len(times),
    )


def _table(results: Sequence[Result]) -> Table:
    table = Table("driver", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in ("threads", "runs", *(f"p{rank} ms" for rank in _PERCENTILES), "runs/s", "own share"):
        table.add_column(title, justify="right")
    for result in results:
        latencies = (f"{seconds * 1e3:.3f}" for seconds in result.seconds.values())
        rate = f"{result.runs_per_second:,.1f}"
        share = f"{result.share:.0%}"
        table.add_row(result.driver, str(result.threads), str(result.runs), *latencies, rate, share)
    return table

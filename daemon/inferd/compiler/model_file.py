"""A model file, compiled and loaded in this process."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from inferd.compiler.compiler import Compiler
from inferd.compiler.placement_benchmark import PlacementBenchmark
from inferd.config import Config, ModelSettings
from inferd.driver import DriverError
from inferd.files import ModelFiles, version_folder
from inferd.graph.model import Signature
from inferd.machine.cpus import confine_process, read_topology
from inferd.planning.cache import PlanCache
from inferd.planning.verdict import Verdict
from inferd.runtime.executor import Executor
from inferd.runtime.trials import Shapes


@dataclass(frozen=True)
class OfflineModel:
    """A model that is loaded in this process, with one method chosen. `verdict` is None if no device was tried."""

    name: str
    version: int
    executor: Executor
    method: str
    verdict: Verdict | None

    @property
    def signature(self) -> Signature:
        return self.executor.description.methods[self.method]


class ModelFile:
    """A model's file, with the name, version and settings that a daemon would give it.

    Its owner may replace `settings` before loading it.
    """

    def __init__(
        self, path: Path, config: Config, *, owns_process: bool = False, key: tuple[str, int] | None = None
    ) -> None:
        """With `owns_process`, loading moves the whole process to the model's cores. `key` is its name and version."""
        self.path = path.absolute()
        self._owns_process = owns_process
        self.name, self.version = key or _identify(self.path, config)
        self.settings = config.settings_for(self.name)
        self._topology = read_topology(config.scheduler.sysfs)
        self._files = ModelFiles(path)
        self._cache = PlanCache(config.cache.dir, config.cache.max_size)

    def compiler(self, settings: ModelSettings | None = None) -> Compiler:
        return Compiler(self._files, settings or self.settings, self._cache)

    def load(self, method: str | None, measure_at: Mapping[str, Shapes] | None = None) -> OfflineModel:
        """Compiles and loads the model.

        With `measure_at`, the input shapes for each method, it is tuned and benchmarked on the listed devices. Without,
        it is on a device only if the driver list puts it there.
        """
        compiler = self.compiler()
        executor = compiler.compile(self._topology, measure_at).executor
        verdict = None
        if executor.description.untried_devices and (measure_at is not None or self.settings.placement == "ordered"):
            benchmark = PlacementBenchmark(compiler, self._topology, measure_at, self._owns_process)
            verdict = benchmark.remembered(self._cache, compiler.files.sources)
            # A remembered refusal stands, since only a daemon can have seen the device fail on a real request.
            if not verdict or verdict.cause.is_in_favour:
                verdict, on_device = benchmark.decide()
                executor = on_device.executor if on_device else executor
        return OfflineModel(
            self.name, self.version, self._confined(executor), executor.description.method(method), verdict
        )

    def on_driver(self, driver: str, shapes: Mapping[str, Shapes]) -> Executor:
        """Loads the model tuned, on this driver and the ones after it in the list. Raises `DriverError`."""
        listed = self.settings.drivers
        compiler = self.compiler(replace(self.settings, drivers=listed[listed.index(driver) :]))
        compiler.open_devices()
        if driver not in compiler.passed_over:
            executor = compiler.compile(self._topology, shapes).executor
        if driver in compiler.passed_over:
            raise DriverError(compiler.passed_over[driver])
        return self._confined(executor)

    def _confined(self, executor: Executor) -> Executor:
        if self._owns_process:
            confine_process(self._topology.within(executor.description.cpu_limits.cpus)[0])
        return executor


def _identify(path: Path, config: Config) -> tuple[str, int]:
    """The name and version that a daemon would give it, so that its table in the config applies.

    That depends on which folder above it is served, so a name that the config has a table for comes first.
    """
    folder = version_folder(path)
    in_folder = [(folder.parent.name, int(folder.name))] if folder.name.isdecimal() else []
    in_folder.append((folder.name, 1))
    candidates = in_folder if path.stem.lower() == "model" else [(path.stem, 1), *in_folder]
    return next(((name, version) for name, version in candidates if name in config.models), candidates[0])

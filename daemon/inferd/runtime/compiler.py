"""From a model's files to plans that have run once: read, passes, slices, partition, trial run."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, BinaryIO

from msgspec import structs

from inferd.config import ModelSettings
from inferd.driver import Driver, DriverError
from inferd.files import ModelFiles, Sources
from inferd.formats import read_model
from inferd.graph.errors import ModelError, OperandError
from inferd.machine.cpus import Topology
from inferd.packed_weights import RecordedWeights
from inferd.passes import optimize
from inferd.planning.cache import PlanCache, cache_key, digest_of
from inferd.planning.plan import CompiledModel
from inferd.planning.plan_file import PlanWriter, Preface, is_intact, read_preface
from inferd.planning.planner import plan_model
from inferd.registry import evaluate, open_driver
from inferd.runtime.executor import Executor
from inferd.runtime.steps import StepError


class Compiler:
    """Its methods raise `ModelError` if the model cannot be served."""

    def __init__(self, files: ModelFiles, settings: ModelSettings) -> None:
        self._files, self._settings = files, settings
        self._drivers: dict[str, Driver[Any]] = {}
        self._passed_over: dict[str, str] = {}
        for name in settings.drivers:
            try:
                self._drivers[name] = open_driver(name, settings.options_map)
            except DriverError as error:
                self._passed_over[name] = str(error)

    def compile(self, topology: Topology | None = None) -> tuple[CompiledModel, Executor]:
        """If a driver fails its trial, the model is planned again without it. With no topology, it has one thread."""
        model = read_model(self._files, evaluate)
        try:
            methods = {
                name: replace(method, graph=optimize(method.graph, self._settings.optimization, evaluate))
                for name, method in model.methods.items()
            }
            model = replace(model, methods=methods)
            while True:
                compiled = plan_model(model, self._drivers, self._passed_over, self._settings)
                compiled = replace(compiled, weights=RecordedWeights())
                threads = compiled.description.cpu_limits.most_threads(topology) if topology else 1
                try:
                    executor = Executor(compiled, self._settings, threads)
                    executor.warm_up()
                    executor.pack_the_rest()
                except StepError as error:
                    del self._drivers[error.driver]
                    self._passed_over[error.driver] = f"it failed a trial run: {error.cause}"
                else:
                    executor.description = structs.replace(compiled.description, footprint=executor.footprint())
                    return replace(compiled, description=executor.description), executor
        except OperandError as error:  # among the model's own constants, since the warm-up raises none
            raise ModelError(f"invalid model: {error}") from error

    def plan_file(self, cache: PlanCache) -> tuple[BinaryIO, Preface, bool]:
        """The open plan file, its preface, and whether it had to be compiled."""
        files = self._files
        files.model()
        key = self._key(files.sources)
        if found := _find(cache, key, files.match):
            return *found, False
        compiled, _ = self.compile()
        writer = PlanWriter(compiled, key, files.sources)
        return cache.store((key, digest_of(files.sources)), writer.size, writer.write), writer.preface, True

    def earlier_plan_file(self, cache: PlanCache, sources: Sources) -> tuple[BinaryIO, Preface]:
        """The one that was made of the files as they once were. It reads none of them."""
        if found := _find(cache, self._key(sources), sources.__eq__):
            return found
        raise ModelError("the cache no longer has its plan")

    def _key(self, sources: Sources) -> str:
        """Only the model's own file counts here. Which others it needs is known only once it has been read."""
        name, settings = self._files.path.name, self._settings
        builds = [(name, driver.build, driver.feature_level, driver.options) for name, driver in self._drivers.items()]
        choices = (settings.placement, settings.optimization, settings.strict_slices)
        return cache_key(name, sources.get(name), choices, builds, self._passed_over)


def _find(cache: PlanCache, key: str, is_wanted: Callable[[Sources], bool]) -> tuple[BinaryIO, Preface] | None:
    for of_sources, file in cache.entries(key):
        preface = read_preface(file)
        is_named_right = preface and (preface.key, digest_of(preface.sources)) == (key, of_sources)
        if preface and is_named_right and is_wanted(preface.sources) and is_intact(file):
            cache.mark_used(file)
            return file, preface
        file.close()
    return None

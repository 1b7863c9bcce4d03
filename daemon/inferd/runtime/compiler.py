"""From a model's files to plans that have run once: read, passes, slices, partition, trial run."""

from dataclasses import replace
from typing import Any, BinaryIO

from inferd.config import ModelSettings
from inferd.driver import Driver, DriverError
from inferd.files import ModelFiles
from inferd.formats import read_model
from inferd.graph.errors import ModelError, OperandError
from inferd.passes import optimize
from inferd.planning.cache import PlanCache, cache_key
from inferd.planning.plan import CompiledModel
from inferd.planning.plan_file import Preface, read_preface, write_plan_file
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

    def compile(self) -> tuple[CompiledModel, Executor]:
        """If a driver fails its trial, the model is planned again without it."""
        model = read_model(self._files, evaluate)
        try:
            methods = {
                name: replace(method, graph=optimize(method.graph, self._settings.optimization, evaluate))
                for name, method in model.methods.items()
            }
            model = replace(model, methods=methods)
            while True:
                compiled = plan_model(model, self._drivers, self._passed_over, self._settings)
                try:
                    executor = Executor(compiled, self._settings)
                    executor.warm_up()
                except StepError as error:
                    del self._drivers[error.driver]
                    self._passed_over[error.driver] = f"it failed a trial run: {error.cause}"
                else:
                    return compiled, executor
        except OperandError as error:  # among the model's own constants, since the warm-up raises none
            raise ModelError(f"invalid model: {error}") from error

    def plan_file(self, cache: PlanCache) -> tuple[BinaryIO, Preface, bool]:
        """The open plan file, its preface, and whether it had to be compiled."""
        files, settings = self._files, self._settings
        files.model()
        builds = [(name, driver.build, driver.feature_level, driver.options) for name, driver in self._drivers.items()]
        choices = (settings.placement, settings.optimization, settings.strict_slices)
        key = cache_key(files.path.name, files.digest(files.path.name), choices, builds, self._passed_over)
        # Which other files a model needs is known only once it has been read, so the entry lists them. Two models
        # may differ in those alone, so such an entry is kept for each place.
        key_here = cache_key(key, bytes(files.path))
        for file in filter(None, map(cache.open, (key, key_here))):
            preface = read_preface(file)
            if preface and all(files.digest(name) == digest for name, digest in preface.sources.items()):
                return file, preface, False
            file.close()
        compiled, _ = self.compile()
        sources = {name: files.digest(name) for name in list(files.stamps)}
        is_alone = sum(map(bool, sources.values())) == 1
        file = cache.store(key if is_alone else key_here, lambda target: write_plan_file(target, compiled, sources))
        return file, Preface(compiled.description, sources), True

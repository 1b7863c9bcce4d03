"""From a model's files to plans that have run once: read, passes, slices, partition, trial run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, BinaryIO, NamedTuple, TypeVar

from msgspec import structs

from inferd.config import ModelSettings
from inferd.driver import Driver, DriverCache, DriverError
from inferd.files import ModelFiles, Sources
from inferd.formats import read_model
from inferd.graph import Node
from inferd.graph.errors import ModelError, OperandError
from inferd.graph.model import Model
from inferd.machine.cpus import Topology
from inferd.machine.memory import format_size
from inferd.modelfiles.kept_state import keep_state
from inferd.packed_weights import RecordedWeights
from inferd.passes import optimize
from inferd.planning.cache import PlanCache, cache_key, digest_of
from inferd.planning.partition import NoDriverError
from inferd.planning.plan import CompiledModel
from inferd.planning.plan_file import PlanWriter, Preface, is_intact, read_preface
from inferd.planning.planner import plan_model
from inferd.planning.static_quantization import is_statically_quantized
from inferd.registry import driver_type, evaluate, open_driver
from inferd.runtime.executor import Executor
from inferd.runtime.preparations import StepError
from inferd.runtime.trials import Shapes

_TUNED = "tuned"

_Result = TypeVar("_Result")


class Tried(NamedTuple):
    model: CompiledModel
    executor: Executor


class PlanFile(NamedTuple):
    file: BinaryIO
    preface: Preface
    is_new: bool


class _NotCachedError(ModelError):
    pass


class Compiler:
    """It opens no device unless it is asked to, or the model cannot run without.

    Its methods raise `ModelError` if the model cannot be served.
    """

    def __init__(self, files: ModelFiles, settings: ModelSettings, cache: DriverCache | None = None) -> None:
        self.files = files
        self.settings = settings
        self._cache = cache
        #: In the order of the list.
        self.drivers: dict[str, Driver[Any]] = {}
        self.passed_over: dict[str, str] = {}
        self._untried_devices: tuple[str, ...] = ()
        self._open(settings.drivers, with_devices=False)

    def open_devices(self) -> tuple[str, ...]:
        """Returns the drivers that were still to be opened. Those that fail are then in `passed_over`."""
        names = self._untried_devices
        self._untried_devices = ()
        self._open(names, with_devices=True)
        return names

    @cached_property
    def model(self) -> Model:
        model = read_model(self.files, evaluate)
        with _blaming_the_model():
            model = keep_state(model, self.settings.state or {}, evaluate)
            methods = {
                name: replace(method, graph=optimize(method.graph, self.settings.optimization, evaluate))
                for name, method in model.methods.items()
            }
        is_quantized = any(is_statically_quantized(method.graph) for method in model.methods.values())
        return replace(model, methods=methods, is_statically_quantized=is_quantized)

    def plan(self, drivers: Sequence[str], off_devices: Mapping[Node, str] = MappingProxyType({})) -> CompiledModel:
        chosen = {name: self.drivers[name] for name in drivers}
        with _blaming_the_model():
            return plan_model(self.model, chosen, self.passed_over, self.settings, off_devices)

    def try_out(
        self, compiled: CompiledModel, topology: Topology | None = None, tune_at: Mapping[str, Shapes] | None = None
    ) -> Tried:
        """Raises `StepError` if a driver fails, or a device is wrong. With no topology, it has one thread.

        With `tune_at`, the drivers measure: for each method at those input shapes, or else at invented ones.
        """
        compiled = replace(compiled, weights=RecordedWeights())
        threads = compiled.description.cpu_limits.max_threads(topology) if topology else 1
        is_tuning = tune_at is not None and compiled.description.tuning == "due"
        with _blaming_the_model():
            executor = Executor(compiled, self.settings, threads, self._cache, is_tuning=is_tuning)
            executor.warm_up(tune_at, largest_first=is_tuning)
            executor.pack_the_rest()
            executor.host.is_tuning = False
            footprint = executor.footprint()
            if compiled.description.needs_device:
                executor.check_on_noise()
        tuning = "done" if is_tuning else compiled.description.tuning
        executor.description = structs.replace(
            compiled.description, footprint=footprint, untried_devices=self._untried_devices, tuning=tuning
        )
        return Tried(replace(compiled, description=executor.description), executor)

    def compile(self, topology: Topology | None = None, tune_at: Mapping[str, Shapes] | None = None) -> Tried:
        return self._with_devices_if_needed(lambda: self.compile_on(list(self.drivers), topology, tune_at))

    def compile_on(
        self, drivers: Sequence[str], topology: Topology | None = None, tune_at: Mapping[str, Shapes] | None = None
    ) -> Tried:
        """If a driver fails its trial, the model is planned again without it."""
        while True:
            try:
                return self.try_out(self.plan([name for name in drivers if name in self.drivers]), topology, tune_at)
            except StepError as error:
                del self.drivers[error.driver]
                self.passed_over[error.driver] = f"it failed a trial run: {error.cause}"

    def plan_file(self, cache: PlanCache, may_be_tuned: bool = True) -> PlanFile:
        def found_or_made() -> PlanFile:
            key = self.key(self.files.sources)
            return _find_best(cache, key, self.files.match, may_be_tuned) or self.store(
                cache, key, self.compile_on(list(self.drivers)).model
            )

        self.files.model()
        return self._with_devices_if_needed(found_or_made)

    def earlier_plan_file(self, cache: PlanCache, sources: Sources, may_be_tuned: bool = True) -> PlanFile:
        """The one that was made of the files as they once were. It reads none of them."""

        def found() -> PlanFile:
            if plan := _find_best(cache, self.key(sources), sources.__eq__, may_be_tuned):
                return plan
            raise _NotCachedError("the cache no longer has its plan")

        return self._with_devices_if_needed(found)

    def tuned_plan_file(self, cache: PlanCache, sources: Sources, shapes: Mapping[str, Shapes], room: int) -> PlanFile:
        """One whose weights need more than `room` is not stored: after a restart it could crowd out another model."""
        key = digest_of(self.key(sources), _TUNED)
        if not self.files.match(sources):
            raise ModelError("its files are no longer those that are served")
        try:
            tuned = self.try_out(self.plan(list(self.drivers)), tune_at=shapes).model
        except StepError as error:
            raise ModelError(str(error)) from error
        if (need := tuned.description.footprint.packed_weights) > room:
            raise ModelError(
                f"tuned, its weights need {format_size(need)}, "
                f"and repository.memory_budget leaves {format_size(max(room, 0))} for them"
            )
        return self.store(cache, key, tuned)

    def store(self, cache: PlanCache, key: str, compiled: CompiledModel) -> PlanFile:
        writer = PlanWriter(compiled, key, sources := self.files.sources)
        return PlanFile(cache.store((key, digest_of(sources)), writer.size, writer.write), writer.preface, True)

    def key(self, sources: Sources) -> str:
        """Only the model's own file counts here. Which others it needs is known only once it has been read."""
        name = self.files.path.name
        settings = self.settings
        builds = [(name, driver.build, driver.feature_level, driver.options) for name, driver in self.drivers.items()]
        choices = (settings.placement, settings.optimization, settings.strict_slices, settings.state or {})
        return cache_key(name, sources.get(name), choices, builds, self.passed_over, self._untried_devices)

    def _with_devices_if_needed(self, make: Callable[[], _Result]) -> _Result:
        try:
            return make()
        except (NoDriverError, _NotCachedError):
            if not self.open_devices():
                raise
        return make()

    def _open(self, names: Sequence[str], with_devices: bool) -> None:
        for name in names:
            try:
                if driver_type(name).uses_device and not with_devices:
                    self._untried_devices += (name,)
                else:
                    self.drivers[name] = open_driver(name, self.settings.options_map)
            except DriverError as error:
                self.passed_over[name] = str(error)
        self.drivers = {name: self.drivers[name] for name in self.settings.drivers if name in self.drivers}


def find_plan(cache: PlanCache, key: str, is_wanted: Callable[[Sources], bool]) -> PlanFile | None:
    for of_sources, file in cache.entries(key):
        preface = read_preface(file)
        is_named_right = preface and (preface.key, digest_of(preface.sources)) == (key, of_sources)
        if preface and is_named_right and is_wanted(preface.sources) and is_intact(file):
            cache.mark_used(file)
            return PlanFile(file, preface, False)
        file.close()
    return None


def _find_best(cache: PlanCache, key: str, is_wanted: Callable[[Sources], bool], may_be_tuned: bool) -> PlanFile | None:
    tuned = find_plan(cache, digest_of(key, _TUNED), is_wanted) if may_be_tuned else None
    return tuned or find_plan(cache, key, is_wanted)


@contextmanager
def _blaming_the_model() -> Iterator[None]:
    try:
        yield
    except OperandError as error:  # among the model's own constants, since trial runs raise none
        raise ModelError(f"invalid model: {error}") from error

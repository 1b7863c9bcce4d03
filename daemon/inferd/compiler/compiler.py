"""From a model's files to plans that have run once: read, passes, slices, partition, trial run."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, BinaryIO, NamedTuple, TypeVar

from msgspec import structs

from inferd.compiler.folders import Folder, read_folder
from inferd.compiler.timing import best_times
from inferd.config import ModelSettings
from inferd.driver import Driver, DriverCache, DriverError
from inferd.files import ModelFiles, Sources
from inferd.graph import Node
from inferd.graph.errors import ModelError, OperandError
from inferd.graph.model import Model
from inferd.machine.cpus import Topology
from inferd.machine.memory import format_size
from inferd.packed_weights import RecordedWeights
from inferd.planning.cache import PlanCache, cache_key, digest_of
from inferd.planning.partition import NoDriverError
from inferd.planning.plan import CompiledModel
from inferd.planning.plan_file import PlanWriter, Preface, is_intact, read_preface
from inferd.planning.planner import plan_model
from inferd.registry import driver_type, open_driver
from inferd.runtime.executor import Executor
from inferd.runtime.preparations import StepError
from inferd.runtime.trials import Shapes

_TUNED = "tuned"
_COMPACT = "compact"
#: A tuned plan must take less than this share of the first plan's time.
_MAX_TIME_RATIO = 0.98

_Result = TypeVar("_Result")


class TrialResult(NamedTuple):
    """A model that has passed its trial run, and the executor that ran it."""

    model: CompiledModel
    executor: Executor


class PlanFile(NamedTuple):
    """An open plan file, which the caller must close. `is_new` is False if it was found in the cache."""

    file: BinaryIO
    preface: Preface
    is_new: bool


class _NotCachedError(ModelError):
    """The cache has no plan for the files that were asked for."""


class Compiler:
    """Compiles one model, and finds or stores its plans in the cache. It is for one thread at a time.

    It opens no device unless it is asked to, or the model cannot run without. Only its own methods change `drivers` and
    `passed_over`.

    Its methods raise `ModelError` if the model cannot be served.
    """

    def __init__(
        self, files: ModelFiles, settings: ModelSettings, cache: DriverCache | None = None, is_compact: bool = False
    ) -> None:
        """With `is_compact`, its plans save memory rather than time."""
        self._is_compact = is_compact
        self.files = files
        self.settings = settings
        self._cache = cache
        #: The drivers that are open, in the order of the driver list.
        self.drivers: dict[str, Driver[Any]] = {}
        #: The listed drivers that could not be opened or failed a trial run, each with the reason.
        self.passed_over: dict[str, str] = {}
        self._untried_devices: tuple[str, ...] = ()
        self._open(settings.drivers, with_devices=False)

    def open_devices(self) -> tuple[str, ...]:
        """Opens the drivers that use a device, and returns their ids. Those that fail are then in `passed_over`."""
        names = self._untried_devices
        self._untried_devices = ()
        self._open(names, with_devices=True)
        return names

    @property
    def model(self) -> Model:
        """The model as read from its files and optimised."""
        return self._folder.model

    @cached_property
    def _folder(self) -> Folder:
        with _blaming_the_model():
            return read_folder(self.files, self.settings)

    def plan(self, drivers: Sequence[str], off_devices: Mapping[Node, str] = MappingProxyType({})) -> CompiledModel:
        chosen = {name: self.drivers[name] for name in drivers}
        model, task, assets = self._folder
        with _blaming_the_model():
            compiled = plan_model(model, chosen, self.passed_over, self.settings, off_devices)
        return replace(compiled, description=structs.replace(compiled.description, task=task), assets=assets)

    def trial_run(
        self, compiled: CompiledModel, topology: Topology | None = None, tune_at: Mapping[str, Shapes] | None = None
    ) -> TrialResult:
        """Makes the trial run, which packs the weights. With no topology, it has one thread.

        Raises `StepError` if a driver fails, or a device is wrong.

        With `tune_at`, the drivers measure: for each method at those input shapes, or else at invented ones.
        """
        description = structs.replace(compiled.description, is_compact=self._is_compact)
        compiled = replace(compiled, description=description, weights=RecordedWeights())
        threads = compiled.description.cpu_limits.max_threads(topology) if topology else 1
        is_tuning = tune_at is not None and compiled.description.tuning == "due"
        with _blaming_the_model():
            executor = Executor(compiled, self.settings, threads, self._cache, is_tuning=is_tuning)
            executor.warm_up(tune_at, largest_first=is_tuning)
            executor.pack_remaining_weights()
            executor.host.is_tuning = False
            footprint = executor.footprint()
            if compiled.description.needs_device:
                executor.check_on_random_inputs()
        tuning = "done" if is_tuning else compiled.description.tuning
        executor.description = structs.replace(
            compiled.description, footprint=footprint, untried_devices=self._untried_devices, tuning=tuning
        )
        return TrialResult(replace(compiled, description=executor.description), executor)

    def compile(self, topology: Topology | None = None, tune_at: Mapping[str, Shapes] | None = None) -> TrialResult:
        return self._with_devices_if_needed(lambda: self.compile_on(list(self.drivers), topology, tune_at))

    def compile_on(
        self, drivers: Sequence[str], topology: Topology | None = None, tune_at: Mapping[str, Shapes] | None = None
    ) -> TrialResult:
        """Plans the model and makes the trial run. If a driver fails there, the model is planned again without it."""
        while True:
            try:
                compiled = self.plan([name for name in drivers if name in self.drivers])
                if tune_at is None:
                    return self.trial_run(compiled, topology)
                return self._tuned_if_faster(compiled, topology, tune_at)
            except StepError as error:
                del self.drivers[error.driver]
                self.passed_over[error.driver] = f"it failed a trial run: {error.cause}"

    def _tuned_if_faster(
        self, compiled: CompiledModel, topology: Topology | None, shapes: Mapping[str, Shapes]
    ) -> TrialResult:
        """Gives the plan that the drivers choose by measuring if the whole of it is faster, and else the first one."""
        tuned = self.trial_run(compiled, topology, shapes)
        if compiled.description.tuning != "due":
            return tuned
        first = self.trial_run(compiled, topology)
        if _is_faster(tuned.executor, first.executor, shapes):
            return tuned
        first.executor.description = structs.replace(first.model.description, tuning="done")
        return TrialResult(replace(first.model, description=first.executor.description), first.executor)

    def plan_file(self, cache: PlanCache) -> PlanFile:
        """Finds the plan of the model's files in the cache, or else compiles and stores it."""

        def found_or_made() -> PlanFile:
            key = self.key(self.files.sources)
            keys = [digest_of(key, _COMPACT)] if self._is_compact else [digest_of(key, _TUNED), key]
            if found := _find_first(cache, keys, self.files.match):
                return found
            return self.store(cache, keys[-1], self.compile_on(list(self.drivers)).model)

        self.files.model()  # This raises if the file is missing or empty.
        return self._with_devices_if_needed(found_or_made)

    def earlier_plan_file(self, cache: PlanCache, sources: Sources) -> PlanFile:
        """Finds the cached plan of the files as they once were. It reads none of them."""

        def found() -> PlanFile:
            key = self.key(sources)
            keys = [digest_of(key, _COMPACT if self._is_compact else _TUNED), key]
            if plan := _find_first(cache, keys, sources.__eq__):
                return plan
            raise _NotCachedError("the cache no longer has its plan")

        return self._with_devices_if_needed(found)

    def tuned_plan_file(self, cache: PlanCache, sources: Sources, shapes: Mapping[str, Shapes], room: int) -> PlanFile:
        """Tunes the model and stores its plan, unless the weights then need more than `room` bytes.

        After a restart, such a plan could crowd out another model.
        """
        key = digest_of(self.key(sources), _TUNED)
        if not self.files.match(sources):
            raise ModelError("its files are no longer those that are served")
        try:
            tuned = self._tuned_if_faster(self.plan(list(self.drivers)), None, shapes).model
        except StepError as error:
            raise ModelError(str(error)) from error
        if (need := tuned.description.footprint.packed_weights) > room:
            raise ModelError(
                f"tuned, its weights need {format_size(need)}, "
                f"and repository.memory_budget leaves {format_size(max(room, 0))} for them"
            )
        return self.store(cache, key, tuned)

    def store(self, cache: PlanCache, key: str, compiled: CompiledModel) -> PlanFile:
        sources = self.files.sources
        writer = PlanWriter(compiled, key, sources)
        file = cache.store((key, digest_of(sources)), writer.size, writer.write)
        return PlanFile(file, writer.preface, is_new=True)

    def key(self, sources: Sources) -> str:
        """Gives the plan's first cache key. Only the model's own file counts, since it names the others."""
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
    for sources_digest, file in cache.entries(key):
        preface = read_preface(file)
        is_named_right = preface and (preface.key, digest_of(preface.sources)) == (key, sources_digest)
        if preface and is_named_right and is_wanted(preface.sources) and is_intact(file):
            cache.mark_used(file)
            return PlanFile(file, preface, is_new=False)
        file.close()
    return None


def _find_first(cache: PlanCache, keys: Sequence[str], is_wanted: Callable[[Sources], bool]) -> PlanFile | None:
    return next(filter(None, (find_plan(cache, key, is_wanted) for key in keys)), None)


def _is_faster(tuned: Executor, first: Executor, shapes: Mapping[str, Shapes]) -> bool:
    """Compares the whole of every method that takes invented input."""
    seconds: dict[str, float] = defaultdict(float)
    for method in first.description.methods:
        if (inputs := first.accepted_random_inputs(method, shapes.get(method))) is not None:
            for name, best in best_times({"tuned": tuned, "first": first}, method, inputs).items():
                seconds[name] += best
    return seconds["tuned"] < _MAX_TIME_RATIO * seconds["first"]


@contextmanager
def _blaming_the_model() -> Iterator[None]:
    try:
        yield
    except OperandError as error:  # The model's own constants are at fault, since trial runs raise none.
        raise ModelError(f"invalid model: {error}") from error

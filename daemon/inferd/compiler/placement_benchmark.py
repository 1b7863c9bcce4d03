"""Decides whether a model runs on a device: by the driver list, or by checking and timing the candidates."""

from collections.abc import Mapping, Sequence

import msgspec

from inferd.compiler.compiler import Compiler, PlanFile, TrialResult, find_plan
from inferd.compiler.timing import best_times
from inferd.files import Sources
from inferd.machine.cpus import Topology, confine_process
from inferd.planning.cache import PlanCache, digest_of
from inferd.planning.mixing import light_work
from inferd.planning.plan import CompiledModel
from inferd.planning.verdict import CPU, MAX_TIME_RATIO, MIXED, Cause, Verdict, remember
from inferd.runtime.preparations import StepError, WrongResultError
from inferd.runtime.trials import Shapes


class PlacementBenchmark:
    """Decides where one model runs, by timing its plans for a device against its plan for the CPU.

    Making one opens the compiler's devices. `likely` has the input shapes of real requests for each method.
    """

    def __init__(
        self,
        compiler: Compiler,
        topology: Topology,
        likely: Mapping[str, Shapes] | None = None,
        owns_process: bool = True,
    ) -> None:
        self._owns_process = owns_process
        self._compiler = compiler
        self._topology = topology
        self._likely = likely or {}
        listed = compiler.open_devices()
        self._devices = [name for name in listed if name in compiler.drivers]
        self._verdict = Verdict(tuple(self._devices or listed), Cause.PENDING, "")

    def plan_file(self, cache: PlanCache, sources: Sources, may_measure: bool) -> tuple[Verdict, PlanFile | None]:
        """Gives the remembered verdict, or else decides now. A plan file comes with one in the device's favour."""
        compiler = self._compiler
        verdict = self.remembered(cache, sources)
        key = digest_of(compiler.key(sources), "on a device")
        if verdict and not verdict.cause.is_in_favour:
            return verdict, None
        if verdict and (found := find_plan(cache, key, sources.__eq__)):
            return verdict, found
        if not may_measure:
            return self._verdict.changed(Cause.PENDING, "it waits for a request to show the shapes of the inputs"), None
        if not compiler.files.match(sources):
            return self._verdict.changed(Cause.FAILED, "the model's files are no longer those that are served"), None
        verdict, on_device = self.decide()
        file = compiler.store(cache, key, on_device.model) if on_device else None
        if not verdict.cause.is_transient:
            remember(cache, verdict)
        return verdict, file

    def remembered(self, cache: PlanCache, sources: Sources) -> Verdict | None:
        """Gives the verdict that the cache has. It also sets the key under which a new one will be kept."""
        if not self._devices:
            return self._unavailable()
        key = f"verdict {self._compiler.key(sources)} {digest_of(sources)}"
        self._verdict = msgspec.structs.replace(self._verdict, key=key)
        return msgspec.json.decode(note, type=Verdict) if (note := cache.get(key)) else None

    def decide(self) -> tuple[Verdict, TrialResult | None]:
        """Gives the verdict and, if it is in the device's favour, the plan that uses the device."""
        if not self._devices:
            return self._unavailable(), None
        try:
            return self._by_driver_list() if self._compiler.settings.placement == "ordered" else self._measure()
        except StepError as error:
            cause = Cause.WRONG if isinstance(error, WrongResultError) else Cause.FAILED
            return self._verdict.changed(cause, error.cause), None

    def _unavailable(self) -> Verdict:
        reasons = (self._compiler.passed_over[name] for name in self._verdict.drivers)
        return self._verdict.changed(Cause.UNAVAILABLE, "; ".join(reasons))

    @property
    def _device_names(self) -> str:
        return " and ".join(self._compiler.drivers[name].device_name for name in self._devices)

    def _by_driver_list(self) -> tuple[Verdict, TrialResult | None]:
        compiled = self._compiler.plan(list(self._compiler.drivers))
        if not compiled.description.needs_device:
            return self._verdict.changed(Cause.UNSUITED, "the driver list leaves it no operation that it can run"), None
        reason = f'placement is "ordered", and the device is {self._device_names}'
        return self._verdict.changed(Cause.ORDERED, reason), self._compiler.trial_run(compiled)

    def _measure(self) -> tuple[Verdict, TrialResult | None]:
        compiler = self._compiler
        verdict = self._verdict
        if any(method.signature.state for method in compiler.model.methods.values()):
            return verdict.changed(Cause.UNSUITED, "the model has state, which a fault of the device would lose"), None
        if compiler.model.is_statically_quantized:
            reason = 'the model is quantised, and a device would change its answers; placement = "ordered" allows that'
            return verdict.changed(Cause.UNSUITED, reason), None
        others = [name for name in compiler.drivers if name not in self._devices]
        if not (plans := self._candidates(others)):
            return verdict.changed(Cause.UNSUITED, "it can run no part of the model that is worth a transfer"), None
        on_cpu = compiler.compile_on(others, self._topology, self._likely).executor
        if self._owns_process:
            confine_process(self._topology.within(on_cpu.description.cpu_limits.cpus)[0])
        candidates = {name: compiler.trial_run(plan) for name, plan in plans.items()}
        method = next(iter(self._likely), None) or on_cpu.description.method(None)
        if (inputs := on_cpu.accepted_random_inputs(method, self._likely.get(method))) is None:
            reason = "the model rejects invented input, so only real requests are timed"
            return verdict.changed(Cause.FASTER, reason), next(iter(candidates.values()))
        for candidate in candidates.values():
            candidate.executor.trial_run(method, inputs, is_checked=True)
        executors = {CPU: on_cpu} | {name: each.executor for name, each in candidates.items()}
        seconds = best_times(executors, method, inputs)
        verdict = msgspec.structs.replace(verdict, seconds=seconds, timed=(method, tuple(x.shape for x in inputs)))
        best = min(candidates, key=seconds.__getitem__)
        reason = f"{seconds[best] * 1e3:.3g} ms on {self._device_names}, against {seconds[CPU] * 1e3:.3g} ms on the CPU"
        if seconds[best] < MAX_TIME_RATIO * seconds[CPU]:
            return verdict.changed(Cause.FASTER, reason), candidates[best]
        return verdict.changed(Cause.SLOWER, reason), None

    def _candidates(self, others: Sequence[str]) -> dict[str, CompiledModel]:
        """Plans the model with all that the devices can run, and again with only their heavy work."""
        order = [*self._devices, *others]
        whole = self._compiler.plan(order)
        plans = {self._verdict.driver: whole}
        if light := light_work(whole.plans.values(), self._devices):
            plans[MIXED] = self._compiler.plan(order, light)
        return {name: plan for name, plan in plans.items() if plan.description.needs_device}

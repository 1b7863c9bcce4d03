"""What versions count for in `repository.memory_budget`."""

from collections.abc import Collection

from inferd.config.live import LiveConfig
from inferd.graph.errors import ModelError
from inferd.machine.memory import default_budget, format_size
from inferd.repository.catalog import Catalog
from inferd.repository.host import PlanHost
from inferd.repository.plan import ServedPlan
from inferd.repository.version import Version


class OverBudgetError(ModelError):
    """A plan does not fit now, though it may once another model has gone."""


class MemoryBudget:
    """Adds up the versions that are serving. It stores nothing, so it cannot drift from them."""

    def __init__(self, config: LiveConfig, catalog: Catalog, host: PlanHost) -> None:
        self._config = config
        self._catalog = catalog
        self._host = host

    @property
    def limit(self) -> int:
        config = self._config.current
        return config.repository.memory_budget or default_budget(config.scheduler.sysfs)

    def room(self, leaving: Collection[Version] = ()) -> int:
        """Gives the bytes that would be left if those versions were gone."""
        return self.limit - self._used(leaving)

    def size_of_plan(self, plan: ServedPlan) -> int:
        footprint = plan.description.footprint
        return plan.weight_bytes + footprint.device + footprint.activations * self._host.concurrency(plan)

    def size_of(self, version: Version, device_plan: ServedPlan | None = None) -> int:
        """Where the driver list puts a version on a device, its two plans are never loaded together."""
        device_plan = device_plan or version.device_plan
        own = self.size_of_plan(version.plan)
        on_device = self.size_of_plan(device_plan) if device_plan else 0
        return max(own, on_device) if version.placement.is_ordered else own + on_device

    def shortage_for(self, plan: ServedPlan) -> str | None:
        """Says why a further plan does not fit beside all that is serving, if it does not."""
        need = self.size_of_plan(plan)
        return None if need <= self.room() else f"it needs {format_size(need)} more, and {self._holding(())}"

    def refusal(
        self, plan: ServedPlan, need: int, gone: Collection[Version], replaced: Collection[Version]
    ) -> OverBudgetError:
        """Gives the figures for a version that does not fit once those that are `gone` have left."""
        weights = format_size(plan.weight_bytes)
        activations = format_size(need - plan.weight_bytes)
        remedy = "; it would fit with unload_first" if need <= self.room(replaced) else ""
        return OverBudgetError(
            f"it needs {format_size(need)} ({weights} of weights and {activations} of activations), "
            f"and {self._holding(gone)}{remedy}"
        )

    def _used(self, leaving: Collection[Version]) -> int:
        return sum(self.size_of(version) for version in self._catalog.all_versions() if version not in leaving)

    def _holding(self, leaving: Collection[Version]) -> str:
        used = format_size(self._used(leaving))
        return f"the loaded models hold {used} of {format_size(self.limit)} (repository.memory_budget)"

"""What versions count for in `repository.memory_budget`."""

from collections.abc import Callable, Collection

from inferd.config.live import LiveConfig
from inferd.graph.errors import ModelError
from inferd.machine.memory import format_size
from inferd.repository.catalog import Catalog
from inferd.repository.host import PlanHost
from inferd.repository.plan import ServedPlan
from inferd.repository.version import Version


class OverBudgetError(ModelError):
    """A plan does not fit now, though it may once another model has gone."""


#: It gives the number of requests that can run on a plan at once.
Concurrency = Callable[[ServedPlan], int]


def size_of_plan(plan: ServedPlan, concurrency: Concurrency) -> int:
    return plan.shared_bytes + plan.description.footprint.activations * concurrency(plan)


def size_of(version: Version, concurrency: Concurrency, device_plan: ServedPlan | None = None) -> int:
    """Where the driver list puts a version on a device, its two plans are never loaded together."""
    device_plan = device_plan or version.device_plan
    own = size_of_plan(version.plan, concurrency)
    on_device = size_of_plan(device_plan, concurrency) if device_plan else 0
    return max(own, on_device) if version.placement.is_ordered else own + on_device


class MemoryBudget:
    """Adds up the versions that are serving. It stores nothing, so it cannot drift from them.

    Those that are always loaded must leave room for the largest of those on demand, which take turns in that room.
    """

    def __init__(self, config: LiveConfig, catalog: Catalog, host: PlanHost) -> None:
        self._config = config
        self._catalog = catalog
        self._host = host

    @property
    def limit(self) -> int:
        return self._config.memory.models

    def room(self, is_on_demand: bool, leaving: Collection[Version] = ()) -> int:
        """Gives the bytes that would be left for a version of that kind if those versions were gone."""
        versions = [version for version in self._catalog.all_versions() if version not in leaving]
        always = sum(self.size_of(version) for version in versions if not version.is_on_demand)
        largest = max((self.size_of(version) for version in versions if version.is_on_demand), default=0)
        return self.limit - always - (0 if is_on_demand else largest)

    def room_beside(self, version: Version) -> int:
        """Gives the bytes that are left for a further plan of a serving version."""
        return self.room(version.is_on_demand, [version]) - self.size_of(version)

    def size_of_plan(self, plan: ServedPlan) -> int:
        return size_of_plan(plan, self._host.concurrency)

    def size_of(self, version: Version, device_plan: ServedPlan | None = None) -> int:
        return size_of(version, self._host.concurrency, device_plan)

    def shortage_for(self, version: Version, plan: ServedPlan) -> str | None:
        """Says why a further plan of a serving version does not fit, if it does not."""
        need = self.size_of_plan(plan)
        room = self.room_beside(version)
        return None if need <= room else f"it needs {format_size(need)} more, and {self._holding(room)}"

    def refusal(
        self, plan: ServedPlan, need: int, is_on_demand: bool, gone: Collection[Version], replaced: Collection[Version]
    ) -> OverBudgetError:
        """Gives the figures for a version that does not fit once those that are `gone` have left."""
        weights = format_size(plan.weight_bytes)
        activations = format_size(need - plan.weight_bytes)
        remedy = "; it would fit with unload_first" if need <= self.room(is_on_demand, replaced) else ""
        return OverBudgetError(
            f"it needs {format_size(need)} ({weights} of weights and {activations} of activations), "
            f"and {self._holding(self.room(is_on_demand, gone))}{remedy}"
        )

    def _holding(self, room: int) -> str:
        key = self._config.memory.models_key
        return f"the loaded models hold {format_size(self.limit - room)} of {format_size(self.limit)} ({key})"

"""The limits on memory that follow from the config and the machine."""

from dataclasses import dataclass

from inferd.config.schema import DEFAULT_HELD_SIZE, Config
from inferd.machine.memory import memory_limit

#: The front and the spawner take about this much with one idle worker, libraries included.
_PROCESS_BYTES = 96 * 2**20
_MAX_MARGIN = 128 * 2**20


@dataclass(frozen=True)
class MemoryLimits:
    """The keys on memory, with their defaults filled in. All are in bytes."""

    #: This is `server.memory_limit`. By default it leaves a tenth for the kernel, and for what is not reserved.
    total: int
    #: Large work leaves this much of the total to small and urgent requests.
    margin: int
    #: This is `server.max_held_size`.
    held: int
    #: This is `repository.compile_memory`.
    compiler: int
    #: This is `repository.memory_budget`, or less if the total has no room for that.
    models: int
    #: This is the key that sets `models`.
    models_key: str

    @classmethod
    def of(cls, config: Config) -> "MemoryLimits":
        machine = memory_limit(config.scheduler.sysfs)
        total = config.server.memory_limit or machine * 9 // 10
        margin = min(total // 8, _MAX_MARGIN)
        budget = config.repository.memory_budget or machine * 3 // 4
        room = max(0, total - margin - _PROCESS_BYTES)
        held = config.server.max_held_size
        return cls(
            total=total,
            margin=margin,
            held=min(held, total // 4) if held == DEFAULT_HELD_SIZE else held,
            compiler=config.repository.compile_memory or machine * 3 // 4,
            models=min(budget, room),
            models_key="repository.memory_budget" if budget <= room else "server.memory_limit",
        )

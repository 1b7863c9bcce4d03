"""The one account of the daemon's memory, `server.memory_limit`."""

import enum
import math

from inferd.config.live import LiveConfig


class Use(enum.StrEnum):
    """What memory is reserved for. The values are labels of a metric."""

    #: The front, the spawner and the libraries that all processes share.
    DAEMON = "daemon"
    WEIGHTS = "weights"
    #: Activations, state, decoded pictures, the tensors in shared memory, and the processes themselves.
    WORKERS = "workers"
    #: Bodies and replies in the front.
    REQUESTS = "requests"
    COMPILER = "compiler"


class MemoryAccount:
    """Adds up the charges. It refuses nothing: whoever raises a charge has asked the `MemoryBroker` first."""

    def __init__(self, config: LiveConfig) -> None:
        self._config = config
        self.used = 0
        self.by_use = dict.fromkeys(Use, 0)
        self._ceiling = math.inf

    @property
    def limit(self) -> int:
        return self._config.memory.total

    @property
    def margin(self) -> int:
        return self._config.memory.margin

    @property
    def free(self) -> int:
        """This is negative if something has taken more than it announced, or the limit has been lowered."""
        return int(min(self._config.memory.total, self._ceiling)) - self.used

    def add(self, use: Use, change: int) -> None:
        self.used += change
        self.by_use[use] += change

    def note_available(self, available: int) -> None:
        """Takes what the machine has left, of which other programs may have taken some that is within the limit.

        The kernel counts mapped weights as available, since it could read them again for each run.
        """
        self._ceiling = self.used + max(available - self.by_use[Use.WEIGHTS], available // 2)


class Charge:
    """One owner's entry in the account."""

    def __init__(self, account: MemoryAccount, use: Use) -> None:
        self._account = account
        self._use = use
        self.size = 0

    def resize(self, size: int) -> None:
        self._account.add(self._use, size - self.size)
        self.size = size

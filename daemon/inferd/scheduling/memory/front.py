"""What the front itself counts for in the account, and giving back what its heap has kept."""

import math
import time

from inferd.config.live import LiveConfig
from inferd.machine.memory import PrivateMemory, trim_heap
from inferd.scheduling.memory.account import Charge, Use
from inferd.scheduling.memory.broker import MemoryBroker
from inferd.scheduling.memory.held import HeldBytes

#: The spawner's own pages and the libraries' code take about this much.
_SHARED_BYTES = 44 * 2**20
#: Trimming the heap stalls the event loop, which less memory than this is not worth.
_MIN_TRIMMED_BYTES = 2**21
_SECONDS_BETWEEN_PRESSES = 0.25


class FrontMemory:
    """Measures the front, since its connections, its metrics and its heap grow without announcing anything."""

    def __init__(self, config: LiveConfig, broker: MemoryBroker) -> None:
        self.held = HeldBytes(config, broker, self._measure)
        self._process = PrivateMemory()
        self._charge = Charge(broker.account, Use.DAEMON)
        self._least = _SHARED_BYTES + self._process.start.resident
        #: The front and the spawner took this much when they last had nothing to give back.
        self.at_rest = self._least
        self._charge.resize(self.at_rest)
        self._pressed_at = -math.inf

    def end_period(self) -> None:
        high_water = self.held.high_water
        high_water.note(self.held.total)
        needed = high_water.end_period()
        if needed is not None and high_water.mark - needed > _MIN_TRIMMED_BYTES:
            trim_heap()
            high_water.lower_to(needed)
        self._measure()
        if high_water.mark <= _MIN_TRIMMED_BYTES:
            self.at_rest = self._charge.size

    def press(self) -> None:
        """Gives back what the heap has kept, for work that is waiting."""
        now = time.monotonic()
        if self._charge.size - self.at_rest > _MIN_TRIMMED_BYTES and now - self._pressed_at > _SECONDS_BETWEEN_PRESSES:
            self._pressed_at = now
            trim_heap()
            self._measure()

    def _measure(self) -> None:
        """What requests have reserved may not be in memory yet, so the charge never falls below that at the start."""
        self._charge.resize(self._least + max(0, self._process.read().resident - self.held.total))

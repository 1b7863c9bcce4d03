"""Keeps a worker within the memory that the front has reserved for it."""

import math
import time
from collections.abc import Callable

from inferd.ipc.shared_memory import ControlBlock, TensorBuffer
from inferd.machine.memory import PrivateMemory

_NOTABLE_BYTES = 2**16
_NOTABLE_SECONDS = 0.01


class Meter:
    """Compares what the worker is about to take with its allowance, and asks for more if that is not enough.

    It goes by what the kernel says that the process holds, so nobody has to report what is freed. Only the worker's own
    thread uses it.
    """

    def __init__(
        self, process: PrivateMemory, control: ControlBlock, outputs: TensorBuffer, ask: Callable[[int, int], bool]
    ) -> None:
        """`ask` takes the allowance that is needed, and how much of that is new in this message."""
        self._process = process
        self._control = control
        self._outputs = outputs
        self._ask = ask
        self._start = process.read()
        self._held = self._start.resident
        #: So much has been announced since the last `settle`, which was at that time.
        self._announced = 0
        self._settled_at = -math.inf
        #: So much more may be announced before the kernel has to be asked.
        self._spare = 0
        #: After a refusal, all else in the same message is refused too, so that nothing runs on what is half made.
        self.has_refused = False

    @property
    def resident(self) -> int:
        """What the worker held at the last `settle`, without shared memory."""
        return self._start.resident

    @property
    def is_current(self) -> bool:
        """Whether too little has happened since the last `settle` for another to be worth its cost to a tiny run."""
        return self._announced < _NOTABLE_BYTES and time.monotonic() - self._settled_at < _NOTABLE_SECONDS

    def begin(self) -> None:
        """Begins a message, or goes on with one that has cleared up after a refusal."""
        self._spare = self._control.allowance - self._held - self._announced
        self.has_refused = False

    def reserve(self, size: int) -> None:
        """This is the listener of `reserve_memory`."""
        if size > self._spare:
            self._make_room(size)
        self._spare -= size
        self._announced += size

    def settle(self) -> int:
        """Tells the front what the worker holds. Returns by how much that has grown, without shared memory."""
        before = self._start.resident
        self._announced = 0
        self._settled_at = time.monotonic()
        self._start = self._process.read()
        self._held = self._control.held = self._start.resident + self._outputs.size
        return self._start.resident - before

    def _make_room(self, size: int) -> None:
        if self.has_refused:
            raise MemoryError
        now = self._process.read()
        # What has been announced and is still mapped counts, even if it has not been written to yet.
        promised = self._start.resident + min(self._announced, now.mapped - self._start.mapped)
        held = max(now.resident, promised) + self._outputs.size
        if held + size > self._control.allowance and not self._ask(held + size, held + size - self._held):
            self.has_refused = True
            self._spare = -1
            raise MemoryError
        self._spare = self._control.allowance - held

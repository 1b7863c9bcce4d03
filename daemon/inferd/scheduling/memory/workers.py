"""What one worker counts for in the account."""

import math
import time

from inferd.config.schema import NORMAL_PRIORITY
from inferd.ipc import messages
from inferd.ipc.shared_memory import ControlBlock, TensorBuffer
from inferd.scheduling.memory.account import Charge, Use
from inferd.scheduling.memory.broker import Claim, MemoryBroker

#: A worker takes about this much that it cannot measure: the pages that it has copied on write, and the kernel's own.
PROCESS_BYTES = 6 * 2**20
#: An allowance leaves this much beyond what is known to be needed, so that small allocations cost no message.
_SLACK_BYTES = 2**20


class WorkerMemory:
    """Keeps a worker's allowance, and its charge. The allowance only falls when the worker has given memory back."""

    def __init__(self, broker: MemoryBroker, control: ControlBlock, inputs: TensorBuffer) -> None:
        self._broker = broker
        self._control = control
        self._inputs = inputs
        self._charge: Charge | None = Charge(broker.account, Use.WORKERS)
        self._allowance = 0
        self._input_room = 0
        #: For each plan's id, this is what the worker last said that the plan holds.
        self.holdings: dict[int, messages.Holding] = {}
        #: It gave back all that it could then, and has not been given much since.
        self.pressed_at = -math.inf
        self.release_spare()

    def shortfall(self, inputs: int, growth: int = 0) -> int:
        """Gives what is not reserved yet of inputs of that size, and of so much more than the worker holds."""
        return max(0, inputs - self._input_room) + max(0, self._control.held + growth - self._allowance)

    def reserve(self, inputs: int, growth: int = 0) -> None:
        """The caller has made sure that there is room for the `shortfall`."""
        self._set(max(self._allowance, self._control.held + growth + _SLACK_BYTES), max(self._input_room, inputs))

    def reserve_if_free(self, inputs: int) -> bool:
        """Reserves room for the inputs of work that nobody waits for, or returns false."""
        is_free = self.shortfall(inputs) <= self._broker.room(Claim(NORMAL_PRIORITY, time.monotonic()), math.inf)
        if is_free:
            self.reserve(inputs)
        return is_free

    def grant(self, request: messages.Reserve, claim: Claim, whole: float) -> None:
        """Raises the allowance, or raises `NoRoomError`. `whole` is as for `MemoryBroker.room`."""
        room = self._broker.room(claim, whole)
        more = request.total - self._allowance
        if more > room:
            raise self._broker.shortage(request.need)
        # A run that keeps growing would otherwise ask at each allocation.
        spare = min(max(_SLACK_BYTES, request.need // 8), room - more)
        self._set(request.total + spare, self._input_room)

    def grant_if_free(self, request: messages.Reserve | messages.ReserveReply) -> None:
        """Answers a worker that is not running a client's request."""
        assert isinstance(request, messages.Reserve)
        self.grant(request, Claim(NORMAL_PRIORITY, time.monotonic()), request.need)

    def count_unannounced(self) -> None:
        """Follows a reply. What the worker holds counts, even if nothing asked for it."""
        if self._control.held > self._allowance:
            self._set(self._control.held, self._input_room)

    def release_spare(self) -> None:
        """Gives up what is reserved and not held. No run may be under way."""
        self._set(self._control.held + _SLACK_BYTES, self._inputs.size)

    def close(self) -> None:
        if self._charge:
            self._charge.resize(0)
            self._charge = None

    def _set(self, allowance: int, input_room: int) -> None:
        if not self._charge:
            return
        size = PROCESS_BYTES + allowance + input_room
        if self._broker.is_large(size - self._charge.size):
            self.pressed_at = -math.inf
        self._control.allowance = self._allowance = allowance
        self._input_room = input_room
        self._charge.resize(size)

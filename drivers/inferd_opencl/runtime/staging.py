"""The buffers through which a run's inputs and outputs pass."""

from abc import ABC, abstractmethod
from typing import Any, cast

import numpy as np

from inferd.graph import Array
from inferd_opencl.runtime.api import cl
from inferd_opencl.runtime.device import Device


class Staging(ABC):
    """A buffer that the host and the device own in turns. Only its `Execution` hands it over, and no call waits.

    `view` may be used once the event of `to_host` is complete, and until `to_device`.
    """

    view: Array
    _flags: int = cl.mem_flags.READ_WRITE

    def __init__(self, device: Device, queue: cl.CommandQueue, size: int, is_for_inputs: bool) -> None:
        self.allocation = device.allocate(size, self._flags)
        self._queue = queue
        self._is_for_inputs = is_for_inputs

    @abstractmethod
    def to_host(self) -> cl.Event | None: ...

    @abstractmethod
    def to_device(self) -> None: ...


class MappedStaging(Staging):
    """Maps the buffer, which copies nothing on a device that shares the host's memory."""

    _flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR

    def to_host(self) -> cl.Event:
        flags = cl.map_flags.WRITE_INVALIDATE_REGION if self._is_for_inputs else cl.map_flags.READ
        buffer = self.allocation.buffer
        shape = (self.allocation.size,)
        # PyOpenCL's type stub leaves out the event.
        mapping: Any = cl.enqueue_map_buffer(self._queue, buffer, flags, 0, shape, np.dtype("u1"), is_blocking=False)
        self.view, event = mapping
        return cast("cl.Event", event)

    def to_device(self) -> None:
        mapping = self.view.base
        assert isinstance(mapping, cl.MemoryMap)
        mapping.release(self._queue)


class CopiedStaging(Staging):
    """Copies between the buffer and an array on the host, for a device that has memory of its own."""

    def __init__(self, device: Device, queue: cl.CommandQueue, size: int, is_for_inputs: bool) -> None:
        super().__init__(device, queue, size, is_for_inputs)
        self.view = np.zeros(size, np.uint8)
        #: PyOpenCL waits for a copy when its event is dropped.
        self._upload: cl.Event | None = None

    def to_host(self) -> cl.Event | None:
        if self._is_for_inputs:
            return None
        return cl.enqueue_copy(self._queue, self.view, self.allocation.buffer, is_blocking=False)

    def to_device(self) -> None:
        if self._is_for_inputs:
            self._upload = cl.enqueue_copy(self._queue, self.allocation.buffer, self.view, is_blocking=False)

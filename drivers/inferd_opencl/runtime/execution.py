"""Runs a lowered graph. Buffers are allocated and arguments bound once, so that a run is enqueues and one wait."""

from collections.abc import Sequence

import numpy as np

from inferd.driver import DeclinedError, DriverError, Executable
from inferd.graph import Array
from inferd_opencl.runtime.api import cl, reporting
from inferd_opencl.runtime.buffer_sharing import share_buffers
from inferd_opencl.runtime.device import Allocation, Device
from inferd_opencl.runtime.lowered_graph import Launch, LoweredGraph, Slot
from inferd_opencl.runtime.programs import Programs
from inferd_opencl.runtime.staging import CopiedStaging, MappedStaging
from inferd_opencl.runtime.values import Constant, VirtualBuffer
from inferd_opencl.runtime.work_groups import BoundKernel, WorkSize, by_measurement, by_rule

#: Some drivers start nothing until they are flushed.
_LAUNCHES_PER_FLUSH = 24
#: These are the two flags of common.cl.
_FLAG_BYTES = 8


class Execution(Executable):
    """A lowered graph's buffers and kernels on a device. Only the thread that owns its queue may use it."""

    def __init__(self, lowered: LoweredGraph, device: Device, queue: cl.CommandQueue, programs: Programs) -> None:
        self._device = device
        self._queue = queue
        self._input_slots = lowered.input_slots
        self._output_slots = lowered.output_slots
        kind = MappedStaging if device.shares_memory else CopiedStaging
        self._inputs = kind(device, queue, lowered.inputs.size, is_for_inputs=True)
        self._outputs = kind(device, queue, lowered.outputs.size, is_for_inputs=False)
        buffers = {lowered.inputs: self._inputs.allocation, lowered.outputs: self._outputs.allocation}
        uses = []
        for launch in lowered.launches:
            uses.append([x for x in launch.arguments if isinstance(x, VirtualBuffer) and x not in buffers])
        for sharers in share_buffers(uses):
            buffers |= dict.fromkeys(sharers, device.allocate(sharers[0].size))
        self.allocations = set(buffers.values())
        self._bound = [self._bind(launch, programs, buffers) for launch in lowered.launches]
        self.use_groups([by_rule(bound) for bound in self._bound])
        self._is_broken = False
        self._clear_flags()
        self._hand_to_host()

    def use_groups(self, groups: Sequence[WorkSize]) -> None:
        enqueues = [
            (each.kernel, each.global_size(group), group) for each, group in zip(self._bound, groups, strict=True)
        ]
        starts = range(0, len(enqueues), _LAUNCHES_PER_FLUSH)
        self._batches = [enqueues[start : start + _LAUNCHES_PER_FLUSH] for start in starts]

    def tune(self) -> list[WorkSize]:
        """Each launch is timed on what those before it have made of zeros."""
        self._inputs.view.fill(0)
        self._hand_to_device()
        groups = [by_measurement(bound, self._queue) for bound in self._bound]
        self._clear_flags()
        self._hand_to_host()
        return groups

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        if self._is_broken:
            raise DriverError("an earlier run failed in the device")
        # The inputs are copied first, since one may be a view of the last run's outputs.
        for target, value in zip(_views(self._inputs.view, self._input_slots), inputs, strict=True):
            target[...] = value
        # The run overwrites such an input, and the reference driver needs it if the run is declined.
        kept = [value.copy() if np.may_share_memory(value, self._outputs.view) else value for value in inputs]
        self._is_broken = True
        with reporting("run on the device"):
            self._hand_to_device()
            self._enqueue()
            self._hand_to_host()
            has_overflowed, is_declined = self._outputs.view[:_FLAG_BYTES].view(np.int32).tolist()
            if has_overflowed or is_declined:
                self._hand_to_device()
                self._clear_flags()
                self._hand_to_host()
        self._is_broken = False
        if has_overflowed:
            raise DriverError("a value overflowed half precision")
        if is_declined:
            raise DeclinedError(kept)
        return _views(self._outputs.view, self._output_slots)

    def _enqueue(self) -> None:
        queue = self._queue
        enqueue = cl.enqueue_nd_range_kernel
        for batch in self._batches:
            for kernel, items, group in batch:
                enqueue(queue, kernel, items, group)
            queue.flush()

    def _hand_to_device(self) -> None:
        self._inputs.to_device()
        self._outputs.to_device()

    def _hand_to_host(self) -> None:
        self._inputs.to_host()
        last = self._outputs.to_host()
        assert last
        last.wait()

    def _clear_flags(self) -> None:
        cl.enqueue_copy(self._queue, self._outputs.allocation.buffer, np.zeros(_FLAG_BYTES, np.uint8))

    def _bind(self, launch: Launch, programs: Programs, buffers: dict[VirtualBuffer, Allocation]) -> BoundKernel:
        kernel = programs.kernel(launch.kernel, launch.defines)
        device = self._device
        arguments: list[Array | cl.Buffer | None] = [np.array(launch.work, np.int32), self._outputs.allocation.buffer]
        for argument in launch.arguments:
            if isinstance(argument, Constant):
                allocation = device.constant(*argument)
                self.allocations.add(allocation)
                arguments.append(allocation.buffer)
            else:
                arguments.append(buffers[argument].buffer if isinstance(argument, VirtualBuffer) else argument)
        if kernel.num_args != len(arguments):
            raise DriverError(f"the kernel {launch.kernel} takes {kernel.num_args} arguments, not {len(arguments)}")
        for position, value in enumerate(arguments):
            kernel.set_arg(position, value)
        limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device.handle)
        return BoundKernel(kernel, launch, min(limit, *device.handle.max_work_item_sizes[:2]))


def _views(memory: Array, slots: Sequence[Slot]) -> list[Array]:
    return [np.ndarray(tensor.fixed_shape, tensor.dtype.numpy, memory.data, offset) for tensor, offset in slots]

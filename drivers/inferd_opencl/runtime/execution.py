"""A recipe on a device. Buffers are allocated and arguments bound once, so that a run is enqueues and one wait."""

from collections.abc import Sequence

import numpy as np

from inferd.driver import DriverError, Executable
from inferd.graph import Array
from inferd_opencl.runtime.api import cl, reporting
from inferd_opencl.runtime.buffer_sharing import share_buffers
from inferd_opencl.runtime.device import Allocation, Device
from inferd_opencl.runtime.lowered_graph import Block, Constant, Launch, Recipe, Slot
from inferd_opencl.runtime.programs import Programs
from inferd_opencl.runtime.staging import Copied, Mapped
from inferd_opencl.runtime.work_groups import Bound, Size, by_measurement, by_rule

#: Some drivers start nothing until they are flushed.
_LAUNCHES_PER_FLUSH = 24
_FLAG_BYTES = 4


class Execution(Executable):
    def __init__(self, recipe: Recipe, device: Device, queue: cl.CommandQueue, programs: Programs) -> None:
        self._device = device
        self._queue = queue
        self._input_slots = recipe.input_slots
        self._output_slots = recipe.output_slots
        kind = Mapped if device.shares_memory else Copied
        self._inputs = kind(device, queue, recipe.inputs.size, is_for_inputs=True)
        self._outputs = kind(device, queue, recipe.outputs.size, is_for_inputs=False)
        blocks = {recipe.inputs: self._inputs.allocation, recipe.outputs: self._outputs.allocation}
        uses = [[x for x in launch.arguments if isinstance(x, Block) and x not in blocks] for launch in recipe.launches]
        for sharers in share_buffers(uses):
            blocks |= dict.fromkeys(sharers, device.allocate(sharers[0].size))
        self.allocations = set(blocks.values())
        self._bound = [self._bind(launch, programs, blocks) for launch in recipe.launches]
        self.use_groups([by_rule(bound) for bound in self._bound])
        self._is_broken = False
        self._clear_flag()
        self._hand_to_host()

    def use_groups(self, groups: Sequence[Size]) -> None:
        calls = [(each.kernel, each.covering(group), group) for each, group in zip(self._bound, groups, strict=True)]
        self._bursts = [calls[at : at + _LAUNCHES_PER_FLUSH] for at in range(0, len(calls), _LAUNCHES_PER_FLUSH)]

    def tune(self) -> list[Size]:
        """Each launch is timed on what those before it have made of zeros."""
        self._inputs.view.fill(0)
        self._hand_to_device()
        groups = [by_measurement(bound, self._queue) for bound in self._bound]
        self._clear_flag()
        self._hand_to_host()
        return groups

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        if self._is_broken:
            raise DriverError("an earlier run failed in the device")
        # First, since an input may be a view of the last run's outputs.
        for target, value in zip(_views(self._inputs.view, self._input_slots), inputs, strict=True):
            target[...] = value
        self._is_broken = True
        with reporting("run on the device"):
            self._hand_to_device()
            self._enqueue()
            self._hand_to_host()
            if has_overflowed := self._outputs.view[:_FLAG_BYTES].any():
                self._hand_to_device()
                self._clear_flag()
                self._hand_to_host()
        self._is_broken = False
        if has_overflowed:
            raise DriverError("a value overflowed half precision")
        return _views(self._outputs.view, self._output_slots)

    def _enqueue(self) -> None:
        queue = self._queue
        enqueue = cl.enqueue_nd_range_kernel
        for burst in self._bursts:
            for kernel, items, group in burst:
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

    def _clear_flag(self) -> None:
        cl.enqueue_copy(self._queue, self._outputs.allocation.buffer, np.zeros(_FLAG_BYTES, np.uint8))

    def _bind(self, launch: Launch, programs: Programs, blocks: dict[Block, Allocation]) -> Bound:
        kernel = programs.kernel(launch.kernel, launch.defines)
        device = self._device
        arguments: list[Array | cl.Buffer | None] = [np.array(launch.work, np.int32), self._outputs.allocation.buffer]
        for argument in launch.arguments:
            if isinstance(argument, Constant):
                self.allocations.add(allocation := device.constant(*argument))
                arguments.append(allocation.buffer)
            else:
                arguments.append(blocks[argument].buffer if isinstance(argument, Block) else argument)
        if kernel.num_args != len(arguments):
            raise DriverError(f"the kernel {launch.kernel} takes {kernel.num_args} arguments, not {len(arguments)}")
        for position, value in enumerate(arguments):
            kernel.set_arg(position, value)
        limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device.handle)
        return Bound(kernel, launch, min(limit, *device.handle.max_work_item_sizes[:2]))


def _views(memory: Array, slots: Sequence[Slot]) -> list[Array]:
    return [np.ndarray(tensor.fixed_shape, tensor.dtype.numpy, memory.data, offset) for tensor, offset in slots]

"""Chooses a device, and holds what all models in a process share on it."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from inferd.driver import DriverError, reserve_memory
from inferd.graph import Array
from inferd_opencl.runtime.api import cl, reporting

#: Kernels count elements and bytes in 32-bit integers.
_MAX_BUFFER_BYTES = 2**31 - 1
_opening = threading.Lock()


class Allocation:
    """A buffer that counts against the device's memory for as long as this lives."""

    def __init__(self, buffer: cl.Buffer) -> None:
        self.buffer = buffer
        self.size = int(buffer.size)


class Device:
    """An OpenCL device and its context, which all models in a process share.

    Several threads may use it. A lock guards its count of memory and its constants.
    """

    def __init__(self, handle: cl.Device) -> None:
        self.handle = handle
        self.name = handle.name.strip()
        self.context = cl.Context([handle])
        platform = handle.platform
        #: A Mali gives its driver's version as "3.0", and the build only in the device's.
        self.identity = " | ".join((platform.name, platform.version, self.name, handle.version, handle.driver_version))
        self.has_half_arithmetic = "cl_khr_fp16" in handle.extensions.split()
        self.shares_memory = False
        with suppress(cl.Error):  # This query is deprecated since OpenCL 2.0.
            self.shares_memory = bool(handle.host_unified_memory)
        #: `Programs` adds what it builds, keyed by the device's identity, the options and the source.
        self.programs: dict[str, cl.Program] = {}
        self._constants = weakref.WeakValueDictionary[str, Allocation]()
        self._allocations = weakref.WeakKeyDictionary[Allocation, int]()
        self._lock = threading.RLock()

    def allocate(self, size: int, flags: int = cl.mem_flags.READ_WRITE, content: Array | None = None) -> Allocation:
        """Counts the memory itself, since drivers allocate on first use, and a board could then run out and kill us."""
        if self.shares_memory:
            reserve_memory(size)
        with self._lock:
            free_bytes = self.handle.global_mem_size - sum(self._allocations.values())
            max_bytes = min(free_bytes, self.handle.max_mem_alloc_size, _MAX_BUFFER_BYTES)
            if size > max_bytes:
                raise DriverError(
                    f"the device's memory is exhausted: a buffer needs {size} bytes, and {max_bytes} would fit"
                )
            allocation = Allocation(cl.Buffer(self.context, flags, size, content))
            self._allocations[allocation] = size
        return allocation

    def constant(self, key: str, make: Callable[[], Array]) -> Allocation:
        """One copy serves every shape, queue and model that has this key."""
        with self._lock:
            if (allocation := self._constants.get(key)) is None:
                content = make()
                flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
                allocation = self._constants[key] = self.allocate(content.nbytes, flags, content)
        return allocation


def open_device(wanted: str, allow_cpu: bool) -> Device:
    """Raises `DriverError` with what is missing."""
    with _opening, reporting("open the OpenCL device"):
        return _opened(_choose(_listed(), wanted, allow_cpu))


@cache
def _opened(handle: cl.Device) -> Device:
    return Device(handle)


def platforms() -> list[cl.Platform]:
    with suppress(cl.Error):
        return list(cl.get_platforms())
    return []


def devices_of(found: list[cl.Platform]) -> list[cl.Device]:
    devices = []
    for platform in found:
        with suppress(cl.Error):
            devices += [device for device in platform.get_devices() if device.available]
    return devices


def full_name(device: cl.Device) -> str:
    return f"{device.platform.name}: {device.name.strip()}"


def _listed() -> list[cl.Device]:
    if not (found := platforms()):
        raise DriverError("there is no OpenCL on this machine")
    if not (devices := devices_of(found)):
        names = ", ".join(platform.name for platform in found)
        raise DriverError(f"OpenCL ({names}) shows no device; this user may lack access to the GPU's device node")
    return devices


def _choose(devices: list[cl.Device], wanted: str, allow_cpu: bool) -> cl.Device:
    names = {device: full_name(device) for device in devices}
    matching = [device for device in devices if wanted.casefold() in names[device].casefold()]
    if not matching:
        raise DriverError(f"no OpenCL device matches '{wanted}'; there are: {'; '.join(names.values())}")
    best = min(matching, key=lambda device: (is_cpu(device), not device.type & cl.device_type.GPU))
    if is_cpu(best) and not allow_cpu:
        raise DriverError(f"the only OpenCL device is the CPU ({names[best]}), and allow_cpu_device is not set")
    return best


def is_cpu(device: cl.Device) -> bool:
    """Mesa's software renderer may call itself a GPU."""
    return bool(device.type & cl.device_type.CPU) or "llvmpipe" in device.name

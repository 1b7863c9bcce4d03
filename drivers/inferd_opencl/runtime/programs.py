"""Compiles programs, and keeps their binaries on disk."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from inferd.driver import DriverCache, DriverError
from inferd_opencl.kernels.library import KernelLibrary, variant_name
from inferd_opencl.runtime.api import cl
from inferd_opencl.runtime.device import Device

_logger = logging.getLogger("inferd.opencl")

_MAX_LOG_CHARACTERS = 500


class Programs:
    """One session's compiled programs. Each comes from the kernel path, the device, the disk cache or a new build."""

    def __init__(self, device: Device, library: KernelLibrary, cache: DriverCache) -> None:
        self._device = device
        self._library = library
        self._cache = cache
        self._by_variant: dict[str, cl.Program] = {}

    def kernel(self, name: str, defines: Sequence[str]) -> cl.Kernel:
        """Returns a new kernel object, so that its arguments are the caller's alone."""
        program = self._library.program_of(name)
        variant = variant_name(program, defines)
        if variant not in self._by_variant:
            self._by_variant[variant] = self._program(program, defines, variant)
        try:
            return cl.Kernel(self._by_variant[variant], name)
        except cl.LogicError:
            raise DriverError(f"the program {variant} has no kernel '{name}'") from None

    def _program(self, program: str, defines: Sequence[str], variant: str) -> cl.Program:
        options = ["-cl-std=CL1.2", "-w", *(f"-D{define}" for define in sorted(defines))]
        if supplied := self._library.binary(program, defines):
            try:
                return self._load(supplied, options)
            except cl.Error as error:
                raise DriverError(f"{variant}.bin in kernel_path cannot be loaded: {_gist(error)}") from None
        source = self._library.source(program)
        known = self._device.programs
        key = "\n".join((self._device.identity, *options, source))
        if key not in known:
            known[key] = self._cached(key, options) or self._build(key, source, options, variant)
        return known[key]

    def _load(self, binary: bytes, options: list[str]) -> cl.Program:
        program: cl.Program = cl.Program(self._device.context, [self._device.handle], [binary]).build(options)
        return program

    def _cached(self, key: str, options: list[str]) -> cl.Program | None:
        if binary := self._cache.get(key):
            with suppress(cl.Error):  # A driver may have been replaced by one that has the same versions.
                return self._load(binary, options)
        return None

    def _build(self, key: str, source: str, options: list[str], variant: str) -> cl.Program:
        _logger.debug("building the OpenCL program %s", variant)
        try:
            program: cl.Program = cl.Program(self._device.context, source).build(options)
        except cl.Error as error:
            raise DriverError(f"the program {variant} does not build: {_gist(error)}") from None
        with suppress(cl.Error):
            if binary := program.binaries[0]:
                self._cache.put(key, binary)
        return program


def _gist(error: Exception) -> str:
    """Returns the compiler's errors on one line, or else the whole message."""
    lines = [line for line in str(error).splitlines() if "error" in line] or [str(error)]
    return " ".join("; ".join(lines).split())[:_MAX_LOG_CHARACTERS]

"""A compiled model as the front holds it, and how it gets one."""

import itertools
import os
import signal
from dataclasses import dataclass, field
from pathlib import Path

from inferd.config import Config, ModelSettings
from inferd.errors import ProcessError
from inferd.files import Stamp
from inferd.graph.errors import ModelError
from inferd.planning.plan import Description
from inferd.runtime import messages
from inferd.runtime.processes import ChildEndedError, Spawner

_ids = itertools.count(1)


@dataclass(eq=False)
class ServedModel:
    name: str
    version: int
    settings: ModelSettings
    description: Description
    #: Of the plan file. Its owner closes it once the model is unloaded.
    descriptor: int
    #: The SHA-256 of each file that it was made of.
    sources: dict[str, str | None]
    was_cached: bool
    id: int = field(default_factory=lambda: next(_ids))
    #: By method: the input shapes of the last request that succeeded.
    last_shapes: dict[str, list[tuple[int, ...]]] = field(default_factory=dict)


async def compile_in_child(
    spawner: Spawner, config: Config, name: str, version: int, path: Path, stamps: dict[Path, Stamp]
) -> ServedModel:
    """Raises `ModelError` with the reason for a refusal. Either way, adds each file that was looked at to `stamps`."""
    settings, limits = config.settings_for(name), config.repository
    memory = limits.compile_memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
    job = messages.Compile(
        bytes(path), settings, bytes(config.cache.dir), int(config.cache.max_size), limits.compile_timeout, int(memory)
    )
    child = spawner.spawn("compiler")
    try:
        reply, descriptors = await child.call(job)
    except ChildEndedError as error:
        if error.signal is signal.SIGALRM:
            raise ModelError(f"compiling it took more than {job.seconds:g} s (repository.compile_timeout)") from None
        if error.signal:  # a crash, or the kernel's choice when memory ran out
            raise ModelError(str(error)) from None
        raise
    finally:
        child.close()
    assert isinstance(reply, messages.Compiled | messages.Refused)
    stamps.update({path.parent / file: stamp for file, stamp in reply.stamps.items()})
    if isinstance(reply, messages.Refused):
        raise ModelError(reply.reason)
    if not descriptors:  # the kernel drops those that the receiver has no room for
        raise ProcessError("the daemon has too many open files")
    return ServedModel(name, version, settings, reply.description, descriptors[0], reply.sources, reply.was_cached)

"""Has a version compiled, or found in the cache, by a process of its own."""

import signal
from pathlib import Path

from inferd.config import Config
from inferd.errors import ProcessError
from inferd.files import Sources
from inferd.graph.errors import ModelError
from inferd.machine.memory import memory_limit
from inferd.repository.attempts import Stamps
from inferd.repository.catalog import Key
from inferd.runtime import messages
from inferd.runtime.child import ChildEndedError
from inferd.runtime.spawner import Spawner
from inferd.scheduling.served import ServedModel

#: The compiler ends itself at its time limit. This is for one that has been stopped, or is stuck in the kernel.
_GRACE_SECONDS = 30


def default_memory(config: Config) -> int:
    return memory_limit(config.scheduler.sysfs) * 3 // 4


async def compile_in_child(
    spawner: Spawner,
    config: Config,
    key: Key,
    path: Path,
    stamps: Stamps,
    *,
    serving: Sources | None = None,
    earlier: Sources | None = None,
) -> ServedModel | None:
    """None if the files are those that are `serving`. With `earlier`, their plan is taken from the cache.

    Raises `ModelError` for a refusal, and `ProcessError` for what may pass. Adds the files that it read to `stamps`.
    """
    settings, cache, seconds = config.settings_for(key[0]), config.cache, config.repository.compile_timeout
    memory = int(config.repository.compile_memory or default_memory(config))
    job = messages.Compile(
        bytes(path), settings, bytes(cache.dir), int(cache.max_size), seconds, memory, serving, earlier
    )
    child = spawner.spawn("compiler")
    try:
        reply, descriptors = await child.call(job, (), seconds + _GRACE_SECONDS)
    except ChildEndedError as error:
        if error.signal is signal.SIGALRM:  # perhaps only because the board was busy
            raise ProcessError(f"compiling it took more than {seconds:g} s (repository.compile_timeout)") from None
        if error.signal and not error.was_from_outside:
            raise ModelError(str(error)) from None
        raise
    finally:
        child.close()
    assert isinstance(reply, messages.Compiled | messages.Unchanged | messages.Refused)
    stamps.update({path.parent / file: stamp for file, stamp in reply.stamps.items()})
    if isinstance(reply, messages.Refused):
        raise (ProcessError if reply.may_pass else ModelError)(reply.reason)
    if isinstance(reply, messages.Unchanged):
        return None
    if not descriptors:  # the kernel drops those that the receiver has no room for
        raise ProcessError("the daemon has too many open files")
    return ServedModel(*key, path, reply.sources, settings, reply.description, descriptors[0], reply.was_cached)

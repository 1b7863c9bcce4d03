"""Has a version compiled, or found in the cache, by a process of its own."""

import signal
from pathlib import Path

from msgspec.structs import replace

from inferd.config import Config, ModelSettings
from inferd.errors import ProcessError
from inferd.files import Sources
from inferd.graph.errors import ModelError
from inferd.ipc import messages
from inferd.ipc.channel import Delivery
from inferd.ipc.child import ChildEndedError
from inferd.ipc.spawner import Spawner
from inferd.machine.cpus import Topology
from inferd.machine.memory import default_budget
from inferd.planning.verdict import Verdict
from inferd.repository.attempts import Reading
from inferd.repository.source.snapshots import Key
from inferd.scheduling.served import ServedModel

#: The compiler ends itself at its time limit. This is for one that has been stopped, or is stuck in the kernel.
_GRACE_SECONDS = 30


async def compile_in_child(
    spawner: Spawner,
    config: Config,
    key: Key,
    reading: Reading,
    settings: ModelSettings,
    *,
    serving: Sources | None = None,
    earlier: Sources | None = None,
    known_digests: frozenset[str] | None = None,
    may_be_tuned: bool = True,
) -> ServedModel | None:
    """None if the files are those that are `serving`. With `earlier`, their plan is taken from the cache.

    Raises `ModelError` for a refusal, and `ProcessError` for what may pass. Fills in `reading`.
    """
    path = reading.path
    job = _job(config, path, settings)
    job = replace(job, serving=serving, earlier=earlier, known_digests=known_digests, may_be_tuned=may_be_tuned)
    reply, descriptors = await _call(spawner, job)
    assert isinstance(reply, messages.Compiled | messages.Unchanged | messages.Refused)
    reading.stamps.update({path.parent / file: stamp for file, stamp in reply.stamps.items()})
    if isinstance(reply, messages.Refused):
        raise (ProcessError if reply.may_pass else ModelError)(reply.reason)
    reading.checksums = reply.checksums
    if isinstance(reply, messages.Unchanged):
        return None
    reading.tails = reply.tails
    return ServedModel(*key, path, reply.sources, settings, reply.description, _only(descriptors), reply.was_cached)


async def place_in_child(
    spawner: Spawner, config: Config, model: ServedModel, topology: Topology, may_measure: bool
) -> tuple[Verdict, ServedModel | None]:
    """With the model's second plan, if the verdict is in a device's favour. Raises as `compile_in_child` does."""
    order = messages.ForDevice(model.sources, topology, model.last_shapes, may_measure)
    reply, descriptors = await _call(spawner, replace(_job(config, model.path, model.settings), for_device=order))
    if isinstance(reply, messages.Refused):
        raise ProcessError(reply.reason)
    assert isinstance(reply, messages.Placed)
    return reply.verdict, model.make_twin(reply.description, _only(descriptors)) if reply.description else None


async def tune_in_child(spawner: Spawner, config: Config, model: ServedModel, room: int) -> ServedModel:
    """The same version, from a plan whose weights have at most `room` bytes. Raises as `compile_in_child` does."""
    order = messages.ForTuning(model.sources, model.last_shapes, room)
    reply, descriptors = await _call(spawner, replace(_job(config, model.path, model.settings), for_tuning=order))
    if isinstance(reply, messages.Refused):
        raise ModelError(reply.reason)
    assert isinstance(reply, messages.Compiled)
    place = (model.name, model.version, model.path)
    tuned = ServedModel(*place, reply.sources, model.settings, reply.description, _only(descriptors), was_cached=False)
    if reply.sources != model.sources:
        tuned.close()
        raise ModelError("its files changed meanwhile")
    return tuned


def _job(config: Config, path: Path, settings: ModelSettings) -> messages.Compile:
    seconds = config.repository.compile_timeout
    memory = config.repository.compile_memory or default_budget(config.scheduler.sysfs)
    return messages.Compile(bytes(path), settings, messages.CacheFolder.of(config), seconds, int(memory))


async def _call(spawner: Spawner, job: messages.Compile) -> Delivery:
    child = spawner.spawn("compiler")
    try:
        return await child.call(job, (), job.seconds + _GRACE_SECONDS)
    except ChildEndedError as error:
        if error.signal is signal.SIGALRM:  # perhaps only because the board was busy
            raise ProcessError(f"compiling it took more than {job.seconds:g} s (repository.compile_timeout)") from None
        if error.signal and not error.was_from_outside:
            raise ModelError(str(error)) from None
        raise
    finally:
        child.close()


def _only(descriptors: list[int]) -> int:
    if not descriptors:  # the kernel drops those that the receiver has no room for
        raise ProcessError("the daemon has too many open files")
    return descriptors[0]

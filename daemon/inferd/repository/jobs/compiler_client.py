"""The front's side of the compiler, which is a new process for each order."""

import signal
from dataclasses import dataclass, field
from pathlib import Path

from inferd.config import ModelSettings
from inferd.config.live import LiveConfig
from inferd.errors import ProcessError
from inferd.graph.errors import ModelError
from inferd.ipc import messages
from inferd.ipc.channel import Delivery
from inferd.ipc.child import ChildEndedError
from inferd.ipc.spawner import Spawner
from inferd.machine.cpus import Topology
from inferd.machine.memory import default_budget
from inferd.planning.verdict import Verdict
from inferd.repository.plan import ServedPlan
from inferd.repository.source.file_snapshot import Stamps
from inferd.repository.version import Version

#: The compiler ends itself at its time limit. This much more is for one that is stopped, or stuck in the kernel.
_GRACE_SECONDS = 30


@dataclass
class Reading:
    """What a compiler has seen of a version's files. `CompilerClient.build` fills it in, also for a refusal."""

    path: Path
    #: It has every file that was looked at, missing ones too.
    stamps: Stamps = field(default_factory=dict)
    #: For each file's name, these are the checksum files that vouch for it.
    checksums: dict[str, list[str]] = field(default_factory=dict)
    #: For each file that has new bytes, this is the digest of its tail.
    tails: dict[str, str | None] = field(default_factory=dict)


class CompilerClient:
    """Has plans made, or found in the cache. The caller owns each plan that it gets.

    Its coroutines raise `ModelError` for a refusal, and `ProcessError` for a failure that may pass. Cancelling one
    kills the compiler.
    """

    def __init__(self, spawner: Spawner, config: LiveConfig) -> None:
        self._spawner = spawner
        self._config = config

    async def build(
        self, reading: Reading, settings: ModelSettings, order: messages.Build | messages.Restore
    ) -> ServedPlan | None:
        """Gives None if the files are those that the order names as serving."""
        reply, descriptors = await self._call(reading.path, settings, order)
        assert isinstance(reply, messages.Compiled | messages.Unchanged | messages.Refused)
        reading.stamps.update({reading.path.parent / file: stamp for file, stamp in reply.stamps.items()})
        if isinstance(reply, messages.Refused):
            raise _error_for(reply)
        reading.checksums = reply.checksums
        if isinstance(reply, messages.Unchanged):
            return None
        reading.tails = reply.tails
        return ServedPlan(reply.description, reply.sources, _only(descriptors), reply.was_cached)

    async def tune(self, version: Version, room: int) -> ServedPlan:
        """Gives a tuned plan whose weights have at most `room` bytes."""
        sources = version.plan.sources
        order = messages.Tune(sources, version.recent.shapes, room)
        reply, descriptors = await self._call(version.path, version.settings, order)
        if isinstance(reply, messages.Refused):
            raise _error_for(reply)
        assert isinstance(reply, messages.Compiled)
        tuned = ServedPlan(reply.description, reply.sources, _only(descriptors))
        if tuned.sources != sources:
            tuned.close()
            raise ModelError("its files changed meanwhile")
        return tuned

    async def place(self, version: Version, topology: Topology, may_measure: bool) -> tuple[Verdict, ServedPlan | None]:
        """Gives a verdict on the version's devices, with a plan if that is in their favour."""
        sources = version.plan.sources
        order = messages.Place(sources, topology, version.recent.shapes, may_measure)
        reply, descriptors = await self._call(version.path, version.settings, order)
        if isinstance(reply, messages.Refused):
            raise _error_for(reply)
        assert isinstance(reply, messages.Placed)
        plan = ServedPlan(reply.description, sources, _only(descriptors)) if reply.description else None
        return reply.verdict, plan

    async def _call(self, path: Path, settings: ModelSettings, order: messages.Order) -> Delivery:
        config = self._config.current
        seconds = config.repository.compile_timeout
        memory = config.repository.compile_memory or default_budget(config.scheduler.sysfs)
        request = messages.Compile(bytes(path), settings, messages.CacheFolder.of(config), seconds, int(memory), order)
        child = self._spawner.spawn("compiler")
        try:
            return await child.call(request, (), seconds + _GRACE_SECONDS)
        except ChildEndedError as error:
            if error.signal is signal.SIGALRM:  # The board may only have been busy.
                raise ProcessError(f"compiling it took more than {seconds:g} s (repository.compile_timeout)") from None
            if error.signal and not error.was_from_outside:
                raise ModelError(str(error)) from None
            raise
        finally:
            child.close()


def _error_for(refusal: messages.Refused) -> Exception:
    return ProcessError(refusal.reason) if refusal.is_transient else ModelError(refusal.reason)


def _only(descriptors: list[int]) -> int:
    if not descriptors:  # The kernel drops those that the receiver has no room for.
        raise ProcessError("the daemon has too many open files")
    return descriptors[0]

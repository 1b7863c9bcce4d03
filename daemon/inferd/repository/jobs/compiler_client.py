"""The front's side of the compiler, which is a new process for each order."""

import asyncio
import signal
from dataclasses import dataclass, field
from pathlib import Path

from inferd.config import ModelSettings
from inferd.config.live import LiveConfig
from inferd.errors import NoRoomError, ProcessError
from inferd.files import stamp
from inferd.graph.errors import ModelError
from inferd.ipc import messages
from inferd.ipc.channel import Delivery
from inferd.ipc.child import ChildEndedError
from inferd.ipc.spawner import Spawner
from inferd.machine.cpus import Topology
from inferd.machine.memory import format_size
from inferd.modelfiles.graph_names import ENCODER, MERGED_DECODER, GraphName, file_of_part
from inferd.planning.verdict import Verdict
from inferd.repository.budget import OverBudgetError
from inferd.repository.host import CompilerRoom
from inferd.repository.plan import ServedPlan
from inferd.repository.source.file_snapshot import Stamps
from inferd.repository.version import Version

#: The compiler ends itself at its time limit. This much more is for one that is stopped, or stuck in the kernel.
_GRACE_SECONDS = 30
#: Beside requests on every core, tuning gets about a tenth of one.
_MAX_SLOWDOWN = 20
#: A compiler takes about this much for the readers, and so much for each byte of the model's own file.
_LEAST_BYTES = 48 * 2**20
_BYTES_PER_FILE_BYTE = 5
_SPARE_BYTES = 512 * 2**20
#: Some memory is always in use, so this share of what could be free counts as all.
_NEARLY_ALL = 0.85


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

    Its coroutines raise `ModelError` for a refusal, and `ProcessError` or `NoRoomError` for a failure that may pass.
    Cancelling one kills the compiler.
    """

    def __init__(self, spawner: Spawner, config: LiveConfig, room: CompilerRoom) -> None:
        self._room = room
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
        order = messages.Tune(sources, version.recent.shapes_to_tune_at, room)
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
        """Tries with the memory that is free, since most plans are in the cache, and then with more and more."""
        is_load = isinstance(order, messages.Build | messages.Restore) or settings.placement == "ordered"
        cap = self._config.memory.compiler
        likely = _LEAST_BYTES + _BYTES_PER_FILE_BYTE * await asyncio.to_thread(_size_of, path)
        least = _LEAST_BYTES if is_load else likely
        while True:
            # A GPU's driver maps far more than it uses, and would not say why it failed.
            plenty = cap if isinstance(order, messages.Place) else likely + _SPARE_BYTES
            sizes = min(least, cap), min(likely, cap), min(plenty, cap)
            async with self._room.memory(*sizes, may_wait=is_load) as (size, most):
                is_final = size >= min(cap, most * _NEARLY_ALL)
                if size < least and not is_final:
                    raise NoRoomError("memory", f"compiling it needs {format_size(least)} of memory, which is not free")
                # A library that finds no memory may crash, or take the file for damaged.
                is_in_doubt = size < likely and not is_final
                try:
                    delivery = await self._run(path, settings, order, size, is_load)
                except (ModelError, ChildEndedError):
                    if not is_in_doubt:
                        raise
                else:
                    reply = delivery[0]
                    if not isinstance(reply, messages.Refused) or size == cap:
                        return delivery
                    if reply.lacks_memory and is_final:
                        raise self._too_large(size)
                    if not (reply.lacks_memory or is_in_doubt):
                        return delivery
            least = likely = max(likely, 2 * size)

    async def _run(
        self, path: Path, settings: ModelSettings, order: messages.Order, reserved: int, is_load: bool
    ) -> Delivery:
        config = self._config.current
        seconds = config.repository.compile_timeout
        cache = messages.CacheFolder.of(config)
        cap = int(self._config.memory.compiler)
        request = messages.Compile(bytes(path), settings, cache, seconds, cap, int(reserved), order)
        is_tuning = isinstance(order, messages.Tune)
        child = self._spawner.spawn("compiler")
        try:
            # A race with a device goes by the clock, so it is never suspended.
            with self._room.giving_way(child, may_suspend=is_load or is_tuning, may_kill=not is_load):
                return await child.call(request, (), seconds * (_MAX_SLOWDOWN if is_tuning else 1) + _GRACE_SECONDS)
        except ChildEndedError as error:
            if error.signal in (signal.SIGALRM, signal.SIGPROF):  # The board may only have been busy.
                raise ProcessError(f"compiling it took more than {seconds:g} s (repository.compile_timeout)") from None
            if error.signal and not error.was_from_outside:
                raise ModelError(str(error)) from None
            raise
        finally:
            child.close()

    def _too_large(self, size: int) -> OverBudgetError:
        limit = format_size(self._config.memory.total)
        return OverBudgetError(
            f"compiling it needs more than the {format_size(size)} that the daemon and its models leave of {limit} "
            "(server.memory_limit)"
        )


def _size_of(path: Path) -> int:
    """Counts an encoder with its decoder. If a file is missing, the compiler says so."""
    name = GraphName.of(path)
    decoders = [path.with_name(file_of_part(MERGED_DECODER, path))] if name and name.part == ENCODER else []
    return sum(status.size for status in map(stamp, [path, *decoders]) if status)


def _error_for(refusal: messages.Refused) -> Exception:
    return ProcessError(refusal.reason) if refusal.is_transient else ModelError(refusal.reason)


def _only(descriptors: list[int]) -> int:
    if not descriptors:  # The kernel drops those that the receiver has no room for.
        raise ProcessError("the daemon has too many open files")
    return descriptors[0]

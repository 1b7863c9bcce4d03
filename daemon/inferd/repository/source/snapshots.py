"""The files that each version was last served from. They are kept in the cache, and so last through a restart."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from inferd.files import TOKENIZER_FILE, Sources, Status
from inferd.modelfiles.side_files import SideFiles
from inferd.planning.cache import digest_of, open_regular, write_atomically

#: A model's name, and a version.
Key = tuple[str, int]


class FileRecord(msgspec.Struct, frozen=True):
    """What a snapshot knows of a model's graph file, or of a file of its weights."""

    digest: str
    status: Status
    #: A digest of the file from its last weights on, if it has any.
    tail: str | None = None
    #: The status of each checksum file that vouches for it, by name.
    checksums: dict[str, Status] = {}
    #: Where on the disk it ends, if the file system tells.
    end_on_disk: int | None = None
    #: When it was made, if the file system tells.
    born_ns: int | None = None
    #: When inotify last saw it written or put in place, in seconds since the epoch. 0 is never.
    written_at: float = 0
    #: When it was delivered again with the same bytes, ahead of the version's other files. 0 means that it was not.
    came_ahead_ns: int = 0

    @property
    def identity(self) -> tuple[int | None, ...]:
        """It differs once the file has been replaced, or given another time."""
        return *self.status.of_content, self.born_ns


class Snapshot(msgspec.Struct, frozen=True):
    """All that one version consists of, at one time."""

    path: bytes
    #: The inode of the folder that has the model's file.
    folder: int
    sources: Sources
    #: The records of the graph's file and of its weights, by file name.
    files: dict[str, FileRecord]
    side_files: SideFiles = SideFiles()
    #: The status of each side file that shapes its answers, by file name.
    side_statuses: dict[str, Status] = {}
    fits_labels: bool = True
    #: Its folder has all that its task with text or speech needs.
    has_task: bool = False
    #: When its graph was replaced without its tokenizer, which may still follow. 0 means that it was not.
    graph_came_ahead_ns: int = 0

    @property
    def model_path(self) -> Path:
        return Path(os.fsdecode(self.path))

    @property
    def tokenizer(self) -> str | None:
        """The digest of its tokenizer, if it has one."""
        return self.sources.get(TOKENIZER_FILE) or self.sources.get(f"../{TOKENIZER_FILE}")


class _Entry(msgspec.Struct, frozen=True):
    """One version in the saved file."""

    key: Key
    snapshot: Snapshot
    was_serving: bool


class SnapshotStore:
    """The last served snapshot of each version. Only the code that loads models changes it.

    Plans are named by content, so a snapshot from another build finds none.
    """

    def __init__(self, cache: Path, root: Path) -> None:
        self._path = cache / f"{digest_of(bytes(root))}.served"
        self._saved: list[_Entry] = []
        with suppress(OSError, ValueError, msgspec.DecodeError), open_regular(self._path) as file:
            self._saved = msgspec.msgpack.decode(file.read(), type=list[_Entry])
        self._snapshots = {entry.key: entry.snapshot for entry in self._saved}
        self._restorable = {entry.key for entry in self._saved if entry.was_serving}

    def get(self, key: Key) -> Snapshot | None:
        return self._snapshots.get(key)

    def put(self, key: Key, snapshot: Snapshot) -> None:
        self._snapshots[key] = snapshot

    def restorable(self, name: str) -> set[int]:
        """The versions that served before the restart, and may have to serve again if their files cannot."""
        return {version for each, version in self._restorable if each == name}

    def give_up_restoring(self, name: str, versions: Iterable[int]) -> None:
        self._restorable -= {(name, version) for version in versions}

    def keep_only(self, found: Collection[Key], serving: Collection[Key], folders: Collection[Path]) -> None:
        """Forgets the versions that have left the directory, unless they may still stand in for another.

        In a folder that is still there, the weights may have outlived their graph, so that version is remembered too.
        """
        names = {name for name, _ in found}
        self._restorable = {key for key in self._restorable if key[0] in names}
        kept = {*found, *serving, *self._restorable}
        self._snapshots = {
            key: snapshot
            for key, snapshot in self._snapshots.items()
            if key in kept or (len(snapshot.files) > 1 and snapshot.model_path.parent in folders)
        }

    def changed_record(self, serving: Collection[Key]) -> list[_Entry] | None:
        """Gives the entries to pass to `save`, or None if they are the ones that were saved last."""
        record = [
            _Entry(key, self._snapshots[key], key in serving or key in self._restorable)
            for key in sorted(self._snapshots)
        ]
        return None if record == self._saved else record

    def save(self, record: list[_Entry]) -> None:
        """Blocks while it writes the entries. It ignores errors, since the compiler reports an unwritable cache."""
        self._saved = record
        with suppress(OSError):
            write_atomically(self._path, lambda file: file.write(msgspec.msgpack.encode(record))).close()

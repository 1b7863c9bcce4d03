"""Reads the model directory for the daemon, off the event loop."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from inferd.config import Config
from inferd.files import real_path
from inferd.graph import InferdError
from inferd.modelfiles.triton_config import TritonConfig
from inferd.repository.source.downloads import is_downloading
from inferd.repository.source.file_snapshot import Delay, FileSnapshot, Stamps
from inferd.repository.source.side_files import DirectoryReader, Listing
from inferd.repository.source.snapshots import Key
from inferd.repository.source.watcher import Watcher
from inferd.repository.source.writers import Writers


class KnownFiles(NamedTuple):
    """The files that the last load of a version read. Only a load finds out which external weights it has."""

    path: Path
    stamps: Stamps
    #: If this is true and the stamps are the same, no load is due and nobody needs to know who writes the files.
    is_current: bool


class Survey(NamedTuple):
    """All that one scan has found."""

    listing: Listing
    files: dict[Key, FileSnapshot]
    #: These are the models of which a graph or weights are being written.
    receiving: set[str]


class ModelDirectory:
    """Reports what is on the disk, and decides nothing. Only the repository uses it, for one scan at a time."""

    def __init__(self, root: Path, on_change: Callable[[], None]) -> None:
        self.root = root
        self.watcher = Watcher(on_change)
        self._on_change = on_change
        self._reader = DirectoryReader(root)
        #: For each model's name, this has what a client has given in the place of its `config.pbtxt`.
        self._overrides: dict[str, TritonConfig] = {}
        #: These are the models that clients are waiting to have loaded.
        self._asked_for: list[str] = []

    def first_listing(self, config: Config) -> Listing:
        """Blocks. Raises `ConfigError` if the directory cannot be read."""
        return self._reader.read_first(config)

    async def survey(self, config: Config, known: Mapping[Key, KnownFiles]) -> Survey:
        """Also watches the folders that it finds. Raises `OSError` if the directory cannot be read."""
        overrides = dict(self._overrides)
        try:
            survey = await asyncio.to_thread(self._survey, config, overrides, known, self.watcher.unclosed())
        except OSError:
            self.watcher.watch([self.root.parent, self.root])  # It may be a mount that will return.
            raise
        self.watcher.watch(survey.listing.scan.folders)
        return survey

    async def snapshot(self, files: Iterable[Path]) -> FileSnapshot:
        unclosed = self.watcher.unclosed()
        return await asyncio.to_thread(lambda: FileSnapshot.take(files, Writers(unclosed)))

    @contextmanager
    def asked_for(self, name: str, override: TritonConfig | None) -> Iterator[None]:
        """Spans a client's request to load a model. If that fails, the model gets its earlier configuration back."""
        before = self._overrides.get(name)
        self.set_override(name, override)
        self._asked_for.append(name)
        try:
            yield
        except InferdError:
            self.set_override(name, before)
            raise
        finally:
            self._asked_for.remove(name)

    def set_override(self, name: str, override: TritonConfig | None) -> None:
        self._overrides.pop(name, None)
        if override:
            self._overrides[name] = override
        self._on_change()

    def _survey(
        self, config: Config, overrides: dict[str, TritonConfig], known: Mapping[Key, KnownFiles], unclosed: list[Path]
    ) -> Survey:
        writers = Writers(unclosed)
        listing = self._reader.read(config, writers, overrides, self._asked_for)
        scan = listing.scan
        files = {}
        for (name, number), side_files in listing.side_files.items():
            found = scan.models[name][number]
            path = found.path
            last = known.get((name, number))
            if not last or last.path != path:
                last = KnownFiles(path, {}, is_current=False)
            paths = dict.fromkeys([path, *last.stamps, *side_files.stamps])
            snapshot = FileSnapshot.take(paths, writers, last.stamps if last.is_current else None)
            if not (last.is_current and snapshot.stamps == last.stamps) and is_downloading(found.folder):
                snapshot = FileSnapshot(snapshot.stamps, Delay("its download is under way", 1, is_brief=False))
            files[name, number] = snapshot
        # External weights may lie in a folder of their own, or behind a link.
        scan.folders += {real_path(path).parent for snapshot in files.values() for path in snapshot.stamps}
        receiving = {name for name in scan.models if writers.is_receiving(self.root, name)}
        return Survey(listing, files, receiving)

"""Decides whether the files of a version, which have been read and compiled, may take over."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from inferd.config import ModelSettings
from inferd.files import METADATA_FILE, Status, stamp
from inferd.graph.errors import ModelError
from inferd.modelfiles.interface import Interface
from inferd.modelfiles.side_files import SideFiles
from inferd.repository.attempts import Circumstances, Reading, seconds_unchanged
from inferd.repository.catalog import Catalog
from inferd.repository.provenance import Provenance, ProvenanceTracker
from inferd.repository.side_files import FoundSideFiles
from inferd.repository.snapshots import FileRecord, Key, Snapshot, Snapshots
from inferd.repository.updates import Update
from inferd.repository.watcher import Watcher
from inferd.scheduling.served import ServedModel
from inferd.vision.label_fit import label_misfit


class HeldBackError(ModelError):
    """The files may be only a part of an update."""


@dataclass(frozen=True)
class Decision:
    #: What is to serve. If only the side files are objected to, it is the model with its earlier ones.
    snapshot: Snapshot | None
    #: Why the files do not take over as they are.
    objection: ModelError | None = None
    #: Whether it should first wait a little for files that may follow.
    may_be_early: bool = False


class UpdateGuard:
    """Makes a version one snapshot: its graph, weights and side files take over together or not at all.

    Only the loader calls its coroutines, one at a time.
    """

    def __init__(self, catalog: Catalog, snapshots: Snapshots, watcher: Watcher) -> None:
        self._catalog, self._snapshots, self._watcher = catalog, snapshots, watcher
        self._tracker = ProvenanceTracker()
        #: By model name: when a client last asked for it to be loaded, on the monotonic clock.
        self._confirmed_at: dict[str, float] = {}
        #: The versions whose files have been broken or incomplete since their last snapshot.
        self._disturbed: set[Key] = set()

    def confirm(self, name: str, moment: float) -> None:
        """The model's files are meant as they were at that moment. That says nothing about later changes."""
        self._confirmed_at[name] = moment

    def circumstances(self, key: Key) -> Circumstances:
        name, version = key
        in_service = {*self._catalog.versions(name), *self._snapshots.restorable(name)}
        predecessor = max((each for each in in_service if each <= version), default=None)
        return Circumstances(predecessor, self._catalog.has_newer_pending(name, version))

    async def before_reading(self, key: Key, path: Path) -> None:
        await asyncio.to_thread(self._tracker.note_touches, self._known_files(key, path))

    async def after_failure(self, key: Key, reading: Reading) -> None:
        """The files that come next will be judged by how they are written."""
        self._disturbed.add(key)
        await self._trace(reading, self._known_files(key, reading.path))

    async def judge(self, key: Key, model: ServedModel, reading: Reading, side: FoundSideFiles) -> Decision:
        """The files must have stayed as they were read."""
        folder = reading.path.parent
        old = self._snapshots.get(key)
        names = [name for name, digest in model.sources.items() if digest and name != METADATA_FILE]
        traced = await self._trace(reading, [folder / name for name in names])
        provenance = {name: traced[folder / name] for name in names}
        new = _snapshot(model, reading, side, provenance, old, await asyncio.to_thread(stamp, folder))
        is_confirmed = self._is_confirmed(model.name, reading)

        update = old and Update(old, new, provenance)
        if update and not is_confirmed and (reason := update.why_incomplete()):
            self._disturbed.add(key)
            return Decision(None, HeldBackError(reason))
        # An update that was begun and then undone leaves no file ahead of the next one.
        if update and not update.changes_model and key not in self._disturbed:
            new = update.with_early_files_noted()
        self._disturbed.discard(key)

        version, has_newer_pending = self.circumstances(key)
        predecessor = self._snapshots.get((model.name, version)) if version else None
        settings = self._catalog.config.settings_for(model.name)
        same_model = old if old and old.sources == new.sources else None
        may_be_early = bool(
            predecessor
            and version in self._catalog.versions(model.name)
            and not is_confirmed
            and Update(predecessor, new, provenance).waits_for_side_files()
        )
        try:
            if same_model and has_newer_pending and new.side_files != same_model.side_files:
                raise HeldBackError("its side files have changed, and may belong to a newer version that is not served")
            misfit = await asyncio.to_thread(_misfit, model, settings, new.side_files)
            if misfit and predecessor and predecessor.fits_labels:
                raise ModelError(f"its labels do not fit it: {misfit}")
        except ModelError as objection:
            return Decision(same_model and _with_side_files_of(same_model, new), objection, may_be_early)
        return Decision(replace(new, fits_labels=not misfit), None, may_be_early)

    async def tidy(self) -> None:
        """Forgets what has left the directory."""
        catalog = self._catalog
        found = {(name, version): each for name, of in catalog.scan.models.items() for version, each in of.items()}
        self._snapshots.keep_only(found, catalog.serving_keys(), catalog.scan.version_folders)
        self._confirmed_at = {name: at for name, at in self._confirmed_at.items() if name in catalog.scan.models}
        self._disturbed &= found.keys()
        paths = {file for key, each in found.items() for file in self._known_files(key, each.path)}
        paths.update(file for key in self._snapshots for file in self._known_files(key))
        await asyncio.to_thread(self._tracker.keep_only, paths)

    def _known_files(self, key: Key, *others: Path) -> set[Path]:
        """The graph and the weights of the version's last snapshot."""
        if not (snapshot := self._snapshots.get(key)):
            return {*others}
        return {*others, *(snapshot.model_path.parent / name for name in snapshot.files)}

    async def _trace(self, reading: Reading, paths: Iterable[Path]) -> dict[Path, Provenance]:
        files = {path: status for path in paths if (status := reading.stamps.get(path))}
        return await asyncio.to_thread(self._tracker.trace, files, self._watcher.activities())

    def _is_confirmed(self, name: str, reading: Reading) -> bool:
        confirmed_at = self._confirmed_at.get(name)
        return confirmed_at is not None and seconds_unchanged(reading.stamps) >= time.monotonic() - confirmed_at


def _snapshot(
    model: ServedModel,
    reading: Reading,
    side: FoundSideFiles,
    provenance: Mapping[str, Provenance],
    old: Snapshot | None,
    folder: Status | None,
) -> Snapshot:
    def status_of(name: str) -> Status:
        status = reading.stamps[reading.path.parent / name]
        assert status
        return status

    known_tails = {file.digest: file.tail for file in old.files.values()} if old else {}
    files = {}
    side_statuses = dict(side.statuses)
    for name, digest in model.sources.items():
        if digest and name == METADATA_FILE:
            side_statuses[name] = status_of(name)
        elif digest:
            checksums = {file: status_of(file) for file in reading.checksums.get(name, ())}
            tail = known_tails[digest] if digest in known_tails else reading.tails.get(name)
            files[name] = FileRecord(digest, status_of(name), tail, checksums, provenance[name].end_on_disk)
    return Snapshot(
        bytes(reading.path), folder.inode if folder else 0, model.sources, files, side.content, side_statuses
    )


def _with_side_files_of(old: Snapshot, new: Snapshot) -> Snapshot:
    return replace(new, side_files=old.side_files, side_statuses=old.side_statuses, fits_labels=old.fits_labels)


def _misfit(model: ServedModel, settings: ModelSettings, side_files: SideFiles) -> str | None:
    """Why the labels do not fit the model, if they do not. Raises `ModelError` if `config.pbtxt` rules it out."""
    signature = model.description.methods[model.description.method(None)]
    Interface.of(signature, side_files.triton)
    return label_misfit(signature, settings.image, side_files.labels)

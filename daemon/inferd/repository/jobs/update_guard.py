"""Decides whether the files of a version, which have been read and compiled, may take over."""

import asyncio
import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from inferd.config import ModelSettings
from inferd.config.live import LiveConfig
from inferd.files import Status, is_side_file, stamp
from inferd.graph.errors import ModelError
from inferd.modelfiles.interface import Interface
from inferd.modelfiles.side_files import SideFiles
from inferd.modelfiles.task_specs import Unusable, kind_of
from inferd.repository.candidate import Circumstances
from inferd.repository.catalog import Catalog
from inferd.repository.jobs.compiler_client import Reading
from inferd.repository.plan import ServedPlan
from inferd.repository.source.directory import Survey
from inferd.repository.source.file_snapshot import Stamps
from inferd.repository.source.provenance import Provenance, ProvenanceTracker
from inferd.repository.source.side_files import FoundSideFiles
from inferd.repository.source.snapshots import FileRecord, Key, Snapshot, SnapshotStore
from inferd.repository.source.updates import Update
from inferd.repository.source.watcher import Watcher
from inferd.tasks.vision.label_fit import label_mismatch


class HeldBackError(ModelError):
    """The files may be only a part of an update."""


@dataclass(frozen=True)
class Decision:
    """The guard's judgement of one version's files."""

    #: This is what is to serve. If only the side files are objected to, it is the model with its earlier ones.
    snapshot: Snapshot | None
    #: This says why the files do not take over as they are.
    objection: ModelError | None = None
    #: This is true if the load should first wait a little for files that may follow.
    may_be_early: bool = False


@dataclass
class _Interim:
    """What has happened to a version's files since its last snapshot."""

    #: The files have been broken or incomplete.
    was_disturbed: bool = False
    #: These files were last held back.
    held: Snapshot | None = None
    #: The files were like this when a client asked for them to be loaded.
    confirmed: Stamps | None = None
    #: The side files were like this while a model was being copied that has not come yet.
    beside_transfer: dict[str, Status] | None = None


class PartialUpdateGuard:
    """Makes a version one snapshot: its graph, weights and side files take over together or not at all.

    Only the job queue calls its coroutines, one at a time.
    """

    def __init__(self, config: LiveConfig, catalog: Catalog, snapshots: SnapshotStore, watcher: Watcher) -> None:
        self._config = config
        self._catalog = catalog
        self._snapshots = snapshots
        self._watcher = watcher
        self._tracker = ProvenanceTracker()
        self._interims = defaultdict[Key, _Interim](_Interim)

    def confirm(self, key: Key, stamps: Stamps) -> None:
        """The version's files are meant as they are in these stamps. That says nothing about later changes."""
        self._interims[key].confirmed = stamps

    def observe(self, survey: Survey) -> None:
        """Follows a scan that the catalog has taken in."""
        # Side files that change while a model is being copied are that model's, also if its copy breaks off.
        for key, side_files in survey.listing.side_files.items():
            if key[0] in survey.receiving:
                self._interims[key].beside_transfer = side_files.statuses
        for key, candidate in self._catalog.candidates.items():
            objected_in = candidate.attempt and candidate.attempt.circumstances
            if objected_in and objected_in != self.circumstances(key):
                candidate.retry()

    def circumstances(self, key: Key) -> Circumstances:
        name, version = key
        in_service = {*self._catalog.versions(name), *self._snapshots.restorable(name)}
        predecessor = max((each for each in in_service if each <= version), default=None)
        return Circumstances(predecessor, self._catalog.has_newer_pending(name, version))

    async def before_reading(self, key: Key, path: Path) -> None:
        await asyncio.to_thread(self._tracker.note_touches, self._known_files(key, path))

    async def after_failure(self, key: Key, reading: Reading) -> None:
        """Notes how the refused files were written, since the next ones will be judged by that."""
        self._interims[key].was_disturbed = True
        self._end_transfers(key[0])
        await self._trace(reading, self._known_files(key, reading.path))

    async def judge(self, key: Key, plan: ServedPlan, reading: Reading, side: FoundSideFiles) -> Decision:
        """Decides whether the files may take over. They must have stayed as they were read."""
        old = self._snapshots.get(key)
        folder = reading.path.parent
        names = [name for name, digest in plan.sources.items() if digest and not is_side_file(name)]
        traced = await self._trace(reading, [folder / name for name in names])
        provenance = {name: traced[folder / name] for name in names}
        new = _snapshot(plan, reading, side, provenance, old, await asyncio.to_thread(stamp, folder))

        interim = self._interims[key]
        is_confirmed = interim.confirmed is not None and _agree(interim.confirmed, reading.stamps)
        update = old and Update(old, new, provenance, interim.held)
        if update and not is_confirmed and (reason := update.why_incomplete()):
            interim.was_disturbed = True
            interim.held = new
            return Decision(None, HeldBackError(reason))
        if not update or update.has_model_come or is_confirmed:
            self._end_transfers(key[0])
        # An update that was begun and then undone leaves no file ahead of the next one.
        if update and update.old.sources == new.sources and not interim.was_disturbed:
            new = update.with_early_files_noted()
        if update:
            new = replace(new, graph_came_ahead_ns=update.graph_came_ahead_ns)
        interim.was_disturbed = False
        interim.held = None

        decision = await self._judge_side_files(key, plan, new)
        predecessor = self.circumstances(key).predecessor
        if predecessor and predecessor in self._catalog.versions(key[0]) and not is_confirmed:
            serving = self._snapshots.get((key[0], predecessor))
            if serving and Update(serving, new, provenance).waits_for_side_files():
                return dataclasses.replace(decision, may_be_early=True)
        return decision

    async def _judge_side_files(self, key: Key, plan: ServedPlan, new: Snapshot) -> Decision:
        old = self._snapshots.get(key)
        same_model = old if old and old.sources == new.sources else None
        version, has_newer_pending = self.circumstances(key)
        predecessor = self._snapshots.get((key[0], version)) if version else None
        try:
            if same_model and new.side_files != same_model.side_files:
                if has_newer_pending:
                    raise HeldBackError(
                        "its side files have changed, and may belong to a newer version that is not served"
                    )
                if self._interims[key].beside_transfer == new.side_statuses != same_model.side_statuses:
                    raise HeldBackError(
                        "its side files came with a model whose copy broke off. Finish the copy, or touch them if "
                        "they are meant for this one"
                    )
            settings = self._config.current.settings_for(key[0])
            misfit = await asyncio.to_thread(_misfit, plan, settings, new.side_files)
            if misfit and predecessor and predecessor.fits_labels:
                raise ModelError(f"its labels do not fit it: {misfit}")
            task = plan.description.task
            # A graph that comes with no documents at all is taken to be meant for tensors.
            has_documents = any(digest and is_side_file(name) for name, digest in new.sources.items())
            if isinstance(task, Unusable) and has_documents and predecessor and predecessor.has_task:
                raise ModelError(f"unlike the version before it, it would take only tensors: {task.problem}")
        except ModelError as objection:
            return Decision(same_model and _with_side_files_of(same_model, new), objection)
        return Decision(replace(new, fits_labels=not misfit, has_task=bool(kind_of(task))))

    async def tidy(self) -> None:
        """Forgets what has left the directory, and lets go of the files of versions that have been superseded."""
        catalog = self._catalog
        found = catalog.candidates.keys()
        serving = catalog.serving_keys()
        self._snapshots.keep_only(found, serving, catalog.scan.version_folders)
        for key in self._interims.keys() - found:
            del self._interims[key]
        paths = {file for key in serving for file in self._known_files(key)}
        for key, candidate in catalog.candidates.items():
            attempt = candidate.attempt
            if attempt and (key in serving or attempt.refusal or not candidate.is_current):
                paths.update(attempt.stamps)
        await asyncio.to_thread(self._tracker.keep_only, paths)

    def _end_transfers(self, name: str) -> None:
        for key, interim in self._interims.items():
            if key[0] == name:
                interim.beside_transfer = None

    def _known_files(self, key: Key, *others: Path) -> set[Path]:
        """Gives the graph and the weights of the version's last snapshot, and the other paths."""
        if not (snapshot := self._snapshots.get(key)):
            return {*others}
        return {*others, *(snapshot.model_path.parent / name for name in snapshot.files)}

    async def _trace(self, reading: Reading, paths: Iterable[Path]) -> dict[Path, Provenance]:
        files = {path: status for path in paths if (status := reading.stamps.get(path))}
        return await asyncio.to_thread(self._tracker.trace, files, self._watcher.activities())


def _agree(some: Stamps, others: Stamps) -> bool:
    return all(some[path] == others[path] for path in some.keys() & others.keys())


def _snapshot(
    plan: ServedPlan,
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
    for name, digest in plan.sources.items():
        if digest and is_side_file(name):
            if status := reading.stamps[reading.path.parent / name]:  # A loop of links has none.
                side_statuses[name] = status
        elif digest:
            checksums = {file: status_of(file) for file in reading.checksums.get(name, ())}
            tail = known_tails[digest] if digest in known_tails else reading.tails.get(name)
            traced = provenance[name]
            files[name] = FileRecord(
                digest, status_of(name), tail, checksums, traced.end_on_disk, traced.born_ns, traced.written_at
            )
    return Snapshot(
        bytes(reading.path), folder.inode if folder else 0, plan.sources, files, side.content, side_statuses
    )


def _with_side_files_of(old: Snapshot, new: Snapshot) -> Snapshot:
    return replace(new, side_files=old.side_files, side_statuses=old.side_statuses, fits_labels=old.fits_labels)


def _misfit(plan: ServedPlan, settings: ModelSettings, side_files: SideFiles) -> str | None:
    """Says why the labels do not fit, if they do not. Raises `ModelError` if `config.pbtxt` rules the model out."""
    signature = plan.description.methods[plan.description.method(None)]
    Interface.of(signature, side_files.triton)
    return label_mismatch(signature, settings.image, side_files.labels)

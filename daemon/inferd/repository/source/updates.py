"""Whether a version's new files belong together, or are part new and part old. Pure logic."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath

from msgspec.structs import replace

from inferd.files import TOKENIZER_FILE
from inferd.modelfiles.graph_names import GraphName
from inferd.repository.source.provenance import Provenance
from inferd.repository.source.snapshots import FileRecord, Snapshot

#: A model and its side files wait so long for each other. After that, the change of one alone is taken to be meant.
SECONDS_FOR_SIDE_FILES = 3
#: A file that came again with the same bytes counts as part of an update that ends within this time.
_MAX_UPDATE_NS = 3600 * 10**9


@dataclass(frozen=True)
class Update:
    """The change from the snapshot that a version was last served from to its files as they are now."""

    old: Snapshot
    new: Snapshot
    #: The provenance of each of the new files, by name.
    provenance: Mapping[str, Provenance]
    #: The files that were last held back, if any have been since `old`. A copy may have gone over those.
    held: Snapshot | None = None

    def why_incomplete(self) -> str | None:
        """Returns None if the graph and its weights are whole, or if their owner has touched them to say so."""
        old = self.old
        new = self.new
        changed = self._changed()
        if new.folder != old.folder or self._is_another_choice():
            return None
        if not changed:
            return self._why_tokenizer_is_early()
        last_change = max(new.files[name].status.changed_ns for name in changed)
        since = [self.provenance[name] for name, file in new.files.items() if file.status.changed_ns >= last_change]
        if any(each.was_touched for each in since):
            return None
        if cut_off := next(filter(self._may_be_cut_off, changed), None):
            return (
                f"{cut_off} was overwritten in place and still ends with its old weights, "
                f"as after a copy that was cut off. Finish the copy, or touch the file if it is whole"
            )
        if old.files.keys() <= new.files.keys() - set(changed) and all(map(GraphName.of, map(PurePath, changed))):
            return None  # A folder's further graphs are arriving, and nothing has been replaced.
        if missing := [name for name in new.files if name not in changed and not self._came_with(name, last_change)]:
            return (
                f"only some of its files have been replaced: {_listed(missing)} did not come with "
                f"{_listed(changed)}. Copy the rest, or touch {missing[0]} if it is meant to stay"
            )
        return None

    @property
    def has_model_come(self) -> bool:
        """Whether the graph and its weights have been delivered, with new bytes or not."""
        return self.new.path != self.old.path or bool(self._changed()) or all(map(self._was_delivered, self.new.files))

    @property
    def graph_came_ahead_ns(self) -> int:
        if self.new.tokenizer != self.old.tokenizer:
            return 0
        return max(map(_delivered_ns, self.new.files.values())) if self.has_model_come else self.old.graph_came_ahead_ns

    def waits_for_side_files(self) -> bool:
        """Whether a model has come without its side files, or side files without their model."""
        old = self.old
        new = self.new
        if (new.path, new.sources, new.side_files) == (old.path, old.sources, old.side_files):
            return False
        if not self.has_model_come:
            return new.side_statuses != old.side_statuses
        is_any_stale = any(old.side_statuses.get(name) == status for name, status in new.side_statuses.items())
        return is_any_stale or len(new.side_statuses) < len(old.side_statuses)

    def with_early_files_noted(self) -> Snapshot:
        """The new snapshot of a model that has not changed. Files that came again may be ahead of ones that will."""
        ahead = {
            name: _delivered_ns(file) if self._was_delivered(name) else self.old.files[name].came_ahead_ns
            for name, file in self.new.files.items()
        }
        if all(ahead.values()):
            return self.new
        files = {name: replace(file, came_ahead_ns=ahead[name]) for name, file in self.new.files.items()}
        return replace(self.new, files=files)

    def _is_another_choice(self) -> bool:
        """Whether the config has chosen another of the folder's graphs."""
        old = self.old
        new = self.new
        names = [GraphName.of(snapshot.model_path) for snapshot in (old, new)]
        is_another_variant = len({name.variant for name in names if name}) > 1
        is_renamed = new.side_files.triton.model_filename != old.side_files.triton.model_filename
        return new.path != old.path and (is_renamed or is_another_variant)

    def _why_tokenizer_is_early(self) -> str | None:
        """With another tokenizer, the same graph would give wrong answers and no error."""
        old = self.old
        is_replaced = old.has_task and old.tokenizer and self.new.tokenizer and old.tokenizer != self.new.tokenizer
        if not is_replaced or self.has_model_come:
            return None
        graph = self.new.model_path.name
        moment = max(status.changed_ns for status in self.new.side_statuses.values())
        follows_graph = moment - old.graph_came_ahead_ns < _MAX_UPDATE_NS
        if follows_graph or any(self._came_with(name, moment) for name in self.new.files):
            return None
        return f"{TOKENIZER_FILE} has been replaced, and {graph} has not. Copy that too, or touch it if it is to stay"

    def _changed(self) -> list[str]:
        """A file under a new name counts unless it is a renamed one, or was lying in the folder all along."""
        old_digests = {file.digest for file in self.old.files.values()}

        def has_changed(name: str, file: FileRecord) -> bool:
            if old := self.old.files.get(name):
                return old.digest != file.digest
            return file.digest not in old_digests and self._was_delivered(name)

        return [name for name, file in self.new.files.items() if has_changed(name, file)]

    def _may_be_cut_off(self, name: str) -> bool:
        new = self.new.files[name]
        provenance = self.provenance[name]
        if new.checksums or provenance.looks_touched:
            return False
        earlier = [snapshot.files.get(name) for snapshot in (self.old, self.held) if snapshot]
        return any(_may_be_partly_overwritten(old, new, provenance) for old in earlier if old)

    def _came_with(self, name: str, moment_ns: int) -> bool:
        old = self.old.files.get(name)
        return self._was_delivered(name) or bool(old and moment_ns - old.came_ahead_ns < _MAX_UPDATE_NS)

    def _was_delivered(self, name: str) -> bool:
        """Whether it has been copied, touched or vouched for since the old snapshot. `chmod` does not count."""
        old = self.old.files.get(name)
        new = self.new.files[name]
        if not old:
            last_change = max(file.status.changed_ns for file in self.old.files.values())
            return max(_delivered_ns(new), new.written_at * 1e9) >= last_change
        known = {file: status.of_content for file, status in old.checksums.items()}
        if any(known.get(file) != status.of_content for file, status in new.checksums.items()):
            return True
        # A copy of weights that broke off in their frozen part has changed no byte either.
        if name != self.new.model_path.name and self._may_be_cut_off(name):
            return False
        if new.status.changed_ns != old.status.changed_ns and new.identity != old.identity:
            return True
        # `cp -p` of the same file leaves the same status as `chmod` does, but inotify has seen it.
        return _was_seen_written(old, new)


def _may_be_partly_overwritten(old: FileRecord, new: FileRecord, provenance: Provenance) -> bool:
    """Whether one file has been written to, still has its old tail, and shows no sign that the writer finished."""
    is_same_file = (new.status.inode, new.born_ns, new.status.size) == (old.status.inode, old.born_ns, old.status.size)
    if not is_same_file or new.status.modified_ns == old.status.modified_ns or new.tail is None or new.tail != old.tail:
        return False
    is_backdated = new.status.modified_ns < min(old.status.changed_ns, new.status.changed_ns)
    was_only_dated = new.digest == old.digest and provenance.had_attributes_set and not _was_seen_written(old, new)
    # A file system may also move a file by itself, so this counts only where there is no better sign.
    has_new_end = not provenance.was_watched and len({old.end_on_disk, new.end_on_disk} - {None}) == 2
    return not (provenance.was_truncated or provenance.has_source_time or is_backdated or was_only_dated or has_new_end)


def _was_seen_written(old: FileRecord, new: FileRecord) -> bool:
    return new.written_at not in (0, old.written_at)


def _delivered_ns(file: FileRecord) -> int:
    return max(status.changed_ns for status in (file.status, *file.checksums.values()))


def _listed(names: list[str], max_shown: int = 3) -> str:
    return ", ".join(names[:max_shown]) + (f" and {len(names) - max_shown} more" if len(names) > max_shown else "")

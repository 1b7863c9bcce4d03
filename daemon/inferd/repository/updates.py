"""Whether a version's new files belong together, or are part new and part old. Pure logic."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from inferd.repository.attempts import SETTLE_SECONDS
from inferd.repository.provenance import Provenance
from inferd.repository.snapshots import FileRecord, Snapshot

#: A model and its side files wait so long for each other. After that, the change of one alone is taken to be meant.
SECONDS_FOR_SIDE_FILES = 3
#: A file that came again with the same bytes counts as part of an update that ends within this time.
_LONGEST_UPDATE_NS = 3600 * 10**9


@dataclass(frozen=True)
class Update:
    """The step from the snapshot that a version was last served from to its files as they are now."""

    old: Snapshot
    new: Snapshot
    #: By name, for each of the new files.
    provenance: Mapping[str, Provenance]

    @property
    def changes_model(self) -> bool:
        return self.new.sources != self.old.sources

    def why_incomplete(self) -> str | None:
        """None if the graph and its weights are whole, or if their owner has confirmed them."""
        old, new = self.old, self.new
        changed = self._changed()
        if not changed or (new.path, new.folder) != (old.path, old.folder):
            return None
        last_change = max(new.files[name].status.changed_ns for name in changed)
        since = [self.provenance[name] for name, file in new.files.items() if file.status.changed_ns >= last_change]
        if any(each.was_touched for each in since):
            return None
        if cut_off := next(filter(self._may_be_cut_off, changed), None):
            return (
                f"{cut_off} was overwritten in place and still ends with its old weights, "
                f"as after a copy that was cut off. Copy it again, or touch it if it is whole"
            )
        if missing := [name for name in new.files if name not in changed and not self._came_with(name, last_change)]:
            return (
                f"only some of its files have been replaced: {', '.join(missing)} did not come with "
                f"{', '.join(changed)}. Copy the rest, or touch {missing[0]} if it is meant to stay"
            )
        return None

    def waits_for_side_files(self) -> bool:
        """Whether a model has come without its side files, or side files without their model."""
        old, new = self.old, self.new
        if (new.path, new.sources, new.side_files) == (old.path, old.sources, old.side_files):
            return False
        has_model_come = new.path != old.path or bool(self._changed()) or all(map(self._was_delivered, new.files))
        if not has_model_come:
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

    def _changed(self) -> list[str]:
        digests = {name: file.digest for name, file in self.old.files.items()}
        return [name for name, file in self.new.files.items() if digests.get(name) != file.digest]

    def _may_be_cut_off(self, name: str) -> bool:
        old, new, provenance = self.old.files.get(name), self.new.files[name], self.provenance[name]
        if not old or (new.status.inode, new.status.size) != (old.status.inode, old.status.size):
            return False
        is_backdated = new.status.modified_ns < min(old.status.changed_ns, new.status.changed_ns)
        has_source_time = provenance.has_source_time or is_backdated
        # A file system may also move a file by itself, so this counts only where there is no better sign.
        places = {old.end_on_disk, new.end_on_disk}
        has_new_end = not provenance.was_watched and len(places - {None}) == 2
        was_rewritten = provenance.was_truncated or has_new_end or has_source_time
        is_whole = was_rewritten or new.checksums or provenance.looks_touched
        return new.tail is not None and new.tail == old.tail and not is_whole

    def _came_with(self, name: str, moment_ns: int) -> bool:
        came_ahead_ns = self.old.files[name].came_ahead_ns
        return self._was_delivered(name) or moment_ns - came_ahead_ns < _LONGEST_UPDATE_NS

    def _was_delivered(self, name: str) -> bool:
        """Whether it has been written, touched or vouched for since the old snapshot. `chmod` does not count."""
        old, new = self.old.files.get(name), self.new.files[name]
        if not old:
            return True
        known = {file: status.of_content for file, status in old.checksums.items()}
        if any(known.get(file) != status.of_content for file, status in new.checksums.items()):
            return True
        if new.status.changed_ns != old.status.changed_ns and new.status.of_content != old.status.of_content:
            return True
        # `cp -p` of the same file leaves the same status as `chmod` does, but inotify has seen it.
        return self.provenance[name].written_at > old.status.changed_ns / 1e9 + SETTLE_SECONDS


def _delivered_ns(file: FileRecord) -> int:
    return max(status.changed_ns for status in (file.status, *file.checksums.values()))

"""Reads the files that say more about a model: its labels, and Triton's `config.pbtxt`."""

import hashlib
import math
import time
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from inferd.checksums import stated_digests
from inferd.config import Config
from inferd.errors import ConfigError, reason_of
from inferd.files import CHECKSUM_SUFFIX, Stamp, Status, checksum_files, real_path, stamp
from inferd.labels import Labels
from inferd.modelfiles.side_files import SideFiles
from inferd.modelfiles.triton_config import TritonConfig, is_inside_folder
from inferd.planning.cache import open_regular
from inferd.repository.source.file_snapshot import Stamps
from inferd.repository.source.layout import FoundVersion, Scan, scan_directory
from inferd.repository.source.snapshots import Key

TRITON_FILE = "config.pbtxt"

_LABELS_FILE = "labels.txt"
_MAX_BYTES = 4 * 2**20

#: It gets a file's name, as errors show it, and its content. It may raise `ValueError`.
_Parser = Callable[[str, bytes], Any]


@dataclass
class FoundSideFiles:
    """The side files of one version as they are on the disk. They serve only once the loader has accepted them."""

    content: SideFiles = field(default_factory=SideFiles)
    #: For every file that was looked for.
    stamps: Stamps = field(default_factory=dict)
    #: By name, for those that shape the model's answers.
    statuses: dict[str, Status] = field(default_factory=dict)
    #: Why the version cannot be loaded with them.
    fault: str | None = None


@dataclass
class Listing:
    """All that one pass over the model directory has found."""

    scan: Scan
    #: By model name. For a file that has turned bad or has just gone, it is what that held before.
    triton: dict[str, TritonConfig] = field(default_factory=dict)
    side_files: dict[Key, FoundSideFiles] = field(default_factory=dict)
    #: On the monotonic clock: when it is out of date even if no file changes.
    expires_at: float = math.inf

    def problems(self) -> list[str]:
        found = self.side_files.values()
        labels = {each for version in found for each in version.content.labels.values() if each.problem}
        ignored = {name: each.ignored for name, each in self.triton.items() if each.ignored}
        return [
            *self.scan.problems(),
            *dict.fromkeys(version.fault for version in found if version.fault),
            *(f"{name}/{TRITON_FILE}: these are ignored: {', '.join(keys)}" for name, keys in ignored.items()),
            *(f"{each.source}: {each.problem}" for each in labels),
        ]


class _File(NamedTuple):
    """A file that is not there has neither a value nor an error."""

    stamp: Stamp
    digest: str | None = None
    value: Any = None
    error: str | None = None


class DirectoryReader:
    """A file is read again only when it has changed, and not while it is being written. For one thread at a time."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._files: dict[tuple[Path, _Parser], _File] = {}
        self._used: set[tuple[Path, _Parser]] = set()
        self._being_written: Container[Path] = ()
        #: By model name: the last good `config.pbtxt`, and for one that has gone, until when it stays in force.
        self._triton: dict[str, TritonConfig] = {}
        self._missing_until: dict[str, float] = {}

    def read(
        self,
        config: Config,
        being_written: Container[Path],
        overrides: Mapping[str, TritonConfig],
        asked_for: Container[str] = (),
    ) -> Listing:
        """An override takes the place of its model's `config.pbtxt`. Raises `OSError` if the root is unreadable.

        A `config.pbtxt` that has gone stays in force for a while, unless a client has just asked for its model.
        """
        self._used = set()
        self._being_written = being_written
        triton = dict(overrides)
        faults: dict[str, str] = {}

        now = time.monotonic()
        earlier_gaps = self._missing_until
        self._missing_until = {}

        def model_filename(name: str) -> str | None:
            file = _File(None, value=overrides[name]) if name in overrides else self._triton_file(name)
            known: TritonConfig | None = file.value
            if file.error:
                faults[name] = f"{name}/{TRITON_FILE}: {file.error}"
                known = self._triton.get(name)
            elif not known and name in self._triton and name not in asked_for:
                until = earlier_gaps.get(name, now + config.repository.removal_delay)
                if now < until:
                    self._missing_until[name] = until
                    known = self._triton[name]
            if known:
                triton[name] = known
            return known.model_filename if known else None

        scan = scan_directory(self._root, model_filename, lambda name: config.models.get(name, {}).get("variant"))
        listing = Listing(scan, triton)
        listing.expires_at = min(self._missing_until.values(), default=math.inf)
        for name, versions in listing.scan.models.items():
            for version, found in versions.items():
                try:
                    side_files = self.side_files_of(name, found, config, overrides.get(name))
                except Exception as error:  # One model's files must not hide the others.
                    side_files = FoundSideFiles(fault=f"its side files cannot be read: {reason_of(error)}")
                listing.side_files[name, version] = side_files
        # An ensemble has nothing but its configuration.
        for name in faults.keys() - listing.scan.models.keys():
            listing.scan.skip(name, faults[name])
        self._files = {key: self._files[key] for key in self._used}
        self._triton = {name: each for name, each in triton.items() if name not in overrides}
        return listing

    def read_first(self, config: Config) -> Listing:
        """For a start. Raises `ConfigError` if the directory cannot be read."""
        try:
            return self.read(config, (), {})
        except OSError as error:
            raise ConfigError(f"cannot read the model directory {self._root}: {error.strerror}") from None

    def side_files_of(
        self, name: str, model: FoundVersion, config: Config, override: TritonConfig | None = None
    ) -> FoundSideFiles:
        found = FoundSideFiles()
        triton = override or TritonConfig()
        if not override:
            path = self._root / name / TRITON_FILE
            file = self._checked(path, _parse_triton, model, found)
            triton = file.value or (self._triton[name] if name in self._missing_until else triton)
            found.fault = file.error and f"{name}/{TRITON_FILE}: {file.error}"
            if file.stamp and (triton.inputs or triton.outputs or triton.model_filename or triton.state):
                found.statuses[self._shown(path)] = file.stamp
        found.content = SideFiles(self._labels_of(name, model, config, triton, found), triton)
        return found

    def _labels_of(
        self, name: str, model: FoundVersion, config: Config, triton: TritonConfig, found: FoundSideFiles
    ) -> dict[str | None, Labels]:
        def read(path: Path, parse: _Parser = Labels.parse) -> Labels | None:
            file = self._checked(path, parse, model, found)
            shown = self._shown(path)
            if file.stamp:
                found.statuses[shown] = file.stamp
            return Labels(shown, problem=file.error) if file.error else file.value

        is_bare = model.folder == self._root
        home = self._root if is_bare else self._root / name
        given = config.settings_for(name).labels
        if isinstance(given, tuple):
            return {None: Labels(f"models.{name}.labels", given, may_be_numbered=False)}
        if given:
            return {None: read(home / given) or Labels(given, problem="there is no such file")}

        labels: dict[str | None, Labels] = {}
        named: set[Path] = set()
        for port in triton.outputs:
            if not (file := port.label_filename):
                continue
            homes = (real_path(self._root), real_path(home))
            if is_inside_folder(file) and any(map(real_path(home / file).is_relative_to, homes)):
                named.add(home / file)
                missing = Labels(f"{name}/{file}", problem="there is no such file")
                labels[port.name] = read(home / file, Labels.parse_triton) or missing
            else:
                labels[port.name] = Labels(f"{name}/{TRITON_FILE}", problem=f"{file!r} is outside the model's folder")
        folders = dict.fromkeys([model.path.parent, model.folder, home])
        places = [model.path.with_suffix(f".{_LABELS_FILE}")] if is_bare else [each / _LABELS_FILE for each in folders]
        # A file that the configuration gives to one output is not also for the others.
        if nearest := next(filter(None, (read(place) for place in places if place not in named)), None):
            labels[None] = nearest
        return labels

    def _triton_file(self, name: str) -> _File:
        return self._file(self._root / name / TRITON_FILE, _parse_triton)

    def _checked(self, path: Path, parse: _Parser, model: FoundVersion, found: FoundSideFiles) -> _File:
        """It has an error if its own checksum file, or one of the model's, gives it another digest."""
        file = self._file(path, parse)
        found.stamps[path] = file.stamp
        if not file.digest:
            return file
        own = path.with_name(path.name + CHECKSUM_SUFFIX)
        for checksums in (own, *(model.path.with_name(name) for name in checksum_files(model.path))):
            listed = self._file(checksums, _as_it_is)
            found.stamps[checksums] = listed.stamp
            named, every = stated_digests(listed.value or b"", path.name)
            if (wanted := named or (every if checksums == own else None)) and file.digest not in wanted:
                error = f"it has the SHA-256 {file.digest}, and {checksums.name} asks for {min(wanted)}"
                return _File(file.stamp, file.digest, error=error)
        return file

    def _file(self, path: Path, parse: _Parser) -> _File:
        now = stamp(path)
        known = self._files.get((path, parse))
        if not known or (known.stamp != now and path not in self._being_written):
            known = self._files[path, parse] = self._read(path, now, parse) if now else _File(None)
        self._used.add((path, parse))
        return known

    def _read(self, path: Path, status: Status, parse: _Parser) -> _File:
        try:
            with open_regular(path) as file:
                content = file.read(_MAX_BYTES + 1)
            if len(content) > _MAX_BYTES:
                return _File(status, error=f"it has more than {_MAX_BYTES} bytes")
            return _File(status, hashlib.sha256(content).hexdigest(), parse(self._shown(path), content))
        except OSError as error:
            return _File(status, error=f"cannot read it: {error.strerror or error}")
        except Exception as error:
            return _File(status, error=str(error) if isinstance(error, ValueError) else reason_of(error))

    def _shown(self, path: Path) -> str:
        shown = path.relative_to(self._root) if path.is_relative_to(self._root) else path
        return str(shown).encode(errors="replace").decode()


def _parse_triton(shown: str, content: bytes) -> TritonConfig:
    return TritonConfig.from_text(content)


def _as_it_is(shown: str, content: bytes) -> bytes:
    return content

"""The files that say more about a model, and are no part of it: labels, and Triton's `config.pbtxt`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, TypeVar

from inferd.config import Config
from inferd.files import Stamp, real_path, stamp
from inferd.labels import Labels, OutputLabels
from inferd.planning.cache import open_regular
from inferd.repository.layout import Scan
from inferd.repository.triton_config import TritonConfig

_TRITON_FILE, _LABELS_FILE = "config.pbtxt", "labels.txt"
_MOST_BYTES = 4 * 2**20

_Parsed = TypeVar("_Parsed")


@dataclass
class SideFiles:
    #: By model name. For a file that has turned bad, it is what that held before.
    triton: dict[str, TritonConfig] = field(default_factory=dict)
    #: By model name: why its `config.pbtxt` cannot be used.
    faults: dict[str, str] = field(default_factory=dict)
    #: By name and version.
    labels: dict[tuple[str, int], OutputLabels] = field(default_factory=dict)

    def problems(self) -> list[str]:
        ignored = [
            f"{name}/{_TRITON_FILE}: these are ignored: {', '.join(each.ignored)}"
            for name, each in self.triton.items()
            if each.ignored
        ]
        files = {labels for by_output in self.labels.values() for labels in by_output.values()}
        return [
            *self.faults.values(),
            *ignored,
            *(f"{labels.source}: {labels.problem}" for labels in files if labels.problem),
        ]


class SideFileReader:
    """A file is read again only when it has changed, and not while it is being written. For one thread at a time."""

    def __init__(self, root: Path) -> None:
        self._root, self._last = root, SideFiles()
        self._known: dict[Path, tuple[Stamp, Any]] = {}
        self._used: set[Path] = set()
        self._unclosed: Collection[Path] = ()

    def read(
        self, scan: Scan, config: Config, unclosed: Collection[Path], overrides: Mapping[str, TritonConfig]
    ) -> SideFiles:
        found, self._used, self._unclosed = SideFiles(), set(), unclosed
        for name, versions in scan.models.items():
            triton, fault = (overrides[name], None) if name in overrides else self.triton_of(name)
            if fault:
                found.faults[name], triton = fault, self._last.triton.get(name)
            if triton:
                found.triton[name] = triton
            for version, each in versions.items():
                found.labels[name, version] = self.labels_of(name, each.path, config, triton)
        self._known, self._last = {path: self._known[path] for path in self._used}, found
        return found

    def triton_of(self, name: str) -> tuple[TritonConfig | None, str | None]:
        """Or else why it cannot be used. Neither, if the model has none."""
        triton = self._file(self._root / name / _TRITON_FILE, _triton_or_why_not)
        return (None, f"{name}/{_TRITON_FILE}: {triton}") if isinstance(triton, str) else (triton, None)

    def labels_of(self, name: str, model: Path, config: Config, triton: TritonConfig | None) -> OutputLabels:
        is_bare, given = model.parent == self._root, config.settings_for(name).labels
        home = self._root if is_bare else self._root / name
        if isinstance(given, tuple):
            return {None: Labels(f"models.{name}.labels", given, may_be_numbered=False)}
        if given:
            return {None: self._labels(home / given) or Labels(given, problem="there is no such file")}
        places = (
            [model.with_suffix(f".{_LABELS_FILE}")] if is_bare else [model.parent / _LABELS_FILE, home / _LABELS_FILE]
        )
        nearest = next(filter(None, map(self._labels, places)), None)
        labels: dict[str | None, Labels] = {None: nearest} if nearest else {}
        for output, file in triton.label_files.items() if triton else ():
            is_inside = not PurePath(file).is_absolute() and ".." not in PurePath(file).parts and "\0" not in file
            if not (is_inside and real_path(home / file).is_relative_to(real_path(self._root))):
                labels[output] = Labels(f"{name}/{_TRITON_FILE}", problem=f"{file!r} is outside the model's folder")
            else:
                labels[output] = self._labels(home / file) or Labels(f"{name}/{file}", problem="there is no such file")
        return labels

    def _labels(self, path: Path) -> Labels | None:
        shown = str(path.relative_to(self._root) if path.is_relative_to(self._root) else path)
        labels = self._file(path, lambda content: Labels.parse(shown, content))
        return Labels(shown, problem=labels) if isinstance(labels, str) else labels

    def _file(self, path: Path, parse: Callable[[bytes], _Parsed]) -> _Parsed | str | None:
        """None if there is none. Text says why it cannot be read."""
        now, known = stamp(path), self._known.get(path)
        if not known or (known[0] != now and path not in self._unclosed):
            try:
                known = self._known[path] = now, now and parse(_content(path))
            except OSError as error:
                known = self._known[path] = now, f"cannot read it: {error.strerror or error}"
        self._used.add(path)
        return known[1]


def _content(path: Path) -> bytes:
    with open_regular(path) as file:
        if len(content := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
            raise OSError(f"it has more than {_MOST_BYTES} bytes")
    return content


def _triton_or_why_not(content: bytes) -> TritonConfig | str:
    try:
        return TritonConfig.from_text(content)
    except ValueError as error:
        return str(error)

"""Finds the models in a directory: `NAME/VERSION/model.EXT`, `NAME/model.EXT` and `NAME.EXT`."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from inferd.errors import ConfigError
from inferd.files import is_model_file, real_path

# `/v2/models/stats` is a route of the protocol.
_RESERVED_NAME = "stats"
_MOST_LINKS = 8


@dataclass(frozen=True)
class Found:
    """One version of a model."""

    path: Path
    #: Why it cannot be loaded: other files claim to be the same version.
    conflict: str | None = None


@dataclass
class Scan:
    models: dict[str, dict[int, Found]] = field(default_factory=dict)
    #: By model name: the model files that will not be served, and the folders that cannot be read.
    skipped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    #: The names of the models with a folder that cannot be read.
    unreadable: set[str] = field(default_factory=set)
    #: Those in which a change matters.
    folders: list[Path] = field(default_factory=list)

    def has(self, name: str, version: int, path: Path) -> bool:
        return version in self.models.get(name, ()) and self.models[name][version].path == path

    def problems(self) -> list[str]:
        conflicts = [found.conflict for versions in self.models.values() for found in versions.values()]
        return [*filter(None, conflicts), *(text for texts in self.skipped.values() for text in texts)]


def scan_directory(root: Path) -> Scan:
    """Raises `OSError` if the directory itself cannot be read."""
    return _Scanner(root).run()


def first_scan(root: Path) -> Scan:
    """Raises `ConfigError` instead."""
    try:
        return scan_directory(root)
    except OSError as error:
        raise ConfigError(f"cannot read the model directory {root}: {error.strerror}") from None


class _Scanner:
    def __init__(self, root: Path) -> None:
        self._root, self._scan = root, Scan()
        self._claims: dict[tuple[str, int], list[Path]] = defaultdict(list)

    def run(self) -> Scan:
        files, folders = self._list(self._root)
        for file in files:
            self._claim(file.stem, 1, [file])
        for folder in folders:
            self._model_folder(folder)
        for (name, version), paths in sorted(self._claims.items()):
            names = " and ".join(map(self._show, paths))
            conflict = f"{names} claim to be the same version: keep one" if len(paths) > 1 else None
            self._scan.models.setdefault(name, {})[version] = Found(paths[0], conflict)
        # A link changes when it is pointed elsewhere, and when its target does. It may lead through others.
        links = [path for path in (*chain(*self._claims.values()), *self._scan.folders) if os.path.islink(path)]  # noqa: PTH114
        self._scan.folders += [folder for link in links for folder in _folders_behind(link)]
        return self._scan

    def _model_folder(self, folder: Path) -> None:
        files, versions = self._try_list(folder.name, folder)
        self._claim(folder.name, 1, files)
        for version in versions:
            files, deeper = self._try_list(folder.name, version)
            if re.fullmatch("[1-9][0-9]{0,17}", version.name):
                self._claim(folder.name, int(version.name), files)
            else:
                self._skip(folder.name, files, "its folder's name is not a version number, such as 1")
            for inner in deeper if not files else ():
                self._skip(folder.name, self._try_list(folder.name, inner)[0], "it lies too deep")

    def _claim(self, name: str, version: int, files: list[Path]) -> None:
        """Of several files in a folder, the one called `model` is meant."""
        chosen = [file for file in files if file.stem.lower() == "model"] or files
        if name == _RESERVED_NAME:
            self._skip(name, files, f"a model cannot be called '{name}'")
        elif any(_printable(text) != text for text in (name, *(file.name for file in chosen))):
            self._skip(name, files, "its name is not UTF-8")
        elif chosen:
            self._claims[name, version] += chosen
            self._skip(name, [file for file in files if file not in chosen], f"{chosen[0].name} is served instead")

    def _skip(self, name: str, files: list[Path], why: str) -> None:
        for file in files:
            self._scan.skipped[_printable(name)].append(f"{self._show(file)} is skipped: {why}")

    def _try_list(self, name: str, folder: Path) -> tuple[list[Path], list[Path]]:
        try:
            return self._list(folder)
        except FileNotFoundError:
            pass  # removed since its parent was listed
        except OSError as error:
            self._scan.unreadable.add(name)
            self._scan.skipped[_printable(name)].append(f"cannot read {self._show(folder)}: {error.strerror}")
        return [], []

    def _list(self, folder: Path) -> tuple[list[Path], list[Path]]:
        """Its model files and its folders."""
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
        folders = [entry for entry in entries if os.path.isdir(entry)]  # noqa: PTH112 (Path's raises without permission)
        self._scan.folders.append(folder)
        return [entry for entry in entries if is_model_file(entry) and entry not in folders], folders

    def _show(self, path: Path) -> str:
        return _printable(str(path.relative_to(self._root)))


def _folders_behind(link: Path) -> list[Path]:
    """Those that hold the links on the way from it to its target, and the target."""
    folders = [real_path(link).parent]
    with suppress(OSError):
        for _ in range(_MOST_LINKS):
            if not (step := next(filter(os.path.islink, [*reversed(link.parents), link]), None)):
                break
            folders.append(step.parent)
            link = step.parent / step.readlink() / link.relative_to(step)
    return folders


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()

"""Finds the models in a directory: `NAME/VERSION/model.EXT`, `NAME/model.EXT`, `NAME.EXT` and downloads."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from inferd.files import GRAPH_FOLDER, ONNX_MODEL, is_model_file, real_path
from inferd.modelfiles.graph_names import GraphName
from inferd.repository.source.downloads import is_described, is_unexported, is_voice, main_graphs

# `/v2/models/stats` is a route of the protocol.
_RESERVED_NAME = "stats"
_MAX_LINKS = 8
#: A download of one Piper voice has it four folders down.
_MAX_DEPTH = 4
_VERSION = re.compile("[1-9][0-9]{0,17}")

#: It takes a model's name, and gives what its config says.
_Setting = Callable[[str], str | None]


@dataclass(frozen=True)
class FoundVersion:
    """One version of a model, as a scan has found it on disk."""

    path: Path
    #: The folder that stands for the version. For a bare file, it is the model directory.
    folder: Path
    #: Why it cannot be loaded: other files claim to be the same version, or the one that is named is missing.
    conflict: str | None = None


@dataclass
class Scan:
    """What one look at the model directory has found. It is filled in during the scan, and only read afterwards."""

    #: The versions of each model, by name and number.
    models: dict[str, dict[int, FoundVersion]] = field(default_factory=dict)
    #: For each model's name, messages about files that will not be served and folders that cannot be read.
    skipped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    #: The names of the models with a folder that cannot be read.
    unreadable: set[str] = field(default_factory=set)
    #: The folders to watch, since a change in them matters.
    folders: list[Path] = field(default_factory=list)
    #: The folders below the model directory that were listed.
    version_folders: set[Path] = field(default_factory=set)
    #: The name and number of each version whose folder has files, and no model among them yet.
    unfinished: set[tuple[str, int]] = field(default_factory=set)
    #: Every model file that has been seen, served or not.
    files: set[Path] = field(default_factory=set)

    def skip(self, name: str, text: str) -> None:
        self.skipped[_printable(name)].append(_printable(text))

    def has(self, name: str, version: int, path: Path) -> bool:
        return version in self.models.get(name, ()) and self.models[name][version].path == path

    def problems(self) -> list[str]:
        conflicts = [found.conflict for versions in self.models.values() for found in versions.values()]
        return [*filter(None, conflicts), *(text for texts in self.skipped.values() for text in texts)]


def scan_directory(root: Path, model_filename: _Setting, variant: _Setting = lambda name: None) -> Scan:
    """Raises `OSError` if the directory itself cannot be read.

    `model_filename` is asked once about each model's folder, for the file that its configuration names.
    """
    return _Scanner(root, model_filename, variant).run()


def scan_model_folder(folder: Path, variant: str | None) -> Scan:
    """Looks at one model's folder, as if nothing else were in the directory."""
    return _Scanner(folder.parent, lambda name: None, lambda name: variant).run(only=folder)


class _Scanner:
    """Makes one `Scan`. Files first claim a name and a version, so that two claims to one show as a conflict."""

    def __init__(self, root: Path, model_filename: _Setting, variant: _Setting) -> None:
        self._root = root
        self._model_filename = model_filename
        self._variant = variant
        self._scan = Scan()
        self._claims: dict[tuple[str, int], list[FoundVersion]] = defaultdict(list)
        #: The folders that are not empty.
        self._occupied: set[Path] = set()

    def run(self, only: Path | None = None) -> Scan:
        files, folders = ([], [only]) if only else self._list(self._root)
        for file in files:
            self._claim(file.stem, 1, [FoundVersion(file, self._root)])
        for folder in folders:
            self._model_folder(folder)
        for (name, version), (found, *others) in sorted(self._claims.items()):
            if others:
                names = " and ".join(self._show(each.path) for each in (found, *others))
                variants = set(main_graphs([each.path for each in (found, *others)]).values())
                choice = f", or choose one with models.{name}.variant" if len(variants) > 1 else ""
                found = replace(found, conflict=f"{names} claim to be the same version: keep one{choice}")
            self._scan.models.setdefault(name, {})[version] = found
        # A link changes when it is pointed elsewhere, and when its target does. It may lead through others.
        paths = [*(found.path for found in chain(*self._claims.values())), *self._scan.folders]
        self._scan.folders += [folder for link in filter(os.path.islink, paths) for folder in _folders_behind(link)]
        return self._scan

    def _model_folder(self, folder: Path) -> None:
        name = folder.name
        named = self._model_filename(folder.name)
        files, subfolders = self._try_list(name, folder)
        has_versions = any(_VERSION.fullmatch(subfolder.name) for subfolder in subfolders)
        if not named or files or os.path.lexists(folder / named):
            self._version_folder(name, 1, folder, files, [] if has_versions else subfolders, named)
        served = [found.path for found in self._claims.get((name, 1), ())]
        for subfolder in subfolders:
            if subfolder.name == (named or ONNX_MODEL) or any(path.is_relative_to(subfolder) for path in served):
                continue
            files, deeper = self._try_list(name, subfolder)
            if _VERSION.fullmatch(subfolder.name):
                is_claimed = self._version_folder(name, int(subfolder.name), subfolder, files, deeper, named)
                if not is_claimed and subfolder in self._occupied:
                    self._scan.unfinished.add((name, int(subfolder.name)))
            else:
                self._skip(name, files, "its folder's name is not a version number, such as 1")
                is_claimed = bool(files)
            if not is_claimed:
                for inner in deeper:
                    self._skip(name, self._try_list(name, inner)[0], "it lies too deep")

    def _version_folder(
        self, name: str, version: int, folder: Path, files: list[Path], subfolders: list[Path], named: str | None
    ) -> bool:
        """Claims the version for the named file, or else the one called `model`. Returns False if there is no model."""
        path = folder / (named or ONNX_MODEL)
        is_folder = os.path.isdir(path)  # noqa: PTH112 (Path's raises without permission)
        if is_folder:
            self._try_list(name, path)
            path /= ONNX_MODEL
        is_there = bool(named or is_folder) and os.path.lexists(path)
        if named:
            missing = None if is_there else f"config.pbtxt names {self._show(path)}, which does not exist"
            self._scan.folders.append(path.parent)
            chosen = [FoundVersion(path, folder, missing)]
        else:
            files = [*files, path] if is_there else files or self._downloaded(name, folder, subfolders)
            chosen = self._choose(name, folder, files)
        if self._claim(name, version, chosen):
            others = [file for file in files if all(file != found.path for found in chosen)]
            if is_described(folder) or is_described(chosen[0].path.parent):  # Further parts and variants are usual.
                others = [file for file in others if not GraphName.of(file)]
            self._skip(name, others, f"{chosen[0].path.relative_to(folder)} is served instead")
        elif not chosen and is_unexported(folder):
            why = "it has weights and no graph; make one with `optimum-cli export onnx`"
            self._scan.skip(name, f"{self._show(folder)} is skipped: {why}")
        return bool(chosen)

    def _downloaded(self, name: str, folder: Path, subfolders: list[Path]) -> list[Path]:
        """Finds the graphs that a download has in `onnx`, or at the end of a line of single folders."""
        if folder / GRAPH_FOLDER in subfolders and is_described(folder):
            return self._try_list(name, folder / GRAPH_FOLDER)[0]
        for _ in range(_MAX_DEPTH):
            if len(subfolders) != 1:
                break
            inner = subfolders[0]
            files, subfolders = self._try_list(name, inner)
            if files:
                return files if os.path.lexists(inner / "genai_config.json") or all(map(is_voice, files)) else []
        return []

    def _choose(self, name: str, folder: Path, files: list[Path]) -> list[FoundVersion]:
        """Gives more than one if nothing says which."""
        variants = main_graphs(files)
        if files and (wanted := self._variant(name)):
            chosen = [file for file, variant in variants.items() if variant.casefold() == wanted.casefold()]
            if not chosen:
                known = ", ".join(sorted(filter(None, variants.values()))) or "no variants"
                conflict = f"models.{name}.variant is {wanted!r}, and {self._show(folder)} has {known}"
                return [FoundVersion(next(iter(variants), files[0]), folder, _printable(conflict))]
        else:
            chosen = [file for file in files if file.stem.lower() == "model"]
            if not chosen and files and (is_described(folder) or is_described(files[0].parent)):
                chosen = [file for file, variant in variants.items() if not variant] or list(variants)
        return [FoundVersion(file, folder) for file in chosen or files]

    def _claim(self, name: str, version: int, chosen: list[FoundVersion]) -> bool:
        files = [found.path for found in chosen]
        if name == _RESERVED_NAME:
            self._skip(name, files, f"a model cannot be called '{name}'")
        elif any(_printable(text) != text for text in (name, *(file.name for file in files))):
            self._skip(name, files, "its name is not UTF-8")
        elif chosen:
            self._claims[name, version] += chosen
            self._scan.files.update(files)
            return True
        return False

    def _skip(self, name: str, files: list[Path], why: str) -> None:
        for file in files:
            self._scan.skip(name, f"{self._show(file)} is skipped: {why}")

    def _try_list(self, name: str, folder: Path) -> tuple[list[Path], list[Path]]:
        try:
            return self._list(folder)
        except FileNotFoundError:
            pass  # It has been removed since its parent was listed.
        except OSError as error:
            self._scan.unreadable.add(name)
            self._scan.skip(name, f"cannot read {self._show(folder)}: {error.strerror}")
        return [], []

    def _list(self, folder: Path) -> tuple[list[Path], list[Path]]:
        """Returns the model files in a folder, and its subfolders."""
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
        folders = [entry for entry in entries if os.path.isdir(entry)]  # noqa: PTH112 (Path's raises without permission)
        self._scan.folders.append(folder)
        files = [entry for entry in entries if is_model_file(entry) and entry not in folders]
        self._scan.files.update(files)
        if entries:
            self._occupied.add(folder)
        if folder != self._root:
            self._scan.version_folders.add(folder)
        return files, folders

    def _show(self, path: Path) -> str:
        return _printable(str(path.relative_to(self._root)))


def _folders_behind(link: Path) -> list[Path]:
    """Gives the folders that hold the link's target, and each link on the way there."""
    folders = [real_path(link).parent]
    with suppress(OSError):
        for _ in range(_MAX_LINKS):
            first_link = next(filter(os.path.islink, [*reversed(link.parents), link]), None)
            if not first_link:
                break
            folders.append(first_link.parent)
            link = first_link.parent / first_link.readlink() / link.relative_to(first_link)
    return folders


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()

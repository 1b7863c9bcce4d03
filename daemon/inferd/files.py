"""A model's files on disk: which ones count, and how to tell that one has changed."""

import hashlib
import stat
from pathlib import Path, PurePath
from typing import NamedTuple

from inferd.graph.errors import ModelError

MODEL_SUFFIXES = (".pte", ".tflite", ".onnx")


class Status(NamedTuple):
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


#: Differs after any write, replacement or change of permissions. None for a file that is not there.
Stamp = Status | None


def is_model_file(path: PurePath) -> bool:
    return path.suffix.lower() in MODEL_SUFFIXES


def stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError:
        return None
    return Status(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class ModelFiles:
    """Reads a model and the files beside it, and records what it looked at.

    Files are copied into memory and never mapped, since `cp` over a mapped file is a SIGBUS.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        #: By name in the model's folder, as each was just before it was read.
        self.stamps: dict[str, Stamp] = {}
        self._contents: dict[str, bytes | None] = {}
        self._digests: dict[str, str | None] = {}

    def model(self) -> bytes:
        if (content := self.beside(self.path.name)) is None:
            raise ModelError(f"{self.path} does not exist")
        if not content:
            raise ModelError(f"{self.path.name} is empty")
        return content

    def beside(self, name: str) -> bytes | None:
        """The content of a file in the model's folder, or None if there is none."""
        if name not in self._contents:
            self._contents[name] = self._read(name)
        return self._contents[name]

    def digest(self, name: str) -> str | None:
        if name not in self._digests:
            content = self.beside(name)
            self._digests[name] = None if content is None else hashlib.sha256(content).hexdigest()
        return self._digests[name]

    def _read(self, name: str) -> bytes | None:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts or "\0" in name:
            raise ModelError(f"the model names {name!r}, which is outside its folder")
        path = self.path.parent / name
        before = self.stamps[name] = stamp(path)
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise ModelError(f"{name} is not a regular file")
            content = path.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise ModelError(f"cannot read {name}: {error.strerror}") from None
        if stamp(path) != before:
            raise ModelError(f"{name} changed while it was being read")
        return content

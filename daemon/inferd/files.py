"""A model's files on disk: which ones count, and how to tell that one has changed."""

import hashlib
import os
import stat
from pathlib import Path, PurePath
from typing import NamedTuple

from inferd.graph.errors import ModelError
from inferd.graph.limits import MAX_FILE_BYTES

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


def _real(path: Path) -> Path:
    """Unlike `Path.resolve`, it raises nothing for a loop of links."""
    return Path(os.path.realpath(path))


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
        name = str(PurePath(name))  # one copy in memory, however it is spelled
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
        target = _real(path)
        # In a Hugging Face cache or a Kubernetes mount, the model and its other files are all links into one folder.
        if not any(map(target.is_relative_to, (_real(self.path.parent), _real(self.path).parent))):
            raise ModelError(f"the model names {name!r}, which is a link to a place outside its folder")
        try:
            status = target.stat()
            if not stat.S_ISREG(status.st_mode):
                raise ModelError(f"{name} is not a regular file")
            if status.st_size > MAX_FILE_BYTES:
                raise ModelError(f"{name} has {status.st_size} bytes, over the limit of {MAX_FILE_BYTES}")
            content = target.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise ModelError(f"cannot read {name}: {error.strerror}") from None
        if stamp(path) != before:
            raise ModelError(f"{name} changed while it was being read")
        return content

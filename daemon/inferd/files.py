"""A model's files on disk: which ones count, and how to tell that one has changed."""

import errno
import hashlib
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

from inferd.checksums import stated_digests
from inferd.graph.errors import ModelError
from inferd.graph.limits import MAX_FILE_BYTES

MODEL_SUFFIXES = (".pte", ".tflite", ".onnx")
CHECKSUM_SUFFIX = ".sha256"
#: What Ultralytics writes beside a `.pte`, which has no room for class names.
METADATA_FILE = "metadata.yaml"

#: The SHA-256 of each file that a model is made of, by name. None for one that was looked for and is missing.
Sources = dict[str, str | None]

_BLOCK = 4096


class ReadError(ModelError):
    """The file system failed, and may not the next time."""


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


def real_path(path: Path) -> Path:
    """Unlike `Path.resolve`, it raises nothing: not for a loop of links, nor for one that is being replaced."""
    try:
        return Path(os.path.realpath(path))
    except OSError:
        return path.absolute()


def _first_hole(path: Path) -> int:
    """The offset of the first block that was never written, or one at or past the end if there is none."""
    with suppress(OSError), path.open("rb") as file:
        # Preallocated blocks count as data for as long as their zeros are in the page cache.
        with suppress(OSError):
            os.fdatasync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return os.lseek(file.fileno(), 0, os.SEEK_HOLE)
    return sys.maxsize


class ModelFiles:
    """Reads a model and the files beside it, and records what it looked at.

    Files are copied into memory and never mapped, since `cp` over a mapped file is a SIGBUS. One is refused if it
    does not match its `.sha256`; or, if it has none, if it was given its size and not all of its content.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        #: By name in the model's folder, as each was just before it was read. Checksum files are among them.
        self.stamps: dict[str, Stamp] = {}
        self._contents: dict[str, bytes | None] = {}
        self._digests: Sources = {}

    @property
    def sources(self) -> Sources:
        """The model's own file first, then the others that have been asked for."""
        return {name: self.digest(name) for name in [self.path.name, *self._contents]}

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
            if (content := self._read(name)) is not None:
                self._check(name, content)
            self._contents[name] = content
        return self._contents[name]

    def digest(self, name: str) -> str | None:
        if (content := self.beside(name)) is not None and name not in self._digests:
            self._digests[name] = hashlib.sha256(content).hexdigest()
        return self._digests.get(name)

    def match(self, sources: Sources) -> bool:
        """Whether the files are those, byte for byte."""
        return self.path.name in sources and all(self.digest(name) == digest for name, digest in sources.items())

    def _check(self, name: str, content: bytes) -> None:
        if stated := self._stated_digests(name):
            actual = self._digests[name] = hashlib.sha256(content).hexdigest()
            for digest, file in stated.items():
                if digest != actual:
                    raise ModelError(f"{name} has the SHA-256 {actual}, and {file} asks for {digest}")
        elif bytes(_BLOCK) in content and (offset := _first_hole(self.path.parent / name)) < len(content):
            raise ModelError(
                f"{name} has bytes that were never written, from offset {offset}: its copy is incomplete. "
                f"If it is only stored sparsely, put its checksum into {name}{CHECKSUM_SUFFIX}"
            )

    def _stated_digests(self, name: str) -> dict[str, str]:
        """Each with the file that states it: its own, or one of the model's, which may list several files."""
        own, stated = name + CHECKSUM_SUFFIX, dict[str, str]()
        for file in dict.fromkeys([own, self.path.name + CHECKSUM_SUFFIX, self.path.stem + CHECKSUM_SUFFIX]):
            if (content := self._read(file)) is None:
                continue
            digests, all_digests = stated_digests(content, name)
            if not digests and (file == own or name == self.path.name):
                digests = all_digests  # an only one may name the file as it was called elsewhere
                if len(digests) != 1:
                    raise ModelError(f"{file} holds no SHA-256 for {name}")
            stated |= dict.fromkeys(digests, file)
        return stated

    def _read(self, name: str) -> bytes | None:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts or "\0" in name:
            raise ModelError(f"the model names {name!r}, which is outside its folder")
        path = self.path.parent / name
        before = self.stamps.setdefault(name, stamp(path))
        target = real_path(path)
        # In a Hugging Face cache or a Kubernetes mount, the model and its other files are all links into one folder.
        homes = (real_path(self.path.parent), real_path(self.path).parent)
        if not (any(map(target.is_relative_to, homes)) or name.endswith(CHECKSUM_SUFFIX)):
            raise ModelError(f"the model names {name!r}, which is a link to a place outside its folder")
        try:
            status = target.stat()
            if not stat.S_ISREG(status.st_mode):
                raise ModelError(f"{name} is not a regular file")
            if status.st_size > MAX_FILE_BYTES:
                raise ModelError(f"{name} has {status.st_size} bytes, over the limit of {MAX_FILE_BYTES}")
            content = target.read_bytes()
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENAMETOOLONG):
                return None
            is_lasting = error.errno in (errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENOTDIR)
            raise (ModelError if is_lasting else ReadError)(f"cannot read {name}: {error.strerror}") from None
        if stamp(path) != before:
            raise ModelError(f"{name} changed while it was being read")
        return content

"""A model's files on disk: which ones count, and how to tell that one has changed."""

import copy
import errno
import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

from inferd.checksums import stated_digests
from inferd.extents import BLOCK, find_gaps
from inferd.graph.errors import ModelError
from inferd.graph.limits import MAX_FILE_BYTES

MODEL_SUFFIXES = (".pte", ".tflite", ".onnx")
CHECKSUM_SUFFIX = ".sha256"
#: Triton also takes a folder of this name for a model, with the graph in it under the same name.
ONNX_MODEL = "model.onnx"
#: What Ultralytics writes beside a `.pte`, which has no room for class names.
METADATA_FILE = "metadata.yaml"
#: A download from Hugging Face has its graphs in a folder of this name, and its other files above that.
GRAPH_FOLDER = "onnx"
TOKENIZER_FILE = "tokenizer.json"

_DOCUMENT_SUFFIXES = (".json", ".jinja")

#: The SHA-256 of each file that a model is made of, by name. A file that was sought and is missing has None.
Sources = dict[str, str | None]


class ReadError(ModelError):
    """The file system failed, and may not the next time."""


class UnreadableError(ModelError):
    """A file is there, and cannot be read until its owner changes something."""


class Status(NamedTuple):
    """The parts of a file's `stat` that show whether it has changed."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Status":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @property
    def of_content(self) -> tuple[int, int, int]:
        """The same fields without the time that `chmod` and `chown` change."""
        return self.inode, self.size, self.modified_ns


#: A stamp differs after any write, replacement or change of permissions. A file that is not there has None.
Stamp = Status | None


def is_model_file(path: PurePath) -> bool:
    return path.suffix.lower() in MODEL_SUFFIXES


def is_side_file(name: str) -> bool:
    """Whether one of a model's `Sources` only describes it, and is neither a graph nor weights."""
    return name == METADATA_FILE or name.endswith(_DOCUMENT_SUFFIXES)


def version_folder(model: Path) -> Path:
    """Gives the folder that has the model, which may itself be a folder, or lie in a download's `onnx`."""
    is_nested = model.parent.name == GRAPH_FOLDER and stamp(model.parent.with_name("config.json"))
    return model.parent.parent if is_nested or model.name == model.parent.name == ONNX_MODEL else model.parent


def stamp(path: Path) -> Stamp:
    try:
        return Status.of(path.stat())
    except (OSError, ValueError):  # No file can have a name with a null, or one that cannot be encoded.
        return None


def real_path(path: Path) -> Path:
    """Unlike `Path.resolve`, it raises nothing: not for a loop of links, nor for one that is being replaced."""
    try:
        return Path(os.path.realpath(path))
    except (OSError, ValueError):
        return path.absolute()


def checksum_files(model: PurePath) -> list[str]:
    """The names of a model's own checksum files, which may list its other files too."""
    return [model.name + CHECKSUM_SUFFIX, model.stem + CHECKSUM_SUFFIX]


def incomplete_copy(name: str, offset: int) -> ModelError:
    return ModelError(
        f"{name} has bytes that were never written, from offset {offset}: its copy is incomplete. "
        f"If those zeros are meant, put its checksum into {name}{CHECKSUM_SUFFIX}"
    )


class ModelFiles:
    """Reads a model and the files beside it, and records what it looked at. Only its own methods change the records.

    Files are copied into memory and never mapped, since `cp` over a mapped file is a SIGBUS. One is refused if it
    does not match its `.sha256`; or, if it has none, if it has space that was reserved and never written.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        #: Each file's stamp from just before it was read, by its name in the model's folder. Checksum files count too.
        self.stamps: dict[str, Stamp] = {}
        #: For each file's name, the checksum files that vouch for it.
        self.checksums: dict[str, list[str]] = {}
        #: The holes of each file that no checksum vouches for. Only the format can tell what they mean.
        self.holes: dict[str, list[range]] = {}
        self._asked_for: dict[str, None] = {}
        self._contents: dict[str, bytes | None] = {}
        #: The digest of a file that has been released is all that is kept of it.
        self._digests: Sources = {}

    @property
    def sources(self) -> Sources:
        """The digests of the model's own file, and then of the others that have been asked for."""
        return {name: self.digest(name) for name in [self.path.name, *self._asked_for]}

    def sibling(self, name: str) -> "ModelFiles":
        """Gives the files of another graph in the same folder. The two share all their records."""
        other = copy.copy(self)
        other.path = self.path.with_name(name)
        return other

    def model(self) -> bytes:
        if (content := self.beside(self.path.name)) is None:
            raise ModelError(f"{self.path} does not exist")
        if not content:
            raise ModelError(f"{self.path.name} is empty")
        return content

    def beside(self, name: str) -> bytes | None:
        """The content of a file in the model's folder, or None if there is none."""
        return self._content(_inside(name))

    def above(self, name: str) -> bytes | None:
        """The content of a file in the folder above the model's. Its records have `../` in front of its name."""
        return self._content(f"../{_inside(name)}")

    def digest(self, name: str) -> str | None:
        """`name` is one of the `sources`."""
        with suppress(UnreadableError):
            if name not in self._digests and (content := self._content(name)) is not None:
                self._digests[name] = hashlib.sha256(content).hexdigest()
        return self._digests.get(name)

    def release(self, name: str) -> None:
        """Gives up the memory of a file's content. It is read again if it is asked for, and must be unchanged then."""
        self.digest(name)
        self._contents.pop(name, None)

    def match(self, sources: Sources) -> bool:
        """Whether the files on disk have these digests."""
        return self.path.name in sources and all(self.digest(name) == digest for name, digest in sources.items())

    def _content(self, name: str) -> bytes | None:
        if name not in self._contents:
            try:
                content = self._read(name)
            except UnreadableError as error:
                # A plan that does without the file holds only for as long as the cause stays the same.
                self._digests[name] = hashlib.sha256(ascii(error).encode()).hexdigest()
                self._asked_for[name] = None
                raise
            if content is not None:
                self._check(name, content)
            self._contents[name] = content
            self._asked_for[name] = None
        return self._contents[name]

    def _check(self, name: str, content: bytes) -> None:
        if stated := self._stated_digests(name):
            actual = self._digests[name] = hashlib.sha256(content).hexdigest()
            for file, digest in stated:
                if digest != actual:
                    raise ModelError(f"{name} has the SHA-256 {actual}, and {file} asks for {digest}")
            self.checksums[name] = [file for file, _ in stated]
        elif bytes(BLOCK) in content:
            holes, reserved = find_gaps(self.path.parent / name)
            if reserved:
                raise incomplete_copy(name, reserved[0].start)
            if holes:
                self.holes[name] = holes

    def _stated_digests(self, name: str) -> list[tuple[str, str]]:
        """Gives each checksum file with the digest that it states for `name`. The model's may list several files."""
        own = name + CHECKSUM_SUFFIX
        stated = list[tuple[str, str]]()
        for file in dict.fromkeys([own, *checksum_files(self.path)]):
            if (content := self._read(file)) is None:
                continue
            # A folder may have several files called `config.json`.
            digests, all_digests = stated_digests(content, name, is_exact=name.endswith(_DOCUMENT_SUFFIXES))
            if not digests and (file == own or name == self.path.name):
                digests = all_digests  # A lone digest may name the file as it was called elsewhere.
                if len(digests) != 1:
                    raise ModelError(f"{file} holds no SHA-256 for {name}")
            stated += [(file, digest) for digest in digests]
        return stated

    def _read(self, name: str) -> bytes | None:
        path = self.path.parent / name
        before = self.stamps.setdefault(name, stamp(path))
        target = real_path(path)
        # In a Hugging Face cache or a Kubernetes mount, the model and its other files are all links into one folder.
        home = self.path.parent / ".." if name.startswith("../") else self.path.parent
        homes = (real_path(home), real_path(self.path).parent)
        if not (any(map(target.is_relative_to, homes)) or name.endswith(CHECKSUM_SUFFIX)):
            raise UnreadableError(f"the model names {name!r}, which is a link to a place outside its folder")
        try:
            status = target.stat()
            if not stat.S_ISREG(status.st_mode):
                raise UnreadableError(f"{name} is not a regular file")
            if status.st_size > MAX_FILE_BYTES:
                raise UnreadableError(f"{name} has {status.st_size} bytes, over the limit of {MAX_FILE_BYTES}")
            content = target.read_bytes()
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENAMETOOLONG):
                return None
            is_lasting = error.errno in (errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENOTDIR)
            error_type = UnreadableError if is_lasting else ReadError
            raise error_type(f"cannot read {name}: {error.strerror}") from None
        if stamp(path) != before:
            raise ModelError(f"{name} changed while it was being read")
        return content


def _inside(name: str) -> str:
    """Gives one spelling for each name, so that a file is in memory once."""
    path = PurePath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise ModelError(f"the model names {name!r}, which is outside its folder")
    return str(path)

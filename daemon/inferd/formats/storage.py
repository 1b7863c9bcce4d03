"""Where a model's weights lie in its files. That tells a whole copy from one that only parses."""

import hashlib
from collections.abc import Sequence
from importlib import import_module
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from inferd.files import ModelFiles, is_model_file
from inferd.graph.errors import ModelError

#: A constant of at most this size is a shape, an axis or an epsilon, which training leaves as it is.
MAX_NON_WEIGHT_BYTES = 16

#: So many bytes of a file's last weights count towards its tail.
_TAIL_BYTES = 16
#: A row has as many of the last axes as it takes to reach this size, so that of a convolution is not three numbers.
_MIN_ROW_BYTES = 128
_CHUNK = 2**16


class Span(NamedTuple):
    """The range of bytes that one stored tensor takes in its file."""

    start: int
    stop: int
    #: A vector is one row, and so is a tensor with only a few short ones.
    row_bytes: int
    is_float32: bool

    @classmethod
    def of(cls, start: int, size: int, shape: Sequence[int], is_float32: bool) -> "Span":
        row_bytes = size
        for each in [each for each in shape if each > 1][:-1]:
            if row_bytes // each < _MIN_ROW_BYTES:
                break
            row_bytes //= each
        return cls(start, start + size, max(row_bytes, 1), is_float32)

    @property
    def is_vector(self) -> bool:
        return self.row_bytes == self.stop - self.start


class StoredTensor(NamedTuple):
    """A tensor whose data is a view of its file's whole content."""

    data: memoryview
    shape: Sequence[int]
    is_float32: bool

    @property
    def span(self) -> Span:
        start = _address(self.data) - _address(memoryview(self.data.obj))
        return Span.of(start, len(self.data), self.shape, self.is_float32)


def _address(data: memoryview) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data


def weight_spans(files: ModelFiles) -> dict[str, list[Span]] | None:
    """Returns the spans of the weights by file name, or None if a file is damaged."""
    storage = import_module(f"{__package__}{files.path.suffix.lower()}.storage")
    try:
        spans: dict[str, list[Span]] = storage.weight_spans(files)
    except (ModelError, ValueError):
        return None
    return spans


def tail_digest(files: ModelFiles, name: str) -> str | None:
    """Returns a digest of the file from its last weights on, or None if it has no weights.

    An overwrite that was cut off leaves those bytes as they were.
    """
    is_graph = is_model_file(PurePath(name)) and PurePath(name).name == name
    spans = weight_spans(files.sibling(name)) if is_graph else None
    content = files.beside(name) or b""
    if spans is not None:
        stored = spans.get(name, [])
        learned = [span for span in stored if not _holds_anchors(content, span)]
        weights = [range(span.start, span.stop) for span in learned or stored]
    else:
        weights = [range(len(content))]
    # Zeros say nothing: they are padding, or they are zeros in every version.
    for each in sorted(weights, key=lambda each: each.stop, reverse=True):
        if end := _end_without_zeros(content, each):
            return hashlib.sha256(memoryview(content)[max(end - _TAIL_BYTES, each.start) :]).hexdigest()
    return None


def _holds_anchors(content: bytes, span: Span) -> bool:
    """Returns whether a tensor holds only whole and half numbers, which are not learned.

    A detector's file ends with such anchors, and no training changes them.
    """
    if not span.is_float32:
        return False
    values = np.frombuffer(content, "<f4", min(span.stop - span.start, _CHUNK) // 4, span.start)
    with np.errstate(invalid="ignore"):
        return bool(values.any() and not np.fmod(values, 0.5).any())


def _end_without_zeros(content: bytes, part: range) -> int | None:
    for stop in range(part.stop, part.start, -_CHUNK):
        start = max(stop - _CHUNK, part.start)
        if length := len(content[start:stop].rstrip(b"\0")):
            return start + length
    return None

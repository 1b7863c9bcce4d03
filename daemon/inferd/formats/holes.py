"""Tells a whole file that is stored sparsely from a download that was given its size and then abandoned.

Both have holes that read as zeros. A model's own zeros fill whole rows or tensors, wherever those lie in the file.
What a download lacks begins and ends where the transfer happened to be.
"""

import enum
from collections.abc import Sequence

from inferd.extents import BLOCK
from inferd.files import ModelFiles, incomplete_copy
from inferd.formats.storage import Span, weight_spans

#: Zeros may reach this far into the values next to them, whose own first or last bytes can be zero.
_VALUE_SLACK = 4
_ROW_SLACK = 16
#: Weights are dense if a quarter of this many bytes are not zero.
_SAMPLE = 64
#: Downloads are cut into pieces that are multiples of this.
_PIECE = 2**14
#: No download uses more connections, so a file with more holes has been pruned.
_MAX_CONNECTIONS = 16


class _Sign(enum.Enum):
    """How much a run of zeros looks like the missing part of a download."""

    NONE = enum.auto()
    #: A model could have such zeros, though few do.
    LIKELY = enum.auto()
    CERTAIN = enum.auto()


def check_holes(files: ModelFiles) -> None:
    """Raises `ModelError` if a file that has been read has a hole where weights should be."""
    spans = (weight_spans(files) if files.holes else None) or {}
    for name, holes in files.holes.items():
        content, status = files.beside(name), files.stamps[name]
        assert content is not None
        assert status
        # A copy gets its name and its time when it is whole. An image's file system keeps only whole seconds.
        was_finished = status.modified_ns != status.changed_ns or not status.modified_ns % 10**9
        for hole in holes:
            sign = _sign(content, hole, spans.get(name, ()))
            if sign is _Sign.CERTAIN or (sign is _Sign.LIKELY and not was_finished and len(holes) <= _MAX_CONNECTIONS):
                raise incomplete_copy(name, hole.start)


def _sign(content: bytes, hole: range, spans: Sequence[Span]) -> _Sign:
    zeros = _zeros_around(content, hole)
    edges = _edges_in_dense_data(content, zeros)
    is_large = len(zeros) > len(content) / 8
    if not spans:
        is_torn = any(_is_on(edge, _PIECE, _VALUE_SLACK) for edge in edges)
        return _Sign.LIKELY if is_torn or (is_large and zeros.stop == len(content)) else _Sign.NONE

    covered = [span for span in spans if span.start < hole.stop and hole.start < span.stop]
    matrices = {span for span in covered if not span.is_vector}
    cuts = [
        (edge, span) for edge in edges for span in covered if span.start + _ROW_SLACK < edge < span.stop - _ROW_SLACK
    ]
    within_rows = [(edge, span) for edge, span in cuts if not _is_on(edge - span.start, span.row_bytes, _ROW_SLACK)]
    if any(_is_on(edge, BLOCK, _VALUE_SLACK) for edge, _ in within_rows):
        return _Sign.CERTAIN
    is_likely = (
        any(span in matrices for _, span in within_rows)
        or len(matrices) > 1
        or (is_large and zeros.stop == len(content) and bool(matrices or cuts))
        or (len(zeros) > len(content) / 2 and any(_is_on(edge, BLOCK, _VALUE_SLACK) for edge, _ in cuts))
    )
    return _Sign.LIKELY if is_likely else _Sign.NONE


def _zeros_around(content: bytes, hole: range) -> range:
    """A hole is made of whole blocks, and its zeros go on in the blocks beside it."""
    before = content[max(hole.start - BLOCK, 0) : hole.start]
    after = content[hole.stop : hole.stop + BLOCK]
    zeros_before = len(before) - len(before.rstrip(b"\0"))
    zeros_after = len(after) - len(after.lstrip(b"\0"))
    return range(hole.start - zeros_before, hole.stop + zeros_after)


def _edges_in_dense_data(content: bytes, zeros: range) -> list[int]:
    """Among weights that are mostly zero, a run of zeros can end anywhere."""
    beyond = {
        zeros.start: content[max(zeros.start - _SAMPLE, 0) : zeros.start],
        zeros.stop: content[zeros.stop : zeros.stop + _SAMPLE],
    }
    return [edge for edge, sample in beyond.items() if len(sample) - sample.count(0) >= _SAMPLE // 4]


def _is_on(offset: int, step: int, slack: int) -> bool:
    """Whether the offset is less than `slack` from a multiple of `step`."""
    return min(offset % step, -offset % step) < slack

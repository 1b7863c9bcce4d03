"""Tells a whole file that is stored sparsely from a download that was given its size and then abandoned.

Both have holes that read as zeros. A model's own zeros fill whole rows or tensors, wherever those lie in the file.
What a download lacks begins and ends where the transfer happened to be.
"""

import enum
from collections.abc import Sequence

from inferd.extents import BLOCK, birth_ns
from inferd.files import ModelFiles, incomplete_copy
from inferd.formats.storage import Span, weight_spans

#: Zeros may reach this far into the values next to them, whose own first or last bytes can be zero.
_VALUE_SLACK = 4
_ROW_SLACK = 16
#: Weights are dense if a quarter of this many bytes are not zero.
_SAMPLE = 64
#: ExecuTorch aligns each tensor to at least this.
_ALIGNMENT = 16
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
        # A file that is older than its birth has been given its source's time, which is done once a copy is whole.
        was_finished = status.modified_ns < (birth_ns(files.path.parent / name) or status.changed_ns)
        for hole in holes:
            sign = _sign(content, hole, spans.get(name, ()))
            if sign is _Sign.CERTAIN or (sign is _Sign.LIKELY and not was_finished and len(holes) <= _MAX_CONNECTIONS):
                raise incomplete_copy(name, hole.start)


def _sign(content: bytes, hole: range, spans: Sequence[Span]) -> _Sign:
    zeros = _zeros_around(content, hole)
    edges = _edges_in_dense_data(content, zeros)
    if spans:
        covered = [
            span for span in spans if span.start < zeros.stop - _VALUE_SLACK and zeros.start + _VALUE_SLACK < span.stop
        ]
        return _sign_among_tensors(len(content), zeros, edges, covered)
    # Where the tensors lie is not known, but each begins at a multiple of its alignment.
    is_torn = any(not _is_on(edge, _ALIGNMENT, _VALUE_SLACK) or _is_on(edge, BLOCK, _VALUE_SLACK) for edge in edges)
    if zeros.stop == len(content):
        return _Sign.CERTAIN if is_torn else _Sign.LIKELY
    return _Sign.LIKELY if is_torn else _Sign.NONE


def _sign_among_tensors(size: int, zeros: range, edges: Sequence[int], covered: Sequence[Span]) -> _Sign:
    """Takes the file's size, the edges of the zeros that touch dense data, and the tensors that the zeros are in."""
    reaches_end = zeros.stop == size
    matrices = {span for span in covered if not span.is_vector}
    cuts = [
        (edge, span) for edge in edges for span in covered if span.start + _ROW_SLACK < edge < span.stop - _ROW_SLACK
    ]
    within_rows = [(edge, span) for edge, span in cuts if not _is_on(edge - span.start, span.row_bytes, _ROW_SLACK)]
    if any(reaches_end or _is_on(edge, BLOCK, _VALUE_SLACK) for edge, _ in within_rows):
        return _Sign.CERTAIN
    is_on_block = any(_is_on(edge, BLOCK, _VALUE_SLACK) for edge, _ in cuts)
    is_likely = (
        any(span in matrices for _, span in within_rows)
        or (cuts and len(matrices) > 1)
        or (reaches_end and (cuts or (matrices and len(zeros) > size / 8)))
        or (is_on_block and len(zeros) > size / 2)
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

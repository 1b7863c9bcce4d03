"""Tells a whole file that is stored sparsely from a download that was given its size and then abandoned.

Both have holes that read as zeros. A model's own zeros fill whole rows or tensors, wherever those lie in the file.
What a download lacks begins and ends where the transfer happened to be.
"""

import enum
from collections.abc import Sequence

from inferd.extents import BLOCK, birth_ns
from inferd.files import ModelFiles, incomplete_copy, is_side_file
from inferd.formats.storage import Span, weight_spans

#: A run of zeros may reach this far into a value next to it, whose own first or last bytes can be zero.
_VALUE_SLACK = 4
#: It may reach this far into a row next to it.
_ROW_SLACK = 16
#: Weights are dense if a quarter of this many bytes are not zero.
_SAMPLE = 64
#: No download uses more connections, so a file with more holes has been pruned.
_MAX_CONNECTIONS = 16
#: A flatbuffer reads zeros as fields that are absent, and so may parse with a hole in its tables. Protobuf does not.
_FLATBUFFERS = (".pte", ".ptd", ".tflite")
#: No exporter aligns a segment to more than the largest page size.
_MAX_PADDING = 2**16


class _Evidence(enum.IntEnum):
    """How much a run of zeros looks like the missing part of a download."""

    NONE = enum.auto()
    #: A model could have such zeros, though few do.
    LIKELY = enum.auto()
    CERTAIN = enum.auto()


def check_holes(files: ModelFiles) -> None:
    """Raises `ModelError` if a file that has been read has a hole where weights should be."""
    spans = weight_spans(files) if files.holes else {}
    for name, holes in files.holes.items():
        if is_side_file(name):  # Text with zeros in it does not parse.
            continue
        if spans is None:
            raise incomplete_copy(name, holes[0].start)
        content = files.beside(name)
        status = files.stamps[name]
        assert content is not None
        assert status
        # A file that is older than its birth has been given its source's time, which is done once a copy is whole.
        was_finished = status.modified_ns < (birth_ns(files.path.parent / name) or status.changed_ns)
        for hole in holes:
            zeros = _zeros_around(content, hole)
            covered = _covered(zeros, spans.get(name, ()))
            evidence = _evidence(content, zeros, covered)
            if name.lower().endswith(_FLATBUFFERS) and _is_among_tables(zeros, covered):
                evidence = max(evidence, _Evidence.LIKELY)
            if evidence is _Evidence.CERTAIN or (
                evidence is _Evidence.LIKELY and not was_finished and len(holes) <= _MAX_CONNECTIONS
            ):
                raise incomplete_copy(name, hole.start)


def _covered(zeros: range, spans: Sequence[Span]) -> set[Span]:
    return {span for span in spans if span.start < zeros.stop - _VALUE_SLACK and zeros.start + _VALUE_SLACK < span.stop}


def _is_among_tables(zeros: range, covered: set[Span]) -> bool:
    """Returns whether a block or more of the zeros is neither a tensor nor the padding in front of a segment."""
    outside = len(zeros) - sum(min(span.stop, zeros.stop) - max(span.start, zeros.start) for span in covered)
    ends = [zeros.stop, *(span.start for span in covered)]
    is_padding = outside < _MAX_PADDING and any(_is_near_multiple(end, BLOCK, _ROW_SLACK) for end in ends)
    return outside >= BLOCK and not is_padding


def _evidence(content: bytes, zeros: range, covered: set[Span]) -> _Evidence:
    edges = _edges_in_dense_data(content, zeros)
    size = len(content)
    reaches_end = zeros.stop == size
    matrices = {span for span in covered if not span.is_vector}
    cuts = []
    for edge in edges:
        cuts += [(edge, span) for span in covered if span.start + _ROW_SLACK < edge < span.stop - _ROW_SLACK]
    within_rows = [
        (edge, span) for edge, span in cuts if not _is_near_multiple(edge - span.start, span.row_bytes, _ROW_SLACK)
    ]
    if any(reaches_end or _is_near_multiple(edge, BLOCK, _VALUE_SLACK) for edge, _ in within_rows):
        return _Evidence.CERTAIN
    cut_on_block = [span for edge, span in cuts if _is_near_multiple(edge, BLOCK, _VALUE_SLACK)]
    # Rows that were pruned hardly ever end on two blocks of the file, unless their tensor begins on one.
    lacks_whole_blocks = len([span for span in cut_on_block if span.start % BLOCK]) > 1
    is_likely = (
        lacks_whole_blocks
        or any(span in matrices for _, span in within_rows)
        or (cuts and len(matrices) > 1)
        or (reaches_end and (cuts or (matrices and len(zeros) > size / 8)))
        or (cut_on_block and len(zeros) > size / 2)
    )
    return _Evidence.LIKELY if is_likely else _Evidence.NONE


def _zeros_around(content: bytes, hole: range) -> range:
    """Returns the whole run of zeros around a hole.

    A hole is made of whole blocks, and zeros go on in those beside it.
    """
    before = content[max(hole.start - BLOCK, 0) : hole.start]
    after = content[hole.stop : hole.stop + BLOCK]
    zeros_before = len(before) - len(before.rstrip(b"\0"))
    zeros_after = len(after) - len(after.lstrip(b"\0"))
    return range(hole.start - zeros_before, hole.stop + zeros_after)


def _edges_in_dense_data(content: bytes, zeros: range) -> list[int]:
    """Returns the ends of the run that have dense data beyond them. Among sparse weights, a run can end anywhere."""
    beyond = {
        zeros.start: content[max(zeros.start - _SAMPLE, 0) : zeros.start],
        zeros.stop: content[zeros.stop : zeros.stop + _SAMPLE],
    }
    return [edge for edge, sample in beyond.items() if len(sample) - sample.count(0) >= _SAMPLE // 4]


def _is_near_multiple(offset: int, unit: int, slack: int) -> bool:
    """Returns whether the offset is less than `slack` from a multiple of `unit`."""
    return min(offset % unit, -offset % unit) < slack

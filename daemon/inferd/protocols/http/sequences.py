"""How a request says which sequence it belongs to: by Triton's parameters, or by the same names in a query."""

from collections.abc import Mapping

from inferd.errors import BadRequestError
from inferd.ipc.messages import SequenceId
from inferd.scheduling.sequences import SequenceRequest

MAX_ID_LENGTH = 256

_FLAGS = {"true": True, "1": True, "false": False, "0": False}


def sequence_request(sequence: SequenceId, start: bool, end: bool) -> SequenceRequest | None:
    """As in Triton, an id that is 0 or empty stands for no sequence."""
    if isinstance(sequence, int) and sequence >= 2**64:
        raise BadRequestError("sequence_id must fit 64 bits")
    if isinstance(sequence, str) and len(sequence) > MAX_ID_LENGTH:
        raise BadRequestError(f"sequence_id may have {MAX_ID_LENGTH} characters")
    if sequence:
        return SequenceRequest(sequence, start, end)
    if start or end:
        raise BadRequestError("sequence_start and sequence_end need a sequence_id that is not 0 or empty")
    return None


def sequence_in_query(query: Mapping[str, str]) -> SequenceRequest | None:
    return sequence_request(query.get("sequence_id", ""), _flag(query, "sequence_start"), _flag(query, "sequence_end"))


def _flag(query: Mapping[str, str], name: str) -> bool:
    text = query.get(name, "false")
    if text.lower() not in _FLAGS:
        raise BadRequestError(f"{name}: expected true or false, got {text!r:.40}")
    return _FLAGS[text.lower()]

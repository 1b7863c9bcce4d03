"""The sequence that a request belongs to, as a query gives it: with the names of Triton's parameters."""

from collections.abc import Mapping

from inferd.errors import BadRequestError
from inferd.scheduling.sequences import SequenceRequest
from inferd.server.validation import sequence_request

_FLAGS = {"true": True, "1": True, "false": False, "0": False}


def sequence_in_query(query: Mapping[str, str]) -> SequenceRequest | None:
    return sequence_request(query.get("sequence_id", ""), _flag(query, "sequence_start"), _flag(query, "sequence_end"))


def _flag(query: Mapping[str, str], name: str) -> bool:
    text = query.get(name, "false")
    if text.lower() not in _FLAGS:
        raise BadRequestError(f"{name}: expected true or false, got {text!r:.40}")
    return _FLAGS[text.lower()]

"""Whisper's timestamps: tokens above all others, of which one stands before each segment and one behind it."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from inferd.graph import Array
from inferd.modelfiles.task_specs import WhisperSpec
from inferd.tasks.speech.recognizer import log_sum_exp

SECONDS_PER_TIMESTAMP = 0.02


class Stretch(NamedTuple):
    """A segment's tokens, and its times in seconds from the window's start. One that is left open has no end."""

    start: float
    end: float | None
    tokens: list[int]


def rule_out_misplaced(spec: WhisperSpec, logits: Array, tokens: Sequence[int]) -> None:
    """Leaves only the tokens that keep the timestamps in pairs and in order."""
    first = spec.no_timestamps_id + 1
    logits[spec.no_timestamps_id] = -np.inf
    if not tokens:
        logits[:first] = -np.inf
        if spec.max_initial_timestamp is not None:
            logits[first + spec.max_initial_timestamp + 1 :] = -np.inf
        return
    latest = max(tokens)
    is_after_timestamp = tokens[-1] >= first
    has_just_closed = is_after_timestamp and len(tokens) > 1 and tokens[-2] < first
    if has_just_closed:  # The next segment may open at the same time, or the text may end.
        logits[: spec.eos_id] = -np.inf
        logits[first:latest] = -np.inf
    elif is_after_timestamp:
        logits[first:] = -np.inf
    else:
        logits[first : latest + 1] = -np.inf
    # The chance of a timestamp is spread over many, so it counts as their sum.
    if log_sum_exp(logits[first:]) > logits[:first].max():
        logits[:first] = -np.inf


def stretches(spec: WhisperSpec, tokens: Sequence[int]) -> list[Stretch]:
    """The last one has no tokens if the model has opened a segment that does not end within the window."""
    first = spec.no_timestamps_id + 1
    found: list[Stretch] = []
    start = 0.0
    for are_timestamps, group in groupby(tokens, lambda token: token >= first):
        run = list(group)
        if not are_timestamps:
            found.append(Stretch(start, None, run))
            continue
        times = [(token - first) * SECONDS_PER_TIMESTAMP for token in run]
        start = times[-1]
        if found:
            found[-1] = found[-1]._replace(end=times[0])
    if len(tokens) > 1 and min(tokens[-2:]) >= first:
        found.append(Stretch(start, None, []))
    return found

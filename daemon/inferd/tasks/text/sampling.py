"""Chooses the next token from a model's logits."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from inferd.errors import ProcessError
from inferd.graph import Array
from inferd.modelfiles.task_specs import Sampling

#: Below this, dividing by it could overflow, and the choice is the most likely token anyway.
_MIN_TEMPERATURE = 1e-5


def with_defaults(asked: Sampling, of_folder: Sampling) -> Sampling:
    """A folder that does not sample gives greedy answers, unless the request says how to sample."""
    keys = ("temperature", "top_p", "top_k", "repetition_penalty")
    merged = replace(asked, **{key: getattr(of_folder, key) for key in keys if getattr(asked, key) is None})
    implies_sampling = asked.temperature is None and (asked.top_p is not None or bool(asked.top_k))
    return replace(merged, temperature=1) if implies_sampling and not merged.temperature else merged


class Sampler:
    """Chooses the tokens of one answer. The same seed and logits give the same tokens."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int] = ()) -> None:
        self._sampling = sampling
        seed = sampling.seed
        self._random = np.random.default_rng(None if seed is None else seed % 2**64)
        self._seen = set(prompt)
        self._counts = Counter[int]()

    def choose(self, logits: Array) -> int:
        logits = self._penalised(logits)
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):
            raise ProcessError("the model's logits are not finite")
        if (temperature := self._sampling.temperature or 0) >= _MIN_TEMPERATURE:
            token = self._draw(np.exp((logits - logits[token]) / np.float32(temperature)))
        self._seen.add(token)
        self._counts[token] += 1
        return token

    def _penalised(self, logits: Array) -> Array:
        """The repetition penalty is transformers', and counts the prompt. The other two are OpenAI's, and do not."""
        sampling = self._sampling
        logits = logits.astype(np.float32)
        if (factor := sampling.repetition_penalty) not in (None, 1):
            seen = list(self._seen)
            logits[seen] = np.where(logits[seen] < 0, logits[seen] * factor, logits[seen] / factor)
        if self._counts and (sampling.frequency_penalty or sampling.presence_penalty):
            counts = np.array(list(self._counts.values()))
            logits[list(self._counts)] -= sampling.frequency_penalty * counts + sampling.presence_penalty
        return logits

    def _draw(self, weights: Array) -> int:
        top_k = self._sampling.top_k or len(weights)
        top_p = 1 if self._sampling.top_p is None else self._sampling.top_p
        candidates = np.argpartition(weights, -top_k)[-top_k:] if top_k < len(weights) else np.arange(len(weights))
        if top_p < 1:
            candidates = _nucleus(candidates, weights[candidates], top_p)
        bounds = np.cumsum(weights[candidates], dtype=np.float64)
        return int(candidates[np.searchsorted(bounds, self._random.random() * bounds[-1], side="right")])


def _nucleus(candidates: Array, weights: Array, share: float) -> Array:
    """Gives the fewest candidates that together have this share of the weight."""
    total = weights.sum(dtype=np.float64)
    # All that are lighter than this weigh less together than what is left out, so they need no sorting.
    heavy = np.flatnonzero(weights >= min((1 - share) * total / len(weights), weights.max()))
    ranked = heavy[np.argsort(-weights[heavy], kind="stable")]
    count = np.searchsorted(np.cumsum(weights[ranked], dtype=np.float64), share * total) + 1
    return np.asarray(candidates[ranked[:count]])

"""What Whisper and Moonshine have in common."""

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from inferd.errors import BadRequestError
from inferd.graph import Array
from inferd.modelfiles.task_specs import MoonshineSpec, Sampling, WhisperSpec
from inferd.planning.plan import CompiledModel
from inferd.tasks.orders import Segment, Transcribe
from inferd.tasks.performer import Performer, TaskRequest
from inferd.tasks.requirements import languages_of, primary_language
from inferd.tasks.speech.seq2seq import Decoding
from inferd.tasks.speech.silence import quietest_place
from inferd.tasks.steps import Steps
from inferd.tasks.text.sampling import Sampler
from inferd.tasks.text.tokenizer import load_tokenizer

#: It takes the logits, which it may change, and the tokens so far. It rules out tokens by setting theirs to -inf.
Rules = Callable[[Array, Sequence[int]], None]

#: Whisper's makers take a text that compresses better than this for a loop.
_MAX_COMPRESSION_RATIO = 2.4
#: No speech of this length has more tokens than a decoder can hold.
_MIN_SECONDS_TO_SPLIT = 3


class Hypothesis(NamedTuple):
    """The tokens that were written for one window, without the one that ends them."""

    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    #: The limit of tokens has ended it, and not the model.
    is_cut: bool

    @property
    def is_loop(self) -> bool:
        return self.compression_ratio > _MAX_COMPRESSION_RATIO


class Recognizer(Performer):
    #: A window of sound is held a few times over, and so are its features.
    own_bytes = 2**24

    def __init__(self, model: CompiledModel, spec: WhisperSpec | MoonshineSpec) -> None:
        self._methods = model.description.methods
        self._spec = spec
        self._tokenizer = load_tokenizer(model)

    def _language(self, request: TaskRequest, order: Transcribe) -> str | None:
        """Gives the language that is asked for, or the model's only one, or else None."""
        known = [*map(primary_language, languages_of(self._spec, request.speech))]
        if not order.language:
            return known[0] if len(known) == 1 else None
        if (wanted := primary_language(order.language)) not in known:
            raise BadRequestError(f"language: expected one of {', '.join(known)}, got {order.language!r:.20}")
        return wanted

    def _write(self, decoding: Decoding, rules: Rules, temperature: float, most: int) -> Steps[Hypothesis]:
        """The draws have a fixed seed, so one sound always gives one text."""
        sampler = Sampler(Sampling(temperature=temperature, seed=0))
        tokens: list[int] = []
        logprob = 0.0
        while True:
            logits = decoding.logits[-1].copy()
            rules(logits, tokens)
            token = sampler.choose(logits)
            logprob += float(logits[token]) - log_sum_exp(logits)
            if token != self._spec.eos_id:
                tokens.append(token)
            if token == self._spec.eos_id or len(tokens) >= most:
                break
            yield from decoding.read(token)
        text = self._text(tokens).encode()
        compression_ratio = len(text) / len(zlib.compress(text))
        is_cut = token != self._spec.eos_id
        return Hypothesis(tokens, temperature, logprob / (len(tokens) + 1), compression_ratio, is_cut)

    def _part_to_hear_again(self, hypothesis: Hypothesis, window: Array) -> Array | None:
        """Gives the window's start, up to a pause, if the whole has more words than the decoder has room for."""
        rate = self._spec.sample_rate
        if not hypothesis.is_cut or hypothesis.is_loop or len(window) < _MIN_SECONDS_TO_SPLIT * rate:
            return None
        return window[: quietest_place(window[: len(window) * 2 // 3], rate)]

    def _text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)


def segment_of(
    hypothesis: Hypothesis, start: float, end: float, text: str, tokens: list[int], no_speech_prob: float = 0
) -> Segment:
    _, temperature, avg_logprob, compression_ratio, _ = hypothesis
    times = round(start, 3), round(end, 3)
    return Segment(*times, text, tokens, temperature, avg_logprob, compression_ratio, no_speech_prob)


def log_sum_exp(logits: Array) -> float:
    largest = float(logits.max())
    return largest + float(np.log(np.exp(logits - largest).sum())) if np.isfinite(largest) else largest

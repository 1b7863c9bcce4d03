"""Transcription with Whisper, which hears half a minute at a time."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from inferd.errors import BadRequestError
from inferd.graph import Array
from inferd.modelfiles.task_specs import WhisperSpec
from inferd.planning.plan import CompiledModel
from inferd.tasks.orders import Summary, Transcribe
from inferd.tasks.performer import TaskRequest
from inferd.tasks.speech.log_mel import LogMel
from inferd.tasks.speech.recognizer import Hypothesis, Recognizer, log_sum_exp, segment_of
from inferd.tasks.speech.recording import Recording
from inferd.tasks.speech.seq2seq import Decoding, encode
from inferd.tasks.speech.silence import MIN_STEADY_SECONDS, is_silent
from inferd.tasks.speech.timestamps import Stretch, rule_out_misplaced, stretches
from inferd.tasks.steps import Steps
from inferd.tasks.text.tokenizer import MAX_CHARACTERS_PER_TOKEN

#: These are the thresholds of Whisper's makers. A window has no speech if it passes both.
_MAX_NO_SPEECH_PROB = 0.6
_MIN_AVG_LOGPROB = -1
#: For a moment of noise, the model writes a word that it is sure of. A real word stays far below this.
_MAX_BRIEF_NO_SPEECH_PROB = 0.9
#: A text that goes round in a loop is written again at these.
_FALLBACK_TEMPERATURES = (0.4, 0.8)


class _Heard(NamedTuple):
    """What has come of one window."""

    hypothesis: Hypothesis
    language: str
    no_speech_prob: float

    def has_speech(self, seconds: float) -> bool:
        if seconds < MIN_STEADY_SECONDS and self.no_speech_prob > _MAX_BRIEF_NO_SPEECH_PROB:
            return False
        return self.no_speech_prob <= _MAX_NO_SPEECH_PROB or self.hypothesis.avg_logprob >= _MIN_AVG_LOGPROB


class Whisper(Recognizer):
    """No window is told the text of the one before, so a mistake cannot run on."""

    _spec: WhisperSpec

    def __init__(self, model: CompiledModel, spec: WhisperSpec) -> None:
        super().__init__(model, spec)
        self._features = LogMel(spec)

    def _steps(self, request: TaskRequest, sound: Array | None) -> Steps[Summary]:
        order = request.order
        assert isinstance(order, Transcribe)
        spec = self._spec
        language = self._language(request, order) or spec.default_language
        if language and spec.language_ids and language not in spec.language_ids:
            raise BadRequestError(f"the model does not know the language of models.{request.model}.speech.language")
        if order.translates and spec.language_ids and "translate" not in spec.task_ids:
            raise BadRequestError("the model does not translate")
        prompt = self._prompt(order.prompt)
        recording = Recording(sound, order.pcm, spec.sample_rate)
        is_long = len(recording.peek(spec.window_samples + 1)) > spec.window_samples
        peak = (yield from self._features.peak_of_long(recording)) if is_long else 0
        # Only timestamps tell where in a window the last whole sentence ends.
        is_timed = order.wants_times or is_long
        count = 0
        while len(window := recording.peek(spec.window_samples)):
            used = len(window)
            if not is_silent(window, spec.sample_rate):
                features = self._features.of_long(recording, peak) if is_long else self._features.of_short(window)
                heard = yield from self._hear(features, order, language, prompt, is_timed)
                while (part := self._part_to_hear_again(heard.hypothesis, window)) is not None:
                    window = part
                    used = len(window)
                    heard = yield from self._hear(self._features.of_short(window), order, language, prompt, is_timed)
                if heard.has_speech(len(window) / spec.sample_rate):
                    language = heard.language
                    count += len(heard.hypothesis.tokens)
                    used = yield from self._report(heard, recording, len(window), is_timed)
            recording.skip(used)
            yield None
        return Summary(len(prompt), generated_tokens=count, audio_seconds=recording.seconds, language=language)

    def _prompt(self, text: str) -> list[int]:
        """Gives the end of the text, in at most half of the decoder's room."""
        spec = self._spec
        if not text.strip():
            return []
        if spec.previous_id is None:
            raise BadRequestError("the model takes no prompt")
        most = spec.max_tokens // 2 - 1
        tail = " " + text.strip()[-most * MAX_CHARACTERS_PER_TOKEN :]
        ids = self._tokenizer.encode(tail, add_special_tokens=False, encode_special_tokens=True).ids
        return [spec.previous_id, *[token for token in ids if token < spec.eos_id][-most:]]

    def _hear(
        self, features: Array, order: Transcribe, language: str | None, prompt: list[int], is_timed: bool
    ) -> Steps[_Heard]:
        spec = self._spec
        encoded = yield from encode(self._methods, features)
        behind = self._forced(language, order, is_timed) if language else []
        tokens = [*prompt, spec.start_id, *behind] if language else [spec.start_id]
        start = yield from Decoding.begin(self._methods, encoded, tokens)
        after_start = start.logits[-1 - len(behind)]
        no_speech_prob = math.exp(after_start[spec.no_timestamps_id - 1] - log_sum_exp(after_start))
        forced = []
        if not language:
            language = max(spec.language_ids, key=lambda code: float(after_start[spec.language_ids[code]]))
            forced = self._forced(language, order, is_timed)
            if prompt:
                start = yield from Decoding.begin(self._methods, encoded, [*prompt, spec.start_id])

        first = yield from self._attempt(start, forced, is_timed, order.temperature)
        for temperature in _FALLBACK_TEMPERATURES if first.is_loop else ():
            other = yield from self._attempt(start, forced, is_timed, max(temperature, order.temperature))
            if not other.is_loop:
                return _Heard(other, language, no_speech_prob)
        return _Heard(first, language, no_speech_prob)

    def _forced(self, language: str, order: Transcribe, is_timed: bool) -> list[int]:
        """Gives the tokens behind the start token, which say what is wanted."""
        spec = self._spec
        untimed = [] if is_timed else [spec.no_timestamps_id]
        if not spec.language_ids:
            return untimed
        return [spec.language_ids[language], spec.task_ids["translate" if order.translates else "transcribe"], *untimed]

    def _attempt(self, start: Decoding, forced: list[int], is_timed: bool, temperature: float) -> Steps[Hypothesis]:
        decoding = start.fork()
        for token in forced:
            yield from decoding.read(token)
        rules = partial(self._rule_out, is_timed)
        return (yield from self._write(decoding, rules, temperature, self._spec.max_tokens - decoding.length))

    def _rule_out(self, is_timed: bool, logits: Array, tokens: Sequence[int]) -> None:
        spec = self._spec
        logits[list(spec.suppressed_ids)] = -np.inf
        if not tokens:
            logits[list(spec.suppressed_first_ids)] = -np.inf
        if is_timed:
            rule_out_misplaced(spec, logits, tokens)

    def _report(self, heard: _Heard, recording: Recording, length: int, is_timed: bool) -> Steps[int]:
        """Yields the window's segments, and gives the number of samples that they account for."""
        tokens = heard.hypothesis.tokens
        found = stretches(self._spec, tokens) if is_timed else [Stretch(0, None, tokens)]
        seconds = length / recording.rate
        used = length
        # A segment that the window's end has cut off is heard again in the next window.
        if len(found) > 1 and found[-1].end is None and (found[-1].tokens == [] or length == self._spec.window_samples):
            found.pop()
            used = min(round((found[-1].end or seconds) * recording.rate), length) or length
        for start, end, words in found:
            if (text := self._text(words)).strip() and start < seconds:
                times = recording.seconds + start, recording.seconds + min(end or seconds, seconds)
                yield segment_of(heard.hypothesis, *times, text, words, heard.no_speech_prob)
        return used

    def _text(self, tokens: Sequence[int]) -> str:
        """Some tokenizers do not count the timestamps as special."""
        return super()._text([token for token in tokens if token < self._spec.eos_id])

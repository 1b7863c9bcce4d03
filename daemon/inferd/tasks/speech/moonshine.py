"""Transcription with Moonshine, which takes the samples themselves and writes no timestamps."""

import math

import numpy as np

from inferd.errors import BadRequestError
from inferd.graph import Array
from inferd.tasks.orders import Summary, Transcribe
from inferd.tasks.performer import TaskRequest
from inferd.tasks.speech.recognizer import Hypothesis, Recognizer, segment_of
from inferd.tasks.speech.recording import Recording
from inferd.tasks.speech.seq2seq import Decoding, encode
from inferd.tasks.speech.silence import is_silent, quietest_place
from inferd.tasks.steps import Steps

#: It was trained on sounds up to this length. A longer one is cut at its pauses.
_MAX_SECONDS = 30
#: The parts of a longer sound, and those for subtitles, have at most these lengths.
_PART_SECONDS = 20
_SUBTITLE_SECONDS = 8
#: More tokens than this are a loop. Its makers allow 6.5 a second for English and 13 for other languages.
_TOKENS_PER_SECOND = 13
_MIN_TOKENS = 8


class Moonshine(Recognizer):
    def _steps(self, request: TaskRequest, sound: Array | None) -> Steps[Summary]:
        order = request.order
        assert isinstance(order, Transcribe)
        if order.translates or order.prompt.strip():
            raise BadRequestError("the model does not translate" if order.translates else "the model takes no prompt")
        language = self._language(request, order)
        rate = self._spec.sample_rate
        recording = Recording(sound, order.pcm, rate)
        is_short = len(recording.peek(_MAX_SECONDS * rate + 1)) <= _MAX_SECONDS * rate
        longest = rate * (_SUBTITLE_SECONDS if order.wants_times else _MAX_SECONDS if is_short else _PART_SECONDS)
        count = 0
        while len(part := recording.peek(longest + 1)):
            if len(part) > longest:
                part = part[: quietest_place(part, rate)]
            if not is_silent(part, rate):
                hypothesis = yield from self._hear(part, order.temperature)
                while (shorter := self._part_to_hear_again(hypothesis, part)) is not None:
                    part = shorter
                    hypothesis = yield from self._hear(part, order.temperature)
                count += len(hypothesis.tokens)
                if text := self._text(hypothesis.tokens).strip():
                    end = recording.seconds + len(part) / rate
                    yield segment_of(hypothesis, recording.seconds, end, f" {text}", hypothesis.tokens)
            recording.skip(len(part))
            yield None
        return Summary(generated_tokens=count, audio_seconds=recording.seconds, language=language)

    def _hear(self, part: Array, temperature: float) -> Steps[Hypothesis]:
        spec = self._spec
        seconds = len(part) / spec.sample_rate
        encoded = yield from encode(self._methods, part[np.newaxis])
        decoding = yield from Decoding.begin(self._methods, encoded, [spec.start_id])
        most = min(_MIN_TOKENS + math.ceil(seconds * _TOKENS_PER_SECOND), spec.max_tokens - 1)
        return (yield from self._write(decoding, lambda logits, tokens: None, temperature, most))

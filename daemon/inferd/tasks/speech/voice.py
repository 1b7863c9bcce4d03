"""Speech with a Piper voice, a sentence at a time."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import chain

import numpy as np

from inferd.errors import BadRequestError
from inferd.graph import Array
from inferd.modelfiles.task_specs import VoiceSpec
from inferd.planning.plan import CompiledModel
from inferd.tasks.orders import Sound, Speak, Summary
from inferd.tasks.performer import Performer, TaskRequest
from inferd.tasks.speech.espeak import Espeak
from inferd.tasks.speech.sentences import sentences
from inferd.tasks.speech.sound_stream import SoundStream
from inferd.tasks.steps import Run, Steps

#: A client of OpenAI's must name a voice, and usually names one of these.
_ANY_SPEAKER = frozenset(
    "default alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse".split()  # noqa: SIM905
)
_MAX_NAMES_SHOWN = 10
#: A text with nothing to say, such as "...", gives a pause of this length. Some formats cannot be empty.
_PAUSE_SECONDS = 0.1
#: A sentence that is quieter than this is not made louder.
_MIN_PEAK = 1e-8


class Voice(Performer):
    #: A long sentence is held a few times over while it is encoded.
    own_bytes = 2**24

    def __init__(self, model: CompiledModel, spec: VoiceSpec) -> None:
        self._spec = spec
        self._ports = model.description.methods["forward"].inputs
        clusters = sorted(spec.clusters, key=len, reverse=True)
        self._phoneme = re.compile("|".join([*map(re.escape, clusters), "."]))

    def _steps(self, request: TaskRequest, sound: Array | None) -> Steps[Summary]:
        order = request.order
        assert isinstance(order, Speak)
        spec = self._spec
        speaker = self._speaker(order.speaker)
        length = 0
        with ExitStack() as stack:
            spell = stack.enter_context(closing(Espeak(spec.espeak_voice))).phonemes if spec.espeak_voice else str
            stream = stack.enter_context(closing(SoundStream(order.format, spec.sample_rate, order.sample_rate)))
            # A sentence is said once the next is known, since the stream must be told which is its last.
            held = ""
            for following in chain(sentences(order.text, spell), [None]):
                if held and following != "":
                    outputs = yield Run("forward", self._inputs(held, speaker, order.speed))
                    samples = _at_full_scale(outputs[0])
                    length += len(samples)
                    stream.add(samples, is_last=following is None)
                    if following and order.is_streamed:
                        yield Sound(stream.take())
                elif following == "":
                    yield None
                held = following or held
            if not length:
                length = round(spec.sample_rate * _PAUSE_SECONDS)
                stream.add(np.zeros(length, np.float32), is_last=True)
            yield Sound(stream.take())
        return Summary(audio_seconds=length / spec.sample_rate, language=spec.language)

    def _speaker(self, name: str | None) -> int:
        speakers = self._spec.speakers
        if name in speakers:
            return speakers[name]
        if not (name and speakers) or name in _ANY_SPEAKER:
            return self._spec.default_speaker
        if name in map(str, speakers.values()):
            return int(name)
        shown = ", ".join(list(speakers)[:_MAX_NAMES_SHOWN]) + ", ..." * (len(speakers) > _MAX_NAMES_SHOWN)
        raise BadRequestError(f"voice: expected the name or number of one of the model's speakers: {shown}")

    def _inputs(self, sentence: str, speaker: int, speed: float) -> list[Array]:
        spec = self._spec
        ids = list(self._ids(sentence))
        values = [[ids], [len(ids)], [spec.noise_scale, spec.length_scale / speed, spec.noise_w], [speaker]]
        return [np.array(value, port.dtype.numpy) for port, value in zip(self._ports, values, strict=False)]

    def _ids(self, sentence: str) -> Iterator[int]:
        """A pad follows the start and each phoneme. One that the voice does not know is left out."""
        table = self._spec.phoneme_ids
        known = (each for each in self._phoneme.findall(sentence) if each in table and each not in "^_$")
        for phoneme in ("^", *known):
            yield from table[phoneme]
            yield from table["_"]
        yield from table["$"]


def _at_full_scale(output: Array) -> Array:
    """Piper makes each sentence as loud as it can be."""
    samples = output.reshape(-1).astype(np.float32)
    peak = np.abs(samples).max(initial=0)
    return samples / peak if peak >= _MIN_PEAK else samples

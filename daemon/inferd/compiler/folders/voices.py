"""Reads the `.onnx.json` of a Piper voice."""

from typing import Annotated

import msgspec
from msgspec import Meta, field

from inferd.compiler.folders.documents import Documents, FolderError, FoundTask
from inferd.graph.model import Signature
from inferd.modelfiles.task_specs import VoiceSpec

_INPUTS = ["input", "input_lengths", "scales"]


class _Audio(msgspec.Struct):
    sample_rate: Annotated[int, Meta(ge=8000, le=48_000)]


class _Espeak(msgspec.Struct):
    #: It becomes an argument of a program.
    voice: Annotated[str, Meta(pattern=r"^[A-Za-z][A-Za-z0-9_+-]*\Z")]


class _Language(msgspec.Struct):
    code: str = ""


class _Inference(msgspec.Struct):
    noise_scale: float = 0.667
    length_scale: Annotated[float, Meta(gt=0, le=10)] = 1
    noise_w: float = 0.8


class _Voice(msgspec.Struct):
    audio: _Audio
    espeak: _Espeak
    phoneme_id_map: dict[str, list[int]]
    phoneme_type: str = "espeak"
    language: _Language = field(default_factory=_Language)
    inference: _Inference = field(default_factory=_Inference)
    num_speakers: Annotated[int, Meta(le=10**5)] = 1
    speaker_id_map: dict[str, int] = {}
    default_speaker_id: int = 0
    vowel_clusters: list[list[str]] | None = None


def is_voice(signature: Signature) -> bool:
    return [port.name for port in signature.inputs] in (_INPUTS, [*_INPUTS, "sid"])


def read_voice(documents: Documents) -> FoundTask:
    name = f"{documents.files.path.name}.json"
    voice = documents.require(name, _Voice)
    phonemes = voice.phoneme_type.lower().removeprefix("phonemetype.")
    if phonemes not in ("espeak", "text"):
        raise FolderError(f"its phoneme_type {voice.phoneme_type!r:.40} is not implemented, only espeak and text")
    if missing := [mark for mark in "^_$" if mark not in voice.phoneme_id_map]:
        raise FolderError(f"the phoneme_id_map of its {name} lacks {missing[0]!r}")
    numbered = {str(number): number for number in range(voice.num_speakers)}
    spec = VoiceSpec(
        sample_rate=voice.audio.sample_rate,
        language=voice.language.code or voice.espeak.voice,
        espeak_voice=voice.espeak.voice if phonemes == "espeak" else None,
        phoneme_ids=voice.phoneme_id_map,
        clusters=tuple(map("".join, voice.vowel_clusters or ())),
        speakers=voice.speaker_id_map or numbered if voice.num_speakers > 1 else {},
        default_speaker=voice.default_speaker_id,
        noise_scale=voice.inference.noise_scale,
        length_scale=voice.inference.length_scale,
        noise_w=voice.inference.noise_w,
    )
    return FoundTask(spec)

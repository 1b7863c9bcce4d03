"""Reads the folder of Whisper or Moonshine: an encoder, with a decoder in one graph or in two."""

from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta

from inferd.compiler.folders.decoders import Optimize, first_run, later_runs
from inferd.compiler.folders.documents import Documents, FolderError, FoundTask, as_ids
from inferd.compiler.folders.languages import code_of
from inferd.graph.model import Method, Signature
from inferd.modelfiles.graph_names import FIRST_DECODER, LATER_DECODER, MERGED_DECODER
from inferd.modelfiles.task_specs import (
    DECODE,
    ENCODER_OUTPUT,
    PAST,
    PREFILL,
    PRESENT,
    TOKENIZER,
    MoonshineSpec,
    WhisperSpec,
)

MODEL_TYPES = ("whisper", "moonshine")

_Rate = Annotated[int, Meta(ge=1000, le=192_000)]
_Size = Annotated[int, Meta(ge=1, le=2**14)]


class _Preprocessor(msgspec.Struct):
    sampling_rate: _Rate
    feature_size: _Size = 80
    n_fft: _Size = 400
    hop_length: _Size = 160
    chunk_length: Annotated[int, Meta(ge=1, le=60)] = 30


class _WhisperGeneration(msgspec.Struct):
    no_timestamps_token_id: int
    is_multilingual: bool = False
    language: str | None = None
    lang_to_id: dict[str, int] = {}
    task_to_id: dict[str, int] = {}
    prev_sot_token_id: int | None = None
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    max_initial_timestamp_index: int | None = None


def read_recognizer(documents: Documents, methods: Mapping[str, Method], optimize: Optimize) -> FoundTask:
    if not (MERGED_DECODER in methods or {FIRST_DECODER, LATER_DECODER} <= methods.keys()):
        raise FolderError(f"its folder has neither a {MERGED_DECODER} nor a {FIRST_DECODER} and a {LATER_DECODER}")
    assets = {TOKENIZER: documents.tokenizer()}
    spec = _spec(documents, methods["forward"].signature)
    added = {
        PREFILL: first_run(methods.get(MERGED_DECODER) or methods[FIRST_DECODER], optimize),
        DECODE: later_runs(methods.get(MERGED_DECODER) or methods[LATER_DECODER], optimize),
    }
    made = {PAST + port.name.removeprefix(PRESENT) for port in added[PREFILL].signature.outputs}
    for name, method in added.items():
        known = {"input_ids", "cache_position", ENCODER_OUTPUT, *(made if name == DECODE else ())}
        if unknown := [port.name for port in method.signature.inputs if port.name not in known]:
            raise FolderError(f"nothing says what to give its decoder's input {unknown[0]!r:.80}")
    return FoundTask(spec, added, assets)


def _spec(documents: Documents, encoder: Signature) -> WhisperSpec | MoonshineSpec:
    config = documents.config
    sound = documents.require("preprocessor_config.json", _Preprocessor)
    limit = config.max_target_positions or config.positions
    eos_ids = as_ids(config.eos_token_id)
    if config.decoder_start_token_id is None or not (eos_ids and limit):
        raise FolderError("its config.json lacks the first token, the last token or the number of positions")
    if unknown := [port.name for port in encoder.inputs[1:] if port.name != "attention_mask"]:
        raise FolderError(f"nothing says what to give its encoder's input {unknown[0]!r:.80}")
    common = {
        "sample_rate": sound.sampling_rate,
        "start_id": config.decoder_start_token_id,
        "eos_id": eos_ids[0],
        "max_tokens": limit,
    }
    if config.model_type == "moonshine":
        return MoonshineSpec(**common)
    generation = documents.require("generation_config.json", _WhisperGeneration)
    languages = generation.lang_to_id if generation.is_multilingual else {}
    if languages and "transcribe" not in generation.task_to_id:
        raise FolderError("its generation_config.json has languages, and no task_to_id")
    language_ids = {token.strip("<|>"): number for token, number in languages.items()}
    language = code_of(generation.language or "")
    return WhisperSpec(
        **common,
        mel_bins=sound.feature_size,
        fft_size=sound.n_fft,
        hop=sound.hop_length,
        window_samples=sound.chunk_length * sound.sampling_rate,
        language_ids=language_ids,
        default_language=language if language in language_ids else None,
        task_ids=generation.task_to_id if languages else {},
        no_timestamps_id=generation.no_timestamps_token_id,
        previous_id=generation.prev_sot_token_id,
        suppressed_ids=as_ids(generation.suppress_tokens),
        suppressed_first_ids=as_ids(generation.begin_suppress_tokens),
        max_initial_timestamp=generation.max_initial_timestamp_index,
    )

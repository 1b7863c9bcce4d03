"""Work that goes token by token. Every runtime is given the same tokens, so that their logits compare."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from peers import Arrays, onnx_session
from sizes import models
from sizes.encoders import spoken
from sizes.sentences import PASSAGE, PHONEMES
from sizes.work import EXECUTORCH, GENAI, ONNX_RUNTIME, Request, Work
from timing import QUANTIZED_TOLERANCE

PROMPT = "SmolLM2-135M int4, a token of a prompt"
DECODING = "SmolLM2-135M int4, a token"
_CACHES = {"past_key_values.*.key": "present.*.key", "past_key_values.*.value": "present.*.value"}
_DECODER_CACHES = {f"past_key_values.*.decoder.{kind}": f"present.*.decoder.{kind}" for kind in ("key", "value")}
_CONTEXT = 32
_TIMED_TOKENS = 64
_LONGEST_PROMPT = 128
_PROMPTS = (97, 23, 64, 41, 120)
_PIPER_RATE = 22_050
_WHISPER_RATE = 16_000
_WHISPER_START = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")

#: A feed makes the model's inputs of some tokens and the number of tokens before them.
_Feed = Callable[[Sequence[int], int], Arrays]


def smollm2() -> Work:
    def feed(tokens: Sequence[int], start: int) -> Arrays:
        return [*_with_mask(tokens, start), np.arange(start, start + len(tokens))[None]]

    work = _decoding("SmolLM2-135M float32, a token", models.smollm2(), ONNX_RUNTIME, feed)
    return replace(work, state=_CACHES)


def smollm2_int4() -> Work:
    work = _decoding(DECODING, models.smollm2_int4(), GENAI, _with_mask)
    text = _passage()
    prompts = [Request(_with_mask(text[:length], 0), PROMPT, units=length) for length in _PROMPTS]
    requests = [Request(_with_mask(text[:_LONGEST_PROMPT], 0)), *prompts, *work.requests]
    return replace(work, requests=requests, state=_CACHES, tolerance=QUANTIZED_TOLERANCE)


def llama_8da4w() -> Work:
    def feed(tokens: Sequence[int], start: int) -> Arrays:
        return [np.array([tokens]), np.array([start])]

    work = _decoding("SmolLM2-135M as a Llama .pte in 8da4w, a token", models.smollm2_8da4w(), EXECUTORCH, feed)
    return replace(work, tolerance=QUANTIZED_TOLERANCE)


def whisper() -> Work:
    """It transcribes Piper's sentences. The encoder's keys and values are plain inputs of every request."""
    folder = models.whisper()
    tokenizer = models.tokenizer(models.WHISPER)
    encoded = onnx_session(folder / "encoder_model.onnx", 1).run(None, {"input_features": _speech(folder)})[0]
    decoder = onnx_session(folder / "decoder_model.onnx", 1)
    tokens = [*map(tokenizer.token_to_id, _WHISPER_START)]
    crossed = [port.name for port in decoder.get_outputs() if ".encoder." in port.name]
    while len(tokens) < len(_WHISPER_START) + _TIMED_TOKENS:
        given = {"input_ids": np.array([tokens]), "encoder_hidden_states": encoded}
        logits, *heard = decoder.run(["logits", *crossed], given)
        tokens.append(int(logits[0, -1].argmax()))
    requests = [
        Request([np.array([[token]]), *heard], "Whisper tiny's decoder, a token", is_first=position == 0)
        for position, token in enumerate(tokens)
    ]
    requests[: len(_WHISPER_START)] = [replace(each, row=None) for each in requests[: len(_WHISPER_START)]]
    file = folder / "decoder_with_past_model.onnx"
    return Work(file, ONNX_RUNTIME, requests, requests[0].inputs, is_decoder=True, state=_DECODER_CACHES)


def _decoding(row: str, file: Path, peer: str, feed: _Feed) -> Work:
    """A prompt and one token warm up, and the tokens after them are timed."""
    text = _passage()
    tokens_after_prompt = [
        Request(feed([text[position]], position), row if position > _CONTEXT else None, is_first=False)
        for position in range(_CONTEXT, _CONTEXT + 1 + _TIMED_TOKENS)
    ]
    return Work(
        file, peer, [Request(feed(text[:_CONTEXT], 0)), *tokens_after_prompt], feed(text[:1], 0), is_decoder=True
    )


def _with_mask(tokens: Sequence[int], start: int) -> Arrays:
    return [np.array([tokens]), np.ones((1, start + len(tokens)), np.int64)]


def _passage() -> list[int]:
    return list(models.tokenizer(models.SMOLLM2).encode(PASSAGE).ids)


def _speech(folder: Path) -> np.typing.NDArray[np.float32]:
    """Whisper's spectrogram of the first half minute."""
    from transformers import WhisperFeatureExtractor

    voice = onnx_session(models.piper(), 1)
    names = [port.name for port in voice.get_inputs()]
    sentences = [voice.run(None, dict(zip(names, spoken(each), strict=True)))[0].ravel() for each in PHONEMES]
    sound = np.concatenate(sentences)
    resampled = np.interp(np.arange(0, len(sound), _PIPER_RATE / _WHISPER_RATE), np.arange(len(sound)), sound)
    features = WhisperFeatureExtractor.from_pretrained(folder)(resampled, sampling_rate=_WHISPER_RATE)
    return np.array(features.input_features, np.float32)

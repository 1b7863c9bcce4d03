"""Work in which each request stands alone. No two requests have the same shapes, unless a row says so."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from peers import Arrays
from sizes import models
from sizes.float64 import answers_in_float64
from sizes.sentences import PASSAGE, PHONEMES, SENTENCES
from sizes.work import EXECUTORCH, ONNX_RUNTIME, Request, Work
from timing import FLOAT_TOLERANCE, QUANTIZED_TOLERANCE

MINILM = "MiniLM, a sentence"
MINILM_QUANTIZED = "MiniLM quantised, a sentence"
RECOGNISER = "PP-OCRv4's recogniser, a line"
PIPER = "Piper, a sentence"
NEW = "MiniLM, a new shape"
REPEATED = "MiniLM, the same shape again"
_LINE_HEIGHT = 48


def minilm() -> Work:
    return _varied(MINILM, models.minilm(), _sentences())


def minilm_quantized() -> Work:
    return _varied(MINILM_QUANTIZED, models.minilm("_quantized"), _sentences(), QUANTIZED_TOLERANCE)


def minilm_twice() -> Work:
    work = minilm()
    warm_up, *timed = work.requests
    return replace(work, requests=[warm_up, *(replace(each, row=row) for each in timed for row in (NEW, REPEATED))])


def minilm_batches() -> Work:
    """A thousand shapes: 1 to 8 texts of 4 to 128 tokens. The largest comes last."""
    tokens = np.array(models.tokenizer(models.MINILM).encode(PASSAGE).ids)
    *others, largest = [
        _tokens(np.tile(tokens[:length], (rows, 1))) for rows in range(1, 9) for length in range(4, 129)
    ]
    requests = [*map(Request, _shuffled(others)), Request(largest)]
    return Work(models.minilm(), ONNX_RUNTIME, requests, others[len(others) // 2])


def recogniser() -> Work:
    words = PASSAGE.split()
    lines = [" ".join(words[7 * number :][: 1 + number // 2]) for number in range(20)]
    return _varied(RECOGNISER, models.recogniser(), [[_printed(line)] for line in lines])


def piper() -> Work:
    """All ten sentences are timed, after a longer one."""
    sentences = [*map(spoken, (*PHONEMES, f"{PHONEMES[-1]} {PHONEMES[0]}"))]
    # The voice amplifies rounding: on these, ONNX Runtime is off the exact answer by up to 4e-4 of the range.
    work = _varied(PIPER, models.piper(), sentences, tolerance=5e-4)
    answers = answers_in_float64(work.file, [request.inputs for request in work.requests])
    requests = [replace(request, exact=answer) for request, answer in zip(work.requests, answers, strict=True)]
    return replace(work, requests=requests)


def stft() -> Work:
    random = np.random.default_rng(0)
    sounds = [random.normal(0, 0.1, (1, samples)).astype(np.float32) for samples in range(16_000, 480_000, 23_456)]
    return replace(_varied("torch.stft, 1 to 30 s", models.stft(), [[sound] for sound in sounds]), peer=EXECUTORCH)


def spoken(phonemes: str) -> Arrays:
    """As Piper gives them to a voice, with a pad after each. The scales of the noise are 0, so answers compare."""
    table = json.loads(models.piper(".json").read_text())["phoneme_id_map"]
    ids = [table[symbol][0] for symbol in "_".join(f"^{phonemes}$")]
    return [np.array([ids]), np.array([len(ids)]), np.array([0, 1, 0], np.float32)]


def _varied(row: str, file: Path, inputs: Sequence[Arrays], tolerance: float = FLOAT_TOLERANCE) -> Work:
    """The largest warms up, as it would have in a daemon that has run for a while. The rest come in any order."""
    by_size = {each[0].size: each for each in inputs}
    *others, largest = (by_size[size] for size in sorted(by_size))
    requests = [Request(largest), *(Request(each, row) for each in _shuffled(others))]
    return Work(file, ONNX_RUNTIME, requests, others[len(others) // 2], tolerance)


def _shuffled(inputs: Sequence[Arrays]) -> list[Arrays]:
    return [inputs[position] for position in np.random.default_rng(0).permutation(len(inputs))]


def _sentences() -> list[Arrays]:
    tokenizer = models.tokenizer(models.MINILM)
    return [_tokens(np.array([tokenizer.encode(text).ids])) for text in (*SENTENCES, *PASSAGE.split(". "))]


def _tokens(ids: np.typing.NDArray[np.int64]) -> Arrays:
    return [ids, np.ones_like(ids), np.zeros_like(ids)]


def _printed(line: str) -> np.typing.NDArray[np.float32]:
    """Black on white, between -1 and 1, and as wide as the text."""
    font = ImageFont.load_default(32)
    picture = Image.new("RGB", (round(font.getlength(line)) + 16, _LINE_HEIGHT), "white")
    ImageDraw.Draw(picture).text((8, 4), line, "black", font)
    return np.ascontiguousarray(np.asarray(picture).transpose(2, 0, 1)[None] / 127.5 - 1, np.float32)

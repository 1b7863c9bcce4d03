"""Times text and speech over HTTP, beside each peer in its own process, on equal threads."""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import model_folders
from exports import FOLDER
from running import running
from sizes.models import WHISPER, made
from soak.clients import connected
from tasks import texts
from tasks.client import Client, have_same_words
from tasks.peer import Peer
from timing import PAUSE_SECONDS, ratio_of

_MODEL = "model"
_PEER = Path(__file__).with_name("tasks") / "peer.py"
_ANSWER_TOKENS = 96
#: A voice draws the length of each phoneme at random.
_LENGTH_TOLERANCE = 0.2


@dataclass(frozen=True)
class _Work:
    rows: tuple[str, ...]
    folder: Callable[[], Path]
    ask: Callable[[Client, str, Any], tuple[Any, list[float]]]
    requests: Callable[[], Sequence[Any]]
    #: These are its name, its environment in `build`, and its function in `tasks.peer`.
    peer: tuple[str, str, str]
    agree: Callable[[Any, Any], bool]
    peers_folder: Callable[[], Path] | None = None


def _utterances() -> list[str]:
    def speak(target: Path) -> None:
        target.mkdir()
        with _served(model_folders.piper(), 1) as (client, _):
            for number, text in enumerate(texts.UTTERANCES):
                (target / f"{number}.wav").write_bytes(client.wav_of(_MODEL, text))

    return sorted(map(str, made("utterances", speak).iterdir()))


def _converted_whisper() -> Path:
    converter = FOLDER.parent / "optimum" / "bin" / "ct2-transformers-converter"
    flags = ["--model", WHISPER, "--quantization", "int8", "--copy_files", "tokenizer.json", "--output_dir"]
    return made("whisper_ct2", lambda target: _run(converter, *flags, target))


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _embeddings(row: str, requests: Sequence[list[str]]) -> _Work:
    peer = ("ONNX Runtime", "peers", "embeddings")
    return _Work((row,), model_folders.minilm_download, Client.embed, lambda: requests, peer, _have_same_vectors)


def _have_same_vectors(ours: Any, theirs: Any) -> bool:
    return np.allclose(ours, theirs, rtol=0, atol=1e-4)


_WORKS = {
    "sentence": _embeddings("MiniLM, one sentence", [[text] for text in texts.TO_EMBED]),
    "batch": _embeddings("MiniLM, 32 at once", [random.Random(seed).sample(texts.TO_EMBED, 32) for seed in range(3)]),
    "whisper": _Work(
        ("Whisper tiny, 5 s of speech",),
        model_folders.whisper,
        Client.transcribe,
        _utterances,
        ("faster-whisper, int8", "faster-whisper", "whisper"),
        have_same_words,
        _converted_whisper,
    ),
    "piper": _Work(
        ("Piper, to the first audio", "Piper, in all"),
        model_folders.piper,
        Client.speak,
        lambda: texts.REPLIES,
        ("piper-tts", "piper", "piper"),
        lambda ours, theirs: abs(ours / theirs - 1) < _LENGTH_TOLERANCE,
    ),
    "chat": _Work(
        ("SmolLM2-135M int4, a token",),
        model_folders.smollm2_int4,
        Client.write,
        lambda: [
            {"messages": [{"role": "user", "content": text}], "max_tokens": _ANSWER_TOKENS} for text in texts.QUESTIONS
        ],
        ("onnxruntime-genai", "peers", "genai"),
        lambda ours, theirs: ours == theirs,  # These are the prompts' lengths. `make test-models` compares the tokens.
    ),
}


@contextmanager
def _served(folder: Path, threads: int) -> Iterator[tuple[Client, Callable[[], None]]]:
    """Gives a client, and a function that waits until the daemon has no more tuning to do."""
    settings = (f"drivers.xnnpack.threads={threads}", f"models.{_MODEL}.text.pooling=mean")
    with (
        running(lambda models: shutil.copytree(folder, models / _MODEL), *settings) as daemon,
        connected(daemon.port) as connection,
    ):
        yield Client(connection), lambda: daemon.wait_until_tuned(_MODEL)


@contextmanager
def _peer_of(work: _Work, threads: int) -> Iterator[Peer]:
    _, environment, kind = work.peer
    python = FOLDER.parent / environment / "bin" / "python"
    command: list[str | Path] = [python, "-P", _PEER, kind, (work.peers_folder or work.folder)(), str(threads)]
    limits = dict.fromkeys(("OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
    variables = os.environ | limits | {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables) as process:

        def ask(request: Any) -> tuple[Any, list[float]]:
            assert process.stdout
            print(json.dumps(request), file=process.stdin, flush=True)
            answer, seconds = json.loads(process.stdout.readline())
            return answer, seconds

        yield ask


def _round(work: _Work, requests: Sequence[Any], sides: Sequence[Peer]) -> list[list[float]]:
    """Gives each side's mean seconds for each row. Raises if any answers differ."""
    results = []
    for side in sides:
        time.sleep(PAUSE_SECONDS)
        results.append([side(request) for request in requests])
    for (ours, _), (theirs, _) in zip(*results, strict=True):
        assert work.agree(ours, theirs), (ours, theirs)
    return [np.mean([seconds for _, seconds in result], axis=0).tolist() for result in results]


def _compare(work: _Work, threads: int, rounds: int) -> None:
    requests = work.requests()
    with _served(work.folder(), threads) as (client, wait_until_tuned), _peer_of(work, threads) as peer:
        sides: list[Peer] = [lambda request: work.ask(client, _MODEL, request), peer]
        _round(work, requests, sides)
        wait_until_tuned()
        _round(work, requests, sides)
        seconds = np.array([_round(work, requests, sides) for _ in range(rounds)])
    for row, (ours, theirs) in zip(work.rows, seconds.T.tolist(), strict=True):
        medians = " | ".join(f"{statistics.median(each) * 1e3:,.1f}" for each in (theirs, ours))
        print(f"| {row} | {threads} | {work.peer[0]} | {medians} | {ratio_of(ours, theirs)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=list(_WORKS), help=f"any of: {', '.join(_WORKS)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, action="append", help="1 and 2 by default")
    arguments = parser.parse_args()
    print("| Work | Threads | Peer | Peer, ms | inferd, ms | Over the peer (quartiles) |\n|---|--:|---|--:|--:|---|")
    for name in arguments.works:
        for threads in arguments.threads or (1, 2):
            _compare(_WORKS[name], threads, arguments.rounds)


if __name__ == "__main__":
    main()

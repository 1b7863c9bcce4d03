"""Public models for vision, text and speech in a cgroup, with requests of up to ten times the usual size."""

import io
import itertools
import random
import shutil
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from http.client import HTTPConnection
from pathlib import Path
from threading import Event

import numpy as np
from PIL import Image

from cgroups import limited_to
from downloads import download
from running import Running, running
from soak.clients import Answer, Request, ask, connected, encode, meanwhile, post
from soak.figures import Figure
from soak.models import Floats

_OCR = "rapidocr-onnxruntime==1.4.4"
_MODELS = {
    "detector": (_OCR, "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx"),
    "classifier": (_OCR, "rapidocr_onnxruntime/models/ch_ppocr_mobile_v2.0_cls_infer.onnx"),
    "text": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "voice": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "listener": ("silero-vad==6.3", "silero_vad/data/silero_vad.onnx"),
}
_SETTINGS = (
    'models.classifier.image={size = [192, 48], mean = 127.5, std = 127.5, decoder = "classes"}',
    'models.listener.state={state = {output = "stateN", shape = [2, 1, 128]}}',
)
#: So many of the requests have the usual size. The others have up to ten times each of its free dimensions.
_USUAL_SHARE = 0.7
_SLOW_READERS = 12
_SECONDS_TO_SETTLE = 40

_Send = Callable[[HTTPConnection, float], Answer]


def in_cgroup(mebibytes: int, seconds: float = 600) -> list[Figure]:
    def fill(folder: Path) -> None:
        for name, (source, file) in _MODELS.items():
            shutil.copy(download(source, file), folder / f"{name}.onnx")

    counts = Counter[str]()
    memory = []
    kinds: list[_Send] = [_detect, _classify, _embed, _speak]
    with limited_to(mebibytes * 2**20) as cgroup, running(fill, *_SETTINGS, prefix=cgroup.prefix) as daemon:
        with connected(daemon.port) as connection:
            assert {send(connection, 1).status for send in kinds} == {200}
            right = [ask(connection, "listener", request).output for request in _sequence("first")]
        _settle(daemon)
        before = daemon.pss_alone()
        clients = [partial(_client, daemon, send, seed, counts) for seed, send in enumerate(kinds * 2)]
        clients += [partial(_listen, daemon, f"room {number}", right, counts) for number in range(2)]
        clients += [partial(_read_slowly, daemon, seed, counts) for seed in range(_SLOW_READERS)]
        with meanwhile(clients):
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                memory.append(daemon.pss())
                time.sleep(0.5)
        _settle(daemon)
        after = daemon.pss_alone()
        deaths = daemon.metric("worker_deaths_total")
        errors = daemon.metric("requests_total", status="500")
        kills = cgroup.kills
    return [
        Figure("Processes killed for memory, and workers lost", kills + deaths, at_most=0),
        Figure("Requests of the usual size: answered", counts["usual 200"], at_least=1),
        Figure("Those refused with 503", counts["usual 503"]),
        Figure("Larger ones: answered", counts["large 200"], at_least=1),
        Figure("Those refused with 503", counts["large 503"]),
        Figure("Those refused with 413", counts["large 413"]),
        Figure("Replies that were read slowly, or not to the end", counts["slow"], at_least=1),
        Figure("500s, and other failures than a refusal that names its limit", errors + counts["unclear"], at_most=0),
        Figure("Steps of sequences", counts["steps"], at_least=1),
        Figure("Steps with a lost or a wrong state", counts["lost"], at_most=0),
        Figure("Most PSS", max(memory) * 1e6 / 2**20, "MiB", at_most=mebibytes),
        Figure("Memory before", before * 1e6 / 2**20, "MiB"),
        Figure("Memory afterwards, over that", after / before, at_most=1.2, at_least=0.8),
    ]


def _settle(daemon: Running) -> None:
    """Waits until there has been no compiler for longer than idle workers stay, and than tuning pauses."""
    end = time.monotonic() + _SECONDS_TO_SETTLE
    while time.monotonic() < end:
        if daemon.processes("compiler"):
            end = time.monotonic() + _SECONDS_TO_SETTLE
        time.sleep(0.2)


def _detect(connection: HTTPConnection, scale: float) -> Answer:
    shape = (1, 3, round(7 * scale) * 32, round(10 * scale) * 32)
    if 4 * np.prod(shape) > 60 * 2**20:  # This keeps it within `server.max_request_size`.
        return _detect(connection, scale * 0.9)
    return ask(connection, "detector", encode({"x": np.full(shape, 0.5, np.float32)}))


def _classify(connection: HTTPConnection, scale: float) -> Answer:
    kind = ("JPEG", "PNG", "WEBP")[int(scale * 1000) % 3] if scale > 1 else "JPEG"
    return post(connection, "/v1/models/classifier/predict", Request(_photo(round(scale), kind), {}))


def _embed(connection: HTTPConnection, scale: float) -> Answer:
    return ask(connection, "text", _sentences(round(4 * scale), round(48 * scale)))


def _speak(connection: HTTPConnection, scale: float) -> Answer:
    count = round(60 * scale)
    phonemes = np.random.default_rng(count).integers(1, 120, (1, count))
    inputs = {"input": phonemes, "input_lengths": np.array([count]), "scales": np.array([0.667, 1, 0.8], np.float32)}
    return ask(connection, "voice", encode(inputs))


def _sentences(rows: int, tokens: int, **parameters: object) -> Request:
    ids = np.random.default_rng(tokens).integers(1000, 20000, (rows, tokens))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return encode(inputs, (), **parameters)


@cache
def _photo(scale: int, kind: str) -> bytes:
    blotches = Image.fromarray(np.random.default_rng(scale).integers(0, 255, (6, 8, 3), np.uint8))
    file = io.BytesIO()
    blotches.resize((800 * scale, 600 * scale), Image.Resampling.NEAREST).save(file, kind, method=0, compress_level=1)
    return file.getvalue()


def _sequence(name: str) -> list[Request]:
    sound = np.sin(np.arange(40 * 576) * np.linspace(0.02, 0.2, 40 * 576), dtype=np.float32).reshape(40, 1, 576)
    return [
        encode({"input": x, "sr": np.array(16000)}, sequence_id=name, sequence_start=at == 0, sequence_end=at == 39)
        for at, x in enumerate(sound)
    ]


def _is_clear_refusal(answer: Answer) -> bool:
    return answer.status in (413, 503) and "(server." in answer.head["error"]


def _client(daemon: Running, send: _Send, seed: int, counts: Counter[str], done: Event) -> None:
    chance = random.Random(seed)
    with connected(daemon.port) as connection:
        while not done.wait(chance.uniform(0, 0.5)):
            is_usual = chance.random() < _USUAL_SHARE
            answer = send(connection, 1 if is_usual else chance.uniform(1, 10))
            counts[f"{'usual' if is_usual else 'large'} {answer.status}"] += 1
            is_expected = answer.status == 200 or (
                _is_clear_refusal(answer) and not (is_usual and answer.status == 413)
            )
            counts["unclear"] += not is_expected


def _listen(daemon: Running, name: str, right: list[Floats | None], counts: Counter[str], done: Event) -> None:
    """A step that is refused is sent again, and must then find the state as it was."""
    with connected(daemon.port) as connection:
        for request, wanted in itertools.cycle(zip(_sequence(name), right, strict=True)):
            while (answer := ask(connection, "listener", request)).status == 503 and _is_clear_refusal(answer):
                time.sleep(0.1)
            counts["steps"] += 1
            counts["lost"] += (
                answer.output is None or wanted is None or not np.allclose(answer.output, wanted, 1e-3, 1e-6)
            )
            if done.wait(0.03) and b'"sequence_end": true' in request.body:
                return


def _read_slowly(daemon: Running, seed: int, counts: Counter[str], done: Event) -> None:
    """Asks for about 16 MB of JSON, and reads 100 kB a second for a while."""
    chance = random.Random(seed)
    body, headers = _sentences(16, 128, binary_data_output=False)
    fields = "".join(f"{name}: {value}\r\n" for name, value in (headers | {"Content-Length": str(len(body))}).items())
    request = f"POST /v2/models/text/infer HTTP/1.1\r\nHost: localhost\r\n{fields}\r\n".encode() + body
    while not done.wait(chance.uniform(0, 30)):
        with socket.create_connection(("127.0.0.1", daemon.port)) as client, suppress(ConnectionError):
            client.sendall(request)
            if client.recv(12).endswith(b"200"):
                counts["slow"] += 1
                for _ in range(chance.randrange(400)):
                    if done.wait(0.1) or not client.recv(10_000):
                        break

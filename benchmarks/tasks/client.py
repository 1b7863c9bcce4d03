"""A lean client of the routes for text and speech. Each call gives what `tasks.peer` gives for the same work."""

import base64
import difflib
import json
import re
import time
from collections.abc import Mapping
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any

import numpy as np

_BOUNDARY = "benchmark-7f3a9c"
_WAV_HEADER_BYTES = 44
#: The smallest Whisper mishears a word here and there, and eight bits change one too.
_MIN_SHARE_OF_WORDS = 0.8


class RefusedError(Exception):
    pass


class Client:
    """It keeps one connection."""

    def __init__(self, connection: HTTPConnection) -> None:
        self._connection = connection

    def embed(self, model: str, texts: list[str]) -> tuple[Any, list[float]]:
        """It asks for base64, as OpenAI's own client does."""
        start = time.perf_counter()
        reply = json.load(self._post_json("embeddings", model=model, input=texts, encoding_format="base64"))
        vectors = [np.frombuffer(base64.b64decode(item["embedding"]), np.float32) for item in reply["data"]]
        return vectors, [time.perf_counter() - start]

    def transcribe(self, model: str, file: str) -> tuple[Any, list[float]]:
        start = time.perf_counter()
        fields = {"model": model.encode(), "language": b"en", "file": Path(file).read_bytes()}
        heads = {name: f'--{_BOUNDARY}\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n' for name in fields}
        body = b"".join(heads[name].encode() + value + b"\r\n" for name, value in fields.items())
        headers = {"Content-Type": f"multipart/form-data; boundary={_BOUNDARY}"}
        reply = json.load(self._post("audio/transcriptions", body + f"--{_BOUNDARY}--\r\n".encode(), headers))
        return reply["text"], [time.perf_counter() - start]

    def wav_of(self, model: str, text: str) -> bytes:
        return self._post_json("audio/speech", model=model, input=text, response_format="wav").read()

    def speak(self, model: str, text: str) -> tuple[Any, list[float]]:
        start = time.perf_counter()
        reply = self._post_json("audio/speech", model=model, input=text, response_format="wav")
        reply.read(_WAV_HEADER_BYTES + 2)
        first = time.perf_counter() - start
        return 2 + len(reply.read()), [first, time.perf_counter() - start]

    def write(self, model: str, request: Mapping[str, Any]) -> tuple[Any, list[float]]:
        options = {"stream": True, "stream_options": {"include_usage": True}}
        reply = self._post_json("chat/completions", model=model, **options, **request)
        chunks = [(json.loads(line[6:]), time.perf_counter()) for line in reply if line.startswith(b"data: {")]
        usage = chunks[-1][0]["usage"]
        return usage["prompt_tokens"], [(chunks[-1][1] - chunks[0][1]) / (usage["completion_tokens"] - 1)]

    def _post_json(self, route: str, **body: object) -> HTTPResponse:
        return self._post(route, json.dumps(body).encode(), {})

    def _post(self, route: str, body: bytes, headers: dict[str, str]) -> HTTPResponse:
        self._connection.request("POST", f"/v1/{route}", body, headers)
        reply = self._connection.getresponse()
        if reply.status != 200:
            raise RefusedError(reply.read().decode())
        return reply


def have_same_words(heard: str, other: str) -> bool:
    words, other_words = (re.findall(r"\w+", text.lower()) for text in (heard, other))
    return difflib.SequenceMatcher(None, words, other_words).ratio() >= _MIN_SHARE_OF_WORDS

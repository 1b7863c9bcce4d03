"""`inferd run` for a model that takes text or speech."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast, get_args

import click
import msgspec
import numpy as np

from inferd.cli.offline import naming
from inferd.compiler.model_file import OfflineModel
from inferd.config import ModelSettings
from inferd.errors import ConfigError
from inferd.graph import Array
from inferd.modelfiles.task_specs import GenerationSpec, TaskKind, TaskSpec
from inferd.protocols.http.openai.transcripts import encode_transcript
from inferd.protocols.http.openai.vector_replies import embedding_item, embeddings_reply, ranking, rerank_reply, rows_of
from inferd.tasks import orders
from inferd.tasks.choice import performer_for
from inferd.tasks.performer import TaskRequest
from inferd.tasks.requirements import check_installed, configured

_TRANSCRIPT_FORMATS = {".txt": "text", ".srt": "srt", ".vtt": "vtt", ".json": "verbose_json"}
_SOUND_FORMATS = {f".{kind}": kind for kind in get_args(orders.AudioFormat)} | {".ogg": "opus"}


class TaskRunner:
    """Prints what a task gives, or saves it. Its methods raise `InferdError`."""

    def __init__(self, model: OfflineModel, settings: ModelSettings, output: Path | None) -> None:
        self._model = model
        self._settings = settings
        self._output = output
        self._summary = orders.Summary()

    def run(self, kind: TaskKind, arguments: Sequence[str]) -> None:
        model = self._model
        spec = configured(model.name, model.executor.description.task, self._settings.text, kind)
        check_installed(model.name, spec)
        if kind == "transcription":
            self._transcribe(arguments)
            return
        texts = [*map(_text, arguments)]
        if len(texts) < (2 if kind == "rerank" else 1):
            raise ConfigError("give a query and then the documents" if kind == "rerank" else "give a text")
        match kind:
            case "embeddings":
                self._embed(texts)
            case "rerank":
                self._rerank(texts[0], texts[1:])
            case "generation":
                self._generate(spec, " ".join(texts))
            case "speech":
                self._speak(" ".join(texts))

    def _embed(self, texts: list[str]) -> None:
        rows = dict(rows_of(self._events(orders.Embed(list(texts)))))
        items = [embedding_item(position, rows[position]) for position in sorted(rows)]
        self._emit(b"".join(embeddings_reply(self._model.name, items, self._summary)) + b"\n")

    def _rerank(self, query: str, documents: list[str]) -> None:
        results = ranking(self._events(orders.Rerank(query, documents)))
        self._emit(msgspec.json.encode(rerank_reply(self._model.name, results, self._summary)) + b"\n")

    def _generate(self, spec: TaskSpec, text: str) -> None:
        """The text is a user's message, or a plain prompt for a model that has no chat template."""
        is_chat = isinstance(spec, GenerationSpec) and spec.has_chat_template
        messages = [orders.ChatMessage("user", text)] if is_chat else []
        order = orders.Generate(messages, "" if is_chat else text, is_streamed=True)
        pieces = (event.text for event in self._events(order) if isinstance(event, orders.Text))
        if not self._output:
            for piece in pieces:
                click.echo(piece, nl=False)
        self._emit("".join([*pieces, "\n"]).encode())

    def _transcribe(self, arguments: Sequence[str]) -> None:
        if len(arguments) != 1:
            raise ConfigError("give one sound file")
        kind = self._format(_TRANSCRIPT_FORMATS) if self._output else "text"
        with naming(path := Path(arguments[0])):
            content = path.read_bytes()
        order = orders.Transcribe(wants_times=kind != "text")
        events = self._events(order, np.frombuffer(content, np.uint8) if content else None)
        segments = [event for event in events if isinstance(event, orders.Segment)]
        self._emit(encode_transcript(kind, segments, self._summary))

    def _speak(self, text: str) -> None:
        order = orders.Speak(text, cast(orders.AudioFormat, self._format(_SOUND_FORMATS)), is_streamed=False)
        self._emit(b"".join(event.content for event in self._events(order) if isinstance(event, orders.Sound)))

    def _events(self, order: orders.Order, sound: Array | None = None) -> Iterator[orders.Event]:
        executor = self._model.executor
        request = TaskRequest(self._model.name, self._settings.text, self._settings.speech, order)
        task = performer_for(executor.model).start(request, sound)
        while not (progress := task.advance(executor)).is_last:
            yield from progress.events
        yield from progress.events
        self._summary = cast(orders.Summary, progress.events[-1])

    def _format(self, by_suffix: dict[str, str]) -> str:
        if not (kind := by_suffix.get(self._output.suffix.lower() if self._output else "")):
            raise ConfigError(f"--output must name a file that ends in one of {', '.join(by_suffix)}")
        return kind

    def _emit(self, content: bytes) -> None:
        if not self._output:
            click.echo(content, nl=False)
            return
        with naming(self._output):
            self._output.write_bytes(content)


def _text(argument: str) -> str:
    """`-` stands for the standard input."""
    try:
        return (sys.stdin.buffer.read() if argument == "-" else os.fsencode(argument)).decode("utf-8-sig")
    except UnicodeError:
        raise ConfigError("the text is not UTF-8") from None

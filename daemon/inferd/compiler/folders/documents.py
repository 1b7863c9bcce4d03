"""The files of a folder that describe its graphs. Each is read through `ModelFiles`, and so belongs to the version."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np

from inferd.files import GRAPH_FOLDER, TOKENIZER_FILE, ModelFiles, UnreadableError, is_model_file, version_folder
from inferd.graph import Array
from inferd.graph.model import Method
from inferd.modelfiles.graph_names import GraphName
from inferd.modelfiles.task_specs import TaskSpec

_Document = TypeVar("_Document")


class FolderError(Exception):
    """The folder does not give what its task needs. Its graphs are served all the same."""


class FoundTask(NamedTuple):
    """A task, with the methods that are added for it and the files that its plan carries along."""

    spec: TaskSpec
    methods: Mapping[str, Method] = {}
    assets: Mapping[str, Array] = {}


class Config(msgspec.Struct, frozen=True):
    """What is used of transformers' `config.json`."""

    model_type: str = ""
    architectures: list[str] | None = None
    is_encoder_decoder: bool = False
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    max_target_positions: int | None = None
    decoder_start_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    @property
    def positions(self) -> int | None:
        return self.max_position_embeddings or self.n_positions


class _Tokenizer(msgspec.Struct):
    model: msgspec.Raw


class Documents:
    """Reads each file when it is first asked for. Its methods raise `FolderError` for one that is malformed."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files

    def read(self, name: str) -> bytes | None:
        """Looks beside the graph, and then above it if that is in a download's folder for graphs."""
        path = self.files.path.absolute()
        try:
            content = self.files.beside(name)
            if content is None and path.parent.name == GRAPH_FOLDER and version_folder(path) != path.parent:
                return self.files.above(name)
        except UnreadableError as error:
            raise FolderError(str(error)) from None
        return content

    def find(self, name: str, kind: type[_Document]) -> _Document | None:
        if (content := self.read(name)) is None:
            return None
        try:
            # Unlike msgspec, this takes what editors on Windows save, and the NaN that Python writes.
            return msgspec.convert(json.loads(content), kind, strict=False)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise FolderError(f"its {name} cannot be read: {error}") from None

    def require(self, name: str, kind: type[_Document]) -> _Document:
        if (document := self.find(name, kind)) is None:
            raise FolderError(f"its folder has no {name}")
        return document

    @cached_property
    def config(self) -> Config:
        return self.find("config.json", Config) or Config()

    def tokenizer(self) -> Array:
        """Gives the bytes of the tokenizer's file, as UTF-8."""
        if (content := self.read(TOKENIZER_FILE)) is None:
            raise FolderError(f"its folder has no {TOKENIZER_FILE}")
        if not self._is_named_by_exporter() and self._has_other_graphs():
            raise FolderError(f"the {TOKENIZER_FILE} beside it may be another model's, so give both a folder")
        try:
            content = content.decode(json.detect_encoding(content)).encode()
            msgspec.json.decode(content, type=_Tokenizer)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise FolderError(f"its {TOKENIZER_FILE} cannot be read: {error}") from None
        return np.frombuffer(content, np.uint8)

    def _is_named_by_exporter(self) -> bool:
        """Without an exporter's config, `model_en.onnx` and `model_de.onnx` may be two models, and no variants."""
        name = GraphName.of(self.files.path)
        return bool(name and (not name.variant or self.read("config.json") or self.read("genai_config.json")))

    def _has_other_graphs(self) -> bool:
        path = self.files.path
        with suppress(OSError):
            return any(is_model_file(other) and other.name != path.name for other in path.parent.iterdir())
        return False


def as_ids(*values: int | list[int] | None) -> tuple[int, ...]:
    """Joins keys that may each have one id, several or none."""
    lists = ([value] if isinstance(value, int) else value or [] for value in values)
    return tuple(dict.fromkeys(each for ids in lists for each in ids))

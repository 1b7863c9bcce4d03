"""Embeddings and reranking: each text is read in one run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tokenizers import Truncation

from inferd.errors import BadRequestError
from inferd.graph import Array
from inferd.modelfiles.task_specs import EmbeddingSpec, EncoderSpec
from inferd.planning.plan import CompiledModel
from inferd.tasks.orders import Embed, Prompt, Rerank, Summary, Vectors
from inferd.tasks.performer import Performer, TaskRequest
from inferd.tasks.requirements import configured
from inferd.tasks.steps import Run, Steps
from inferd.tasks.text.tokenizer import MAX_CHARACTERS_PER_TOKEN, check_ids, load_tokenizer, reserve_to_encode

#: Larger runs are no faster for each token, and take more memory.
_TOKENS_PER_RUN = 256
#: sentence-transformers divides by no less when it normalises.
_MIN_LENGTH = 1e-12


class _Tokens(NamedTuple):
    """Arrays take a tenth of the memory of lists."""

    ids: Array
    type_ids: Array


class Encoder(Performer):
    """No text's result depends on another's. Only texts of one length share a run, and only if that has been proved."""

    def __init__(self, model: CompiledModel) -> None:
        self._description = model.description
        self._tokenizer = load_tokenizer(model)

    def _steps(self, request: TaskRequest, sound: Array | None) -> Steps[Summary]:
        order = request.order
        spec = configured(request.model, self._description.task, request.text, order.kind)
        assert isinstance(spec, EncoderSpec)
        assert isinstance(order, Embed | Rerank)
        may_cut = request.text.truncate if order.truncate is None else order.truncate
        named = list(_named_texts(spec, order))
        reserve_to_encode(max((_characters(spec, text) for _, text in named), default=0))
        texts = []
        for name, text in named:
            texts.append(self._tokens(spec, text, may_cut, name))
            yield None
        for positions in self._groups(spec, texts):
            group = [texts[position] for position in positions]
            outputs = yield Run(spec.method, self._inputs(spec, group))
            result = self._description.methods[spec.method].outputs[spec.output].real(outputs[spec.output])
            if isinstance(spec, EmbeddingSpec) and isinstance(order, Embed):
                rows = _embeddings(spec, result, len(group[0].ids), order.dimensions)
            else:
                rows = np.exp(-np.logaddexp(0, -result))  # This is the sigmoid, with no overflow.
            yield Vectors(positions, rows.astype(np.float32).tobytes())
        return Summary(prompt_tokens=sum(len(text.ids) for text in texts))

    def _tokens(self, spec: EncoderSpec, text: list[int] | tuple[str, ...], may_cut: bool, name: str) -> _Tokens:
        """Takes ids, one text, or a pair of texts."""
        limit = spec.max_tokens
        assert limit
        if isinstance(text, list):
            check_ids(self._tokenizer, text, name)
            kept = text[-limit:] if spec.truncates_left else text[:limit]
            ids, type_ids = kept, [0] * len(kept)
            is_cut = len(text) > limit
        else:
            most = limit * MAX_CHARACTERS_PER_TOKEN
            parts = [part[-most:] if spec.truncates_left else part[:most] for part in text]
            given = parts if len(parts) > 1 else parts[0]
            encoding = self._tokenizer.encode(given)
            is_cut = len(encoding) > limit or any(len(part) > most for part in text)
            if is_cut and may_cut:
                truncation = Truncation(limit, direction="left" if spec.truncates_left else "right")
                encoding = self._tokenizer.encode(given, truncation=truncation)
            ids, type_ids = encoding.ids, encoding.type_ids
        if is_cut and not may_cut:
            raise BadRequestError(f"{name} is over the model's limit of {limit} tokens: shorten it, or set truncate")
        if not ids:
            raise BadRequestError(f"{name} has no tokens")
        return _Tokens(np.array(ids, np.int32), np.array(type_ids, np.int8))

    def _groups(self, spec: EncoderSpec, texts: Sequence[_Tokens]) -> Iterator[list[int]]:
        by_length = defaultdict[int, list[int]](list)
        for position, text in enumerate(texts):
            by_length[len(text.ids)].append(position)
        max_rows = self._description.batching[spec.method].max_rows
        for length, positions in by_length.items():
            rows = max(1, min(max_rows, _TOKENS_PER_RUN // length))
            yield from (positions[start : start + rows] for start in range(0, len(positions), rows))

    def _inputs(self, spec: EncoderSpec, group: Sequence[_Tokens]) -> list[Array]:
        """Texts are padded only for a graph that takes a fixed number of tokens."""
        length = len(group[0].ids)
        values = {
            "input_ids": [text.ids for text in group],
            "token_type_ids": [text.type_ids for text in group],
            "attention_mask": 1,
        }
        inputs = []
        for role, port in zip(spec.roles, self._description.methods[spec.method].inputs, strict=True):
            padding = spec.pad_id if role == "input_ids" else 0
            tensor = np.full((len(group), port.shape[-1] or length), padding, port.dtype.numpy)
            tensor[:, :length] = values.get(role, range(length))
            inputs.append(tensor)
        return inputs


def _named_texts(spec: EncoderSpec, order: Embed | Rerank) -> Iterator[tuple[str, list[int] | tuple[str, ...]]]:
    """Gives each text as sentence-transformers would prepare it, with what errors call it."""
    if isinstance(order, Rerank):
        for position, document in enumerate(order.documents):
            yield f"the query with documents[{position}]", (order.query, document)
        return
    assert isinstance(spec, EmbeddingSpec)
    for position, text in enumerate(order.texts):
        yield f"input[{position}]", _prepared(spec, text)


def _characters(spec: EncoderSpec, text: list[int] | tuple[str, ...]) -> int:
    """Gives the number that the tokenizer will read."""
    most = (spec.max_tokens or 0) * MAX_CHARACTERS_PER_TOKEN
    return 0 if isinstance(text, list) else sum(min(len(part), most) for part in text)


def _prepared(spec: EmbeddingSpec, text: Prompt) -> list[int] | tuple[str]:
    if isinstance(text, list):
        return text
    text = (spec.prompt + text).strip()
    return (text.lower() if spec.lowercase else text,)


def _embeddings(spec: EmbeddingSpec, result: Array, length: int, dimensions: int | None) -> Array:
    vectors = result if spec.is_pooled else _pooled(spec, result[:, :length])
    width = vectors.shape[-1]
    if dimensions and dimensions > width:
        raise BadRequestError(f"dimensions is {dimensions}, and the model's vectors have {width}")
    is_shortened = bool(dimensions and dimensions < width)
    vectors = vectors[:, :dimensions]
    if spec.normalize or is_shortened:
        vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _MIN_LENGTH)
    return vectors


def _pooled(spec: EmbeddingSpec, tokens: Array) -> Array:
    match spec.pooling:
        case "mean":
            return np.asarray(tokens.mean(axis=1))
        case "max":
            return np.asarray(tokens.max(axis=1))
    return tokens[:, 0 if spec.pooling == "cls" else -1]

"""Reads the folder of a language model: an export of optimum, onnxruntime-genai or optimum-executorch."""

import json
from typing import Any

import msgspec
import numpy as np

from inferd.compiler.folders.decoders import BRANCH, Optimize, has_cache, later_runs
from inferd.compiler.folders.documents import Documents, FolderError, FoundTask, as_ids
from inferd.compiler.folders.roles import roles_of
from inferd.graph.model import Method, Model, Signature
from inferd.modelfiles.task_specs import CHAT_TEMPLATE, DECODE, TOKENIZER, GenerationSpec, Role, Sampling

_TEMPLATE_FILE = "chat_template.jinja"
#: transformers has this limit unless a folder sets another.
_USUAL_TOP_K = 50


class _GenerationConfig(msgspec.Struct):
    """onnxruntime-genai's `search` has the same keys."""

    eos_token_id: int | list[int] | None = None
    do_sample: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = _USUAL_TOP_K
    repetition_penalty: float | None = None


class _GenaiModel(msgspec.Struct):
    context_length: int | None = None
    eos_token_id: int | list[int] | None = None


class _GenaiConfig(msgspec.Struct):
    model: _GenaiModel = msgspec.field(default_factory=_GenaiModel)
    search: _GenerationConfig | None = None


def is_program(model: Model) -> bool:
    """Whether it is a `.pte` that takes tokens and their positions, and keeps its cache itself."""
    method = model.methods.get("forward")
    if not (method and method.signature.state and _constants(model, "get_max_seq_len")):
        return False
    return [(len(port.shape), port.dtype.is_integer) for port in method.signature.inputs] == [(2, True), (1, True)]


def read_program(documents: Documents, model: Model) -> FoundTask:
    signature = model.methods["forward"].signature
    positions = signature.inputs[1]
    roles: tuple[Role, ...] = ("input_ids", "start_position" if positions.shape == (1,) else "cache_position")
    # ExecuTorch's own exporter has a limit for one run, and another for the cache.
    limit = min(_constants(model, "get_max_context_len") or _constants(model, "get_max_seq_len"))
    eos_ids = [*_constants(model, "get_eos_id"), *_constants(model, "get_eos_ids")]
    can_rewind = not _constants(model, "sliding_window")
    return _found(documents, "forward", roles, limit, eos_ids, can_rewind)


def read_graph(documents: Documents, method: Method, optimize: Optimize) -> FoundTask:
    documents.tokenizer()  # A plain graph with no folder around it is spared the further method.
    if not has_cache(method):
        raise FolderError("it has no cache; export it with `--task text-generation-with-past`")
    if any(port.name == BRANCH for port in method.signature.inputs):
        raise FolderError("its decoder is merged from two; export it again with a current optimum")
    decoder = later_runs(method, optimize)
    found = _found(documents, DECODE, roles_of(decoder.signature), None, [], _can_rewind(decoder.signature))
    return found._replace(methods={DECODE: decoder})


def _can_rewind(signature: Signature) -> bool:
    """Each cache must grow along one axis."""
    return all(kept.start.count(0) == 1 for kept in signature.kept)


def _found(
    documents: Documents, method: str, roles: tuple[Role, ...], limit: int | None, eos_ids: list[int], can_rewind: bool
) -> FoundTask:
    assets = {TOKENIZER: documents.tokenizer()}
    tokenizer = documents.find("tokenizer_config.json", dict[str, Any]) or {}
    genai = documents.find("genai_config.json", _GenaiConfig) or _GenaiConfig()
    generation = genai.search or documents.find("generation_config.json", _GenerationConfig) or _GenerationConfig()
    config = documents.config
    if template := _chat_template(documents, tokenizer):
        assets[CHAT_TEMPLATE] = np.frombuffer(template.encode(errors="replace"), np.uint8)
    spec = GenerationSpec(
        method=method,
        roles=roles,
        max_tokens=min(filter(None, (limit, genai.model.context_length, config.positions)), default=None),
        eos_ids=as_ids(generation.eos_token_id, genai.model.eos_token_id, config.eos_token_id, eos_ids),
        sampling=_sampling(generation),
        special_tokens=_special_tokens(tokenizer),
        has_chat_template=bool(template),
        can_rewind=can_rewind,
    )
    return FoundTask(spec, assets=assets)


def _sampling(generation: _GenerationConfig) -> Sampling:
    penalty = generation.repetition_penalty
    if not generation.do_sample:
        return Sampling(temperature=0, repetition_penalty=penalty)
    temperature = 1 if generation.temperature is None else generation.temperature
    return Sampling(temperature=temperature, top_p=generation.top_p, top_k=generation.top_k, repetition_penalty=penalty)


def _chat_template(documents: Documents, tokenizer: dict[str, Any]) -> str | None:
    if (content := documents.read(_TEMPLATE_FILE)) is not None:
        try:
            return content.decode(json.detect_encoding(content))
        except UnicodeDecodeError:
            raise FolderError(f"its {_TEMPLATE_FILE} is not UTF-8 text") from None
    template = tokenizer.get("chat_template")
    if isinstance(template, list):
        named = (each for each in template if isinstance(each, dict) and each.get("name") == "default")
        template = next(named, {}).get("template")
    return template if isinstance(template, str) else None


def _special_tokens(tokenizer: dict[str, Any]) -> dict[str, str]:
    """A token is its text, or a table that has it."""
    values = {key: value.get("content") if isinstance(value, dict) else value for key, value in tokenizer.items()}
    return {key: value for key, value in values.items() if key.endswith("_token") and isinstance(value, str)}


def _constants(model: Model, name: str) -> list[int]:
    """Gives the integers that one of a program's constant methods returns."""
    outputs = model.methods[name].graph.outputs if name in model.methods else ()
    return [int(value) for x in outputs if x.is_constant and x.dtype.is_integer for value in x.value.flat]

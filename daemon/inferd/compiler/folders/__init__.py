"""From a version's files to its optimised graphs, and to what its folder says about a task with text or speech.

Only a graph that has the inputs of such a task has the files around it read, so no other depends on them.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from inferd.compiler.folders import encoders, language_models, recognizers, voices
from inferd.compiler.folders.decoders import LOGITS, Optimize, has_cache
from inferd.compiler.folders.documents import Documents, FolderError, FoundTask
from inferd.compiler.folders.roles import role_of
from inferd.config import ModelSettings
from inferd.files import ModelFiles
from inferd.formats import read_model
from inferd.graph import Array
from inferd.graph.errors import ModelError
from inferd.graph.model import Method, Model
from inferd.modelfiles.graph_names import (
    ENCODER,
    FIRST_DECODER,
    LATER_DECODER,
    MERGED_DECODER,
    GraphName,
    file_of_part,
)
from inferd.modelfiles.kept_state import keep_state
from inferd.modelfiles.task_specs import TaskSpec, Unusable
from inferd.passes.pipeline import optimize
from inferd.planning.static_quantization import is_statically_quantized
from inferd.registry import evaluate

_SOUND_INPUTS = ("input_features", "input_values")


class Folder(NamedTuple):
    model: Model
    task: TaskSpec | Unusable | None
    assets: Mapping[str, Array]


def read_folder(files: ModelFiles, settings: ModelSettings) -> Folder:
    """Raises `ModelError` for a fault in a graph. One in the files around the graphs only makes the task `Unusable`."""
    documents = Documents(files)
    optimized = partial(optimize, level=settings.optimization, evaluate=evaluate)
    read = read_model(files, evaluate)
    read = replace(read, methods={**read.methods, **_decoders(documents)})
    with_state = keep_state(read, settings.state or {}, evaluate)
    is_quantized = any(is_statically_quantized(method.graph) for method in with_state.methods.values())
    model = replace(_optimized(with_state, optimized), is_statically_quantized=is_quantized)
    if not _may_have_task(read):
        return Folder(model, None, {})
    try:
        # A task keeps its caches itself, so it does without the state that the config gives to clients.
        found = _task(documents, _optimized(read, optimized) if settings.state else model, optimized)
    except FolderError as error:
        return Folder(model, Unusable(problem=str(error)), {})
    if not found:
        return Folder(model, None, {})
    return Folder(replace(model, methods={**model.methods, **found.methods}), found.spec, found.assets)


def _optimized(model: Model, optimized: Optimize) -> Model:
    methods = {name: replace(method, graph=optimized(method.graph)) for name, method in model.methods.items()}
    return replace(model, methods=methods)


def _decoders(documents: Documents) -> dict[str, Method]:
    """Reads the graphs that belong to an encoder. Each becomes a method, under the name of its part."""
    files = documents.files
    name = GraphName.of(files.path)
    try:
        if not (name and name.part == ENCODER and documents.config.is_encoder_decoder):
            return {}
    except FolderError:
        return {}
    methods = {}
    for part in (MERGED_DECODER, FIRST_DECODER, LATER_DECODER):
        file = file_of_part(part, files.path)
        if MERGED_DECODER not in methods and files.beside(file) is not None:
            try:
                methods[part], *_ = read_model(files.sibling(file), evaluate).methods.values()
            except ModelError as error:
                error.args = (f"{file}: {error}",)
                raise
    return methods


def _main_method(model: Model) -> str:
    return "forward" if "forward" in model.methods else next(iter(model.methods))


def _may_have_task(model: Model) -> bool:
    signature = model.methods[_main_method(model)].signature
    names = [port.name for port in signature.inputs]
    has_known_input = any(name in _SOUND_INPUTS or role_of(name) == "input_ids" for name in names)
    return has_known_input or voices.is_voice(signature) or language_models.is_program(model)


def _task(documents: Documents, model: Model, optimized: Optimize) -> FoundTask | None:
    name = _main_method(model)
    method = model.methods[name]
    signature = method.signature
    if voices.is_voice(signature):
        return voices.read_voice(documents)
    if language_models.is_program(model):
        return language_models.read_program(documents, model)
    config = documents.config
    if signature.inputs[0].name in _SOUND_INPUTS:
        if not config.model_type:
            raise FolderError("its folder has no config.json that names its model_type")
        is_known = config.model_type in recognizers.MODEL_TYPES
        return recognizers.read_recognizer(documents, model.methods, optimized) if is_known else None
    if config.is_encoder_decoder and len(model.methods) > 1:
        return None
    outputs = {port.name: port for port in signature.outputs}
    is_causal = any(each.endswith(("ForCausalLM", "LMHeadModel")) for each in config.architectures or ())
    if LOGITS in outputs and (is_causal or has_cache(method)):
        return language_models.read_graph(documents, method, optimized)
    if LOGITS in outputs:
        return encoders.read_reranker(documents, name, method) if outputs[LOGITS].shape[1:] == (1,) else None
    if outputs.keys() & encoders.EMBEDDING_OUTPUTS:
        return encoders.read_embedder(documents, name, method, optimized)
    return None

"""Reads the folder of a model that gives embeddings or ranks documents, as sentence-transformers would."""

from typing import Any

import msgspec

from inferd.compiler.folders.decoders import LOGITS, Optimize, has_cache, later_runs
from inferd.compiler.folders.documents import Documents, FolderError, FoundTask
from inferd.compiler.folders.roles import roles_of
from inferd.config.schema import Pooling
from inferd.graph.model import Method
from inferd.modelfiles.task_specs import DECODE, TOKENIZER, EmbeddingSpec, RerankSpec

_POOLED = "sentence_embedding"
#: The first of these outputs that a graph has counts.
EMBEDDING_OUTPUTS = (_POOLED, "last_hidden_state", "token_embeddings")
#: These are the names of older releases of sentence-transformers, and then of newer ones.
_POOLINGS: dict[str, Pooling] = {
    "mean_tokens": "mean",
    "cls_token": "cls",
    "max_tokens": "max",
    "lasttoken": "last",
    "mean": "mean",
    "cls": "cls",
    "max": "max",
}
_FLAG = "pooling_mode_"
#: transformers writes 1e30 for a limit that it does not know.
_MAX_REAL_LIMIT = 10**9
#: These models count their positions from behind the padding's id.
_UNUSED_POSITIONS = dict.fromkeys(("roberta", "xlm-roberta", "camembert", "mpnet"), 2)


class _TokenizerConfig(msgspec.Struct):
    model_max_length: float | None = None
    truncation_side: str = "right"


class _SentenceConfig(msgspec.Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False


class _Prompts(msgspec.Struct):
    prompts: dict[str, str] | None = None
    default_prompt_name: str | None = None


class _Module(msgspec.Struct):
    type: str
    path: str = ""


def read_embedder(documents: Documents, name: str, method: Method, optimize: Optimize) -> FoundTask:
    assets = {TOKENIZER: documents.tokenizer()}
    names = [port.name for port in method.signature.outputs]
    output = next(each for each in EMBEDDING_OUTPUTS if each in names)
    added = {}
    if has_cache(method):  # A language model that is used for embeddings starts from an empty cache each time.
        name = DECODE
        method = added[DECODE] = later_runs(method, optimize, output)
    sentence = documents.find("sentence_bert_config.json", _SentenceConfig) or _SentenceConfig()
    prompts = documents.find("config_sentence_transformers.json", _Prompts) or _Prompts()
    prompt = (prompts.prompts or {}).get(prompts.default_prompt_name or "", "")
    # A pooled output has been through all of the folder's modules.
    pooling, normalize = (None, False) if output == _POOLED else _modules(documents, prompt)
    spec = EmbeddingSpec(
        **_common(documents, name, method, output, sentence.max_seq_length),
        is_pooled=output == _POOLED,
        pooling=pooling,
        normalize=normalize,
        prompt=prompt,
        lowercase=sentence.do_lower_case,
    )
    return FoundTask(spec, added, assets)


def read_reranker(documents: Documents, name: str, method: Method) -> FoundTask:
    assets = {TOKENIZER: documents.tokenizer()}
    return FoundTask(RerankSpec(**_common(documents, name, method, LOGITS, None)), assets=assets)


def _common(documents: Documents, name: str, method: Method, output: str, stated: int | None) -> dict[str, Any]:
    """Gives the fields of an `EncoderSpec`."""
    signature = method.signature
    roles = roles_of(signature)
    tokenizer = documents.find("tokenizer_config.json", _TokenizerConfig) or _TokenizerConfig()
    shape = signature.inputs[roles.index("input_ids")].shape
    if len(shape) != 2 or shape[0] not in (None, 1):
        raise FolderError("its input_ids must have a batch of any size or of 1, and then the tokens")
    if shape[1] and "attention_mask" not in roles:
        raise FolderError("it takes a fixed number of tokens, and has no attention_mask that could hide the padding")
    config = documents.config
    usable = config.positions and config.positions - _UNUSED_POSITIONS.get(config.model_type, 0)
    positions = min(filter(None, (usable, shape[1])), default=None)
    limits = filter(None, (stated or tokenizer.model_max_length, positions))
    return {
        "method": name,
        "roles": roles,
        "output": [port.name for port in signature.outputs].index(output),
        "max_tokens": min((int(limit) for limit in limits if 0 < limit < _MAX_REAL_LIMIT), default=None),
        "max_positions": positions,
        "pad_id": config.pad_token_id or 0,
        "truncates_left": tokenizer.truncation_side == "left",
    }


def _modules(documents: Documents, prompt: str) -> tuple[Pooling | None, bool | None]:
    """Gives the pooling, and whether vectors are normalised. Each is None if the folder does not say."""
    modules = documents.find("modules.json", list[_Module])
    paths = {module.type.rpartition(".")[2]: module.path for module in modules or ()}
    if others := sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"}):
        raise FolderError(
            f"its modules.json has a module {others[0]!r:.80}, which is not in the graph; "
            "export the whole model with `optimum-cli export onnx`"
        )
    file = f"{paths.get('Pooling') or '1_Pooling'}/config.json"
    normalize = None if modules is None else "Normalize" in paths
    if (settings := documents.find(file, dict[str, Any])) is None:
        return None, normalize
    modes = [key.removeprefix(_FLAG) for key, value in settings.items() if key.startswith(_FLAG) and value]
    if stated := settings.get("pooling_mode"):
        modes = list(map(str, stated if isinstance(stated, list) else [stated]))
    if len(modes) != 1 or modes[0] not in _POOLINGS or (prompt and not settings.get("include_prompt", True)):
        raise FolderError(
            f"its {file} asks for a pooling that is not implemented; "
            "export the whole model with `optimum-cli export onnx`"
        )
    return _POOLINGS[modes[0]], normalize

"""What a task needs beside its model: libraries, programs and config keys. The front checks them before it queues."""

import shutil
from importlib.util import find_spec

from msgspec.structs import replace

from inferd.config.schema import SpeechSettings, TextSettings
from inferd.errors import BadRequestError, SetupError
from inferd.modelfiles.task_specs import (
    EmbeddingSpec,
    EncoderSpec,
    GenerationSpec,
    MoonshineSpec,
    TaskKind,
    TaskSpec,
    Unusable,
    VoiceSpec,
    WhisperSpec,
    kind_of,
)

ESPEAK = "espeak-ng"

_EXTRAS: dict[TaskKind, tuple[str, tuple[str, ...]]] = {
    "embeddings": ("text", ("tokenizers",)),
    "rerank": ("text", ("tokenizers",)),
    "generation": ("text", ("tokenizers", "jinja2")),
    "transcription": ("speech", ("tokenizers", "soundfile", "soxr")),
    "speech": ("speech", ("soundfile", "soxr")),
}
#: A search of the disk would cost each request some time. Missing modules are sought again, since they may have come.
_found: set[str] = set()


def configured(model: str, spec: TaskSpec | Unusable | None, text: TextSettings, kind: TaskKind) -> TaskSpec:
    """Gives the spec with the config's keys applied. Raises `BadRequestError` unless the model can do that task."""
    if isinstance(spec, Unusable):
        raise SetupError(f"model '{model}' takes only tensors: {spec.problem}")
    if spec is None or kind_of(spec) != kind:
        raise BadRequestError(f"model '{model}' is for {kind_of(spec) or 'tensors'}, and not for {kind}")
    if isinstance(spec, EmbeddingSpec):
        pooling = text.pooling or spec.pooling
        if not (pooling or spec.is_pooled):
            raise SetupError(
                f"the folder of model '{model}' does not say how its tokens are pooled: set "
                f'models.{model}.text.pooling to "mean", "cls", "last" or "max", as the model\'s card says'
            )
        normalize = spec.normalize if text.normalize is None else text.normalize
        spec = replace(spec, pooling=pooling, normalize=normalize is not False)
    if isinstance(spec, EncoderSpec | GenerationSpec):
        ceiling = spec.max_positions if isinstance(spec, EncoderSpec) else spec.max_tokens
        if not (limit := text.max_tokens or spec.max_tokens):
            raise SetupError(
                f"the folder of model '{model}' does not say how many tokens it takes: "
                f"set models.{model}.text.max_tokens"
            )
        spec = replace(spec, max_tokens=min(limit, ceiling or limit))
    return spec


def check_installed(model: str, spec: TaskSpec) -> None:
    """Raises `SetupError`, which says what to install. It imports nothing."""
    kind = kind_of(spec)
    assert kind
    extra, modules = _EXTRAS[kind]
    _found.update(module for module in modules if module not in _found and find_spec(module))
    if missing := [module for module in modules if module not in _found]:
        raise SetupError(f"model '{model}' needs {', '.join(missing)}: install inferd with its extra, inferd[{extra}]")
    if isinstance(spec, VoiceSpec) and spec.espeak_voice and not shutil.which(ESPEAK):
        raise SetupError(f"model '{model}' needs the program {ESPEAK}: install it, as with `apt install {ESPEAK}`")


def languages_of(spec: TaskSpec, speech: SpeechSettings) -> list[str]:
    """Gives the codes of the languages that a model hears or speaks. One for text has none."""
    match spec:
        case VoiceSpec():
            return [speech.language or spec.language]
        case WhisperSpec() if spec.language_ids:
            return [speech.language] if speech.language else list(spec.language_ids)
        case WhisperSpec() | MoonshineSpec():
            return [speech.language or "en"]
    return []


def primary_language(code: str) -> str:
    """Gives "en" for "en-US" or "en_GB"."""
    return code.strip().replace("_", "-").partition("-")[0].lower()

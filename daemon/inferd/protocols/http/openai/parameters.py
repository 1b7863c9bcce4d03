"""The parameters of each route. One that is not implemented is refused by its name, and never passed over."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from inferd.errors import BadRequestError
from inferd.tasks.orders import AudioFormat

#: A request may have so many texts. That is OpenAI's own limit.
MAX_TEXTS = 2048
_MAX_STOPS = 16

#: These say who is asking or how the service is billed, and have no bearing on the answer.
_IGNORED = frozenset({"user", "metadata", "safety_identifier", "service_tier", "prompt_cache_key"})
#: Clients send these values, which ask for nothing.
_NEUTRAL: Mapping[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "store": (False,),
    "stream": (False, "false"),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "tools": ([],),
    "functions": ([],),
    "parallel_tool_calls": (False, True),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "suffix": ("",),
    "instructions": ("",),
    "stream_format": ("audio",),
    "chunking_strategy": ("auto",),
    "timestamp_granularities[]": ("segment",),
}

_Count = Annotated[int, Meta(ge=1, le=10**9)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(max_length=1000)]
_Parameters = TypeVar("_Parameters", bound=msgspec.Struct)


class _OfModel(msgspec.Struct, kw_only=True):
    model: Annotated[str, Meta(max_length=500)]


class EmbeddingsRequest(_OfModel, kw_only=True):
    #: This is a text or its token ids, or else a list of those.
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Count | None = None
    truncate: bool | None = None


class Document(msgspec.Struct):
    text: str


class RerankRequest(_OfModel, kw_only=True):
    query: str
    documents: Annotated[list[str | Document], Meta(max_length=MAX_TEXTS)]
    top_n: _Count | None = None
    return_documents: bool = False
    truncate: bool | None = None


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class GenerationRequest(_OfModel, kw_only=True):
    max_tokens: _Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=0, le=10**9)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.1, le=10)] | None = None
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=_MAX_STOPS)] = []
    stream: bool = False
    stream_options: StreamOptions | None = None


class ContentPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[ContentPart] | None = None
    tool_calls: list[Any] | None = None
    function_call: Any = None


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: _Count | None = None


class CompletionRequest(GenerationRequest, kw_only=True):
    #: A list has the token ids of one prompt, or one prompt.
    prompt: str | list[str | int | list[int]]
    max_tokens: _Count | None = 16


class TranscriptionRequest(_OfModel, kw_only=True):
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"] = "json"
    temperature: Annotated[float, Meta(ge=0, le=1)] = 0


class NamedVoice(msgspec.Struct):
    id: str


class SpeechRequest(_OfModel, kw_only=True):
    input: Annotated[str, Meta(min_length=1)]
    voice: str | NamedVoice | None = None
    response_format: AudioFormat = "mp3"
    speed: Annotated[float, Meta(ge=0.25, le=4)] = 1


def parameters_of(given: Mapping[str, object], kind: type[_Parameters], is_form: bool = False) -> _Parameters:
    """A null counts as left out. A form has its numbers as text. Raises `BadRequestError`."""
    known = {name: value for name, value in given.items() if value is not None and name in kind.__struct_fields__}
    for name, value in given.items():
        if not (value is None or name in known or name in _IGNORED or _is_neutral(name, value)):
            usual = f" with any value but {msgspec.json.encode(_NEUTRAL[name][0]).decode()}" if name in _NEUTRAL else ""
            raise BadRequestError(f"the parameter {name!r:.80} is not implemented{usual}")
    try:
        return msgspec.convert(known, kind, strict=not is_form)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).replace("`", "").rpartition(" - at $.")
        raise BadRequestError(f"{place}: {problem:.200}" if problem else f"{place:.200}") from None


def _is_neutral(name: str, value: object) -> bool:
    """A `logprobs` of 0 asks for something, and one of false does not."""
    return any(type(value) is type(neutral) and value == neutral for neutral in _NEUTRAL.get(name, ()))

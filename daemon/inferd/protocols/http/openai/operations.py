"""These routes' part of the OpenAPI document."""

from typing import get_args

from inferd.modelfiles.task_specs import TaskKind
from inferd.protocols.http.json_schemas import (
    BYTES,
    NUMBER,
    TEXT,
    WHOLE,
    Operation,
    Schema,
    as_json,
    list_of,
    named,
    object_of,
)
from inferd.protocols.http.openai.audio import SOUND_TYPES
from inferd.protocols.http.openai.parameters import (
    ChatRequest,
    CompletionRequest,
    EmbeddingsRequest,
    RerankRequest,
    SpeechRequest,
    TranscriptionRequest,
)

TYPES = (ChatRequest, CompletionRequest, EmbeddingsRequest, RerankRequest, SpeechRequest, TranscriptionRequest)

_NULL = {"type": "null"}
ERROR = object_of(error=object_of(message=TEXT, type=TEXT, param=_NULL, code=TEXT))

_MODEL = object_of(id=TEXT, object=TEXT, created=WHOLE, owned_by=TEXT, task={"enum": get_args(TaskKind)})
_USAGE = object_of(
    prompt_tokens=WHOLE,
    completion_tokens_=WHOLE,
    total_tokens=WHOLE,
    prompt_tokens_details_=object_of(cached_tokens=WHOLE),
)
_EMBEDDING = object_of(object=TEXT, index=WHOLE, embedding={"oneOf": [list_of(NUMBER), TEXT]})
_EMBEDDINGS = object_of(object=TEXT, data=list_of(_EMBEDDING), model=TEXT, usage=_USAGE)
_RANKED = object_of(index=WHOLE, relevance_score=NUMBER, document_=object_of(text=TEXT))
_RANKING = object_of(model=TEXT, results=list_of(_RANKED), usage=_USAGE)
_SEGMENT = object_of(
    id=WHOLE,
    seek=WHOLE,
    start=NUMBER,
    end=NUMBER,
    text=TEXT,
    tokens=list_of(WHOLE),
    temperature=NUMBER,
    avg_logprob=NUMBER,
    compression_ratio=NUMBER,
    no_speech_prob=NUMBER,
)
_TRANSCRIPT = object_of(
    text=TEXT,
    usage=object_of(type=TEXT, seconds=NUMBER),
    task_=TEXT,
    language_=TEXT,
    duration_=NUMBER,
    segments_=list_of(_SEGMENT),
)
_TRANSCRIPTS = as_json(_TRANSCRIPT) | {kind: {"schema": TEXT} for kind in ("text/plain", "text/vtt")}
_FILE = {"type": "object", "properties": {"file": BYTES}, "required": ["file"]}
_SOUND_FORM = {"multipart/form-data": {"schema": {"allOf": [named(TranscriptionRequest), _FILE]}}}
_SOUNDS = {kind: {"schema": BYTES} for kind in SOUND_TYPES.values()}


def _completion(**content: Schema) -> Schema:
    choice = object_of(index=WHOLE, logprobs=_NULL, finish_reason={"enum": ["stop", "length"]}, **content)
    whole = object_of(id=TEXT, object=TEXT, created=WHOLE, model=TEXT, choices=list_of(choice), usage=_USAGE)
    return as_json(whole) | {"text/event-stream": {"schema": TEXT}}


_CHAT = _completion(message=object_of(role=TEXT, content=TEXT))

OPERATIONS: list[Operation] = [
    (
        "get",
        "/v1/models",
        "The models for text and speech",
        as_json(object_of(object=TEXT, data=list_of(_MODEL))),
        None,
    ),
    ("get", "/v1/models/{name}", "One of them", as_json(_MODEL), None),
    ("post", "/v1/embeddings", "A vector for each text", as_json(_EMBEDDINGS), as_json(named(EmbeddingsRequest))),
    ("post", "/v1/rerank", "Documents by their relevance", as_json(_RANKING), as_json(named(RerankRequest))),
    ("post", "/v1/chat/completions", "The next message of a conversation", _CHAT, as_json(named(ChatRequest))),
    ("post", "/v1/completions", "What follows a prompt", _completion(text=TEXT), as_json(named(CompletionRequest))),
    ("post", "/v1/audio/transcriptions", "What is said in a sound", _TRANSCRIPTS, _SOUND_FORM),
    ("post", "/v1/audio/translations", "The same, in English", _TRANSCRIPTS, _SOUND_FORM),
    ("post", "/v1/audio/speech", "A text, spoken", _SOUNDS, as_json(named(SpeechRequest))),
]

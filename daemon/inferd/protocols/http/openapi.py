"""The OpenAPI document."""

import re
from functools import cache

import msgspec

from inferd import __version__
from inferd.log import LogSettings
from inferd.planning.plan import Footprint, StepReport
from inferd.protocols.http.envelope import JSON_LENGTH, RequestBody
from inferd.protocols.http.json_schemas import (
    BYTES,
    FLAG,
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
from inferd.protocols.http.openai import operations
from inferd.protocols.http.openai.errors import is_openai_path
from inferd.protocols.http.regions import Registration
from inferd.repository.index import IndexEntry
from inferd.server.status import Status
from inferd.server.validation import DATATYPES
from inferd.tasks.vision.results import Prediction

_TYPES = (RequestBody, Registration, Status, LogSettings, Footprint, StepReport, IndexEntry, Prediction)


def _picture(**fields: Schema) -> Schema:
    form = {"multipart/form-data": {"schema": object_of(image=BYTES, min_confidence_=NUMBER, **fields)}}
    return form | {f"image/{kind}": {"schema": BYTES} for kind in ("jpeg", "png", "webp")}


_ANY = {"type": "object"}
_ERROR = object_of(error=TEXT, success_=FLAG, ready_=FLAG)
_EMPTY = as_json(object_of())
_DATATYPE = {"enum": [*map(DATATYPES.encode, DATATYPES), "BYTES"]}
_QUANTIZATION = object_of(
    scale={"oneOf": [NUMBER, list_of(NUMBER)]}, zero_point={"oneOf": [WHOLE, list_of(WHOLE)]}, axis_=WHOLE
)
_PORT = object_of(name=TEXT, datatype=_DATATYPE, shape=list_of(WHOLE), quantization_=_QUANTIZATION)
_CONFIG_PORT = object_of(
    name=TEXT, data_type=TEXT, dims=list_of(WHOLE), reshape_=_ANY, format_=TEXT, label_filename_=TEXT
)
_OUTPUT = object_of(name=TEXT, datatype=_DATATYPE, shape=list_of(WHOLE), data_={"type": "array"}, parameters_=_ANY)
_REPLY = object_of(model_name=TEXT, model_version=TEXT, id_=TEXT, outputs=list_of(_OUTPUT))
_METADATA = object_of(name=TEXT, versions=list_of(TEXT), platform=TEXT, inputs=list_of(_PORT), outputs=list_of(_PORT))
_CONFIG = object_of(
    name=TEXT,
    platform=TEXT,
    backend=TEXT,
    version_policy=_ANY,
    max_batch_size=WHOLE,
    input=list_of(_CONFIG_PORT),
    output=list_of(_CONFIG_PORT),
    default_model_filename=TEXT,
    parameters=_ANY,
    sequence_batching_=_ANY,
    dynamic_batching_=_ANY,
)
_DURATIONS = {"type": "object", "additionalProperties": object_of(count=WHOLE, ns=WHOLE)}
_STATISTICS = object_of(
    name=TEXT,
    version=TEXT,
    last_inference=WHOLE,
    inference_count=WHOLE,
    execution_count=WHOLE,
    inference_stats=_DURATIONS,
    batch_stats=list_of(_ANY),
)
_PLAN = object_of(
    name=TEXT,
    version=TEXT,
    method=TEXT,
    methods=list_of(TEXT),
    passed_over=_ANY,
    device={"type": ["object", "null"]},
    half_precision={"type": ["object", "null"]},
    tuning={"enum": ["none", "due", "done"]},
    memory=named(Footprint),
    steps=list_of(named(StepReport)),
)
_REGIONS = list_of(object_of(name=TEXT, key=TEXT, offset=WHOLE, byte_size=WHOLE))
_FOUND = object_of(
    model_name=TEXT, model_version=TEXT, width=WHOLE, height=WHOLE, predictions=list_of(named(Prediction))
)
_RAW = object_of(
    model_name=TEXT, model_version=TEXT, width=WHOLE, height=WHOLE, place=list_of(NUMBER), outputs=list_of(_OUTPUT)
)
_BOX = {"confidence": NUMBER, "x_min": WHOLE, "y_min": WHOLE, "x_max": WHOLE, "y_max": WHOLE}
_DETECTED, _FACES = (
    as_json(object_of(success=FLAG, predictions=list_of(box), inferenceMs=WHOLE))
    for box in (object_of(label=TEXT, **_BOX), object_of(**_BOX))
)
_BINARY = {"application/octet-stream": {"schema": BYTES}}

#: In a path, what is in brackets may be left out.
_OPERATIONS: list[Operation] = [
    ("get", "/", "A page that shows the models, live", {"text/html": {"schema": TEXT}}, None),
    ("get", "/openapi.json", "This document", as_json(_ANY), None),
    ("get", "/metrics", "Prometheus metrics", {"text/plain": {"schema": TEXT}}, None),
    ("get", "/v1/status", "Each version's state, rate, latency and last error", as_json(named(Status)), None),
    (
        "post",
        "/v1/models/{name}[/versions/{version}]/predict",
        "A picture's predictions, or a raw model's outputs for it",
        as_json({"oneOf": [_FOUND, _RAW]}),
        _picture(top_=WHOLE),
    ),
    *operations.OPERATIONS,
    ("post", "/v1/vision/detection", "DeepStack's object detection", _DETECTED, _picture(api_key_=TEXT)),
    ("post", "/v1/vision/custom/{name}", "The same, by the model of that name", _DETECTED, _picture(api_key_=TEXT)),
    ("post", "/v1/vision/face", "DeepStack's face detection", _FACES, _picture(api_key_=TEXT)),
    (
        "post",
        "/v1/vision/custom/list",
        "The models that find boxes",
        as_json(object_of(success=FLAG, models=list_of(TEXT))),
        None,
    ),
    (
        "get",
        "/v2",
        "The server's metadata",
        as_json(object_of(name=TEXT, version=TEXT, extensions=list_of(TEXT))),
        None,
    ),
    ("get", "/v2/health/live", "Whether it answers", as_json(object_of(live=FLAG)), None),
    ("get", "/v2/health/ready", "Whether it takes requests", as_json(object_of(ready=FLAG)), None),
    ("get", "/v2/logging", "The log's settings", as_json(named(LogSettings)), None),
    ("post", "/v2/logging", "Change some of them", as_json(named(LogSettings)), as_json(_ANY)),
    ("get", "/v2/models/stats", "Statistics of all models", as_json(object_of(model_stats=list_of(_STATISTICS))), None),
    ("get", "/v2/models/{name}[/versions/{version}]", "A model's metadata", as_json(_METADATA), None),
    (
        "get",
        "/v2/models/{name}[/versions/{version}]/ready",
        "Whether it is served",
        as_json(object_of(name=TEXT, ready=FLAG)),
        None,
    ),
    ("get", "/v2/models/{name}[/versions/{version}]/config", "Its configuration", as_json(_CONFIG), None),
    (
        "get",
        "/v2/models/{name}[/versions/{version}]/stats",
        "Its statistics",
        as_json(object_of(model_stats=list_of(_STATISTICS))),
        None,
    ),
    ("get", "/v2/models/{name}[/versions/{version}]/plan", "What runs where, and why", as_json(_PLAN), None),
    (
        "post",
        "/v2/models/{name}[/versions/{version}]/infer",
        "Run it",
        as_json(_REPLY) | _BINARY,
        as_json(named(RequestBody)) | _BINARY,
    ),
    (
        "post",
        "/v2/repository/index",
        "Every version found",
        as_json(list_of(named(IndexEntry))),
        as_json(object_of(ready_=FLAG)),
    ),
    (
        "post",
        "/v2/repository/models/{name}/load",
        "Load a model, and wait",
        _EMPTY,
        as_json(object_of(parameters_=_ANY)),
    ),
    ("post", "/v2/repository/models/{name}/unload", "Unload a model", _EMPTY, as_json(object_of(parameters_=_ANY))),
    ("get", "/v2/systemsharedmemory[/region/{name}]/status", "Registered regions", as_json(_REGIONS), None),
    (
        "post",
        "/v2/systemsharedmemory/region/{name}/register",
        "Register a region",
        _EMPTY,
        as_json(named(Registration)),
    ),
    ("post", "/v2/systemsharedmemory[/region/{name}]/unregister", "Forget regions", _EMPTY, None),
    ("post", "/v2/cudasharedmemory/unregister", "Does nothing", _EMPTY, None),
]
#: By the last part of a path: its other parameters, each with its place.
_OPTIONS = {
    "predict": [
        ("query", "top", WHOLE),
        ("query", "min_confidence", NUMBER),
        ("query", "sequence_id", TEXT),
        ("query", "sequence_start", FLAG),
        ("query", "sequence_end", FLAG),
    ],
    "infer": [("header", JSON_LENGTH, WHOLE)],
}


@cache
def document() -> Schema:
    paths: dict[str, Schema] = {}
    for method, template, summary, reply, request in _OPERATIONS:
        for path in dict.fromkeys([re.sub(r"\[.*\]", "", template), re.sub(r"[\[\]]", "", template)]):
            places = [("path", name, TEXT) for name in re.findall(r"{(\w+)}", path)] + _OPTIONS.get(
                path.rpartition("/")[2], []
            )
            failure = {
                "description": "An error",
                "content": as_json(operations.ERROR if is_openai_path(path) else _ERROR),
            }
            paths.setdefault(path, {})[method] = {
                "summary": summary,
                "parameters": [
                    {"in": place, "name": name, "required": place == "path", "schema": schema}
                    for place, name, schema in places
                ],
                "responses": {"200": {"description": summary, "content": reply}, "default": failure},
            } | ({"requestBody": {"content": request}} if request else {})
    _, schemas = msgspec.json.schema_components(
        (*_TYPES, *operations.TYPES), ref_template="#/components/schemas/{name}"
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "inferd", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"token": []}],
    }

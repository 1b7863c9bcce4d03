"""Triton's routes for the repository, shared memory and logging."""

from typing import Any, TypeVar

import msgspec
from aiohttp.web import BaseRequest

from inferd.errors import BadRequestError, TooLargeError, UnsupportedRequestError
from inferd.log import LogSettings
from inferd.modelfiles.triton_config import TritonConfig
from inferd.protocols.http.intake import read_body
from inferd.protocols.http.json_text import MAX_BYTES, parse_json
from inferd.protocols.http.regions import Registration
from inferd.protocols.http.response import Response, json_response
from inferd.protocols.http.router import Router
from inferd.protocols.http.state import HttpState
from inferd.repository.index import index
from inferd.scheduling.memory.held import MemoryReservation
from inferd.server.service import Service

_Body = TypeVar("_Body")


class _IndexRequest(msgspec.Struct):
    """The body of a request for the index."""

    ready: bool = False


class _LoadRequest(msgspec.Struct):
    """The body of a request to load or unload a model."""

    parameters: dict[str, Any] = {}


class ControlRoutes:
    """The routes that change the daemon. They keep no state of their own."""

    def __init__(self, service: Service, state: HttpState) -> None:
        self._state = state
        self._service = service

    def add_to(self, router: Router) -> None:
        router.add("POST", "/v2/repository/index", self._index)
        router.add("POST", "/v2/repository/models/{name}/load", self._load)
        router.add("POST", "/v2/repository/models/{name}/unload", self._unload)
        for regions in ("/v2/systemsharedmemory", "/v2/systemsharedmemory/region/{name}"):
            router.add("GET", f"{regions}/status", self._region_status)
            router.add("POST", f"{regions}/unregister", self._unregister)
        router.add("POST", "/v2/systemsharedmemory/region/{name}/register", self._register)
        router.add("POST", "/v2/cudasharedmemory/unregister", self._unregister_cuda)
        router.add("GET", "/v2/logging", self._logging)
        router.add("POST", "/v2/logging", self._set_logging)

    async def _index(self, request: BaseRequest) -> Response:
        only_ready = (await self._body(request, _IndexRequest)).ready
        return json_response(
            [entry for entry in index(self._service.catalog) if entry.state == "READY" or not only_ready]
        )

    async def _load(self, request: BaseRequest, name: str) -> Response:
        parameters = (await self._body(request, _LoadRequest)).parameters
        if any(key.startswith("file:") for key in parameters):
            raise BadRequestError("a model's files cannot be uploaded: put them into the model directory")
        try:
            text = parameters.get("config")
            override = None if text is None else TritonConfig.from_json(parse_json(str(text).encode()))
        except ValueError as error:
            raise BadRequestError(f"invalid config: {error}") from None
        await self._service.repository.load(name, override)
        return json_response({})

    async def _unload(self, request: BaseRequest, name: str) -> Response:
        await self._body(request, _LoadRequest)
        self._service.repository.unload(name)
        return json_response({})

    async def _region_status(self, request: BaseRequest, name: str | None = None) -> Response:
        return json_response(self._state.regions.status(name))

    async def _register(self, request: BaseRequest, name: str) -> Response:
        self._state.regions.register(name, await self._body(request, Registration))
        return json_response({})

    async def _unregister(self, request: BaseRequest, name: str | None = None) -> Response:
        self._state.regions.unregister(name)
        return json_response({})

    async def _unregister_cuda(self, request: BaseRequest) -> Response:
        """perf_analyzer asks for it, and there is never any."""
        return json_response({})

    async def _logging(self, request: BaseRequest) -> Response:
        return json_response(self._service.log_settings)

    async def _set_logging(self, request: BaseRequest) -> Response:
        if (changes := await self._body(request, dict[str, Any])).get("log_file"):
            raise UnsupportedRequestError("log_file cannot be set: the log goes to standard error")
        self._service.set_logging(_as(msgspec.structs.asdict(self._service.log_settings) | changes, LogSettings))
        return json_response(self._service.log_settings)

    async def _body(self, request: BaseRequest, kind: type[_Body]) -> _Body:
        reservation = MemoryReservation(self._service.held, "", priority=1)
        chunks = await read_body(request, reservation, self._service.config.server.max_request_size)
        if sum(map(len, chunks)) > MAX_BYTES:
            raise TooLargeError(
                f"the body of this request may have {MAX_BYTES} bytes; a model's files cannot be uploaded"
            )
        return _as(parse_json(b"".join(chunks).strip() or b"{}"), kind)


def _as(document: object, kind: type[_Body]) -> _Body:
    try:
        return msgspec.convert(document, kind)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise BadRequestError(f"invalid request: {error}") from None

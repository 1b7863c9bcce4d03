"""What all of these routes do: read a request that names its model, and have that model carry out an order."""

from codecs import BOM_UTF8
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, TypeVar

import msgspec
from aiohttp import hdrs, web

from inferd.errors import BadRequestError, NotFoundError
from inferd.pacing import Bytes
from inferd.protocols.http.forms import read_form
from inferd.protocols.http.intake import read_body
from inferd.protocols.http.openai.parameters import parameters_of
from inferd.scheduling.memory.held import MemoryReservation
from inferd.scheduling.requests import RequestOptions
from inferd.server.admission import Call
from inferd.server.service import Service
from inferd.server.tasks import models_for
from inferd.tasks.orders import Event, Order, Summary

#: JSON is parsed in one call, during which the front does nothing else.
MAX_JSON_BYTES = 4 * 2**20
#: Each value costs time, and commas and brackets are quickly counted. Those in texts are tokens, and count too.
_MAX_JSON_MARKS = 250_000
#: Python's objects may take so many times the size of their JSON.
_GROWTH_WHEN_PARSED = 24
_MAX_FIELD_BYTES = 2**16

_Parameters = TypeVar("_Parameters", bound=msgspec.Struct)


class Exchange:
    """One request. Its connection releases its reservation."""

    def __init__(self, service: Service, request: web.BaseRequest) -> None:
        self._service = service
        self._request = request
        self.reservation = MemoryReservation(service.held, "")
        #: `events` sets this at its end.
        self.summary = Summary()

    async def read_json(self, kind: type[_Parameters]) -> _Parameters:
        limit = self._service.config.server.max_request_size
        name = "server.max_request_size" if limit < MAX_JSON_BYTES else "the limit for text"
        chunks = await read_body(self._request, self.reservation, min(limit, MAX_JSON_BYTES), name)
        text = b"".join(chunks).removeprefix(BOM_UTF8)
        if sum(map(text.count, b",[{")) > _MAX_JSON_MARKS:
            raise BadRequestError(f"the request has over {_MAX_JSON_MARKS} commas and brackets: send it in parts")
        await self.reservation.make_room(len(text) * _GROWTH_WHEN_PARSED)
        try:
            given = msgspec.json.decode(text, type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadRequestError(f"the request is not a JSON object: {error}") from None
        return parameters_of(given, kind)

    async def read_form(self, kind: type[_Parameters]) -> tuple[_Parameters, list[Bytes]]:
        """Gives the fields, and the content of the one called `file`."""
        request = self._request
        chunks = await read_body(request, self.reservation, self._service.config.server.max_request_size)
        if not request.headers.get(hdrs.CONTENT_TYPE, "").lower().startswith("multipart/form-data"):
            raise BadRequestError("expected a form with the fields model and file, as from `curl -F file=@FILE`")
        size = sum(map(len, chunks))
        await self.reservation.make_room(size)  # The parts are copies.
        parts = await read_form(request.headers, chunks)
        self.reservation.shrink(size)
        given: dict[str, str | None] = {}
        for part in parts:
            if part.name != "file":
                value = _field(part.name, part.content)
                if given.setdefault(part.name, value) != value:
                    raise BadRequestError(f"the field {part.name!r:.80} is not implemented for more than one value")
        files = [part.content for part in parts if part.name == "file"]
        if len(files) != 1:
            raise BadRequestError(f"expected one field called file, got {len(files)}")
        return parameters_of(given, kind, is_form=True), files[0]

    async def events(self, model: str, order: Order, sound: Sequence[Bytes] = ()) -> AsyncGenerator[Event, None]:
        """Gives all events but the `Summary`. The caller closes the iterator, with `aclosing`."""
        with self._call(model, order) as call:
            await call.bind(RequestOptions())
            async with aclosing(call.perform(order, sound)) as events:
                async for event in events:
                    if isinstance(event, Summary):
                        self.summary = event
                    else:
                        yield event

    def _call(self, model: str, order: Order) -> Call:
        try:
            return Call(self._service, model, None, self.reservation)
        except NotFoundError as error:
            names = ", ".join(each.version.name for each in models_for(self._service, order.kind))
            raise NotFoundError(f"{error}; the models for {order.kind} are: {names or 'none'}") from None


def _field(name: str, content: Sequence[Bytes]) -> str | None:
    """An empty field counts as left out."""
    if sum(map(len, content)) > _MAX_FIELD_BYTES:
        raise BadRequestError(f"the field {name!r:.80} is over {_MAX_FIELD_BYTES} bytes; the sound belongs in 'file'")
    try:
        return b"".join(content).decode() or None
    except UnicodeDecodeError:
        raise BadRequestError(f"the field {name!r:.80} is not UTF-8") from None

"""The headers that let a web page from `server.allowed_hosts` call the daemon."""

from aiohttp import hdrs, web

from inferd.errors import ForbiddenError
from inferd.protocols.http.access import Gate
from inferd.protocols.http.envelope import JSON_LENGTH
from inferd.protocols.http.response import Response

_PREFLIGHT_HEADERS: dict[str, str] = {
    hdrs.ACCESS_CONTROL_ALLOW_METHODS: "GET, HEAD, POST",
    hdrs.ACCESS_CONTROL_ALLOW_HEADERS: f"Authorization, Content-Encoding, Content-Type, {JSON_LENGTH}",
    hdrs.ACCESS_CONTROL_MAX_AGE: "600",
}


def is_preflight(request: web.BaseRequest) -> bool:
    return request.method == hdrs.METH_OPTIONS and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers


def answer_preflight(gate: Gate, origin: str) -> Response:
    """A browser sends no token with a preflight, so the answer is the same for every path."""
    if not gate.allows_page(origin):
        raise ForbiddenError(
            f"a web page from the Origin {origin!r:.100} may not use this daemon: add its host to server.allowed_hosts"
        )
    return Response([], _PREFLIGHT_HEADERS)


def add_cors_headers(response: Response, gate: Gate, origin: str | None) -> None:
    """Every reply gets `Vary`, or a cache could hand a page the reply that another client got."""
    response.headers[hdrs.VARY] = "Origin"
    if origin and gate.allows_page(origin):
        response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
        response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = JSON_LENGTH

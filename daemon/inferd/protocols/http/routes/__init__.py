"""Takes each request through the gate to its route, and turns what goes wrong into a reply."""

import logging
import time
from collections.abc import Awaitable, Callable

from aiohttp import hdrs
from aiohttp.web import BaseRequest

from inferd.errors import UnauthorizedError
from inferd.log import ThrottledLog
from inferd.protocols.http.cors import add_cors_headers, answer_preflight, is_preflight
from inferd.protocols.http.openai.errors import error_body, is_openai_path
from inferd.protocols.http.response import Response, error_response, json_response
from inferd.protocols.http.router import MethodNotAllowedError, Router
from inferd.protocols.http.routes.control import ControlRoutes
from inferd.protocols.http.routes.deepstack import DeepStackRoutes
from inferd.protocols.http.routes.models import ModelRoutes
from inferd.protocols.http.routes.openai import OpenAiRoutes
from inferd.protocols.http.routes.overview import OverviewRoutes
from inferd.protocols.http.routes.pictures import PictureRoutes
from inferd.protocols.http.state import HttpState
from inferd.server.failures import reported, status_of
from inferd.server.service import Service

_logger = logging.getLogger(__name__)

#: They tell nothing about the models, so they need no token.
_OPEN_PATHS = ("/", "/openapi.json", "/v2/health/live", "/v2/health/ready")
#: These may have the token in their form, and check it themselves.
_DEEPSTACK = "/v1/vision/"


def make_router(service: Service, state: HttpState) -> Router:
    router = Router()
    for routes in (
        ModelRoutes(service, state),
        ControlRoutes(service, state),
        PictureRoutes(service),
        OpenAiRoutes(service),
        DeepStackRoutes(service, state),
        OverviewRoutes(service),
    ):
        routes.add_to(router)
    return router


def make_handler(service: Service, state: HttpState) -> Callable[[BaseRequest], Awaitable[Response]]:
    """The handler answers every error itself. aiohttp cancels it when its client goes."""
    router = make_router(service, state)
    deepstack_refusals = ThrottledLog(_logger)

    async def handle(request: BaseRequest) -> Response:
        gate = state.gate
        path = request.rel_url.raw_path
        headers = request.headers
        origin = headers.get(hdrs.ORIGIN)
        try:
            if origin is not None and is_preflight(request):
                response = answer_preflight(gate, origin)
            else:
                if not (gate.wants_token and (path in _OPEN_PATHS or path.startswith(_DEEPSTACK))):
                    gate.check(headers.get(hdrs.AUTHORIZATION, ""), headers.get(hdrs.HOST, ""), origin)
                route, arguments = router.recent.get((request.method, path)) or await router.resolve(request)
                response = await route(request, **arguments)
        except Exception as error:
            response = _response_to(error, path, deepstack_refusals)
        if gate.named_hosts:
            add_cors_headers(response, gate, origin)
        return response

    return handle


def _response_to(error: Exception, path: str, deepstack_refusals: ThrottledLog) -> Response:
    status = 405 if isinstance(error, MethodNotAllowedError) else status_of(error)
    text = reported(error, path)
    if path.startswith(_DEEPSTACK):
        # DeepStack's clients show no error, and just detect nothing. A 500 has been logged already.
        if status != 500:
            deepstack_refusals.warning(f"{path} answered {status}: {text}", time.monotonic())
        response = error_response(status, text, success=False)
    elif is_openai_path(path):
        response = json_response(error_body(status, text), status)
    else:
        response = error_response(status, text)
    if isinstance(error, MethodNotAllowedError):
        response.headers[hdrs.ALLOW] = error.allowed
    elif isinstance(error, UnauthorizedError):
        response.headers[hdrs.WWW_AUTHENTICATE] = "Bearer"
    # A body's stream keeps its error, whose traceback would keep the chunks that were read.
    error.__traceback__ = None
    return response

"""Takes each request through the gate to its route, and turns what goes wrong into a reply."""

import logging
import time

from inferd.errors import HttpError
from inferd.http.connection import Handler
from inferd.http.request import Request
from inferd.http.response import Response, error_response
from inferd.http.router import Router
from inferd.log import ThrottledLog
from inferd.protocols.http.routes.control import ControlRoutes
from inferd.protocols.http.routes.deepstack import DeepStackRoutes
from inferd.protocols.http.routes.models import ModelRoutes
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
    pictures = PictureRoutes(service)
    for routes in (
        ModelRoutes(service, state),
        ControlRoutes(service, state),
        pictures,
        DeepStackRoutes(service, state, pictures),
        OverviewRoutes(service),
    ):
        routes.add_to(router)
    return router


def make_handler(service: Service, state: HttpState) -> Handler:
    router = make_router(service, state)
    deepstack_refusals = ThrottledLog(_logger)

    async def handle(request: Request) -> Response:
        head = request.head
        gate = state.gate
        try:
            if not (gate.wants_token and (head.path in _OPEN_PATHS or head.path.startswith(_DEEPSTACK))):
                gate.check(head)
            route, arguments = router.find(head.method, head.path)
            return await route(request, **arguments)
        except Exception as error:
            headers = error.headers if isinstance(error, HttpError) else b""
            status = status_of(error)
            text = reported(error, head.path)
            if not head.path.startswith(_DEEPSTACK):
                return error_response(status, text, headers)
            # DeepStack's clients show no error, and just detect nothing. A 500 has been logged already.
            if status != 500:
                deepstack_refusals.warning(f"{head.path} answered {status}: {text}", time.monotonic())
            return error_response(status, text, headers, success=False)

    return handle

"""The routes, and the one place where errors become statuses."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from inferd import __version__
from inferd.api.inference import JSON_LENGTH, decode_request, encode_reply
from inferd.api.intake import Hold
from inferd.api.metrics import Metrics
from inferd.api.service import Service
from inferd.api.tensors import DATATYPES, parse_json
from inferd.config.schema import NORMAL_PRIORITY
from inferd.errors import BadRequestError, DeadlineError, DroppedError, NotFoundError, UnavailableError, WithdrawnError
from inferd.graph import InferdError, OperandError
from inferd.graph.model import Port
from inferd.scheduling.jobs import Request
from inferd.scheduling.served import ServedModel

_logger = logging.getLogger(__name__)

_STATUSES = {BadRequestError: 400, OperandError: 400, NotFoundError: 404, UnavailableError: 503, DeadlineError: 504}
#: For the metrics only, as in nginx's logs.
_CLIENT_GONE = 499
_EXTENSIONS = ["binary_tensor_data", "schedule_policy", "sequence", "sequence(string_id)"]
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def make_application(service: Service) -> web.Application:
    routes = _Routes(service)
    application = web.Application(middlewares=[_errors_as_json])
    router = application.router
    for model in ("/v2/models/{name:[^/]+}", "/v2/models/{name:[^/]+}/versions/{version:[^/]+}"):
        router.add_post(f"{model}/infer", routes.infer)
        router.add_get(model, routes.model_metadata)
        router.add_get(f"{model}/ready", routes.model_ready)
        router.add_get(f"{model}/plan", routes.plan)
    router.add_get("/v2", routes.server_metadata)
    router.add_get("/v2/health/live", routes.live)
    router.add_get("/v2/health/ready", routes.ready)
    router.add_post("/v2/repository/index", routes.index)
    router.add_get("/metrics", routes.metrics)
    return application


def _json(value: object, status: int = 200) -> web.Response:
    # With no charset, which KServe's client would not recognise.
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


def _error(text: str, status: int) -> web.Response:
    return _json({"error": text.encode(errors="replace").decode()}, status)


def _status_of(error: Exception) -> int:
    if isinstance(error, web.HTTPException):
        return error.status
    if isinstance(error, web.RequestPayloadError | ConnectionError):
        return 400
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPRequestEntityTooLarge as error:
        return _error(error.text or error.reason, 413)
    except web.HTTPException as error:
        response = _error(f"{error.reason}: {request.method} {request.path}", error.status)
        response.headers.extend({"Allow": error.headers["Allow"]} if "Allow" in error.headers else {})
        return response
    except (web.RequestPayloadError, ConnectionError) as error:
        return _error(f"cannot read the body: {error}", 400)
    except InferdError as error:
        if (status := _status_of(error)) == 500:
            _logger.error("%s: %s", request.path, error)
        return _error(str(error), status)
    except Exception as error:
        _logger.exception("%s failed", request.path)
        return _error(f"internal error: {error!r}", 500)


def _describe(port: Port) -> dict[str, object]:
    return {"name": port.name, "datatype": DATATYPES.encode(port.dtype), "shape": port.published_shape}


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service, self._catalog, self._dispatcher = service, service.catalog, service.dispatcher
        self._metrics = Metrics(service)

    def _find(self, request: web.Request) -> tuple[ServedModel, str]:
        return self._catalog.find(request.match_info["name"], request.match_info.get("version"))

    async def server_metadata(self, request: web.Request) -> web.Response:
        return _json({"name": "inferd", "version": __version__, "extensions": _EXTENSIONS})

    async def live(self, request: web.Request) -> web.Response:
        return _json({"live": True})

    async def ready(self, request: web.Request) -> web.Response:
        if self._service.repository.is_ready and not self._service.is_draining:
            return _json({"ready": True})
        why = "the daemon is stopping" if self._service.is_draining else "models are still loading"
        return _json({"ready": False, "error": why}, 503)

    async def metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=await self._metrics.render(), headers={"Content-Type": _PROMETHEUS_TEXT})

    async def index(self, request: web.Request) -> web.Response:
        with Hold(self._service.held, "", is_urgent=True) as hold:
            body = parse_json((await hold.read(request, self._service.config.server.max_request_size)).strip() or b"{}")
        if not isinstance(body, dict) or not isinstance(only_ready := body.get("ready", False), bool):
            raise BadRequestError('expected an empty body, {} or {"ready": true}')
        return _json([entry for entry in self._catalog.index() if entry.state == "READY" or not only_ready])

    async def model_ready(self, request: web.Request) -> web.Response:
        self._find(request)
        return _json({"name": request.match_info["name"], "ready": True})

    async def model_metadata(self, request: web.Request) -> web.Response:
        model, method = self._find(request)
        signature = model.description.methods[method]
        return _json(
            {
                "name": request.match_info["name"],
                "versions": [str(version) for version in sorted(self._catalog.versions(model.name))],
                "platform": model.description.platform,
                "inputs": [_describe(port) for port in signature.inputs],
                "outputs": [_describe(port) for port in signature.outputs],
            }
        )

    async def plan(self, request: web.Request) -> web.Response:
        while True:
            model, method = self._find(request)
            with suppress(WithdrawnError):
                plan, verdict = model.preferred, model.offload.shown
                view = plan.description.plan_view(
                    method, await self._dispatcher.pool_of(plan).explain(plan, method), verdict
                )
                return _json({"name": model.name, "version": str(model.version), **view})

    async def infer(self, request: web.Request) -> web.StreamResponse:
        model, _ = self._find(request)
        with Hold(self._service.held, model.name, model.settings.priority < NORMAL_PRIORITY) as hold:
            with self._counting_failures(model):
                self._dispatcher.check_room(model)
                content = await hold.read(request, self._service.config.server.max_request_size)
            arrived = time.monotonic()
            while True:
                with suppress(WithdrawnError):
                    return await hold.reply(request, *await self._infer(request, content, arrived, hold))

    async def _infer(
        self, request: web.Request, content: bytes, arrived: float, hold: Hold
    ) -> tuple[bytes, dict[str, str]]:
        # From here until the request is queued nothing may yield, or the model could be unloaded in between.
        model, method = self._find(request)
        signature = model.description.methods[method]
        with self._counting_failures(model):
            asked = decode_request(content, json_length := request.headers.get(JSON_LENGTH), signature)
            if not json_length:  # the arrays are then no views of the body
                hold.grow(sum(array.nbytes for array in asked.inputs))
            job = Request(method, asked.inputs, arrived, asked.sequence, asked.priority, asked.timeout)
            inference = await self._dispatcher.infer(model, job)
            name = request.match_info["name"]
            body, head = encode_reply(asked, name, model.version, signature.outputs, inference.outputs)
        self._metrics.count(model, 200)
        self._metrics.observe(model, inference, time.monotonic() - arrived)
        if head is None:
            return body, {"Content-Type": "application/json"}
        return body, {"Content-Type": "application/octet-stream", JSON_LENGTH: str(head)}

    @contextmanager
    def _counting_failures(self, model: ServedModel) -> Iterator[None]:
        try:
            yield
        except asyncio.CancelledError:
            self._metrics.count(model, _CLIENT_GONE)
            raise
        except WithdrawnError:
            raise
        except Exception as error:
            self._metrics.count(model, _status_of(error), error.cause if isinstance(error, DroppedError) else None)
            raise

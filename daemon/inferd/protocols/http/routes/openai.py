"""The routes for text and speech. Their modules are imported at the first request, since many daemons get none."""

from functools import partial
from importlib import import_module

from aiohttp.web import BaseRequest

from inferd.errors import NotFoundError
from inferd.modelfiles.task_specs import kind_of
from inferd.protocols.http.response import Response, json_response
from inferd.protocols.http.router import Router
from inferd.repository.version import Version
from inferd.server.service import Service

_PACKAGE = "inferd.protocols.http.openai"
#: For each path, these are the module and the function that answer it.
_TASKS = {
    "/v1/embeddings": ("vectors", "embeddings"),
    "/v1/rerank": ("vectors", "rerank"),
    "/v1/chat/completions": ("completions", "chat"),
    "/v1/completions": ("completions", "completions"),
    "/v1/audio/transcriptions": ("audio", "transcriptions"),
    "/v1/audio/translations": ("audio", "translations"),
    "/v1/audio/speech": ("audio", "speech"),
}


class OpenAiRoutes:
    """They pass text and sound on unread, and keep no state of their own."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def add_to(self, router: Router) -> None:
        router.add("GET", "/v1/models", self._models)
        router.add("GET", "/v1/models/{name}", self._model)
        for path, (module, function) in _TASKS.items():
            router.add("POST", path, partial(self._perform, module, function))

    async def _perform(self, module: str, function: str, request: BaseRequest) -> Response:
        from inferd.protocols.http.openai.exchange import Exchange

        answer = getattr(import_module(f"{_PACKAGE}.{module}"), function)
        response: Response = await answer(Exchange(self._service, request))
        return response

    async def _models(self, request: BaseRequest) -> Response:
        """It leaves out the models for tensors and pictures, which a chat program would offer to its users."""
        service = self._service
        names = sorted(name for name in service.catalog.names() if service.catalog.versions(name))
        versions = (service.router.find(name).version for name in names)
        return json_response({"object": "list", "data": [_view(each) for each in versions if _has_task(each)]})

    async def _model(self, request: BaseRequest, name: str) -> Response:
        version = self._service.router.find(name).version
        if not _has_task(version):
            raise NotFoundError(f"model '{name}' takes neither text nor speech")
        return json_response(_view(version))


def _has_task(version: Version) -> bool:
    return kind_of(version.description.task) is not None


def _view(version: Version) -> dict[str, object]:
    task = kind_of(version.description.task)
    return {"id": version.name, "object": "model", "created": version.created, "owned_by": "inferd", "task": task}

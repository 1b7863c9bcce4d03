"""From a method and a path to the function that answers."""

from collections.abc import Awaitable, Callable, Mapping

from aiohttp import hdrs, web

from inferd.errors import NotFoundError
from inferd.protocols.http.response import Response

#: It takes the request, and the variable parts of its path as keywords.
Route = Callable[..., Awaitable[Response]]
Match = tuple[Route, Mapping[str, str]]

_MAX_RECENT = 64


class MethodNotAllowedError(NotFoundError):
    """The path has routes, but none for the request's method."""

    def __init__(self, text: str, allowed: str) -> None:
        super().__init__(text)
        self.allowed = allowed


class Router:
    """aiohttp's router, with a memory of its last matches. Routes are added only while the daemon starts."""

    def __init__(self) -> None:
        self._dispatcher = web.UrlDispatcher()
        #: These are the methods of each template.
        self.routes: dict[str, list[str]] = {}
        #: aiohttp tries the routes of a model one by one, and clients ask for the same few again and again.
        self.recent: dict[tuple[str, str], Match] = {}

    def add(self, method: str, template: str, route: Route) -> None:
        """In the template, `{name}` stands for one segment. A route for GET answers HEAD too."""
        self.routes.setdefault(template, []).append(method)
        pattern = template.replace("}", ":[^/]+}")  # By default, aiohttp would match no name that has a brace.
        for each in (method, hdrs.METH_HEAD) if method == hdrs.METH_GET else (method,):
            self._dispatcher.add_route(each, pattern, route)  # type: ignore[arg-type]

    async def resolve(self, request: web.BaseRequest) -> Match:
        """Raises `NotFoundError`."""
        method = request.method
        path = request.rel_url.raw_path
        found = await self._dispatcher.resolve(request)  # type: ignore[arg-type]
        if isinstance(found.http_exception, web.HTTPMethodNotAllowed):
            allowed = ", ".join(sorted(found.http_exception.allowed_methods))
            raise MethodNotAllowedError(f"Method Not Allowed: {method} {path:.200}", allowed)
        if found.http_exception is not None:
            raise NotFoundError(f"Not Found: {method} {path:.200}")
        if len(self.recent) >= _MAX_RECENT:
            self.recent.clear()
        match: Match = found.handler, dict(found)  # type: ignore[assignment]
        self.recent[method, path] = match
        return match

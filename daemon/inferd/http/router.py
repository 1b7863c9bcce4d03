"""From a method and a path to the function that answers."""

import re
from collections.abc import Awaitable, Callable
from functools import lru_cache
from urllib.parse import unquote

from inferd.errors import HttpError
from inferd.http.response import Response

#: Takes the request, and the variable parts of its path as keywords.
Route = Callable[..., Awaitable[Response]]


class Router:
    def __init__(self) -> None:
        #: By template, then method. The first that matches counts.
        self.routes: dict[str, dict[str, Route]] = {}
        self._patterns: dict[str, re.Pattern[str]] = {}
        self.find = lru_cache(64)(self._find)

    def add(self, method: str, template: str, route: Route) -> None:
        """In the template, `{name}` stands for one segment."""
        self.routes.setdefault(template, {})[method] = route
        self._patterns[template] = re.compile(re.sub(r"\\{(\w+)\\}", r"(?P<\1>[^/]+)", re.escape(template)))

    def _find(self, method: str, path: str) -> tuple[Route, dict[str, str]]:
        """Raises `HttpError`."""
        allowed: list[str] = []
        for template, pattern in self._patterns.items():
            if match := pattern.fullmatch(path):
                if route := self.routes[template].get("GET" if method == "HEAD" else method):
                    return route, {name: unquote(part) for name, part in match.groupdict().items()}
                allowed += self.routes[template]
        if allowed:
            raise HttpError(
                405, f"Method Not Allowed: {method} {path:.200}", f"Allow: {', '.join(allowed)}\r\n".encode()
            )
        raise HttpError(404, f"Not Found: {method} {path:.200}")

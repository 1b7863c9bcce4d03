"""The routes about the daemon as a whole."""

import asyncio
import base64
import hashlib
import re
from functools import cache
from pathlib import Path

from aiohttp.web import BaseRequest

from inferd import __version__
from inferd.protocols.http.response import Response, json_response
from inferd.protocols.http.router import Router
from inferd.server.service import Service
from inferd.server.status import status

_EXTENSIONS = [
    *("binary_tensor_data", "classification", "logging", "model_configuration", "model_repository"),
    *("schedule_policy", "sequence", "sequence(string_id)", "statistics"),
]
_PROMETHEUS_TEXT = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
_PAGE = Path(__file__).parents[1] / "page"
_REFERENCES = {
    "script": re.compile(r'<script src="(.+?)"></script>'),
    "style": re.compile(r'<link rel="stylesheet" href="(.+?)">'),
}
_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; media-src blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


class OverviewRoutes:
    """Health, metrics, the status and its page. They change nothing."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def add_to(self, router: Router) -> None:
        router.add("GET", "/v2", self._metadata)
        router.add("GET", "/v2/health/live", self._live)
        router.add("GET", "/v2/health/ready", self._ready)
        router.add("GET", "/metrics", self._prometheus)
        router.add("GET", "/v1/status", self._status)
        router.add("GET", "/openapi.json", self._openapi)
        router.add("GET", "/", self._page)

    async def _metadata(self, request: BaseRequest) -> Response:
        extensions = _EXTENSIONS + ["system_shared_memory"] * self._service.config.server.shared_memory
        return json_response({"name": "inferd", "version": __version__, "extensions": extensions})

    async def _live(self, request: BaseRequest) -> Response:
        return json_response({"live": True})

    async def _ready(self, request: BaseRequest) -> Response:
        if self._service.is_ready:
            return json_response({"ready": True})
        why = "the daemon is stopping" if self._service.is_draining else "models are still loading"
        return json_response({"ready": False, "error": why}, 503)

    async def _prometheus(self, request: BaseRequest) -> Response:
        from inferd.server.metrics import render_metrics  # Its library costs memory, and many boards have no scraper.

        return Response([await render_metrics(self._service)], _PROMETHEUS_TEXT)

    async def _status(self, request: BaseRequest) -> Response:
        return json_response(status(self._service))

    async def _openapi(self, request: BaseRequest) -> Response:
        from inferd.protocols.http.openapi import document

        return json_response(document())

    async def _page(self, request: BaseRequest) -> Response:
        html, policy = await asyncio.to_thread(_whole_page)
        return Response([html], {"Content-Type": "text/html; charset=utf-8", "Content-Security-Policy": policy})


@cache
def _whole_page() -> tuple[bytes, str]:
    """Returns the page with its scripts and its style inside, and a policy that lets nothing else run."""
    html = (_PAGE / "page.html").read_text(encoding="utf-8")
    policy = [_POLICY]
    for tag, reference in _REFERENCES.items():
        hashes = []
        for match in reference.finditer(html):
            text = (_PAGE / match[1]).read_text(encoding="utf-8")
            html = html.replace(match[0], f"<{tag}>{text}</{tag}>")
            hashes.append(f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'")
        policy.append(f"{tag}-src {' '.join(hashes)}")
    return html.encode(), "; ".join(policy)

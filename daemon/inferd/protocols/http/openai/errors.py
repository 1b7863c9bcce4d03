"""Errors in the shape that OpenAI's clients read."""

from http import HTTPStatus

_TYPES = {401: "authentication_error", 403: "permission_error"}


def is_openai_path(path: str) -> bool:
    """Routes of OpenAI's that do not exist here count too."""
    is_ours = path == "/v1/status" or path.startswith("/v1/vision/") or path.endswith("/predict")
    return path.startswith("/v1/") and not is_ours


def error_body(status: int, text: str) -> dict[str, object]:
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    message = text.encode(errors="replace").decode()
    return {"error": {"message": message, "type": kind, "param": None, "code": HTTPStatus(status).name.lower()}}

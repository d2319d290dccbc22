"""ASGI middleware for MONAI Label that rejects cross-origin requests and reports input errors to the client."""

from typing import Any
from urllib.parse import urlsplit

from fastapi import Request
from fastapi.responses import JSONResponse
from monailabel.app import app as monai_label_app

LOOPBACK_HOSTS = ("127.0.0.1", "localhost")


async def app(scope: dict[str, Any], receive: Any, send: Any) -> None:
    """Forward a request to MONAI Label, or return status 403 if it is cross-origin or its Host is not loopback.

    MONAI Label has no authentication and accepts any origin, so any page open in a local browser could use it.
    """
    if scope["type"] == "http":
        headers = Request(scope).headers
        server_origin = f"http://{headers.get('host')}"
        origin, fetch_site = headers.get("origin", server_origin), headers.get("sec-fetch-site")
        is_cross_origin = origin != server_origin or fetch_site in ("cross-site", "same-site")
        if urlsplit(server_origin).hostname not in LOOPBACK_HOSTS or is_cross_origin:
            response = JSONResponse({"detail": "cross-origin and non-loopback requests are forbidden"}, 403)
            return await response(scope, receive, send)
    return await monai_label_app(scope, receive, send)


@monai_label_app.exception_handler(Exception)
def handle_exception(_: Request, error: Exception) -> JSONResponse:
    """Return status 422 with the message of an `InputError`, and status 500 for any other exception."""
    cause: BaseException | None = error
    while cause is not None:  # a nested `Compose` wraps its transforms' exceptions in `RuntimeError`
        # Compare by name, because the server reimports the bundle's classes for each stage of a request.
        if any(base.__name__ == "InputError" for base in type(cause).__mro__):
            return JSONResponse({"detail": str(cause)}, 422)
        cause = cause.__cause__
    return JSONResponse({"detail": "the request failed: see the server's log"}, 500)

"""Who may use the gateway, and how much they may send."""

import secrets

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from neurons.config.web import GatewaySettings
from neurons.gateway.errors import ApiError
from utils.web import is_our_host

MAX_BODY_BYTES = 4 << 20


class Guard:
    """Middleware that refuses other sites' pages, and requests without the key."""

    def __init__(self, app: ASGIApp, settings: GatewaySettings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(Headers(scope=scope))
        await (error.response() if error else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        host, key = headers.get("host", ""), self._settings.api_key
        if not is_our_host(host, self._settings.host_names):
            message = "Use localhost or an IP address, or set --gateway.host_names."
            return ApiError(403, message, code="invalid_host")
        # A page cannot read our reply, but without a key it could still set a model to work.
        if not key and headers.get("origin", "").startswith(("http", "null")):
            return ApiError(403, "Web pages may not call this gateway.", code="invalid_origin")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), key.encode())
        ):
            message = "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY'."
            return ApiError(401, message, code="invalid_api_key")
        return None


async def read_body(request: Request) -> bytes:
    """Refused as soon as it is known to be too large."""
    declared, body = int(request.headers.get("content-length", 0)), bytearray()
    if declared <= MAX_BODY_BYTES:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                break
    if max(declared, len(body)) > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB.", code="request_too_large")
    return bytes(body)

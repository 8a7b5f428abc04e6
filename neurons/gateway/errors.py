"""Errors in OpenAI's shape."""

from typing import Any

from starlette.responses import JSONResponse

from protocol.errors import FailureKind, QueryError
from protocol.rpc.generation import NO_CHAT_TEMPLATE, OVER_WINDOW

# A refusal of the gateway's hotkey is no 401 or 403, which a client would blame on its API key.
STATUS = {FailureKind.BAD_REQUEST: 400, FailureKind.BUSY: 429, FailureKind.TIMEOUT: 504}
TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status)


def from_server(name: str, error: QueryError, prompt_param: str) -> ApiError:
    """What a client is told of a server's failure. `prompt_param` is where its request holds the prompt."""
    if error.kind is FailureKind.NOT_OFFERED:
        message = f"{name} does not generate text: {error.detail}."
        return ApiError(400, message, param="model", code="generation_off")
    status = STATUS.get(error.kind, 502)
    if status != 400:
        message = f"{name}: {error}."
        if error.kind is FailureKind.DENIED:
            message += " Start the gateway with a --wallet.hotkey that it answers."
        return ApiError(status, message, code=error.kind.replace(" ", "_"))
    message = f"{name}: {error.detail}."
    if error.detail.startswith(OVER_WINDOW):
        return ApiError(400, message, param=prompt_param, code="context_length_exceeded")
    if error.detail.startswith(NO_CHAT_TEMPLATE):
        advice = "Use /v1/completions, or name a chat model."
        return ApiError(400, f"{message} {advice}", param="model", code="no_chat_template")
    return ApiError(400, message)

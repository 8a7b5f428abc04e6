"""The gateway: its routes, and its life from listening until open requests have had a moment to end."""

import asyncio
import contextlib
import socket
from collections.abc import Coroutine
from typing import Any

from loguru import logger
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from neurons.config.web import GatewaySettings
from neurons.gateway.errors import ApiError
from neurons.gateway.guard import Guard, read_body
from neurons.gateway.parameters import ChatBody, CompletionBody, DetokenizeBody, GenerationBody, TokenizeBody
from neurons.gateway.replies import ChatChoice, Choice, Json, Reply, TextChoice
from neurons.gateway.router import BEST, Listing, Router
from protocol.endpoint import is_loopback
from utils.web import WebServer, url

GRACE_SECONDS = 2

EVENT_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx would hold the events back
}


def application(router: Router, settings: GatewaySettings) -> Starlette:
    async def models(request: Request) -> Response:
        servers = await router.directory.servers()
        listed = [_model(BEST, best) for best in servers[:1]] + [_model(each.name, each) for each in servers]
        return JSONResponse({"object": "list", "data": listed})

    async def model(request: Request) -> Response:
        name = request.path_params["name"]
        return JSONResponse(_model(name, (await router.directory.find(name))[0]))

    async def tokenizer_info(request: Request) -> Response:
        told = await router.tokenize(await _model_name(router, request, None, BEST), "")
        names = {"bos_token": told.bos_token or None, "eos_token": told.eos_token or None}
        return JSONResponse(names | {"model_max_length": told.window})

    async def tokenize(request: Request) -> Response:
        body = TokenizeBody.parse(await read_body(request))
        name = await _model_name(router, request, body.model, BEST)
        told = await router.tokenize(name, body.prompt, bos=body.add_special_tokens)
        return JSONResponse({"tokens": told.ids, "count": len(told.ids), "max_model_len": told.window})

    async def detokenize(request: Request) -> Response:
        body = DetokenizeBody.parse(await read_body(request))
        told = await router.tokenize(await _model_name(router, request, body.model, BEST), body.tokens)
        return JSONResponse({"prompt": told.text})

    endpoints: list[tuple[str, str, Any]] = [
        ("POST", "/v1/completions", _Generation(router, CompletionBody, TextChoice)),
        ("POST", "/v1/chat/completions", _Generation(router, ChatBody, ChatChoice)),
        ("GET", "/v1/models", models),
        ("GET", "/v1/models/{name:path}", model),
        ("GET", "/tokenizer_info", tokenizer_info),
        ("POST", "/tokenize", tokenize),
        ("POST", "/detokenize", detokenize),
    ]
    return Starlette(
        routes=[
            Route(base + path, endpoint, methods=[method])
            for base in ("", "/models/{pinned:path}")
            for method, path, endpoint in endpoints
        ],
        middleware=[Middleware(Guard, settings=settings)],
        exception_handlers=dict.fromkeys([ApiError, HTTPException, ClientDisconnect, Exception], _error),
    )


class _Generation:
    """The endpoint of a kind of completion. A client that hangs up ends the server's work."""

    def __init__(self, router: Router, body: type[GenerationBody], choice: type[Choice]) -> None:
        self._router, self._body, self._choice = router, body, choice

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        body = self._body.parse(await read_body(http))
        request, name = body.request(), await _model_name(self._router, http, body.model, None)

        async def respond() -> None:
            async with self._router.answer(name, request) as answer:
                reply = Reply(self._choice, request, body.n, answer)
                if not body.stream:
                    return await JSONResponse(await reply.whole())(scope, receive, send)
                include_usage = bool(body.stream_options and body.stream_options.include_usage)
                events = reply.events(include_usage=include_usage)
                return await StreamingResponse(events, headers=EVENT_HEADERS).stream_response(send)

        await _until_hang_up(respond(), receive)


async def _until_hang_up(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """With the body read, all that can come from the client is the end of its connection."""
    working, hang_up = asyncio.create_task(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, hang_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        hang_up.cancel()
        working.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await working


async def _model_name(router: Router, request: Request, named: str | None, default: str | None) -> str:
    """The model that the URL pins, or else the one that the body names."""
    pinned: str | None = request.path_params.get("pinned")
    if pinned and named:
        by_url, by_body = [(await router.directory.find(name))[0] for name in (pinned, named)]
        if by_url.name != by_body.name:
            raise ApiError(400, "'model' names another server than the URL does.", param="model")
    if not (name := pinned or named or default):
        message = f"'model' is required. Give '{BEST}', or one from /v1/models."
        raise ApiError(400, message, param="model", code="missing_required_parameter")
    return name


def _model(name: str, server: Listing) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": server.created,
        "owned_by": server.hotkey or "unknown",
        "model": server.model or None,
        "hotkey": server.hotkey,
        "uid": server.uid,
        "incentive": server.incentive,
    }


def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, HTTPException):
        served = "/v1/models, /v1/completions and /v1/chat/completions"
        message = f"{error.detail}: {request.method} {request.url.path[:200]}. This gateway serves {served}."
        return JSONResponse(ApiError(error.status_code, message).body(), error.status_code, error.headers)
    if isinstance(error, ClientDisconnect):
        return ApiError(400, "The body ended early.").response()
    return ApiError(500, f"{type(error).__name__}; the gateway's log has the cause.").response()


async def serve(router: Router, settings: GatewaySettings, listener: socket.socket) -> None:
    server = WebServer(application(router, settings))
    serving = asyncio.create_task(server.serve([listener]))
    try:
        servers = await router.directory.servers()
        best = f"best is {servers[0].name}" if servers else "no server is registered yet"
        logger.info(f"Gateway ready: {url(settings.ip, listener)}/v1 ({best})")
        if len(servers) > 1 and servers[0].incentive == 0:
            logger.warning("No validator has ranked the servers yet, so best is the first that registered")
        if not is_loopback(settings.ip):
            logger.warning("HTTP is not encrypted: the key and the text can be read on the way here.")
        await asyncio.shield(serving)
    finally:
        server.should_exit = True
        await asyncio.wait([serving], timeout=GRACE_SECONDS)
        # A request whose connection ends gives up its work.
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await serving
        logger.info("Gateway stopped")

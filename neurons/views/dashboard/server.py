"""Serving the pages over HTTP, from a thread of its own."""

import contextlib
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from pathlib import Path

from loguru import logger
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from neurons.config.web import DASHBOARD_PORT, DashboardSettings
from neurons.node.registries import stored_snapshot
from neurons.report.folder import is_running, read_report
from neurons.report.history import History
from neurons.report.report import Report
from neurons.views.dashboard import pages
from neurons.views.sheet import sheet
from protocol.endpoint import is_loopback
from protocol.errors import InputError
from protocol.network.metagraph import Snapshot
from utils.log import duration
from utils.ports import bind_free, listening_socket
from utils.web import WebServer, is_our_host, url

STOP_SECONDS = 2


@contextlib.contextmanager
def serve_dashboard(settings: DashboardSettings, find_folder: Callable[[], Path]) -> Iterator[None]:
    """Serve the validator's folder that `find_folder` gives; it raises InputError while there is none."""
    with bind_free(listening_socket, settings.ip, settings.port, DASHBOARD_PORT, "dashboard") as listener:
        app = _application(find_folder, settings.host_names)
        server = WebServer(app)
        thread = threading.Thread(target=server.run, args=([listener],), name="dashboard", daemon=True)
        thread.start()
        logger.info(f"Dashboard ready: {url(settings.ip, listener)}/")
        if not is_loopback(settings.ip):
            logger.warning("The dashboard has no password, and a failure's detail may quote your text.")
        try:
            yield
        finally:
            server.should_exit = True
            thread.join(STOP_SECONDS)


def _page(request: Request, report: Report, history: History, network: Snapshot | None) -> Response:
    hotkey = request.path_params.get("hotkey")
    peer = report.peer(hotkey) if hotkey else None
    if hotkey and not peer:
        notice = "The validator's latest report lists no peer with this hotkey."
        return HTMLResponse(pages.notice_page(notice), 404)
    # An open page asks again and again, and says what it shows.
    asked, stamp = request.query_params, pages.consensus_stamp(network)
    if asked.get("shown") == str(report.time) and asked.get("consensus", stamp) == stamp:
        return Response(status_code=204)
    if peer:
        return HTMLResponse(pages.peer_page(report, history, network, peer))
    return HTMLResponse(pages.ranking_page(report, history, network))


def _application(find_folder: Callable[[], Path], names: Collection[str]) -> Starlette:
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        if not is_our_host(request.headers.get("host", ""), names):
            return PlainTextResponse("Use localhost or an IP address, or set --dashboard.host_names.\n", 403)
        response = await answer(request)
        response.headers["Content-Security-Policy"] = f"{pages.policy()}; frame-ancestors 'none'"
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Cache-Control"] = "no-store"
        return response

    def page(request: Request) -> Response:
        try:
            folder = find_folder()
            report = read_report(folder)
        except (FileNotFoundError, InputError) as error:
            notice = (
                str(error) if isinstance(error, InputError) else "Waiting for the validator's first step."
            )
            return HTMLResponse(pages.notice_page(notice), 404 if request.path_params else 200)
        network = stored_snapshot(report.network)
        response = _page(request, report, History(folder), network)
        # By this machine's clock, as the report's time is: the browser's may be wrong.
        response.headers["X-Last-Step"] = duration(max(0, time.time() - report.time))
        response.headers["X-Validator"] = "live" if is_running(report.validator, network) else "offline"
        return response

    def download(request: Request) -> Response:
        try:
            report = read_report(find_folder())
        except (FileNotFoundError, InputError):
            return PlainTextResponse("There is no report yet.\n", 503)
        if request.url.path.endswith(".csv"):
            return Response(sheet(report), media_type="text/csv")
        return JSONResponse(report.as_json())

    routes = {"/": page, "/peer/{hotkey}": page, "/report.json": download, "/table.csv": download}
    return Starlette(
        routes=[Route(path, handler) for path, handler in routes.items()],
        middleware=[Middleware(BaseHTTPMiddleware, dispatch=guard)],
    )

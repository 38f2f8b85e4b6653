"""The HTTP server. GPU machines are shared, so it answers only this machine, and only whoever has its token."""

import json
import logging
import secrets
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from grpo_guard._core.errors import InputError
from grpo_guard._core.text import one_line
from grpo_guard.report.html import content_policy, viewer_page
from grpo_guard.report.page_charts import Json
from grpo_guard.web.api import Api, Params
from grpo_guard.web.library import Library

logger = logging.getLogger("grpo_guard")

LOOPBACK = "127.0.0.1"
# It is tried first, so that a tunnel can be set up before the viewer is started.
USUAL_PORT = 7861
MAX_BODY_BYTES = 20_000

# Any port will do, as a tunnel's may be another.
_OWN_HOSTS = (LOOPBACK, "localhost", "[::1]")
_NO_TOKEN = "This address lacks the viewer's token. Open the whole URL that grpo-guard view printed."
_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class Keys:
    """What lets a request in. There is no cookie, as a browser would send one to every other port of the machine."""

    def __init__(self) -> None:
        self.token = secrets.token_urlsafe(24)
        self._ticket: str | None = None

    def new_ticket(self) -> str:
        """One to exchange for the token, once. It is for a browser's command line, which all users can see."""
        self._ticket = secrets.token_urlsafe(24)
        return self._ticket

    def take_ticket(self, given: str) -> bool:
        is_right = self._ticket is not None and _is_same(given, self._ticket)
        if is_right:
            self._ticket = None
        return is_right


class _Gate:
    """Turns away a request that is for another host, comes from another site, or lacks the token."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = _foreign_request(Headers(scope=scope)) or self._without_token(Request(scope))
        await (refusal or self._app)(scope, receive, send)

    def _without_token(self, request: Request) -> Response | None:
        if _is_same(request.headers.get("x-token") or request.query_params.get("token", ""), self._keys.token):
            return None
        if self._keys.take_ticket(request.query_params.get("ticket", "")):
            return RedirectResponse(f"/?token={self._keys.token}", headers=_HEADERS)
        if request.scope["path"].startswith("/api/"):
            return _json({"error": f"The viewer has been started again. {_NO_TOKEN}"}, 403)
        return PlainTextResponse(_NO_TOKEN, 403, _HEADERS)


def web_app(library: Library, api: Api, keys: Keys) -> Starlette:
    """The page, the questions of `api`, and labels. There are no other paths, and no file is served."""

    def page(request: Request) -> Response:
        runs = library.runs() if library.is_one_run else []
        policy = {"Content-Security-Policy": f"{content_policy(may_connect=True)}; frame-ancestors 'none'"}
        return HTMLResponse(viewer_page(runs[0].id if len(runs) == 1 else None), headers=_HEADERS | policy)

    def answer(method: Callable[[Params], Json], params: Params) -> Response:
        try:
            with library.traffic.request():
                return _json(method(params))
        except (InputError, OSError) as error:
            # The question was sound as HTTP goes, and a browser would log any other status as a fault of the page.
            return _json({"error": one_line(str(error), 2_000)})
        except Exception as error:
            logger.exception("The viewer failed to answer.")
            return _json({"error": one_line(f"The viewer failed: {type(error).__name__}: {error}")}, 500)

    def question(request: Request) -> Response:
        method = api.questions.get(request.path_params["name"])
        if method is None:
            return _json({"error": "There is no such question."}, 404)
        return answer(method, {**request.query_params, "pick": request.query_params.getlist("pick")})

    async def label(request: Request) -> Response:
        body = b""
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                return _json({"error": "The note is too long."}, 413)
        try:
            params = json.loads(body)
        except (ValueError, RecursionError):
            return _json({"error": "A label must come as JSON."}, 400)
        return await run_in_threadpool(answer, api.label, params)

    routes = [Route("/", page), Route("/api/label", label, methods=["POST"]), Route("/api/{name}", question)]
    middleware = [Middleware(_Gate, keys), Middleware(GZipMiddleware, minimum_size=20_000, compresslevel=1)]
    return Starlette(routes=routes, middleware=middleware)


def listen(port: int | None) -> socket.socket:
    """A socket on the loopback address. Without a `port` it takes the usual one, or if that is in use, any."""
    try:
        return socket.create_server((LOOPBACK, USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return listen(0)
        raise InputError(
            f"Cannot listen on port {port}: {error.strerror}. Choose another, or leave --port out."
        ) from None


def serve(app: ASGIApp, listener: socket.socket) -> None:
    """Answer requests until the process is told to end. Nothing is logged of them, as they hold the token."""
    options: dict[str, Any] = {"lifespan": "off", "ws": "none", "proxy_headers": False, "server_header": False}
    config = uvicorn.Config(app, log_level="error", access_log=False, timeout_graceful_shutdown=1, **options)
    uvicorn.Server(config).run([listener])


def _foreign_request(headers: Headers) -> Response | None:
    """A site that has its own name resolve to this machine shows in Host, and one that calls it, in Origin."""
    host = headers.get("host", "").lower()
    name, _, port = host.rpartition(":")
    if host not in _OWN_HOSTS and not (name in _OWN_HOSTS and port.isdecimal()):
        return PlainTextResponse("The viewer answers only as localhost. Use an SSH tunnel.", 403, _HEADERS)
    if headers.get("origin", f"http://{host}") != f"http://{host}":
        return PlainTextResponse("The viewer answers only its own page.", 403, _HEADERS)
    return None


def _is_same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


def _json(content: Json, status: int = 200) -> Response:
    return Response(json.dumps(content, separators=(",", ":"), allow_nan=False), status, _HEADERS, "application/json")

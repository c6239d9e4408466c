"""The HTTP routes, as a Starlette application."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.resources import files
from typing import TypeVar

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from lm.serving import bodies, limits, tokens
from lm.serving.access import Access
from lm.serving.errors import ApiError, as_api_error
from lm.serving.orders import Order
from lm.serving.service import Service
from lm.upgrades import Json

B = TypeVar("B", bound=bodies.ModelBody)
G = TypeVar("G", bound=bodies.GenerationBody)

# These hold nothing of the model's, so they need no key. The page asks for it.
PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def make_app(service: Service, access: Access) -> Starlette:
    queue = QueueLimit()

    async def models(request: Request) -> Response:
        return _json({"object": "list", "data": [service.description()]})

    async def model(request: Request) -> Response:
        service.check_name(request.path_params["name"])
        return _json(service.description())

    async def tokenizer_info(request: Request) -> Response:
        return _json(tokens.describe(service.tokenizer))

    async def tokenize(request: Request) -> Response:
        body = await _read(request, bodies.TokenizeBody, service)
        return _json(await run_in_threadpool(tokens.tokenize, service.tokenizer, body))

    async def detokenize(request: Request) -> Response:
        body = await _read(request, bodies.DetokenizeBody, service)
        return _json(await run_in_threadpool(tokens.detokenize, service.tokenizer, body))

    complete = GenerationEndpoint(service, queue, bodies.CompletionBody, service.complete)
    chat = GenerationEndpoint(service, queue, bodies.ChatBody, service.chat)
    routes = [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/v1/completions", complete, methods=["POST"]),
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/tokenizer_info", tokenizer_info),
        Route("/tokenize", tokenize, methods=["POST"]),
        Route("/detokenize", detokenize, methods=["POST"]),
        *(Route(path, partial(_page_file, *file)) for path, file in PAGE_FILES.items()),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(Guard, access)],
        exception_handlers={HTTPException: _no_route},
    )


class Guard:
    """Checks each request's sender, and turns whatever goes wrong into an error's JSON."""

    def __init__(self, app: ASGIApp, access: Access):
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            headers = Request(scope).headers
            self._access.check_site(headers)
            if scope["path"] not in PAGE_FILES:
                self._access.check_key(headers)
            await self._app(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            await _refusal(as_api_error(error))(scope, receive, send)


class QueueLimit:
    """Counts the choices that are running or waiting. Only the event loop uses it."""

    def __init__(self) -> None:
        self._count = 0

    @contextmanager
    def holding(self, choices: int) -> Iterator[None]:
        if self._count + choices > limits.QUEUED_CHOICES:
            raise ApiError(
                f"The server's queue holds {limits.QUEUED_CHOICES} choices, and has no room for "
                "this request. Try again soon.",
                status=429,
                code="queue_full",
            )
        self._count += choices
        try:
            yield
        finally:
            self._count -= choices


class GenerationEndpoint:
    """Runs the model for as long as its client stays."""

    def __init__(
        self, service: Service, queue: QueueLimit, kind: type[G], order: Callable[[G], Order]
    ):
        self._read = partial(_read, kind=kind, service=service)
        self._queue = queue
        self._order = order

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await self._read(Request(scope, receive))
        with self._queue.holding(body.choice_count):
            order = await run_in_threadpool(self._order, body)
            with order.running():
                if body.stream:
                    events = _events(order.chunks(body.stream_options.include_usage))
                    stream = StreamingResponse(events, 200, HEADERS, "text/event-stream")
                    await _until_client_leaves(stream.stream_response(send), receive)
                else:
                    await _until_client_leaves(_send_whole(order, scope, receive, send), receive)


async def _send_whole(order: Order, scope: Scope, receive: Receive, send: Send) -> None:
    await _json(await order.whole())(scope, receive, send)


async def _events(chunks: AsyncIterator[Json]) -> AsyncIterator[str]:
    """Once a stream has its status, an error can only be one of its events."""
    try:
        async for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
    except Exception as error:
        yield f"data: {json.dumps(as_api_error(error).body())}\n\n"
    yield "data: [DONE]\n\n"


async def _until_client_leaves(work: Awaitable[None], receive: Receive) -> None:
    async def leaving() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.create_task(leaving())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        watching.cancel()


async def _read(request: Request, kind: type[B], service: Service) -> B:
    too_large = ApiError(f"A body may have {limits.BODY_BYTES:,} bytes.", status=413)
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for part in request.stream():
                data += part
                if len(data) > limits.BODY_BYTES:
                    raise too_large
    except TimeoutError:
        message = f"The body did not arrive in {limits.BODY_SECONDS} seconds."
        raise ApiError(message, status=408) from None
    body = await run_in_threadpool(bodies.parse, kind, bytes(data))
    service.check_name(body.model)
    return body


async def _page_file(name: str, media_type: str, request: Request) -> Response:
    return Response((files("lm.serving") / "page" / name).read_bytes(), 200, HEADERS, media_type)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = (
        f"This server does not take {request.method} {request.scope['path']:.100}. It takes GET "
        "/v1/models, POST /v1/completions and POST /v1/chat/completions."
    )
    return _refusal(ApiError(message, status=error.status_code))


def _refusal(error: ApiError) -> Response:
    response = _json(error.body(), error.status)
    if error.status == 429:
        response.headers["Retry-After"] = "1"
    return response


def _json(content: Json, status: int = 200) -> Response:
    return Response(json.dumps(content), status, HEADERS, "application/json")

"""The HTTP side, on a thread of its own: keys, limits on a body, and writing answers."""

import asyncio
import json
import math
import resource
import socket
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import count
from threading import Thread
from typing import Any, cast

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from rollout.engine.checker import RequestChecker
from rollout.engine.options import Options
from rollout.errors import BadInput, OptionError
from rollout.schema import is_nested_deeper
from rollout.server.anthropic import Messages
from rollout.server.call import Fields, Json, Protocol, Refusal
from rollout.server.chat_completions import ChatCompletions
from rollout.server.dispatcher import Dispatcher, Progress
from rollout.server.episode import Limits, Record, ServedEpisode
from rollout.server.exchange import Prompter
from rollout.server.responses import Responses

MOST_BYTES, MOST_OBJECTS, DEEPEST = 64 * 2**20, 50_000, 64  # of a request's body
# A call that waits gets a space this often, so that its client sits out a pause of any length.
KEEP_ALIVE_SECONDS = 15.0
_PROTOCOLS: dict[str, type[Protocol]] = {
    "chat/completions": ChatCompletions,
    "responses": Responses,
    "messages": Messages,
}
_OPEN_FILES = 2**16  # an episode takes several, and many systems allow 1,024 unless asked


class Endpoint:
    """Answers the calls of its episodes, as long as a thread takes its ``dispatcher``'s steps."""

    def __init__(
        self,
        checker: RequestChecker,
        options: Options,
        host: str = "127.0.0.1",
        port: int = 0,
        episode_tokens: float = math.inf,
    ) -> None:
        self.prompter, self.dispatcher = Prompter(checker, options), Dispatcher()
        per_call = cast(int, options.max_new_tokens)
        self._limits = Limits(per_call, options.max_turns or math.inf, episode_tokens)
        self._episodes: dict[str, ServedEpisode] = {}  # by key
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family, backlog=4096)
        except OSError as error:
            raise OptionError("port", f"{port} cannot be opened on {host!r}: {error}") from error
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"
        routes = [Route("/v1/models", self._models), Route("/v1/models/{name:path}", self._models)]
        for path, protocol in _PROTOCOLS.items():
            routes.append(Route(f"/v1/{path}", partial(self._answer, protocol), methods=["POST"]))
        # Anthropic's client adds /v1 to its base URL, which may be OpenAI's.
        routes.append(Route("/v1/v1/messages", partial(self._answer, Messages), methods=["POST"]))
        handlers: Any = {404: _refuse, 405: _refuse, BadInput: _refuse}
        app = Starlette(routes=routes, exception_handlers=handlers)
        # An idle connection must outlast a client's own limit, or the two would race to close it.
        settings: Any = {"timeout_keep_alive": 120, "timeout_graceful_shutdown": 1, "backlog": 4096}
        config = uvicorn.Config(app, log_config=None, lifespan="off", ws="none", **settings)
        self._server = uvicorn.Server(config)
        self._thread = Thread(target=self._server.run, args=([self._socket],), daemon=True)
        self._thread.start()

    def open(
        self, seed: int | None, template_kwargs: Json, key: str | None = None
    ) -> ServedEpisode:
        shared = self.url, self.prompter, self.dispatcher, self._limits
        episode = ServedEpisode(*shared, seed, template_kwargs)
        episode.api_key = key or episode.api_key
        self._episodes[episode.api_key] = episode
        return episode

    def is_open(self, episode: ServedEpisode) -> bool:
        return self._episodes.get(episode.api_key) is episode

    def end(self, episode: ServedEpisode) -> Record:
        return self._episodes.pop(episode.api_key).end()

    def refuse_all(self, refusal: Refusal) -> None:
        """From now on. The episodes keep what they have."""
        for episode in list(self._episodes.values()):
            episode.refuse(refusal)

    def close(self) -> None:
        self.refuse_all(Refusal(503, "server_closed", "The server has closed."))
        self._server.should_exit = True
        self._thread.join()
        self._socket.close()

    def _episode_of(self, request: Request) -> ServedEpisode:
        bearer = request.headers.get("authorization", "").partition(" ")[2].strip()
        for key in (bearer, request.headers.get("x-api-key", "")):
            if episode := self._episodes.get(key):
                return episode
        raise Refusal(401, "invalid_api_key", "The API key is not that of an open episode.")

    async def _models(self, request: Request) -> Response:
        self._episode_of(request)
        # The fields of both APIs.
        model: Json = {"id": "policy", "object": "model", "created": 0, "owned_by": "rollout"}
        model |= {"type": "model", "display_name": "policy", "created_at": "1970-01-01T00:00:00Z"}
        listed = {"object": "list", "data": [model], "has_more": False}
        return JSONResponse(model if request.path_params else listed)

    async def _answer(self, kind: type[Protocol], request: Request) -> Any:
        request.state.protocol = kind
        episode = self._episode_of(request)
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        return _Reply(episode, kind(Fields(await _body_of(request))), is_retry)


class _Reply:
    """An ASGI response. Its status waits until there is something to write."""

    def __init__(self, episode: ServedEpisode, protocol: Protocol, is_retry: bool) -> None:
        self._episode, self._protocol, self._has_started = episode, protocol, False
        self._news: asyncio.Queue[Progress | Refusal | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def report(news: Progress | Refusal) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._news.put_nowait, news)

        self._exchange, self._job = episode.begin(protocol.call, report, protocol.streams, is_retry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        protocol = self._protocol
        left = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        left.add_done_callback(lambda _: self._news.put_nowait(None))
        try:
            await self._run(send, left)
        except Refusal as refusal:
            if not self._has_started:
                raise
            error = protocol.error(refusal)
            await self._end(send, [error], error)
        finally:
            self._episode.close(self._job)
            left.cancel()

    async def _run(self, send: Send, left: asyncio.Future[Any]) -> None:
        protocol, exchange = self._protocol, self._exchange
        events = protocol.start(len(exchange.prompt.ids))
        while not left.done():
            try:
                news = await asyncio.wait_for(self._news.get(), KEEP_ALIVE_SECONDS)
            except TimeoutError:
                await self._write(send, ": waiting\n\n" if protocol.streams else " ")
                continue
            if isinstance(news, Refusal):
                raise copy(news)  # other calls get it too
            if news is None or left.done() or not (news.is_last or self._news.empty()):
                continue
            read = exchange.last_pieces if news.is_last else exchange.pieces_so_far
            events += [event for piece in read(news.rows) for event in protocol.add(piece)]
            if news.is_last:
                last_events, response = protocol.finish(exchange.answers)
                # Before the client can have it, as its episode may end right afterwards.
                self._episode.receive(self._job, exchange.answers)
                return await self._end(send, events + last_events, response)
            if events:
                await self._write(send, "".join(map(protocol.frame, events)))
                events = []

    async def _end(self, send: Send, events: list[Json], whole: Json) -> None:
        protocol = self._protocol
        text = "".join(map(protocol.frame, events)) if protocol.streams else json.dumps(whole)
        await self._write(send, text, is_last=True)

    async def _write(self, send: Send, text: str, is_last: bool = False) -> None:
        if not self._has_started:
            kind = b"text/event-stream" if self._protocol.streams else b"application/json"
            headers, self._has_started = [(b"content-type", kind)], True
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})


async def _body_of(request: Request) -> Any:
    too_large = Refusal(413, "request_too_large", f"The body is above {MOST_BYTES:,} bytes.")
    too_deep = Refusal(400, "invalid_request", f"The body is nested over {DEEPEST} levels deep.")
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    body, objects = bytearray(), count(1)

    def counted(value: Json) -> Json:
        if next(objects) > MOST_OBJECTS:
            raise Refusal(413, "request_too_large", f"The body has over {MOST_OBJECTS:,} objects.")
        return value

    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MOST_BYTES:
                raise too_large
        value = json.loads(body, object_hook=counted)
    except RecursionError:
        raise too_deep from None
    except Refusal:
        raise
    except (ValueError, ClientDisconnect) as error:
        raise Refusal(400, "invalid_request", f"The body is no JSON: {error}") from None
    if is_nested_deeper(value, DEEPEST):
        raise too_deep
    return value


async def _refuse(request: Request, error: Exception) -> Response:
    """In the words of the request's API. No error here goes away by trying again."""
    if isinstance(error, HTTPException):
        paths = ", ".join(f"POST /v1/{path}" for path in _PROTOCOLS)
        message = f"There is no such endpoint. These are {paths} and GET /v1/models."
        error = Refusal(404, "not_found", message)
    elif not isinstance(error, Refusal):
        error = Refusal(400, "invalid_request", str(error), getattr(error, "option", None))
    by_header = Messages if "anthropic-version" in request.headers else ChatCompletions
    text = json.dumps(getattr(request.state, "protocol", by_header).error(error))
    return Response(text, error.status, {"x-should-retry": "false"}, "application/json")

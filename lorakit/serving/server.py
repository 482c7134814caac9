"""HTTP in one thread, and the models in the caller's: requests wait in a queue, and answers wake them."""

import asyncio
import base64
import hashlib
import json
import logging
import re
import secrets
import socket
import threading
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from importlib.resources import files
from queue import Empty, SimpleQueue
from typing import Annotated, Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from lorakit.errors import did_you_mean
from lorakit.inference.engine import Engine
from lorakit.serving.address import is_loopback
from lorakit.serving.choice import Choice
from lorakit.serving.models import ServedModel
from lorakit.serving.protocol import ApiError, ChatBody, Completion, CompletionBody, Json

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 2**20
MAX_OPEN = 512
"""Answers that are being asked for, written or sent."""
_SECONDS_FOR_A_BODY = 30


class Job:
    """A request's answers, from its first byte until the client has them or has left."""

    def __init__(self) -> None:
        self.choices: list[Choice] = []
        self.engine: Engine | None = None
        self._error: ApiError | None = None
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()

    def start(self, engine: Engine) -> None:
        """In the engine's thread."""
        self.engine = engine
        with self._failing_alone():
            for choice in self.choices:
                choice.request.on_tokens = partial(self._advance, choice)
                engine.add(choice.request)

    def end(self, error: ApiError | None = None) -> None:
        """From any thread. It frees its places, and whoever still waits gets the error."""
        self._error = error or ApiError(400, "The client has left.")
        for choice in self.choices:
            choice.request.cancel()
        self._wake()

    async def progress(self) -> AsyncIterator[None]:
        """Yields at once, then whenever an answer may have grown, and last when all have ended."""
        while not all(choice.is_finished for choice in self.choices):
            if self._error:
                raise self._error
            yield
            await self._changed.wait()
            self._changed.clear()
        yield

    def _advance(self, choice: Choice, _: object) -> None:
        with self._failing_alone():
            choice.advance()
        self._wake()

    @contextmanager
    def _failing_alone(self) -> Iterator[None]:
        """An error that reached the engine would end every other client's answer too."""
        try:
            yield
        except Exception as error:
            self.end(_unexpected(error))

    def _wake(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._changed.set)


class Server:
    def __init__(self, models: dict[str, ServedModel], listener: socket.socket, api_key: str | None) -> None:
        self.models, self.requests = models, 0
        self._listener, self._key, self._started = listener, api_key, int(time.time())
        self._is_local = is_loopback(listener.getsockname()[0])
        self._jobs: set[Job] = set()
        self._inbox = SimpleQueue[tuple[Engine, Job]]()
        self._preparing = ThreadPoolExecutor(2)  # Few, as tokenizing a long prompt takes much memory.
        config = uvicorn.Config(
            self._app(),
            log_config=None,
            log_level="critical",  # Its log would quote exceptions, and so what users wrote.
            access_log=False,
            ws="none",
            lifespan="off",
            timeout_graceful_shutdown=2,
        )
        self._http = uvicorn.Server(config)

    def run(self) -> None:
        """Until `stop` or Ctrl-C. The models take their steps in turn."""
        thread = threading.Thread(target=self._http.run, args=([self._listener],), daemon=True)
        engines = [model.engine for model in self.models.values()]
        thread.start()
        try:
            while thread.is_alive() and not self._http.should_exit:
                with suppress(Empty):
                    while True:
                        is_idle = not any(engine.is_busy for engine in engines)
                        engine, job = self._inbox.get(block=is_idle, timeout=0.2)
                        job.start(engine)
                for engine in engines:
                    self._step(engine)
        finally:
            self.stop()
            for job in self._jobs.copy():
                job.end(ApiError(503, "The server is stopping."))
            thread.join()
            self._preparing.shutdown(wait=False, cancel_futures=True)

    def stop(self) -> None:
        self._http.should_exit = True

    def _step(self, engine: Engine) -> None:
        try:
            for request in engine.step() if engine.is_busy else ():
                request.on_tokens = None  # Or it and its choice would hold on to each other.
        except Exception as error:
            failure = _unexpected(error)
            for job in self._jobs.copy():
                if job.engine is engine:
                    job.end(failure)

    def _app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, dependencies=[Depends(self._check_origin)])
        api = APIRouter(prefix="/v1", dependencies=[Depends(self._check_key)])
        page = files(__package__).joinpath("page.html").read_text("utf-8")
        page_headers = {"Content-Security-Policy": _policy(page), "X-Content-Type-Options": "nosniff"}

        @app.get("/")
        async def try_it() -> Response:
            return HTMLResponse(page, headers=page_headers)

        @api.get("/models")
        async def models() -> Json:
            return {"object": "list", "data": [await model(name) for name in self.models]}

        @api.get("/models/{name}")
        async def model(name: str) -> Json:
            about = {"id": name, "object": "model", "created": self._started, "owned_by": "lorakit"}
            return about | {"parent": self._model(name).base_id}

        @api.post("/chat/completions")
        async def chat(http: Request, job: Annotated[Job, Depends(self._job)]) -> Response:
            return await self._complete(ChatBody, http, job)

        @api.post("/completions")
        async def complete(http: Request, job: Annotated[Job, Depends(self._job)]) -> Response:
            return await self._complete(CompletionBody, http, job)

        app.include_router(api)
        for kind in (ApiError, HTTPException, Exception):
            app.add_exception_handler(kind, _error_response)
        return app

    async def _check_origin(self, http: Request) -> None:
        """A web page can send requests to this computer, and can point its own name at it."""
        host, origin = http.headers.get("host", ""), http.headers.get("origin")
        if self._is_local and not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
            raise ApiError(403, "This server answers only as localhost. Check the Host header.")
        if origin not in (None, f"http://{host}", f"https://{host}"):
            raise ApiError(403, "This server does not answer the pages of other sites.")

    async def _check_key(self, http: Request) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        is_right = scheme.lower() == "bearer" and secrets.compare_digest(
            key.encode(), (self._key or "").encode()
        )
        if self._key and not is_right:
            message = "The API key is wrong or missing. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")

    async def _job(self) -> AsyncIterator[Job]:
        """FastAPI resumes this once the response has ended, in whatever way."""
        self._jobs.add(job := Job())
        try:
            self._check_room()
            yield job
        finally:
            self._jobs.remove(job)
            job.end()

    def _check_room(self) -> None:
        if sum(len(job.choices) or 1 for job in self._jobs) > MAX_OPEN:
            raise ApiError(429, "Too many requests are open. Try again shortly.", code="rate_limit_exceeded")

    def _model(self, name: str) -> ServedModel:
        if name not in self.models:
            near = did_you_mean(name := name[:100], self.models) or f" There are: {', '.join(self.models)}."
            raise ApiError(404, f"There is no model {name!r}.{near}", "model", "model_not_found")
        return self.models[name]

    async def _complete(self, kind: type[ChatBody | CompletionBody], http: Request, job: Job) -> Response:
        aside = asyncio.get_running_loop().run_in_executor
        body: Any = await aside(self._preparing, kind.read, await _read(http))
        model = self._model(body.model)
        job.choices = await aside(self._preparing, model.choices, body)
        self._check_room()
        self._inbox.put((model.engine, job))
        self.requests += 1
        completion = Completion(body, job.choices)
        if body.stream:
            events = _events(job, completion, bool(body.stream_options.include_usage))
            return StreamingResponse(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")
        leaving = asyncio.ensure_future(http.receive())  # After the body, a client can only disconnect.
        leaving.add_done_callback(lambda _: job.end())
        try:
            async for _ in job.progress():
                pass
        finally:
            leaving.cancel()
        return JSONResponse(await asyncio.to_thread(completion.whole))


async def _read(http: Request) -> bytes:
    """Counted as it arrives, as a chunked body does not say its length."""
    data = bytearray()
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            async for chunk in http.stream():
                if len(data) + len(chunk) > MAX_BODY_BYTES:
                    raise ApiError(413, f"A request may have at most {MAX_BODY_BYTES:,} bytes.")
                data += chunk
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, "The request did not arrive whole.") from None
    return bytes(data)


async def _events(job: Job, completion: Completion, include_usage: bool) -> AsyncIterator[str]:
    def event(chunk: Json) -> str:
        return f"data: {json.dumps(chunk)}\n\n"

    try:
        async for _ in job.progress():
            for chunk in completion.chunks():
                yield event(chunk)
        if include_usage:
            yield event(completion.usage_chunk())
    except ApiError as error:  # The status has been sent already.
        yield event(error.body)
    yield "data: [DONE]\n\n"


async def _error_response(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}. The API is under /v1.")
    known = error if isinstance(error, ApiError) else _unexpected(error)
    return JSONResponse(known.body, known.status)


def _unexpected(error: Exception) -> ApiError:
    """Only its kind is told, as its message may quote a prompt."""
    message = f"Answering failed with {type(error).__name__}."
    logger.error(f"{message} --debug shows more.", exc_info=logger.isEnabledFor(logging.DEBUG) and error)
    return ApiError(500, message)


def _policy(page: str) -> str:
    """The page may run its own script and style, and talk to this server. Nothing else."""
    rules = ["default-src 'none'", "connect-src 'self'", "form-action 'none'", "frame-ancestors 'none'"]
    for tag, source in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return "; ".join([*rules, "base-uri 'none'"])

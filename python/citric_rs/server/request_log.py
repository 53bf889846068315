"""A line for each request. It has no header, query or body, so none of a user's text."""

import logging
import select
import sys
import time
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)

_OUTCOME = "citric.outcome"
_MOST_CHARACTERS = 100


class RequestLog:
    """Middleware that logs each request when it ends."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status = time.monotonic(), 500

        async def send_and_watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_watch)
        finally:
            route = f"{scope['method']} {quote(scope['path'])}"[:_MOST_CHARACTERS]
            seconds = time.monotonic() - began
            logger.info("%s %s, %.2f s", route, scope.get(_OUTCOME, status), seconds)


def note(scope: Scope, status: int, prompt_tokens: int, generated_tokens: int) -> None:
    """Says how a request ended. A stream's header says 200 whatever happens later."""
    scope[_OUTCOME] = f"{status}, {prompt_tokens} tokens in, {generated_tokens} out"


def show_on_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("[citric] %(asctime)s %(message)s", "%F %T"))
    handler.addFilter(lambda _: _has_room())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


def _has_room() -> bool:
    """A write to a full pipe, which its parent never reads, would stop the whole server."""
    try:
        return bool(select.select([], [sys.stderr], [], 0)[1])
    except (OSError, ValueError):  # It is not something that can be asked.
        return True

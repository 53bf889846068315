"""One request with a body, from its first byte to its last, however it ends."""

import asyncio
from contextlib import closing, nullcontext, suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from citric_rs.server import request_log
from citric_rs.server.answer import Answer, write
from citric_rs.server.errors import Refusal
from citric_rs.server.service import Service

MOST_BODIES_IN_FLIGHT = 64
"""Of the largest size allowed, or as many bytes of smaller ones."""

_LARGE_BODY_BYTES = 1 << 18
_LAST_EVENT_SECONDS = 1.0
_CLIENT_LEFT = 499


class Exchange(Response):
    """It watches for the client's leaving all along, which Starlette does only for streams."""

    def __init__(self, service: Service, answer: Answer) -> None:
        super().__init__()
        self._service, self._answer = service, answer
        self._raw_body = bytearray()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        patience, has_begun = self._service.settings.stall_seconds, False

        async def send_in_time(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            async with asyncio.timeout(patience):
                await send(message)

        status, refusal, is_unread = _CLIENT_LEFT, None, False
        try:
            await self._read_body(Request(scope, receive))
            if await self._answer_unless_left(receive, send_in_time):
                status = 200
        except ClientDisconnect:
            pass
        except TimeoutError:
            is_unread = True
        except asyncio.CancelledError:  # Only a server that is stopping cancels a request.
            refusal = Refusal(
                503, "the server stopped before the reply was complete; send it again"
            )
            patience = _LAST_EVENT_SECONDS
        except Exception as error:  # Each becomes an answer; `Refusal.of` logs the unforeseen.
            refusal = Refusal.of(error)
        self._drop_body()
        if is_unread:
            # The connection is about to be dropped, by a deadline that counts from the last byte
            # that left. To return first would log an error.
            with suppress(TimeoutError, asyncio.CancelledError):
                await asyncio.wait_for(receive(), 5 * patience)
        status, answer = refusal.status if refusal else status, self._answer
        self._service.metrics.requests.labels(status).inc()
        request_log.note(scope, status, answer.prompt_tokens, answer.generated_tokens)

        with suppress(TimeoutError, asyncio.CancelledError):
            if refusal and answer.is_streaming:
                await write(send_in_time, answer.failure(refusal), is_last=True)
            elif refusal and not has_begun:
                await refusal.response(scope["path"])(scope, receive, send_in_time)

    async def _read_body(self, request: Request) -> None:
        service, settings = self._service, self._service.settings
        most = settings.max_body_bytes
        too_large = f"the body is over {most} bytes; shorten it, or raise --max-body"
        if int(request.headers.get("content-length", 0)) > most:
            raise Refusal(413, too_large)
        try:
            async with asyncio.timeout(settings.stall_seconds):
                async for piece in request.stream():
                    self._raw_body += piece
                    service.body_bytes += len(piece)
                    if len(self._raw_body) > most:
                        raise Refusal(413, too_large)
                    if self._is_large() and service.body_bytes > MOST_BODIES_IN_FLIGHT * most:
                        raise Refusal.busy("too many large requests are arriving at once")
        except TimeoutError:
            raise Refusal(
                408, f"the body took over {settings.stall_seconds:g} seconds to arrive"
            ) from None

    def _is_large(self) -> bool:
        return len(self._raw_body) > _LARGE_BODY_BYTES

    def _drop_body(self) -> None:
        self._service.body_bytes -= len(self._raw_body)
        self._raw_body = bytearray()

    async def _answer_unless_left(self, receive: Receive, send: Send) -> bool:
        """Returns whether the client stayed to the end."""
        work = asyncio.create_task(self._work(send))
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((work, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            leaving.cancel()
            await asyncio.wait((work, leaving))
        if not work.cancelled():
            work.result()
        return not work.cancelled()

    async def _work(self, send: Send) -> None:
        with closing(self._answer) as answer:
            async with self._service.large_body_turn if self._is_large() else nullcontext():
                await answer.submit(self._raw_body)
            self._drop_body()
            await answer.respond(send)

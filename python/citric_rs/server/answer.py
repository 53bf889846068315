"""What a route does with a request's body, and how it sends the result."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from starlette.types import Send

from citric_rs.server.encoding import Json, encode, event, in_pieces
from citric_rs.server.errors import Refusal
from citric_rs.server.service import Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Answer(ABC):
    """Call `submit`, then `respond`, and `close` in any case."""

    def __init__(self, service: Service) -> None:
        self._service, self._arrival = service, time.monotonic()
        self._reserved = 0
        """Places in the service's queue."""
        self.prompt_tokens = self.generated_tokens = 0
        self.is_streaming = False

    @abstractmethod
    async def submit(self, raw_body: bytearray) -> None:
        """Checks the request and starts its work. What can take a while runs off the event loop."""

    @abstractmethod
    async def respond(self, send: Send) -> None: ...

    def close(self) -> None:
        self._service.replies -= self._reserved

    def failure(self, refusal: Refusal) -> list[bytes]:
        """The last event of a stream that cannot go on."""
        return event(refusal.for_openai())

    async def _start_stream(self, send: Send) -> None:
        self.is_streaming = True
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})


async def send_json(send: Send, make: Callable[[], Json]) -> None:
    """Sends a whole response, which is made and encoded off the event loop."""

    def parts_of_body() -> tuple[list[bytes], int]:
        parts = encode(make())
        return parts, sum(map(len, parts))

    parts, length = await asyncio.to_thread(parts_of_body)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % length)]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await write(send, parts, is_last=True)


async def write(send: Send, parts: Iterable[bytes], *, is_last: bool = False) -> None:
    """Sends more of a response's body."""
    pending = None
    for piece in in_pieces(parts):
        if pending is not None:
            await send({"type": "http.response.body", "body": pending, "more_body": True})
            # A send to a fast reader never waits, and other requests need their turn.
            await asyncio.sleep(0)
        pending = piece
    if pending is not None:
        await send({"type": "http.response.body", "body": pending, "more_body": not is_last})

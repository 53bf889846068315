"""One reply to a chat as a run of parts, which is how Responses and Messages both give it."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal

from starlette.types import Send

from citric_rs import Chunk, ToolCall
from citric_rs.outputs import FinishReason
from citric_rs.server.answer import send_json, write
from citric_rs.server.encoding import Json, named_event
from citric_rs.server.generation import Generation
from citric_rs.server.service import Service

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Part:
    """A stretch of thinking or of the answer, or one call, whose text is its arguments."""

    index: int
    kind: Kind
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Turn(Generation):
    """A subclass words the events of a stream, and the whole response."""

    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self._parts: list[Part] = []
        self._finish_reason: FinishReason | None = None
        self._reasoning_tokens = 0
        self._stream = False
        self._shows_reasoning = True

    async def respond(self, send: Send) -> None:
        if self._stream:
            await self._start_stream(send)
            await write(send, self._encoded(self._opening()))
        async with aclosing(self._merged()) as batches:
            async for batch in batches:
                events = [it for _, chunk in batch for it in self._take(chunk)]
                if self._stream:
                    await write(send, self._encoded(events))
        if self._stream:
            await write(send, self._encoded(self._closing()), is_last=True)
        else:
            await send_json(send, self._whole)

    def _take(self, chunk: Chunk) -> Iterator[Json]:
        """Adds a chunk to the parts, and gives the events that say so."""
        self._count(0, chunk)
        if chunk.reasoning:
            self._reasoning_tokens += len(chunk.token_ids)
            if self._shows_reasoning:
                yield from self._extend("reasoning", chunk.reasoning)
        if chunk.text:
            yield from self._extend("text", chunk.text)
        for call in chunk.tool_calls:
            yield from self._extend("call", json.dumps(call.arguments, ensure_ascii=False), call)
        if chunk.finish_reason:
            self._finish_reason = chunk.finish_reason
            if self._parts:
                yield from self._part_end(self._parts[-1])

    def _extend(self, kind: Kind, piece: str, call: ToolCall | None = None) -> Iterator[Json]:
        parts = self._parts
        if call or not parts or parts[-1].kind != kind:
            if parts:
                yield from self._part_end(parts[-1])
            parts.append(Part(len(parts), kind, call))
            yield from self._part_start(parts[-1])
        parts[-1].pieces.append(piece)
        yield self._delta(parts[-1], piece)

    def _encoded(self, events: Iterable[Json]) -> list[bytes]:
        return [piece for it in events for piece in named_event(it)]

    @property
    def _cached_tokens(self) -> int:
        """Known once the reply has ended."""
        return self._ended[0].cached_tokens if self._ended else 0

    @abstractmethod
    def _opening(self) -> Iterator[Json]: ...

    @abstractmethod
    def _part_start(self, part: Part) -> Iterator[Json]: ...

    @abstractmethod
    def _delta(self, part: Part, piece: str) -> Json: ...

    @abstractmethod
    def _part_end(self, part: Part) -> Iterator[Json]: ...

    @abstractmethod
    def _closing(self) -> Iterator[Json]: ...

    @abstractmethod
    def _whole(self) -> Json: ...

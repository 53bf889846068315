"""The replies that one request asks for: queueing them, and writing the response."""

import asyncio
import dataclasses
import time
import uuid
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any

from starlette.types import Send

from citric_rs import Chunk, Stats
from citric_rs.params import Params
from citric_rs.server.bodies import ChatBody, TextBody
from citric_rs.server.choices import ChatChoice, Choice, TextChoice
from citric_rs.server.encoding import Json, encode, event, in_pieces
from citric_rs.server.errors import Refusal
from citric_rs.server.logprobs import Echo
from citric_rs.server.service import Service

MOST_LOGPROBS = 1 << 22
"""That the server holds for one request, alternatives included."""

# Chunks that are taken from the engine and not yet written. The event loop works on no more than
# these at a time, and a slow client's backlog stays in the engine, where it is compact.
_QUEUED_CHUNKS = 32
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Completions:
    """Call `submit`, then `respond`, and `close` in any case. It does not keep the body."""

    def __init__(self, service: Service, arrival: float) -> None:
        self._service, self._arrival = service, arrival
        self._choices: list[Choice] = []
        self._ended: dict[int, Stats] = {}
        self._reserved = self._held_logprobs = self._prompt_tokens = self._generated = 0
        self._matcher_weight = 0
        self.is_streaming = False

    async def submit(self, body: ChatBody | TextBody) -> None:
        """Templates, tokenizers and grammars can take a while, so they run off the event loop."""
        service = self._service
        self._n, self._stream, self._options = body.n, body.stream, body.stream_options
        self._envelope = _envelope(body, service.settings.model_name)
        self._reserved = service.reserve(body.reply_count())
        params = await asyncio.to_thread(body.params, service.sampling_defaults)
        self._logprobs_per_token = 0 if params.logprobs is None else 1 + params.logprobs
        for prompt in await asyncio.to_thread(body.prompts):
            for index in range(body.n):
                seed = None if params.seed is None else (params.seed + index) % 2**64
                own = dataclasses.replace(params, seed=seed)
                first = self._choices[-index] if index else None
                choice = await asyncio.to_thread(self._choice, body, prompt, own, first)
                self._choices.append(choice)
                if len(self._choices) == 1 and (constraint := choice.reply.constraint):
                    self._matcher_weight = service.reserve_matchers(
                        self._reserved, constraint.weight
                    )
            self._prompt_tokens += len(choice.reply.prompt_ids)

    async def respond(self, send: Send) -> None:
        await (self._send_stream if self._stream else self._send_whole)(send)

    def close(self) -> None:
        self._service.replies -= self._reserved
        self._service.matcher_weight -= self._matcher_weight
        for choice in self._choices:
            choice.cancel()
        self._choices.clear()

    def _choice(
        self, body: ChatBody | TextBody, prompt: Any, params: Params, first: Choice | None
    ) -> Choice:
        """`first` is the prompt's first choice, whose work the others share."""
        llm = self._service.llm
        reply = llm.submit(prompt, params, like=first.reply if first else None)
        if isinstance(body, ChatBody):
            return ChatChoice(llm, reply, uses_functions=body.functions is not None)
        echo = first.echo if first else None
        if body.echo and echo is None:
            self._hold_logprobs(len(reply.prompt_ids))
            echo = Echo(llm, reply.prompt_ids, prompt, body.logprobs)
        return TextChoice(llm, reply, prompt, echo)

    async def _finish_scoring(self) -> None:
        for choice in self._choices[:: self._n]:
            if choice.echo is not None:
                await choice.echo.finish_scoring()

    def _hold_logprobs(self, tokens: int) -> None:
        self._held_logprobs += tokens * self._logprobs_per_token
        if self._held_logprobs > MOST_LOGPROBS:
            raise Refusal(
                400,
                f"the response would hold over {MOST_LOGPROBS} log-probabilities, which is the "
                "limit; ask for fewer alternatives, split the request, or stream long replies",
                param="logprobs",
            )

    async def _send_whole(self, send: Send) -> None:
        await self._finish_scoring()
        async with aclosing(self._merged()) as batches:
            async for batch in batches:
                for index, chunk in batch:
                    self._count(index, chunk)
                    self._hold_logprobs(len(chunk.token_ids))
                    self._choices[index].keep(chunk)

        def parts_of_body() -> tuple[list[bytes], int]:
            wholes = [{"index": index, **it.whole()} for index, it in enumerate(self._choices)]
            parts = encode(self._envelope | {"choices": wholes, "usage": self._usage()})
            return parts, sum(map(len, parts))

        parts, length = await asyncio.to_thread(parts_of_body)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % length)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write(send, parts, is_last=True)

    async def _send_stream(self, send: Send) -> None:
        self.is_streaming = True
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await self._finish_scoring()
        for index, choice in enumerate(self._choices):
            await write(send, self._event(index, choice.opening()))
        async with aclosing(self._merged()) as batches:
            async for batch in batches:
                parts = []
                for index, chunk in batch:
                    self._count(index, chunk)
                    parts += self._event(index, self._choices[index].piece(chunk))
                await write(send, parts)
        last = self._envelope | {"choices": [], "usage": self._usage()}
        parts = event(last) if self._options.include_usage else []
        await write(send, [*parts, b"data: [DONE]\n\n"], is_last=True)

    def _event(self, index: int, piece: Json | None) -> list[bytes]:
        if piece is None:
            return []
        fields: Json = {"choices": [{"index": index, **piece}]}
        if self._options.continuous_usage_stats:
            fields["usage"] = self._token_counts()
        elif self._options.include_usage:
            fields["usage"] = None
        return event(self._envelope | fields)

    async def _merged(self) -> AsyncGenerator[list[tuple[int, Chunk]], None]:
        """The chunks of all choices with their indices, as many at a time as have come."""
        queue: asyncio.Queue[tuple[int, Chunk | Exception]] = asyncio.Queue(_QUEUED_CHUNKS)

        async def pump(index: int, choice: Choice) -> None:
            try:
                async with aclosing(choice.reply.astream()) as chunks:
                    async for chunk in chunks:
                        await queue.put((index, chunk))
            except Exception as error:  # It is raised again below.
                await queue.put((index, error))

        pumps = [asyncio.create_task(pump(*numbered)) for numbered in enumerate(self._choices)]
        is_first = True
        try:
            while len(self._ended) < len(pumps):
                batch, first = [], await queue.get()
                for index, chunk in [first, *(queue.get_nowait() for _ in range(queue.qsize()))]:
                    if isinstance(chunk, Exception):
                        raise chunk
                    batch.append((index, chunk))
                if is_first:
                    self._service.metrics.first_token.observe(time.monotonic() - self._arrival)
                    is_first = False
                yield batch
        finally:
            for task in pumps:
                task.cancel()

    def _count(self, index: int, chunk: Chunk) -> None:
        self._generated += len(chunk.token_ids)
        if chunk.stats is not None:
            self._ended[index] = chunk.stats
            self._service.metrics.count(chunk.stats)

    def _token_counts(self) -> Json:
        """So far. A prompt counts once, however many choices it has."""
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
        }

    def _usage(self) -> Json:
        cached = sum(it.cached_tokens for index, it in self._ended.items() if index % self._n == 0)
        return self._token_counts() | {"prompt_tokens_details": {"cached_tokens": cached}}


def _envelope(body: ChatBody | TextBody, model_name: str) -> Json:
    prefix, kind = "cmpl", "text_completion"
    if isinstance(body, ChatBody):
        prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
    return {
        "id": f"{prefix}-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": model_name,
    }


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

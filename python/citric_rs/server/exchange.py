"""One request for completions, from its body to the end of its response."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from citric_rs import LLM, Chunk, Stats
from citric_rs.server.bodies import ChatBody, TextBody
from citric_rs.server.choices import ChatChoice, Choice, Json, TextChoice
from citric_rs.server.errors import Refusal
from citric_rs.server.guards import read_body
from citric_rs.server.metrics import Metrics
from citric_rs.server.settings import Settings

_CLIENT_LEFT = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclass
class Service:
    """What all requests share."""

    llm: LLM
    settings: Settings
    metrics: Metrics
    replies: int = 0
    """Running or queued."""


class Exchange(Response):
    """It watches for the client's leaving all along, which Starlette does only for streams."""

    def __init__(self, service: Service, kind: type[ChatBody] | type[TextBody]) -> None:
        super().__init__()
        self._service, self._kind = service, kind
        self._arrival = time.monotonic()
        self._is_streaming = False
        self._stats: dict[int, Stats] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(self._service.settings.stall_seconds):
                await send(message)

        status = _CLIENT_LEFT
        try:
            raw = await read_body(Request(scope, receive), self._service.settings.max_body_bytes)
            work = asyncio.create_task(
                self._answer(self._kind.model_validate_json(raw), send_in_time)
            )
            leaving = asyncio.ensure_future(receive())
            try:
                await asyncio.wait((work, leaving), return_when=asyncio.FIRST_COMPLETED)
            finally:
                work.cancel()
                leaving.cancel()
                await asyncio.wait((work, leaving))
            if not work.cancelled():
                work.result()
                status = 200
        except (ClientDisconnect, TimeoutError):
            pass
        except Exception as error:  # Each becomes an answer; `Refusal.of` logs the unforeseen.
            refusal = Refusal.of(error)
            status = refusal.status
            if self._is_streaming:
                await send(_body(_event(refusal.body()), more=False))
            else:
                await refusal.response()(scope, receive, send)
        finally:
            self._service.metrics.requests.labels(status).inc()

    async def _answer(self, body: ChatBody | TextBody, send: Send) -> None:
        service, most = self._service, self._service.settings.max_requests
        prompts = [body.chat()] if isinstance(body, ChatBody) else body.prompts()
        count = len(prompts) * body.n
        if count > most:
            raise Refusal(
                400, f"the request asks for {count} replies, and the limit is {most}; split it"
            )
        if service.replies + count > most:
            raise Refusal(
                429,
                f"the queue is full, at {most} replies; try again soon",
                code="rate_limit_exceeded",
            )
        service.replies += count
        choices: list[Choice] = []
        try:
            # Templates, tokenizers and grammars can take a while, so they run off the event loop.
            for index in range(count):
                choices.append(
                    await asyncio.to_thread(
                        self._submit, body, prompts[index // body.n], index % body.n
                    )
                )
            await (self._stream if body.stream else self._send_whole)(body, choices, send)
        finally:
            service.replies -= count
            for choice in choices:
                choice.reply.cancel()
            choices.clear()

    def _submit(self, body: ChatBody | TextBody, prompt: Any, choice: int) -> Choice:
        llm = self._service.llm
        reply = llm.submit(prompt, body.params(choice))
        if isinstance(body, ChatBody):
            return ChatChoice(llm, reply)
        return TextChoice(llm, reply, prompt, echo=body.echo, logprobs=body.logprobs)

    async def _send_whole(
        self, body: ChatBody | TextBody, choices: Sequence[Choice], send: Send
    ) -> None:
        chunks: list[list[Chunk]] = [[] for _ in choices]
        async with aclosing(self._merged(choices)) as batches:
            async for batch in batches:
                for index, chunk in batch:
                    chunks[index].append(chunk)

        def encode() -> bytes:
            wholes = [
                {"index": index, **choice.whole(chunks[index])}
                for index, choice in enumerate(choices)
            ]
            return json.dumps(
                self._envelope(body) | {"choices": wholes, "usage": self._usage(body.n)}
            ).encode()

        content = await asyncio.to_thread(encode)
        headers = [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(content)),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send(_body(content, more=False))

    async def _stream(
        self, body: ChatBody | TextBody, choices: Sequence[Choice], send: Send
    ) -> None:
        has_usage = body.stream_options.include_usage
        envelope = self._envelope(body) | ({"usage": None} if has_usage else {})
        self._is_streaming = True
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async with aclosing(self._merged(choices)) as batches:
            async for batch in batches:
                pieces = ((index, choices[index].piece(chunk)) for index, chunk in batch)
                events = [
                    _event(envelope | {"choices": [{"index": index, **piece}]})
                    for index, piece in pieces
                    if piece
                ]
                await send(_body(b"".join(events)))
        usage = (
            _event(envelope | {"choices": [], "usage": self._usage(body.n)}) if has_usage else b""
        )
        await send(_body(usage + b"data: [DONE]\n\n", more=False))

    async def _merged(
        self, choices: Sequence[Choice]
    ) -> AsyncGenerator[list[tuple[int, Chunk]], None]:
        """The chunks of all choices with their indices, as many at a time as have come."""
        queue: asyncio.Queue[tuple[int, Chunk | Exception]] = asyncio.Queue()

        async def pump(index: int) -> None:
            try:
                async for chunk in choices[index].chunks():
                    queue.put_nowait((index, chunk))
            except Exception as error:  # It is raised again below.
                queue.put_nowait((index, error))

        pumps = [asyncio.create_task(pump(index)) for index in range(len(choices))]
        is_first = True
        try:
            while len(self._stats) < len(choices):
                batch = []
                for index, chunk in [
                    await queue.get(),
                    *(queue.get_nowait() for _ in range(queue.qsize())),
                ]:
                    if isinstance(chunk, Exception):
                        raise chunk
                    if chunk.stats is not None:
                        self._stats[index] = chunk.stats
                        self._service.metrics.count(chunk.stats)
                    batch.append((index, chunk))
                if is_first:
                    self._service.metrics.first_token.observe(time.monotonic() - self._arrival)
                    is_first = False
                yield batch
        finally:
            for task in pumps:
                task.cancel()

    def _envelope(self, body: ChatBody | TextBody) -> Json:
        prefix, kind = "cmpl", "text_completion"
        if isinstance(body, ChatBody):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        return {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": self._service.settings.model_name,
        }

    def _usage(self, n: int) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [stats for index, stats in self._stats.items() if index % n == 0]
        prompt = sum(stats.prompt_tokens for stats in firsts)
        generated = sum(stats.generated_tokens for stats in self._stats.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {
                "cached_tokens": sum(stats.cached_tokens for stats in firsts)
            },
        }


def _event(value: Json) -> bytes:
    return b"data: %s\n\n" % json.dumps(value).encode()


def _body(content: bytes, *, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": content, "more_body": more}

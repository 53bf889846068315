"""OpenAI's completions, of a chat or a text."""

import asyncio
import time
import uuid
from contextlib import aclosing
from typing import Any

from starlette.types import Send

from citric_rs.replies.reply import Reply
from citric_rs.server.answer import send_json, write
from citric_rs.server.bodies import Body, ChatBody, TextBody
from citric_rs.server.choices import ChatChoice, Choice, TextChoice
from citric_rs.server.encoding import Json, event
from citric_rs.server.errors import Refusal
from citric_rs.server.generation import Generation
from citric_rs.server.logprobs import Echo
from citric_rs.server.service import Service

MOST_LOGPROBS = 1 << 22
"""That the server holds for one request, alternatives included."""


class Completions(Generation):
    """It does not keep the body."""

    def __init__(self, service: Service, kind: type[ChatBody] | type[TextBody]) -> None:
        super().__init__(service)
        self._kind = kind
        self._choices: list[Choice] = []
        self._held_logprobs = 0

    async def submit(self, raw_body: bytearray) -> None:
        body = await asyncio.to_thread(lambda: self._kind.parse(raw_body))
        self._n, self._stream, self._options = body.n, body.stream, body.stream_options
        self._envelope = _envelope(body, self._service.settings.model_name)
        await self._queue(body)

    async def respond(self, send: Send) -> None:
        await (self._send_stream if self._stream else self._send_whole)(send)

    def close(self) -> None:
        super().close()
        for choice in self._choices:
            if choice.echo is not None:
                choice.echo.cancel()
        self._choices.clear()

    async def _on_queued(self, body: Body, prompt: Any, reply: Reply) -> None:
        if isinstance(body, TextBody):
            self._choices.append(await asyncio.to_thread(self._text_choice, body, prompt, reply))
        else:
            uses_functions = isinstance(body, ChatBody) and body.functions is not None
            self._choices.append(ChatChoice(self._service.llm, uses_functions=uses_functions))

    def _text_choice(self, body: TextBody, prompt: Any, reply: Reply) -> Choice:
        """The choices of one prompt share its echo."""
        llm = self._service.llm
        echo = self._choices[-1].echo if len(self._choices) % self._n else None
        if body.echo and echo is None:
            self._hold_logprobs(len(reply.prompt_ids))
            echo = Echo(llm, reply.prompt_ids, prompt, body.logprobs)
        return TextChoice(llm, reply, prompt, echo)

    async def _finish_scoring(self) -> None:
        for choice in self._choices[:: self._n]:
            if choice.echo is not None:
                await choice.echo.finish_scoring()

    def _hold_logprobs(self, tokens: int) -> None:
        if (alternatives := self._params.logprobs) is not None:
            self._held_logprobs += tokens * (1 + alternatives)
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

        def whole() -> Json:
            wholes = [{"index": index, **it.whole()} for index, it in enumerate(self._choices)]
            return self._envelope | {"choices": wholes, "usage": self._usage()}

        await send_json(send, whole)

    async def _send_stream(self, send: Send) -> None:
        await self._start_stream(send)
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

    def _token_counts(self) -> Json:
        """So far. A prompt counts once, however many choices it has."""
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.generated_tokens,
            "total_tokens": self.prompt_tokens + self.generated_tokens,
        }

    def _usage(self) -> Json:
        cached = sum(it.cached_tokens for index, it in self._ended.items() if index % self._n == 0)
        return self._token_counts() | {"prompt_tokens_details": {"cached_tokens": cached}}


def _envelope(body: Body, model_name: str) -> Json:
    prefix, kind = "cmpl", "text_completion"
    if isinstance(body, ChatBody):
        prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
    return {
        "id": f"{prefix}-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": model_name,
    }

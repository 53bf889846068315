"""From the engine's token ids to chunks of text."""

import hashlib
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from typing import TYPE_CHECKING

from citric_rs import _core
from citric_rs.errors import CitricError
from citric_rs.outputs import Chunk, Completion, FinishReason, Logprob, Stats, ToolCall
from citric_rs.replies.stop_strings import StopStrings
from citric_rs.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from citric_rs.params import Params
    from citric_rs.replies.parser import Parser
    from citric_rs.text.constraints import Compiled


class Reply:
    """One request in progress.

    There is a chunk for each token and one to end, however the engine groups its updates, so
    that neither drafts nor a slow reader change where a stop string cuts the reply.
    """

    def __init__(
        self,
        request: _core.Request,
        prompt_ids: Sequence[int],
        params: "Params",
        detokenizer: Detokenizer | None,
        parser: "Parser | None",
        constraint: "Compiled | None" = None,
    ) -> None:
        self.prompt_ids = prompt_ids
        self.constraint = constraint
        self.stop_logprob: Logprob | None = None
        """Of the stop token that has ended the reply, which is in no chunk."""
        self._request = request
        self._detokenizer = detokenizer
        self._parser = parser
        self._stops = StopStrings(params.stop, detokenizer.tokenizer if detokenizer else None)
        self._is_one_call = bool(params.tools) and not params.parallel_tool_calls
        self._may_end_early = bool(params.stop) or self._is_one_call
        self._has_logprobs = params.logprobs is not None
        self._generated = 0
        self._calls = 0
        self._finished = False

    def stream(self) -> Generator[Chunk, None, None]:
        try:
            while not self._finished:
                yield from self._read(self._request.wait())
        finally:
            self._request.cancel()

    async def astream(self) -> AsyncGenerator[Chunk, None]:
        from citric_rs.replies import wakeups

        try:
            with wakeups.watch(self._request) as news:
                while not self._finished:
                    await news.wait()
                    news.clear()
                    for chunk in self._read(self._request.wait(0)):
                        yield chunk
        finally:
            self._request.cancel()

    @staticmethod
    def complete(
        replies: Sequence["Reply"], on_finish: Callable[[], object] | None = None
    ) -> list[Completion]:
        """Waits for all. Only replies that we may have to end wake this thread for each token.

        With `on_finish`, all do, and it is called as each one ends.
        """
        chunks: list[list[Chunk]] = [[] for _ in replies]
        watched = {key: it for key, it in enumerate(replies) if it._may_end_early or on_finish}
        if watched:
            doorbell = _core.Doorbell()
            for key, reply in watched.items():
                reply._request.notify(doorbell, key)
        while watched:
            for key in watched.keys() & doorbell.wait():
                chunks[key] += replies[key]._read(replies[key]._request.wait(0))
                if replies[key]._finished:
                    del watched[key]
                    if on_finish:
                        on_finish()
        for reply, its_chunks in zip(replies, chunks, strict=True):
            if not reply._finished:
                its_chunks += reply._read(reply._request.result())
        return [join(its_chunks) for its_chunks in chunks]

    @property
    def stop_string(self) -> str | None:
        """The one that has ended the reply, if any has."""
        return self._stops.match

    def cancel(self) -> None:
        self._request.cancel()

    def _read(self, update: _core.Update | None) -> list[Chunk]:
        if update is None:
            return []
        chunks = []
        logprobs = update.logprobs
        for index, token in enumerate(update.token_ids):
            chunk = Chunk("", [token], [Logprob(token, *logprobs[index])] if logprobs else None)
            if self._detokenizer:
                self._fill(chunk, text := self._detokenizer.push(token))
                if not text:
                    chunk.text += self._stops.push_control(token)
            chunks.append(chunk)
            self._generated += 1
            if self._stops.found or (self._is_one_call and self._calls):
                self._request.cancel()
                return [*chunks, self._last_chunk("stop")]

        if logprobs and update.stop_token is not None:
            self.stop_logprob = Logprob(update.stop_token, *logprobs[-1])
        reason = update.finish_reason
        if reason == "cancelled":
            raise CitricError("the request was cancelled")
        return chunks if reason is None else [*chunks, self._last_chunk(reason)]

    def _fill(self, chunk: Chunk, text: str, *, last: bool = False) -> None:
        if self._parser:
            parsed = self._parser.push(text, last=last)
            text, chunk.reasoning = parsed.text, parsed.reasoning
            for name, arguments in parsed.calls[: 1 - self._calls if self._is_one_call else None]:
                # The same reply has the same ids, and no two calls of a chat share one.
                digest = hashlib.sha256(
                    ascii((self.prompt_ids, self._calls, name, arguments)).encode()
                )
                chunk.tool_calls.append(
                    ToolCall(f"call_{digest.hexdigest()[:24]}", name, arguments)
                )
                self._calls += 1
        chunk.text = self._stops.push(text)

    def _last_chunk(self, reason: FinishReason) -> Chunk:
        self._finished = True
        chunk = Chunk("", [], [] if self._has_logprobs else None)
        if self._detokenizer and not self._stops.found:
            self._fill(chunk, self._detokenizer.finish(), last=True)
            chunk.text += self._stops.finish()
        reason = "stop" if self._stops.found else reason
        chunk.finish_reason = "tool_calls" if reason == "stop" and self._calls else reason
        stats = self._request.stats()
        # The engine may have run past a stop string before it was cancelled.
        stats["generated_tokens"] = self._generated
        chunk.stats = Stats(**stats)
        return chunk


def join(chunks: Sequence[Chunk]) -> Completion:
    last = chunks[-1]
    assert last.finish_reason is not None and last.stats is not None
    logprobs = [logprob for chunk in chunks for logprob in chunk.logprobs or ()]
    return Completion(
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        finish_reason=last.finish_reason,
        logprobs=None if last.logprobs is None else logprobs,
        stats=last.stats,
        tool_calls=[call for chunk in chunks for call in chunk.tool_calls],
        reasoning="".join(chunk.reasoning for chunk in chunks) or None,
    )

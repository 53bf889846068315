"""From the engine's token ids to chunks of text."""

from collections.abc import AsyncGenerator, Generator, Sequence
from typing import TYPE_CHECKING

from citric_rs import _core
from citric_rs.detokenizer import Detokenizer, StopStrings
from citric_rs.errors import CitricError
from citric_rs.outputs import Chunk, Completion, FinishReason, Logprob, Stats

if TYPE_CHECKING:
    from citric_rs.params import Params


class Reply:
    """One request in progress.

    There is a chunk for each token and one to end, however the engine groups its updates, so
    that neither drafts nor a slow reader change where a stop string cuts the reply.
    """

    def __init__(
        self,
        engine: _core.Engine,
        request: _core.Request,
        detokenizer: Detokenizer | None,
        params: "Params",
    ) -> None:
        self._engine = engine  # A stream may outlive every other reference to its model.
        self._request = request
        self._detokenizer = detokenizer
        self._stops = StopStrings(params.stop)
        self._has_stops = bool(params.stop)
        self._has_logprobs = params.logprobs is not None
        self._generated = 0
        self._finished = False

    def stream(self) -> Generator[Chunk, None, None]:
        try:
            while not self._finished:
                yield from self._read(self._request.wait())
        finally:
            self._request.cancel()

    async def astream(self) -> AsyncGenerator[Chunk, None]:
        from citric_rs import wakeups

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
    def complete(replies: Sequence["Reply"]) -> list[Completion]:
        """Waits for all. Only replies with stop strings wake this thread for each token."""
        chunks: list[list[Chunk]] = [[] for _ in replies]
        watched = {key: reply for key, reply in enumerate(replies) if reply._has_stops}
        if watched:
            doorbell = _core.Doorbell()
            for key, reply in watched.items():
                reply._request.notify(doorbell, key)
        while watched:
            for key in watched.keys() & doorbell.wait():
                chunks[key] += replies[key]._read(replies[key]._request.wait(0))
                if replies[key]._finished:
                    del watched[key]
        for reply, its_chunks in zip(replies, chunks, strict=True):
            if not reply._finished:
                its_chunks += reply._read(reply._request.result())
        return [_join(its_chunks) for its_chunks in chunks]

    def cancel(self) -> None:
        self._request.cancel()

    def _read(self, update: _core.Update | None) -> list[Chunk]:
        if update is None:
            return []
        chunks = []
        logprobs = update.logprobs
        for index, token in enumerate(update.token_ids):
            text = self._stops.push(self._detokenizer.push(token)) if self._detokenizer else ""
            logprob = [Logprob(token, *logprobs[index])] if logprobs else None
            chunks.append(Chunk(text, [token], logprob))
            self._generated += 1
            if self._stops.found:
                self._request.cancel()
                return [*chunks, self._last_chunk("", "stop")]

        reason = update.finish_reason
        if reason == "cancelled":
            raise CitricError("the request was cancelled")
        if reason is not None:
            text = self._stops.push(self._detokenizer.finish()) if self._detokenizer else ""
            reason = "stop" if self._stops.found else reason
            chunks.append(self._last_chunk(text + self._stops.finish(), reason))
        return chunks

    def _last_chunk(self, text: str, reason: FinishReason) -> Chunk:
        self._finished = True
        stats = self._request.stats()
        # The engine may have run past a stop string before it was cancelled.
        stats["generated_tokens"] = self._generated
        return Chunk(text, [], [] if self._has_logprobs else None, reason, Stats(**stats))


def _join(chunks: Sequence[Chunk]) -> Completion:
    last = chunks[-1]
    assert last.finish_reason is not None and last.stats is not None
    logprobs = [logprob for chunk in chunks for logprob in chunk.logprobs or ()]
    return Completion(
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        finish_reason=last.finish_reason,
        logprobs=None if last.logprobs is None else logprobs,
        stats=last.stats,
    )

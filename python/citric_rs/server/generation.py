"""The one path of every request that generates: its replies are queued, and their chunks read."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from citric_rs import Chunk, Stats
from citric_rs.params import Params
from citric_rs.replies.reply import Reply
from citric_rs.server.answer import Answer
from citric_rs.server.bodies import Body
from citric_rs.server.service import Service

# Chunks that are taken from the engine and not yet written. The event loop works on no more than
# these at a time, and a slow client's backlog stays in the engine, where it is compact.
_QUEUED_CHUNKS = 32


class Generation(Answer):
    """Each API has a subclass, which reads the body and words the response."""

    _params: Params
    """Those of the first reply."""

    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self._replies: list[Reply] = []
        self._ended: dict[int, Stats] = {}
        self._matcher_weight = 0

    def close(self) -> None:
        super().close()
        self._service.matcher_weight -= self._matcher_weight
        for reply in self._replies:
            reply.cancel()
        self._replies.clear()

    async def _queue(self, body: Body) -> None:
        service = self._service
        self._reserved = service.reserve(body.reply_count())
        self._params = params = await asyncio.to_thread(body.params, service.sampling_defaults)
        for prompt in await asyncio.to_thread(body.prompts):
            for index in range(body.n):
                seed = None if params.seed is None else (params.seed + index) % 2**64
                own = dataclasses.replace(params, seed=seed)
                first = self._replies[-index] if index else None
                reply = await asyncio.to_thread(service.llm.submit, prompt, own, like=first)
                self._replies.append(reply)
                if len(self._replies) == 1 and reply.constraint:
                    weight = reply.constraint.weight
                    self._matcher_weight = service.reserve_matchers(self._reserved, weight)
                await self._on_queued(body, prompt, reply)
            self.prompt_tokens += len(reply.prompt_ids)

    async def _on_queued(self, body: Body, prompt: Any, reply: Reply) -> None:
        """For a subclass that has more to set up for each reply."""

    async def _merged(self) -> AsyncGenerator[list[tuple[int, Chunk]], None]:
        """The chunks of all replies with their indices, as many at a time as have come."""
        queue: asyncio.Queue[tuple[int, Chunk | Exception]] = asyncio.Queue(_QUEUED_CHUNKS)

        async def pump(index: int, reply: Reply) -> None:
            try:
                async with aclosing(reply.astream()) as chunks:
                    async for chunk in chunks:
                        await queue.put((index, chunk))
            except Exception as error:  # It is raised again below.
                await queue.put((index, error))

        pumps = [asyncio.create_task(pump(*numbered)) for numbered in enumerate(self._replies)]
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
        self.generated_tokens += len(chunk.token_ids)
        if chunk.stats is not None:
            self._ended[index] = chunk.stats
            self._service.metrics.count(chunk.stats)

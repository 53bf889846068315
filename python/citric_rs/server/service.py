"""What all requests share."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from citric_rs import LLM
from citric_rs.server.errors import Refusal
from citric_rs.server.metrics import Metrics
from citric_rs.server.settings import Settings

MOST_MATCHER_WEIGHT = 1 << 24
"""Of the matchers of all constrained replies, which is about 512 MB."""


@dataclass
class Service:
    llm: LLM
    settings: Settings
    metrics: Metrics
    replies: int = 0
    """Running or queued."""
    matcher_weight: int = 0
    body_bytes: int = 0
    """Of the requests that are being read or prepared."""
    large_body_turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Large bodies are prepared one at a time, which bounds memory and leaves threads to others."""
    embedding_threads: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))
    """A thread waits for each batch of embeddings, and other requests need threads too."""

    @property
    def sampling_defaults(self) -> Mapping[str, Any]:
        return self.llm.recommended_sampling if self.settings.recommended_sampling else {}

    def reserve(self, count: int) -> int:
        """Takes places in the queue for `count` replies, and returns that number."""
        most = self.settings.max_requests
        if count > most:
            raise Refusal(
                400, f"the request asks for {count} replies, and the limit is {most}; split it"
            )
        if self.replies + count > most:
            raise Refusal.busy(f"the queue is full, at {most} replies")
        self.replies += count
        return count

    def reserve_matchers(self, count: int, weight: int) -> int:
        """Takes memory for `count` matchers of that weight, and returns their total weight."""
        total = count * weight
        if total > MOST_MATCHER_WEIGHT:
            most = MOST_MATCHER_WEIGHT // weight
            raise Refusal(
                400, f"the constraint is too large for {count} replies; ask for at most {most}"
            )
        # A light matcher is never refused for the sake of heavy ones.
        is_heavy = weight * self.settings.max_requests > MOST_MATCHER_WEIGHT
        if is_heavy and self.matcher_weight + total > MOST_MATCHER_WEIGHT:
            raise Refusal.busy("too many replies with large constraints are under way")
        self.matcher_weight += total
        return total

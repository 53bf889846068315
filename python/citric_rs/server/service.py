"""What all requests share."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from citric_rs import LLM
from citric_rs.server.errors import Refusal
from citric_rs.server.metrics import Metrics
from citric_rs.server.settings import Settings


@dataclass
class Service:
    llm: LLM
    settings: Settings
    metrics: Metrics
    replies: int = 0
    """Running or queued."""
    body_bytes: int = 0
    """Of the requests that are being read or prepared."""
    large_body_turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Large bodies are prepared one at a time, which bounds memory and leaves threads to others."""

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

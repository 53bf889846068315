"""What an operator can set."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    model_name: str
    api_key: str | None = None
    origins: Sequence[str] = ()
    """Web pages that may call the server, besides its own. "*" allows all."""
    local_only: bool = True
    """Whether it listens on loopback, where a request for another host's name is a trick."""
    max_body_bytes: int = 4 << 20
    max_requests: int = 256
    """Replies that are running or queued. Each choice of a request counts."""
    stall_seconds: float = 60.0
    """How long a client may take to send its headers, or its body, or leave its reply unread."""
    recommended_sampling: bool = True
    """Whether what the model's files recommend fills the fields that a request leaves out."""

"""What the calls of `LLM` return."""

import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]


def _brief(record: Any) -> str:
    """A repr that leaves out empty fields, rounds floats and cuts long lists. Text stays whole."""
    lists = reprlib.Repr()
    lists.maxother = 200

    def shown(value: Any) -> str:
        if isinstance(value, float):
            return repr(float(f"{value:.4g}"))
        return lists.repr(value) if isinstance(value, list) else repr(value)

    values = {it.name: getattr(record, it.name) for it in fields(record) if it.repr}
    parts = (
        f"{name}={shown(value)}"
        for name, value in values.items()
        if name == "text" or value not in (None, "", [])
    )
    return f"{type(record).__name__}({', '.join(parts)})"


class _Record(Mapping[str, Any]):
    """Fields that also read as a mapping, so that `dict(record)` is ready for JSON."""

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


@dataclass(frozen=True)
class Info(_Record):
    """A loaded model, and how it runs."""

    architecture: str
    vocab_size: int
    context: int
    isa: str
    threads: int
    head: Literal["sketch", "exact"]
    head_reason: str
    kv: str
    kv_budget: int
    bits_per_weight: float
    """Of the decoder's matrices as a file stores them, scales included."""
    bytes_per_token: int
    """Of weights and head, read by one decode step."""
    weight_bytes: int
    parameters: int
    matrix_weights: int
    """The weights that a token meets in the decoder's matrices: no embedding, no head."""
    mapped: bool = False
    """Whether the weights are mapped from the cache, and so shared with other processes."""
    hidden_size: int = 0
    """The length of an embedding."""


@dataclass(frozen=True)
class Stats(_Record):
    """The work done for one request."""

    prompt_tokens: int
    cached_tokens: int
    """The prompt's tokens that were found in the prefix cache."""
    generated_tokens: int
    steps: int
    """Passes of the model that yielded tokens."""
    drafted_tokens: int
    accepted_tokens: int
    prefill_seconds: float
    """From leaving the queue to the first token."""
    decode_seconds: float
    """From the first token to the last."""
    refined_rows: int = 0
    """Rows of the head that the sketch read at four bits, for all the tokens together."""
    rescored_rows: int = 0
    """Rows that it then scored exactly."""
    fallback_positions: int = 0
    """Tokens that it left to the exact head, as the quicker way."""

    __repr__ = _brief


@dataclass(frozen=True)
class ToolCall(_Record):
    """It can go back into a chat as it is, in the `tool_calls` of the assistant's message."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(slots=True)
class Logprob:
    """The model's own log-probability of a token, before penalties, biases and temperature."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest `(token_id, logprob)` pairs at this position, best first."""

    def __repr__(self) -> str:
        top = ", ".join(f"({id_}, {logprob:.4g})" for id_, logprob in self.top)
        return f"Logprob(token_id={self.token_id}, logprob={self.logprob:.4g}, top=[{top}])"


@dataclass(slots=True)
class Chunk:
    """A piece of a reply. Only the last has a finish reason and statistics."""

    text: str
    token_ids: list[int]
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None
    stats: Stats | None = field(default=None, repr=False)
    tool_calls: list[ToolCall] = field(default_factory=list)
    """Each comes whole, once the model has finished writing it."""
    reasoning: str = ""

    __repr__ = _brief


@dataclass(slots=True)
class Completion:
    """A whole reply, without its end token."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[Logprob] | None
    stats: Stats = field(repr=False)
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning: str | None = None
    """What the model thought before it answered."""

    __repr__ = _brief

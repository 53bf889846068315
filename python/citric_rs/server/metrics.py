"""What `/metrics` shows."""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from citric_rs import LLM, Stats

_TOKENS = ("prompt", "cached", "generated", "drafted", "accepted")
_SKETCH = {
    "refined_rows": "Rows of the head that the sketch read at four bits.",
    "rescored_rows": "Rows of the head that the sketch scored exactly.",
    "fallback_positions": "Tokens that the sketch left to the exact head.",
}
_GAUGES = {
    "running": ("citric_requests_running", "Replies that the engine is working on."),
    "waiting": ("citric_requests_waiting", "Replies that wait for their turn."),
    "kv_bytes": ("citric_kv_bytes", "The KV cache in use, cached prefixes included."),
    "kv_cached_bytes": ("citric_kv_cached_bytes", "The part that only cached prefixes hold."),
}
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "citric_requests",
            "Requests by status; 499 if the client left.",
            ["status"],
            registry=registry,
        )
        self.first_token = Histogram(
            "citric_first_token_seconds",
            "From arrival to the first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self._between = Histogram(
            "citric_between_tokens_seconds",
            "The mean gap in each reply.",
            buckets=_SECONDS,
            registry=registry,
        )
        self._tokens = {
            kind: Counter(
                f"citric_{kind}_tokens",
                f"The {kind} tokens of finished replies.",
                registry=registry,
            )
            for kind in _TOKENS
        }
        self._sketch = {
            key: Counter(f"citric_{key}", text, registry=registry) for key, text in _SKETCH.items()
        }
        self._gauges = {key: Gauge(*names, registry=registry) for key, names in _GAUGES.items()}

    def count(self, stats: Stats) -> None:
        for kind, counter in self._tokens.items():
            counter.inc(stats[f"{kind}_tokens"])
        for key, counter in self._sketch.items():
            counter.inc(stats[key])
        if stats.generated_tokens > 1:
            self._between.observe(stats.decode_seconds / (stats.generated_tokens - 1))

    def render(self) -> bytes:
        """Waits for the end of the engine's current step."""
        for key, value in self._llm.engine.usage().items():
            if key in self._gauges and isinstance(value, int):
                self._gauges[key].set(value)
        return generate_latest(self._registry)

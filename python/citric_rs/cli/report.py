"""Lines that several commands print."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic
from typing import Any

import click

from citric_rs import LLM, Stats
from citric_rs.support.progress import Progress, bars

_SECONDS_BETWEEN_LINES = 10


def note(text: str) -> None:
    click.secho(text, err=True, dim=True)


@contextmanager
def progress() -> Iterator[Progress]:
    """Bars on a terminal. In a log, a line now and then."""
    starts: dict[str, tuple[float, int]] = {}
    last = -math.inf

    def line(stage: str, done: int, total: int) -> None:
        nonlocal last
        now = monotonic()
        if done == 0 or stage not in starts:
            starts[stage] = now, done
        began, first = starts[stage]
        if first < done < total and now - last >= _SECONDS_BETWEEN_LINES:
            left = timedelta(seconds=round((now - began) / (done - first) * (total - done)))
            note(f"{stage}: {done} of {total}, {left} left")
            last = now

    with bars() as bar:
        yield bar or line


def print_json(value: Mapping[str, Any]) -> None:
    click.echo(json.dumps(value, indent=2))


def timing_line(streams: Sequence[Stats]) -> str:
    """Citric's summary of one request, or of several that ran together."""

    def rate(tokens: float, seconds: float) -> float:
        return tokens / seconds if seconds else 0.0

    prompt = sum(stats.prompt_tokens - stats.cached_tokens for stats in streams)
    prefill = max(stats.prefill_seconds for stats in streams)
    decode = max(stats.decode_seconds for stats in streams)
    # A reply's first token comes from the prompt's pass, before decoding begins.
    total = rate(sum(max(stats.generated_tokens - 1, 0) for stats in streams), decode)
    return (
        f"prefill {prompt} tok in {prefill * 1e3:.1f} ms ({rate(prompt, prefill):.1f} tok/s), "
        f"decode {streams[0].generated_tokens} tok x {len(streams)} streams in "
        f"{decode * 1e3:.1f} ms: {total / len(streams):.1f} tok/s per stream, "
        f"{total:.1f} tok/s aggregate"
    )


def perplexity(llm: LLM, ids: Sequence[int]) -> float:
    return math.exp(-float(llm.score(ids).mean(dtype="float64")))


def perplexity_line(scored_tokens: int, value: float) -> str:
    return f"perplexity over {scored_tokens} tokens: {value:.2f}"


def compare_heads(llm: LLM, ids: Sequence[int]) -> Mapping[str, Any] | None:
    """None if the model runs on its exact head."""
    if llm.info.head != "sketch":
        return None
    return llm.engine.compare_heads(ids[: llm.info.context])


def sketch_line(comparison: Mapping[str, Any] | None) -> str:
    if comparison is None:
        return "sketch head: not in use"
    return (
        "sketch head: another token than the exact head's at {greedy_misses} of {positions} "
        "positions when greedy, and {sampled_misses} when sampling; {full_misses} at temperature "
        "1 without top_k, and {nucleus_misses} with top_p"
    ).format_map(comparison)


def profile_lines(phases: Mapping[str, float]) -> Iterable[str]:
    total = sum(phases.values()) or 1.0
    for phase, seconds in phases.items():
        yield f"  {phase:<32}{seconds * 1e3:>10.2f} ms{seconds / total:>8.1%}"


def size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"

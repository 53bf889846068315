"""The sketch head beside the exact one, on text that the sketch was not built from."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from citric_rs import LLM

MISSES = ("greedy_misses", "sampled_misses", "full_misses", "nucleus_misses")
"""Greedy; the default sampling; temperature 1 over all tokens; the same with `top_p` at 0.95."""

_WORK = ("refined_rows", "rescored_rows", "fallback_positions")


def continued(
    llm: LLM, openings: Sequence[str], tokens: int, first_seed: int = 0
) -> list[list[int]]:
    """Each opening's ids and the model's own continuation, `tokens` in all."""
    tokens = min(tokens, llm.info.context)

    def text(opening: str, seed: int) -> list[int]:
        ids = llm.prompt_ids(opening)[: max(tokens // 2, 1)]
        params: dict[str, Any] = {"temperature": 1.0, "ignore_eos": True, "speculate": 0}
        return ids + llm.generate(ids, max_tokens=tokens - len(ids), seed=seed, **params).token_ids

    # Requests from several threads share their steps.
    with ThreadPoolExecutor(len(openings)) as executor:
        return list(executor.map(text, openings, range(first_seed, first_seed + len(openings))))


def compare(llm: LLM, texts: Iterable[Sequence[int]]) -> dict[str, Any]:
    """`Engine.compare_heads`, added up over `texts`."""
    return add_up([llm.engine.compare_heads(ids[: llm.info.context]) for ids in texts])


def add_up(comparisons: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    counts = {key: sum(it[key] for it in comparisons) for key in ("positions", *MISSES)}
    work = [
        {key: sum(it["work"][way][key] for it in comparisons) for key in _WORK}
        for way in range(len(MISSES))
    ]
    return counts | {"work": work}

"""Tokens a second by the wall clock, without drafts, and greedy unless they say otherwise.

Load the model with `prefix_cache=False`, or a repeated run will skip its prompt. The decode
measurements start from a token or two, so every step is a decode step, as in `llama-bench`.
"""

import random
import time
from typing import Any

from citric_rs import LLM, RequestError

PLAIN: dict[str, Any] = {"temperature": 0, "ignore_eos": True, "speculate": 0}
SAMPLED: dict[str, Any] = {"temperature": 1.0, "top_k": 0}
"""What a client of the server gets by default: temperature 1, over the whole vocabulary."""


def random_ids(llm: LLM, count: int) -> list[int]:
    return random.Random(count).choices(range(llm.info.vocab_size), k=count)


def shortest_prompt(llm: LLM) -> list[int]:
    """The sketch's work depends on the text, so a real model is set to write English."""
    return llm.prompt_ids("The") if llm.has_tokenizer else random_ids(llm, 1)


def decode(llm: LLM, tokens: int, **params: Any) -> float:
    """One stream, read chunk by chunk."""
    ids = shortest_prompt(llm)
    start = time.perf_counter()
    chunks = llm.stream(ids, max_tokens=tokens, **(PLAIN | params))
    return sum(len(chunk.token_ids) for chunk in chunks) / (time.perf_counter() - start)


def streams(llm: LLM, count: int, tokens: int) -> float:
    """The total rate of `count` streams of `tokens` each."""
    prompts = [[token] for token in random_ids(llm, count)]
    start = time.perf_counter()
    replies = llm.batch(prompts, max_tokens=tokens, **PLAIN)
    return sum(len(reply.token_ids) for reply in replies) / (time.perf_counter() - start)


def prompt(llm: LLM, tokens: int) -> float:
    """From submitting a prompt to its first new token."""
    ids = random_ids(llm, tokens)
    start = time.perf_counter()
    reply = llm.generate(ids, max_tokens=1, **PLAIN)
    seconds = time.perf_counter() - start
    if reply.stats.cached_tokens:
        raise RequestError("timing a prompt needs a model loaded with prefix_cache=False")
    return tokens / seconds


def at_depth(llm: LLM, prompt_tokens: int, tokens: int) -> tuple[float, float]:
    """The rate of a prompt, and of the `tokens` decode steps that follow it."""
    ids = random_ids(llm, prompt_tokens)
    start = time.perf_counter()
    chunks = llm.stream(ids, max_tokens=tokens + 1, **PLAIN)
    first, *later = (time.perf_counter() for chunk in chunks if chunk.token_ids)
    return prompt_tokens / (first - start), len(later) / (later[-1] - first)


def warm_up(llm: LLM) -> None:
    """Touches the weights and the buffers of a step once."""
    llm.generate(random_ids(llm, min(64, llm.info.context // 2)), max_tokens=4, **PLAIN)

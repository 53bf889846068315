"""Prompt and decode speed: `pytest benches/test_speed.py`. CITRIC_BENCH_MODEL picks the model."""

import os
from collections.abc import Callable, Iterator

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

import citric_rs
from citric_rs.bench import measure
from citric_rs.cli.options import DEFAULT_MODEL


@pytest.fixture(scope="module")
def llm() -> Iterator[citric_rs.LLM]:
    model = os.environ.get("CITRIC_BENCH_MODEL", DEFAULT_MODEL)
    with citric_rs.load(model, prefix_cache=False) as llm:
        measure.warm_up(llm)
        yield llm


@pytest.mark.parametrize(
    ("streams", "prompt_tokens", "new_tokens"),
    [(1, 512, 1), (1, 1, 64), (32, 1, 16)],
    ids=["prompt", "decode", "32-streams"],
)
def test_speed(
    benchmark: BenchmarkFixture,
    llm: citric_rs.LLM,
    streams: int,
    prompt_tokens: int,
    new_tokens: int,
    capsys: pytest.CaptureFixture[str],
) -> None:
    ids = measure.random_ids(llm, streams * prompt_tokens)
    prompts = [ids[stream::streams] for stream in range(streams)]
    pedantic: Callable[..., list[citric_rs.Completion]] = benchmark.pedantic
    replies = pedantic(llm.batch, (prompts,), {"max_tokens": new_tokens, **measure.PLAIN}, rounds=5)
    assert [len(reply.token_ids) for reply in replies] == [new_tokens] * streams

    if benchmark.stats is not None:
        rate = streams * max(prompt_tokens, new_tokens) / benchmark.stats.stats.median
        benchmark.extra_info["tokens_per_second"] = rate
        with capsys.disabled():
            print(f"\n{benchmark.name}: {rate:.1f} tok/s")

"""The sketch head on a real Gemma 3, in scripts unlike the text that built it."""

import pytest

import citric_rs
from citric_rs.bench.texts import OPENINGS

WAYS = {
    "greedy": {"temperature": 0},
    "default": {},
    "full": {"temperature": 1.0, "top_k": 0},
    "nucleus": {"temperature": 1.0, "top_k": 0, "top_p": 0.95},
}


@pytest.fixture(scope="module")
def gemma(real_gemma):
    with citric_rs.load(real_gemma) as llm:
        assert llm.info.head == "sketch"
        yield llm


@pytest.mark.parametrize("way", WAYS)
def test_every_script_gets_the_exact_heads_reply(gemma, way):
    params = WAYS[way] | {"max_tokens": 12, "seed": 1, "ignore_eos": True}
    replies = gemma.batch(list(OPENINGS.values()), **params)
    # Log-probabilities come from the exact head.
    expected = gemma.batch(list(OPENINGS.values()), logprobs=0, **params)
    pairs = zip(OPENINGS, replies, expected, strict=True)
    assert [script for script, ours, exact in pairs if ours.token_ids != exact.token_ids] == []

    positions = 12 * len(replies)
    assert sum(reply.stats.fallback_positions for reply in replies) < positions / 10
    assert 0 < sum(reply.stats.refined_rows for reply in replies) < positions * 30_000

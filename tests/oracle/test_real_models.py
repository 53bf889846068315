"""Real weights against `transformers` and against known output."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers

import citric_rs
from agreement import decoding_error
from tiny_models import oracle_logits, relative_error

TEXT = (
    "The lemon is a small evergreen tree that is grown for its sour yellow fruit. The juice holds "
    "about five percent citric acid, and is used in cooking and in cleaning all over the world. "
    "Sailors once carried it on long voyages, because it kept them from falling ill with scurvy."
)


@pytest.fixture(scope="module")
def oracle(smollm_135m):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        smollm_135m, dtype=torch.float32, attn_implementation="eager"
    )
    return partial(oracle_logits, model.eval())


def test_smollm_in_the_reference_mode(smollm_135m, oracle):
    with citric_rs.load(smollm_135m, weights="f32") as llm:
        ids = llm.tokenize(TEXT)
        assert relative_error(llm.logits(ids), oracle(ids)) < 1e-4
        assert decoding_error(llm, oracle, ids[:20], steps=20) < 1e-4


@pytest.mark.parametrize(("weights", "limit"), [("q8", 0.01), ("q4", 0.25)])
def test_smollm_in_the_fast_modes(weights, limit, smollm_135m, oracle):
    with citric_rs.load(smollm_135m, weights=weights, head="exact") as llm:
        ids = llm.tokenize(TEXT)
        found = torch.from_numpy(llm.logits(ids)).log_softmax(-1)
    expected = torch.from_numpy(oracle(ids)).log_softmax(-1)
    divergence = (expected.exp() * (expected - found)).sum(-1).mean()
    assert divergence < limit


def test_stories260k_gives_its_greedy_tokens(shared):
    folder = shared / "data/stories260k"
    with citric_rs.load(folder / "stories260k-f32.gguf", weights="f32") as llm:
        reply = llm.generate([1], max_tokens=200, temperature=0)
    assert reply.token_ids == np.loadtxt(folder / "greedy200.ids", int).tolist()
    assert reply.text.strip() == (folder / "greedy200.txt").read_text().strip()

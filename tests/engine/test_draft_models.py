"""Drafts from a second model. They change the number of steps, and never a token."""

import random

import pytest

import citric_rs
import scripted
import tiny_models
from citric_rs import ModelError, _core

PARAMS = [
    {"temperature": 0},
    {"temperature": 0.9, "top_k": 0, "seed": 1},
    {"temperature": 0.7, "repetition_penalty": 1.3, "logprobs": 1, "seed": 2},
]


def replies(engine, prompts, params, speculate):
    requests = [engine.submit(ids, max_tokens=60, speculate=speculate, **params) for ids in prompts]
    return [it.result().token_ids for it in requests], [it.stats() for it in requests]


@pytest.mark.parametrize("params", PARAMS, ids=["greedy", "sampled", "penalised"])
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5", "lfm2"])
def test_a_model_that_drafts_for_itself_is_right(family, params, load, tiny_folder, text):
    """Only with the request's own noise and penalties, and a cache that follows the stream."""
    prompts = [text(0, 5), text(0, 150), text(1, 40)]
    expected, _ = replies(load(family), prompts, params, 0)
    engine = load(family, draft=_core.Checkpoint(tiny_folder(family)), step_tokens=64)
    for _cold_and_cached in range(2):
        found, stats = replies(engine, prompts, params, 3)
        assert found == expected
        # 60 tokens take 16 steps at best. A few go by while the draft model reads the prompts.
        assert max(it["steps"] for it in stats) <= 22


@pytest.mark.parametrize("draft", ["mistral", "qwen3.5", "lfm2-moe"])
def test_a_model_that_is_mostly_wrong_changes_nothing(draft, load, tiny_folder, text):
    rng = random.Random(draft)
    prompts = [text(seed % 2, rng.randrange(1, 120)) for seed in range(6)]
    params = {"temperature": 1.0, "seed": 0, "logit_bias": dict.fromkeys(text(9, 2), 8.0)}
    expected, _ = replies(load(), prompts, params, 0)
    for kv_budget in (None, 400_000):
        engine = load(draft=_core.Checkpoint(tiny_folder(draft)), threads=2, kv_budget=kv_budget)
        for speculate in (None, 2, 31):
            found, stats = replies(engine, prompts, params, speculate)
            assert found == expected
    assert (
        0 < sum(it["accepted_tokens"] for it in stats) < sum(it["drafted_tokens"] for it in stats)
    )


def test_another_vocabulary_is_refused_by_name(tmp_path, smollm_135m):
    small = tiny_models.shared_build("llama").save(tmp_path / "small")
    with pytest.raises(ModelError, match=r"small cannot draft for .* another vocabulary"):
        citric_rs.load(smollm_135m, draft=small)

    # The sizes agree, but the tokens do not.
    other = tiny_models.build("llama", vocab_size=49152).save(tmp_path / "other")
    scripted.backend().save(str(other / "tokenizer.json"))
    with pytest.raises(ModelError, match="other cannot draft"):
        citric_rs.load(smollm_135m, draft=other)

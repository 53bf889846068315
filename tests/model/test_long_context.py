"""Attention over many segments, which threads share out in different ways."""

import numpy as np
import pytest

import citric_rs
import tiny_models

LENGTH = 700


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    tiny = tiny_models.build("gemma3", max_position_embeddings=1024, sliding_window=200)
    return tiny, tiny.save(tmp_path_factory.mktemp("long"))


def test_agrees_with_transformers(gemma):
    tiny, folder = gemma
    ids = tiny_models.tokens(LENGTH)
    with citric_rs.load(folder, weights="f32") as llm:
        assert tiny_models.relative_error(llm.logits(ids), tiny.logits(ids)) < 1e-4


@pytest.mark.parametrize("kv", ["f16", "int8"])
def test_decoding_on_many_threads_has_the_bits_of_a_prompt_on_one(gemma, kv):
    prompt = tiny_models.tokens(LENGTH)
    with citric_rs.load(gemma[1], kv=kv, threads=7) as llm:
        reply = llm.generate(prompt, max_tokens=80, seed=1, logprobs=0, ignore_eos=True)
    with citric_rs.load(gemma[1], kv=kv, threads=1) as llm:
        scores = llm.score(prompt + list(reply.token_ids))[LENGTH - 1 :]
    decoded = np.array([entry.logprob for entry in reply.logprobs], np.float32)
    np.testing.assert_array_equal(decoded, scores)

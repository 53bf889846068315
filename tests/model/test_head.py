"""The sketch head: when it serves, and how closely it follows the exact head."""

import inspect
import textwrap

import pytest

import citric_rs
import tiny_models
from citric_rs.bench import heads


@pytest.fixture(scope="module")
def unsketchable(tmp_path_factory):
    """Its states are random embeddings: no main directions, and best logits close together."""
    tiny = tiny_models.build("llama", vocab_size=65_536, tie_word_embeddings=False, hidden_size=192)
    for name, tensor in tiny.tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor.zero_()
        elif name == "model.norm.weight":
            tensor.fill_(1)
    return tiny.save(tmp_path_factory.mktemp("unsketchable"))


def test_a_real_model_gets_a_sketch_that_reads_fewer_bytes(smollm, smollm_135m):
    assert smollm.info.head == "sketch"
    with citric_rs.load(smollm_135m, head="exact") as exact:
        assert exact.info.head == "exact"
        assert smollm.info.bytes_per_token < 0.8 * exact.info.bytes_per_token


def test_the_sketch_picks_the_exact_heads_tokens(smollm):
    ids = smollm.tokenize(inspect.getsource(textwrap))[:2000]
    found = smollm.engine.compare_heads(ids)
    assert found["positions"] == 2000
    assert [found[way] for way in heads.MISSES] == [0] * 4
    # It did so itself, and from a small part of the vocabulary.
    for work in found["work"][:3]:
        assert work["fallback_positions"] < 20
        assert work["refined_rows"] < 2000 * smollm.info.vocab_size / 10


def test_stats_count_the_sketchs_work_at_any_top_k(smollm):
    for params in ({"top_k": 0}, {"top_k": 500, "min_p": 0.01, "presence_penalty": 1.0}):
        params |= {"temperature": 1.0, "max_tokens": 16, "ignore_eos": True}
        fallbacks = 0
        for seed in range(8):
            reply, exact = (
                smollm.generate("Once", logprobs=it, seed=seed, **params) for it in (None, 0)
            )
            assert reply.token_ids == exact.token_ids
            assert reply.stats.refined_rows > reply.stats.rescored_rows >= 16
            assert exact.stats.refined_rows == 0
            fallbacks += reply.stats.fallback_positions
        # About one position in a thousand is so flat that the exact head is cheaper.
        assert fallbacks < 0.01 * 8 * 16


def test_a_fixed_shortlist_has_its_size_and_its_risk(unsketchable):
    ids = list(range(100, 160))
    with citric_rs.load(unsketchable, sketch_candidates=16) as llm:
        found = llm.engine.compare_heads(ids)
    assert found["work"][0]["refined_rows"] == 16 * len(ids)
    assert found["greedy_misses"] > 0


def test_a_sketch_that_fits_nothing_still_gives_the_exact_heads_tokens(unsketchable):
    with citric_rs.load(unsketchable, head="sketch") as llm:
        found = llm.engine.compare_heads(list(range(100, 160)))
    assert [found[way] for way in heads.MISSES] == [0] * 4


def test_a_soft_cap_keeps_the_bounds_true(tmp_path):
    tiny = tiny_models.build(
        "gemma4", vocab_size=8192, vocab_size_per_layer_input=8192, final_logit_softcapping=3.0
    )
    with citric_rs.load(tiny.save(tmp_path), head="sketch") as llm:
        found = llm.engine.compare_heads(tiny_models.tokens(60))
    assert [found[way] for way in heads.MISSES] == [0] * 4
    assert found["work"][0]["fallback_positions"] < 10


def test_a_small_vocabulary_gets_the_exact_head(tmp_path):
    with citric_rs.load(tiny_models.shared_build("llama").save(tmp_path)) as llm:
        assert llm.info.head == "exact"
        assert "vocabulary" in llm.info.head_reason


def test_a_sketch_that_fails_its_check_serves_only_if_asked_for(unsketchable):
    for asked, served in [("auto", "exact"), ("sketch", "sketch")]:
        with citric_rs.load(unsketchable, head=asked) as llm:
            assert llm.info.head == served
            assert "failed its check" in llm.info.head_reason


def test_the_sketch_does_not_depend_on_the_threads_that_built_it(
    unsketchable, tmp_path, monkeypatch
):
    built = []
    for threads in (1, 3):
        monkeypatch.setenv("CITRIC_CACHE", str(tmp_path / str(threads)))
        citric_rs.load(unsketchable, head="sketch", threads=threads).close()
        (sketch,) = (tmp_path / str(threads)).glob("*sketch*.safetensors")
        built.append(sketch.read_bytes())
    assert built[0] == built[1]


def test_the_reference_mode_refuses_a_sketch(unsketchable):
    with pytest.raises(citric_rs.CitricError, match="reference mode"):
        citric_rs.load(unsketchable, weights="f32", head="sketch")

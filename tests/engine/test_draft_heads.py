"""Draft heads in the engine: the right state, token and pages reach them, and no token changes."""

import pytest
import torch

import citric_rs
import tiny_models
from tiny_heads import Assistant, MultiTokenHead

WIDTH = 96
GREEDY = {"temperature": 0, "ignore_eos": True}


def silence(module):
    """Its layers then add nothing to the residual stream, and its norms keep directions."""
    for name, tensor in module.state_dict().items():
        module_name = name.removesuffix(".weight")
        if module_name.endswith(("o_proj", "out_proj", "down_proj", "layer_projection")):
            tensor.zero_()
        elif "norm" in name or name.endswith("layer_scalar"):
            tensor.fill_(1)


def counting_model(family):
    """It follows each token below `WIDTH` with the next. Lookup cannot foresee that."""
    tiny = tiny_models.build(family, tie_word_embeddings=False)
    silence(tiny.oracle)
    table = tiny.oracle.model.embed_tokens.weight.data
    table[:] = torch.eye(*table.shape)
    tiny.oracle.lm_head.weight.data[:] = table.roll(1, 0)
    for name, tensor in tiny.oracle.state_dict().items():
        tiny.tensors[name.replace("model.", "model.language_model.", 1)] = tensor.clone()
    return tiny


def counting_bridge():
    """It gives the token's direction if the state is that of the token before, and else another."""
    before = torch.eye(WIDTH).roll(1, 0)
    return torch.cat([2 * torch.eye(WIDTH) - 3 * before.T, 3 * torch.eye(WIDTH) + before], 1)


def load_counting(kind, folder, **options):
    if kind == "multi-token":
        head = MultiTokenHead(counting_model("qwen3.5"))
        silence(head.oracle)
        head.oracle.eh_proj.weight.data[:] = counting_bridge()
        return citric_rs.load(head.save(folder), **options)
    head = Assistant(counting_model("gemma4"), hidden_size=WIDTH)
    silence(head.oracle)
    head.oracle.pre_projection.weight.data[:] = counting_bridge()
    head.oracle.post_projection.weight.data[:] = torch.eye(WIDTH)
    head.oracle.lm_head.weight.data[:] = head.tiny.oracle.lm_head.weight
    return citric_rs.load(head.tiny.save(folder), draft=head.save(folder / "head"), **options)


@pytest.mark.parametrize("kind", ["multi-token", "assistant"])
def test_a_perfect_head_is_always_right(kind, tmp_path):
    starts = [3, 40, 41]
    with load_counting(kind, tmp_path) as llm:
        prompts = [list(range(start)) for start in starts]
        replies = llm.batch(prompts, max_tokens=21, speculate=3, **GREEDY)
    for start, reply in zip(starts, replies, strict=True):
        assert reply.token_ids == list(range(start, start + 21))
        assert reply.stats.accepted_tokens == reply.stats.drafted_tokens >= 14


def test_without_the_head_there_is_nothing_to_draft(tmp_path):
    with load_counting("multi-token", tmp_path, draft=None) as llm:
        reply = llm.generate([0, 1, 2], max_tokens=21, speculate=3, **GREEDY)
    assert reply.stats.accepted_tokens == 0


@pytest.mark.parametrize("kind", ["multi-token", "assistant", "clusters"])
def test_a_random_head_changes_nothing(kind, tmp_path, text):
    """With prefixes that end at a page's edge, long prompts, and too little memory for all."""
    if kind == "multi-token":
        model, draft = MultiTokenHead(tiny_models.shared_build("qwen3.5")).save(tmp_path), "auto"
    else:
        head = Assistant(tiny_models.shared_build("gemma4"), clusters=kind == "clusters")
        model, draft = head.tiny.save(tmp_path), head.save(tmp_path / "head")
    prompts = [text(0, length) for length in (1, 32, 32, 32, 64, 65, 600)]
    params = {"max_tokens": 70, "seed": 1, "temperature": 1, "logit_bias": {7: 6.0, 8: 6.0}}
    with citric_rs.load(model, draft=None) as llm:
        expected = [it.token_ids for it in llm.batch(prompts, speculate=0, **params)]
        scores, choices = llm.score(prompts[-1]), [text(1, 3), text(2, 40), text(3, 1)]
        chances = llm.engine.score_endings(prompts[4][:50], choices).wait()
    for kv_budget in (None, 1_500_000):
        with citric_rs.load(model, draft=draft, kv_budget=kv_budget) as llm:
            assert (llm.score(prompts[-1]) == scores).all()
            assert llm.engine.score_endings(prompts[4][:50], choices).wait() == chances
            for speculate in ("auto", 2, 31):
                replies = llm.batch(prompts, speculate=speculate, **params)
                assert [it.token_ids for it in replies] == expected
    assert sum(it.stats.accepted_tokens for it in replies) > 0

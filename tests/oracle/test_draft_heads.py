"""Qwen3.5's multi-token head and Gemma 4's assistant against `transformers`, on random weights."""

import numpy as np
import pytest

import citric_rs
import tiny_models
from citric_rs import ModelError
from citric_rs._core import Checkpoint
from tiny_heads import Assistant, MultiTokenHead
from tiny_models import relative_error, shared_build

IDS, DRAFT = tiny_models.tokens(63), tiny_models.tokens(3, seed=1)


def traced(model, head, ids=IDS):
    return np.reshape(Checkpoint(model).trace_draft(head, ids, DRAFT), (len(DRAFT) + 1, -1))


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe"])
def test_multi_token_head(family, tmp_path):
    head = MultiTokenHead(shared_build(family))
    found = traced(head.save(tmp_path), Checkpoint(tmp_path).multi_token_head())
    assert relative_error(found, head.logits(IDS, DRAFT)) < 1e-4


def test_multi_token_head_in_a_gguf_file_and_in_one_of_its_own(tmp_path):
    head = MultiTokenHead(shared_build("qwen3.5"))
    file, expected = head.gguf(), head.logits(IDS, DRAFT)
    model = file.save(tmp_path / "model.gguf")
    assert relative_error(traced(model, Checkpoint(model).multi_token_head()), expected) < 1e-4

    file.tensors = {k: v for k, v in file.tensors.items() if "blk.4" in k or "blk" not in k}
    alone = file.save(tmp_path / "mtp-model.gguf")
    assert relative_error(traced(model, Checkpoint.open_draft(alone)), expected) < 1e-4
    with pytest.raises(ModelError, match="multi-token head without its model"):
        citric_rs.load(alone)


def test_a_damaged_multi_token_head_can_be_left_out(tmp_path):
    head = MultiTokenHead(shared_build("qwen3.5"))
    del head.oracle.hnorm
    with pytest.raises(ModelError, match=r"mtp\.pre_fc_norm_hidden.*draft=None"):
        citric_rs.load(head.save(tmp_path))
    citric_rs.load(tmp_path, draft=None).close()


@pytest.mark.parametrize("ids", [IDS[:5], IDS], ids=["within the window", "past it"])
@pytest.mark.parametrize("family", ["gemma4", "gemma4-12b"])
def test_assistant(family, ids, tmp_path):
    head = Assistant(shared_build(family))
    model, expected = head.tiny.save(tmp_path / "model"), head.logits(ids, DRAFT)
    for path in (head.save(tmp_path / "head"), head.gguf().save(tmp_path / "head.gguf")):
        assert relative_error(traced(model, Checkpoint.open_draft(path), ids), expected) < 1e-4


def test_an_assistant_scores_only_its_best_clusters(tmp_path):
    head = Assistant(shared_build("gemma4"), clusters=True)
    model, expected = head.tiny.save(tmp_path / "model"), head.logits(IDS, DRAFT)
    found = traced(model, Checkpoint.open_draft(head.save(tmp_path / "head")))
    is_scored = expected > expected.min(-1, keepdims=True)
    np.testing.assert_array_equal(np.isfinite(found), is_scored)
    assert relative_error(found[is_scored], expected[is_scored]) < 1e-4


def test_an_assistant_is_refused_alone_and_for_another_model(tmp_path):
    head = Assistant(shared_build("gemma4")).save(tmp_path / "head")
    with pytest.raises(ModelError, match="an assistant without its model"):
        citric_rs.load(head)
    for family, reason in [("qwen2", "hidden size of 96, not 224"), ("llama", "other kinds of")]:
        with pytest.raises(ModelError, match=f"made for another model: .*{reason}"):
            citric_rs.load(shared_build(family).save(tmp_path / family), draft=head)

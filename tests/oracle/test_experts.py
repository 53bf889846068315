"""What only mixtures of experts have. `test_families.py` holds them to `transformers`."""

import pytest
import torch

import citric_rs
import tiny_experts
import tiny_models
from agreement import decoding_error
from citric_rs import ModelError
from citric_rs.quantize import convert
from tiny_models import relative_error

IDS = tiny_models.tokens(70)


def logits(folder, **options):
    with citric_rs.load(folder, **options) as llm:
        return llm.logits(IDS)


def test_maple_agrees_with_a_patched_qwen3_moe_and_stays_ternary(tmp_path):
    tiny = tiny_models.maple(hidden_size=256, moe_intermediate_size=128)
    folder, expected = tiny.save(tmp_path), tiny.logits(IDS)
    with citric_rs.load(folder, weights="f32") as llm:
        assert relative_error(llm.logits(IDS), expected) < 1e-4
        assert decoding_error(llm, tiny.logits, IDS[:5], steps=20) < 1e-4
    with citric_rs.load(folder) as llm:
        assert llm.info.bits_per_weight < 2
        assert relative_error(llm.logits(IDS), expected, quantile=0.5) < 0.1


def test_experts_of_one_layer_may_differ_in_type(tmp_path):
    """One is not ternary, so its inputs are rounded in blocks and the others' in groups."""
    tiny = tiny_models.maple(hidden_size=256, moe_intermediate_size=128)
    for name in ("up", "down"):
        tiny.tensors[f"model.layers.0.mlp.experts.2.{name}_proj.weight"][0, 0] = 0.001
    folder = tiny.save(tmp_path)
    found, expected = logits(folder, weights="q8"), logits(folder, weights="f32")
    assert relative_error(found, expected, quantile=0.5) < 0.1


def test_gpt_oss_keeps_its_mxfp4_values(tmp_path):
    tiny = tiny_models.build("gpt-oss")
    tiny_experts.store_as_mxfp4(tiny)
    folder, expected = tiny.save(tmp_path), tiny.logits(IDS)
    assert relative_error(logits(folder, weights="f32"), expected) < 1e-4
    assert relative_error(logits(folder), expected, quantile=0.75) < 0.06


def test_a_step_reads_only_the_experts_in_use(tmp_path):
    found = {}
    for used in (2, 6):
        folder = tiny_models.build("qwen3-moe", num_experts_per_tok=used).save(tmp_path / str(used))
        with citric_rs.load(folder, weights="q8", head="exact") as llm:
            found[used] = llm.info
    assert found[2].weight_bytes == found[6].weight_bytes == found[6].bytes_per_token
    asleep = 3 * 4 * (3 * 96 * 64)
    assert found[6].matrix_weights - found[2].matrix_weights == asleep
    assert found[6].bytes_per_token - found[2].bytes_per_token == asleep * 34 // 32


def test_a_router_that_gives_nan_fails_the_request(tmp_path):
    tiny = tiny_models.build("qwen3-moe")
    tiny.tensors["model.layers.1.mlp.gate.weight"][:, :2] = torch.tensor([3e38, -3e38])
    with (
        citric_rs.load(tiny.save(tmp_path), weights="f32") as llm,
        pytest.raises(ModelError, match="NaN"),
    ):
        llm.generate(IDS, max_tokens=4)


def test_convert_refuses_experts_by_name(tmp_path):
    source = tiny_models.shared_build("qwen3-moe").save(tmp_path / "source")
    with pytest.raises(ModelError, match="mixture of experts"):
        convert(source, tmp_path / "out", weights="q4")

"""Qwen3.5 and Ternary Bonsai 2, in the forms that their files come in."""

import copy

import numpy as np
import pytest

import citric_rs
import tiny_bonsai
import tiny_gguf
import tiny_models
from agreement import decoding_error
from citric_rs import ModelError, _core
from tiny_gguf import quantized
from tiny_models import relative_error

IDS = tiny_models.tokens(70)


def logits(model, folder, **options):
    with citric_rs.load(model.save(folder / "model.gguf"), **options) as llm:
        return llm.logits(IDS)


@pytest.fixture
def qwen():
    return tiny_gguf.from_tiny(tiny_models.shared_build("qwen3.5"), "qwen35")


@pytest.fixture(scope="module")
def shared_bonsai():
    return tiny_bonsai.build("Q2_0")[0]


@pytest.fixture
def bonsai(shared_bonsai):
    return copy.deepcopy(shared_bonsai)


def test_merged_inputs_give_the_logits_of_their_parts(qwen, tmp_path):
    expected = logits(qwen, tmp_path, weights="f32")
    for layer, whole, parts in [
        (0, "attn_qkv_gate", ["attn_qkv", "attn_gate"]),
        (0, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
        (1, "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
    ]:
        values = [qwen.tensors.pop(f"blk.{layer}.{part}.weight").values for part in parts]
        qwen.tensors[f"blk.{layer}.{whole}.weight"] = quantized(np.concatenate(values), "F32")
    np.testing.assert_array_equal(logits(qwen, tmp_path, weights="f32"), expected)


def test_the_list_of_layers_wins_and_the_rest_of_a_multi_token_head_is_left_out(qwen, tmp_path):
    expected = logits(qwen, tmp_path, weights="f32")
    qwen.keys |= {"block_count": 5, "nextn_predict_layers": 1, "full_attention_interval": 4}
    qwen.keys["attention.recurrent_layers"] = [True, False, True, False, False]
    qwen.tensors["blk.4.nextn.enorm.weight"] = qwen.tensors["output_norm.weight"]
    np.testing.assert_array_equal(logits(qwen, tmp_path, weights="f32"), expected)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Q2_0", {}),
        ("PQ2_0", {"tied": False, "grouped": False}),
        ("PTQ1_0", {"block": 32, "signs": False}),
        ("F16", {}),
    ],
    ids=str,
)
def test_rotated_matrices_give_the_logits_of_the_plain_ones(kind, options, tmp_path):
    model, tiny = tiny_bonsai.build(kind, **options)
    expected = tiny.logits(IDS)
    assert relative_error(logits(model, tmp_path, weights="f32"), expected) < 1e-4
    with citric_rs.load(tmp_path / "model.gguf", weights="f32") as llm:
        assert decoding_error(llm, tiny.logits, IDS[:2], steps=20) < 1e-4
    assert relative_error(logits(model, tmp_path, weights="q8"), expected) < 0.1


def test_a_rotated_head_gives_the_same_tokens_through_a_sketch(bonsai, tmp_path):
    path, replies = bonsai.save(tmp_path / "model.gguf"), []
    for head in ("exact", "sketch"):
        with citric_rs.load(path, head=head) as llm:
            replies.append(llm.generate(IDS, max_tokens=30, seed=0, ignore_eos=True).token_ids)
    assert replies[0] == replies[1]


def test_grouped_ternary_takes_no_more_memory_than_its_codes_and_half_scales(bonsai, tmp_path):
    with citric_rs.load(bonsai.save(tmp_path / "model.gguf")) as llm:
        weights = llm.info.matrix_weights + 288 * 256
        codes = 1.625 if _core.cpu()["isa"] == "avx512" else 2
        # The rest is the 8-bit gates, which are padded to whole strips.
        assert 8 * llm.info.weight_bytes / weights < codes + 0.125 + 0.12


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"version": 3}, "version 3"),
        ({"version": 1}, "tied_output"),
        ({"transform": "paley"}, "paley"),
        ({"axis": "output"}, "axis"),
        ({"sign_mode": "hashed"}, "hashed"),
        ({"permutation": [1, 0]}, "prism.hadamard.permutation"),
        ({"block_size": 96}, "power of two"),
        ({"block_size": 256}, "divisor of the 384 columns"),
        ({"sign_widths": [256, 896]}, "without the (384|512) columns"),
        ({"sign_widths": [256, 384]}, "add up"),
        ({"sign_values": [2] * 1152}, "1 or -1"),
        ({"weight_names": ["blk.9.ffn_up.weight"]}, r"blk\.9\.ffn_up"),
        ({"weight_names": ["output_norm.weight"]}, "distinct matrices"),
        ({"inverse_weight_names": ["blk.0.ffn_up.weight"]}, "token_embd"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_rotation_that_is_unclear_is_refused(keys, message, bonsai, tmp_path):
    bonsai.keys |= {f"prism.hadamard.{key}": value for key, value in keys.items()}
    with pytest.raises(ModelError, match=message):
        logits(bonsai, tmp_path)


def test_a_folder_of_rotated_matrices_is_refused(tmp_path):
    folder = tiny_models.shared_build("qwen3.5").save(tmp_path)
    (folder / "hadamard_packing.json").write_text("{}")
    with pytest.raises(ModelError, match=r"stored rotated.*GGUF"):
        citric_rs.load(folder)


def test_a_model_without_attention_runs(tmp_path):
    tiny = tiny_models.build("qwen3.5", layer_types=["linear_attention"] * 4)
    tiny.oracle.config.use_cache = False
    with citric_rs.load(tiny.save(tmp_path), weights="f32") as llm:
        assert decoding_error(llm, tiny.logits, IDS[:1], steps=40) < 1e-4


def test_yarn_lengthens_the_context_that_a_config_left_as_it_was(tmp_path):
    tiny = tiny_models.build("qwen3-yarn", max_position_embeddings=40)
    with citric_rs.load(tiny.save(tmp_path)) as llm:
        assert llm.info.context == 4 * 32

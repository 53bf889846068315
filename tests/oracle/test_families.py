"""Every family against `transformers`, as a tiny random model run well past its window."""

import json

import gguf
import numpy as np
import pytest
import safetensors.numpy

import citric_rs
import tiny_models
from agreement import decoding_error
from citric_rs.quantize import convert
from tiny_configs import YARN, long_rope
from tiny_models import (
    BITNET_FAMILIES,
    CITRIC_FAMILIES,
    FAMILIES,
    FLOAT_FAMILIES,
    relative_error,
    rounded_error,
)

IDS = tiny_models.tokens(70)

# In a BitNet model, a last-bit difference can flip the rounding of an activation to int8. That
# flips others, until the two sides differ by as much as the rounding noise itself, about 3%.
ROUNDED = 5e-2


def tolerance(family):
    return ROUNDED if family in BITNET_FAMILIES else 1e-4


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    def save(family):
        tiny, folder = tiny_models.shared_build(family), root / family
        return tiny, folder if folder.exists() else tiny.save(folder)

    return save


def logits(folder, ids=IDS, **options):
    with citric_rs.load(folder, **options) as llm:
        return llm.logits(ids)


@pytest.mark.parametrize("family", FAMILIES)
def test_reference_mode_in_prefill(family, saved):
    tiny, folder = saved(family)
    assert relative_error(logits(folder, weights="f32"), tiny.logits(IDS)) < tolerance(family)


@pytest.mark.parametrize("family", FAMILIES)
def test_reference_mode_in_cached_decoding(family, saved):
    tiny, folder = saved(family)
    with citric_rs.load(folder, weights="f32") as llm:
        assert decoding_error(llm, tiny.logits, IDS[:5], steps=40) < tolerance(family)


@pytest.mark.parametrize("family", BITNET_FAMILIES)
def test_bitnet_is_exact_until_a_rounding_flips(family, saved):
    """Short prompts seldom meet a flip, so they show what the loose tolerance could hide."""
    tiny, folder = saved(family)
    prompts = [tiny_models.tokens(3, seed) for seed in range(11)]
    with citric_rs.load(folder, weights="f32") as llm:
        errors = [relative_error(llm.logits(ids), tiny.logits(ids)) for ids in prompts]
    assert np.median(errors) < 1e-5


@pytest.mark.parametrize("family", FLOAT_FAMILIES)
def test_fast_mode_at_8_bits(family, saved):
    tiny, folder = saved(family)
    with citric_rs.load(folder, weights="q8") as llm:
        assert rounded_error(family, llm.logits(IDS), tiny.logits(IDS)) < 0.1
        assert llm.info.bits_per_weight == pytest.approx(8.5, rel=0.05)


@pytest.mark.parametrize("family", FLOAT_FAMILIES)
def test_fast_mode_at_4_bits(family, tmp_path, monkeypatch):
    """Four bits change a random model a great deal, so the oracle is given the packed values."""
    monkeypatch.setenv("CITRIC_CACHE", str(tmp_path / "cache"))
    tiny = tiny_models.build(family)
    found = logits(tiny.save(tmp_path))
    (packed,) = (tmp_path / "cache").glob("*.safetensors")
    for name, blocks in safetensors.numpy.load_file(packed).items():
        role, kind = name.rsplit(".", 1)
        sensitive = "gemma4" in family and role.endswith(("down", "projection"))
        steers = role.endswith(("head", "alpha", "beta", "head_gates"))
        assert kind == ("q8_0" if steers or (sensitive and "experts" not in role) else "q4_0")
        if role != "head":
            weight = tiny_models.weight_of(tiny.oracle, role).numpy()
            values = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[kind.upper()])
            values = values[:, : weight.shape[1]]
            # Value heads differ much in size, so calibration gives up more on the small ones.
            # So do the inputs that gpt-oss's biases shift.
            most = 0.09 if role.endswith("delta.output") or family == "gpt-oss" else 0.085
            assert np.linalg.norm(values - weight) < most * np.linalg.norm(weight)
            weight[:] = values
    assert rounded_error(family, found, tiny.logits(IDS)) < 0.1


@pytest.mark.parametrize(
    ("family", "width"), [("llama", 288), ("llama", 384), ("qwen3-moe", 288), ("qwen3-moe", 320)]
)
def test_a_wide_model_makes_up_for_its_rounding_errors(family, width, tmp_path, monkeypatch):
    """That moves the weights further than plain rounding does, to move the outputs less.

    Inputs are rotated where they make whole transforms of 64.
    """
    monkeypatch.setenv("CITRIC_CACHE", str(tmp_path / "cache"))
    tiny = tiny_models.build(family, hidden_size=width)
    found = logits(tiny.save(tmp_path))
    (packed,) = (tmp_path / "cache").glob("*.safetensors")
    errors, tensors = [], safetensors.numpy.load_file(packed)
    sylvester = np.array([[(-1) ** (i & j).bit_count() for i in range(64)] for j in range(64)])
    for name, blocks in tensors.items():
        if name.endswith(".q4_0"):
            role = name.removesuffix(".q4_0")
            weight = tiny_models.weight_of(tiny.oracle, role).numpy()
            values = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType.Q4_0)
            values = values[:, : weight.shape[1]]
            if weight.shape[1] % 64 == 0 and not ("experts" in role and role.endswith("down")):
                values = (values.reshape(-1, 64) @ sylvester).reshape(weight.shape)
                values *= tensors[f"{role}.input.scale"]
            errors.append(np.linalg.norm(values - weight) / np.linalg.norm(weight))
            weight[:] = values
    assert 0.086 < max(errors) < 0.11
    assert rounded_error(family, found, tiny.logits(IDS)) < 0.1


@pytest.mark.parametrize("family", BITNET_FAMILIES + CITRIC_FAMILIES)
def test_fast_mode_of_ternary_models(family, saved):
    tiny, folder = saved(family)

    def oracle(ids):
        return tiny.logits(ids, rounded=True)

    with citric_rs.load(folder) as llm:
        assert llm.info.bits_per_weight <= 2.01
        assert relative_error(llm.logits(IDS), oracle(IDS)) < 0.08
        assert decoding_error(llm, oracle, IDS[:5], steps=40) < 0.08


@pytest.mark.parametrize("family", FAMILIES)
def test_batches_and_drafts_change_no_token(family, saved):
    _, folder = saved(family)
    # A few favoured tokens make the reply repeat itself, which gives the drafter its matches.
    params = {"max_tokens": 40, "seed": 1, "logit_bias": {7: 9.0, 8: 9.0}, "ignore_eos": True}
    prompts = [IDS[:length] for length in (1, 9, 33, 70)]
    with citric_rs.load(folder, prefix_cache=False) as llm:
        alone = [llm.generate(prompt, speculate=0, **params).token_ids for prompt in prompts]
        batched = llm.batch(prompts, speculate=0, **params)
        drafted = llm.batch(prompts, speculate=4, **params)
    assert [reply.token_ids for reply in batched] == alone
    assert [reply.token_ids for reply in drafted] == alone
    accepted = sum(reply.stats.accepted_tokens for reply in drafted)
    assert 0 < accepted < sum(reply.stats.drafted_tokens for reply in drafted)


@pytest.mark.parametrize("family", FLOAT_FAMILIES)
def test_the_spelling_that_transformers_saves(family, tmp_path):
    tiny = tiny_models.shared_build(family)
    tiny.oracle.save_pretrained(tmp_path, max_shard_size="300KB")
    assert "rope_parameters" in json.loads((tmp_path / "config.json").read_text())
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert relative_error(logits(tmp_path, weights="f32"), tiny.logits(IDS)) < 1e-4


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"torch_dtype": "float16"}),
        ("llama", {"torch_dtype": "float32"}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("llama", {"sliding_window": 8}),
        ("llama", {"hidden_size": 30, "num_attention_heads": 3, "num_key_value_heads": 1}),
        ("mistral", {"sliding_window": None}),
        ("qwen3", {"rope_scaling": YARN | {"truncate": False, "beta_slow": 0.5}}),
        ("qwen3", {"rope_scaling": YARN | {"attention_factor": 0.8}}),
        ("qwen3", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 2.0}}),
        ("qwen3.5", {"rope_parameters": YARN | {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}),
        ("qwen3.5", {"linear_num_value_heads": 2, "tie_word_embeddings": False}),
        ("qwen3.5", {"linear_key_head_dim": 44, "linear_value_head_dim": 40}),
        ("qwen3.5", {"linear_conv_kernel_dim": 2, "full_attention_interval": 3}),
        (
            "qwen3.5",
            {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"]},
        ),
        ("gemma3", {"layer_types": ["full_attention"] + ["sliding_attention"] * 3}),
        ("gemma3", {"final_logit_softcapping": 3.0}),
        ("gemma4", {"use_double_wide_mlp": True}),
        ("gemma4", {"hidden_size_per_layer_input": 0}),
        ("llama", {"residual_multiplier": 0.5, "no_rope_layers": [1, 0, 1]}),
        ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
        ("granite", {"embedding_multiplier": 12, "logits_scaling": 8}),
        ("smollm3", {"no_rope_layers": [0, 1, 0, 1, 1]}),
        ("smollm3", {"no_rope_layers": [0] * 5}),
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 2}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 8}),
        ("smollm3", {"sliding_window": 8}),
        ("lfm2", {"block_auto_adjust_ff_dim": False, "conv_L_cache": 40}),
        ("lfm2", {"block_ffn_dim_multiplier": 1.5, "tie_embedding": False}),
        ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False}),
        ("lfm2-moe", {"use_expert_bias": False, "routed_scaling_factor": 2.5}),
        ("lfm2-moe", {"norm_topk_prob": False, "num_experts_per_tok": 6}),
        ("qwen3-moe", {"norm_topk_prob": False, "num_experts": 40, "moe_intermediate_size": 20}),
        ("qwen3-moe", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}),
    ],
    ids=str,
)
def test_variants(family, changes, tmp_path):
    tiny = tiny_models.build(family, **changes)
    expected = tiny.logits(IDS)
    assert relative_error(logits(tiny.save(tmp_path), weights="f32"), expected) < 1e-4
    assert rounded_error(family, logits(tmp_path, weights="q8"), expected) < 0.1


def test_a_model_may_end_in_a_recurrent_layer(tmp_path):
    kinds = ["full_attention", "linear_attention"]
    tiny = tiny_models.build("qwen3.5", num_hidden_layers=2, layer_types=kinds)
    with citric_rs.load(tiny.save(tmp_path), weights="f32") as llm:
        assert decoding_error(llm, tiny.logits, IDS[:5], steps=5) < 1e-4


def test_the_context_chooses_between_the_factors_of_longrope(tmp_path):
    tiny = tiny_models.build("phi3", rope_scaling=long_rope(6, short=[1.1] * 6))
    folder, short = tiny.save(tmp_path), tiny.logits(IDS[:32])
    assert relative_error(logits(folder, IDS[:32], weights="f32", context=32), short) < 1e-4
    assert relative_error(logits(folder, IDS[:32], weights="f32", context=33), short) > 0.01
    assert relative_error(logits(folder, weights="f32"), tiny.logits(IDS)) < 1e-4


@pytest.mark.parametrize("head", ["exact", "sketch"])
def test_suppressed_tokens_are_never_sampled(head, tmp_path):
    folder = tiny_models.shared_build("gemma4-12b").save(tmp_path)

    def reply(**params):
        with citric_rs.load(folder, head=head) as llm:
            return llm.generate(
                IDS, max_tokens=8, temperature=0, ignore_eos=True, **params
            ).token_ids

    favourite = reply()[0]
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [favourite]}))
    assert favourite not in reply() + reply(logit_bias={favourite: 50.0})


@pytest.mark.parametrize("divisor", [0.25, 8.0])
def test_the_sketch_bounds_scaled_logits(divisor, tmp_path):
    tiny = tiny_models.build("granite", vocab_size=8192, logits_scaling=divisor)
    folder, replies = tiny.save(tmp_path), {}
    for head in ("exact", "sketch"):
        with citric_rs.load(folder, head=head) as llm:
            assert llm.info.head == head
            replies[head] = [
                llm.generate(IDS, max_tokens=30, temperature=t, seed=0, ignore_eos=True).token_ids
                for t in (0, 1.0)
            ]
    assert replies["sketch"] == replies["exact"]


def test_conversion_is_the_same_with_the_residual_factor_in_the_weights(tmp_path):
    """A power of two moves from the config into the output projections without rounding."""
    found = []
    for factor in (1.0, 0.25):
        tiny = tiny_models.build("granite", residual_multiplier=factor)
        for name, tensor in tiny.tensors.items():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                tensor /= factor
        source, out = tiny.save(tmp_path / f"source-{factor}"), tmp_path / f"out-{factor}"
        convert(source, out, weights="q4", windows=8, window_tokens=40)
        found.append(logits(out, weights="f32"))
    assert relative_error(*found) < 1e-4

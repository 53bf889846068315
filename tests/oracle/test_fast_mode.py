"""The fast mode against `transformers`, given the same weights and the same roundings.

A difference in the last bit can flip a rounding to int8. That flips others, until the two sides
differ by a few percent. But a position that meets no flip agrees to the precision of a float, while
a real mistake spoils every position. So these tests count the positions that agree.
"""

import sys

import gguf
import numpy as np
import pytest
import safetensors.numpy
import torch

import citric_rs
import tiny_experts
import tiny_models
from citric_rs import _core
from tiny_models import FAMILIES, FLOAT_FAMILIES, relative_error, weight_of

TOLERANCE = 1e-5
LEAST_SHARE = 0.25

# Short, so that many pass through all the layers without a flip. The first position is left out of
# the count, since it attends to itself alone.
SHORT = [tiny_models.tokens(3, seed) for seed in range(32)]
# Past the window, and into a second page of the cache. Only the positions on that page count.
LONG = [tiny_models.tokens(36, seed) for seed in range(24)]
PAGE = 32

ONE_LAYER = {
    "gemma4": {  # The fewest layers that have both kinds of attention, and share a cache.
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
        "num_kv_shared_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "intermediate_size": 64,
    },
    "qwen3.5": {  # One layer of each kind.
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "intermediate_size": 64,
    },
    "qwen2-window": {"max_window_layers": 0},
    "smollm3": {"no_rope_layers": [1]},
    "gemma4-12b": {"layer_types": ["full_attention"], "intermediate_size": 64},
    "lfm2": {"num_hidden_layers": 2, "block_ff_dim": 96},
    "lfm3": {
        "num_hidden_layers": 2,
        "layer_types": ["conv", "sliding_attention"],
        "intermediate_size": 64,
    },
    "lfm2-moe": {"layer_types": ["full_attention"], "num_dense_layers": 0},
    "qwen3.5-moe": {"layer_types": ["full_attention"]},
}
ONE_LAYER["gemma4-moe"] = ONE_LAYER["gemma4-12b"]


def round_rows(x, floor=1e-20):
    """To int8, with a scale for each row."""
    factor = 127 / x.abs().amax(-1, keepdim=True).clamp(min=floor)
    return (x * factor).round() / factor


def round_blocks(x):
    """To int8, with a scale for each 32 values."""
    width = x.shape[-1]
    blocks = torch.nn.functional.pad(x, (0, -width % 32)).unflatten(-1, (-1, 32))
    return round_rows(blocks).flatten(-2)[..., :width]


def use_packed_weights(oracle, cache):
    (packed,) = cache.glob("*.safetensors")
    oracle.lm_head.weight = torch.nn.Parameter(oracle.lm_head.weight.clone())
    for name, blocks in safetensors.numpy.load_file(packed).items():
        role, kind = name.rsplit(".", 1)
        if kind in ("q4_0", "q8_0"):
            weight = oracle.lm_head.weight.data if role == "head" else weight_of(oracle, role)
            values = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[kind.upper()])
            weight[:] = torch.tensor(values[:, : weight.shape[1]])


def round_inputs(tiny):
    for experts in tiny_experts.modules(tiny.oracle):
        tiny_experts.rewrite(experts, prepare=round_blocks)
    for name, module in tiny.oracle.named_modules():
        stays_float = name.endswith(("router.proj", "shared_expert_gate"))
        if stays_float or not isinstance(module, torch.nn.Linear):
            continue
        if tiny.rounding_floor and name != "lm_head":
            module.register_forward_pre_hook(lambda _, x: round_rows(x[0], tiny.rounding_floor))
        else:
            module.register_forward_pre_hook(lambda _, x: round_blocks(x[0]))


def spread(x):
    """The rotation of queries and keys before int8: fixed signs, then a Hadamard transform."""
    width = x.shape[-1]
    matrix = torch.ones(1, 1)
    while width % (2 * len(matrix)) == 0:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    signs = torch.tensor([1.0 if i * i % 67 < 33 else -1.0 for i in range(width)])
    return ((x * signs).unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2) / len(matrix) ** 0.5


def round_cache(oracle, kv, monkeypatch):
    source = sys.modules[type(oracle).__module__]
    attend = source.eager_attention_forward

    def f16(module, query, key, value, *args, **keywords):
        return attend(module, query, key.half().float(), value.half().float(), *args, **keywords)

    def int8(module, query, key, value, *args, **keywords):
        query, key = round_rows(spread(query)), round_rows(spread(key))
        _, weights = attend(module, query, key, value, *args, **keywords)
        value = value.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
        scales = value.abs().amax(-1, keepdim=True) / 127
        # A block of weights is a page of the cache.
        out = round_blocks(weights * scales.mT) @ (value / scales).round()
        return out.transpose(1, 2).contiguous(), weights

    monkeypatch.setattr(source, "eager_attention_forward", {"f16": f16, "int8": int8}[kv])


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Gives the engine's logits and the reference's. It changes the model's oracle."""
    monkeypatch.setenv("CITRIC_CACHE", str(tmp_path / "cache"))

    def compare(tiny, prompts, **options):
        with citric_rs.load(tiny.save(tmp_path / "model"), threads=1, **options) as llm:
            found = np.stack([llm.logits(ids) for ids in prompts])
            round_cache(tiny.oracle, llm.info.kv, monkeypatch)
        use_packed_weights(tiny.oracle, tmp_path / "cache")
        round_inputs(tiny)
        with torch.no_grad():
            return found, tiny.oracle(torch.tensor(prompts)).logits.numpy()

    return compare


def share_that_agrees(found, expected, first):
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return np.mean(errors[:, first:] < TOLERANCE)


@pytest.fixture(params=_core.cpu()["available"])
def isa(request, monkeypatch):
    monkeypatch.setenv("CITRIC_ISA", request.param)


@pytest.mark.parametrize("family", FAMILIES)
def test_all_layers_on_short_prompts(family, isa, compare):
    assert share_that_agrees(*compare(tiny_models.build(family), SHORT), first=1) > LEAST_SHARE


@pytest.mark.parametrize("family", FAMILIES)
def test_one_layer_on_long_prompts(family, isa, compare):
    tiny = tiny_models.build(family, **{"num_hidden_layers": 1} | ONE_LAYER.get(family, {}))
    weights = "q8" if family in FLOAT_FAMILIES else "auto"
    assert share_that_agrees(*compare(tiny, LONG, weights=weights), first=PAGE) > LEAST_SHARE


@pytest.mark.parametrize(
    ("family", "tensor"),
    [
        ("llama", "model.layers.1.post_attention_layernorm.weight"),
        ("qwen3", "model.layers.2.self_attn.k_norm.weight"),
        ("citric", "model.layers.2.mlp.gate_proj.scale"),
    ],
)
def test_an_error_of_one_percent_in_one_scale_shows(family, tensor, compare):
    tiny = tiny_models.build(family)
    tiny.tensors[tensor] *= 1.01
    found, expected = compare(tiny, SHORT)
    assert relative_error(found, expected) < 0.08, "a bound on the worst position misses it"
    assert share_that_agrees(found, expected, first=1) == 0

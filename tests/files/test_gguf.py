"""GGUF files: every family, every type, split files and damaged ones."""

import json
import struct
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import citric_rs
import tiny_gguf
import tiny_models
from agreement import decoding_error
from citric_rs import ModelError, _core
from citric_rs.cli import main
from tiny_gguf import quantized, random_like
from tiny_models import relative_error

IDS = tiny_models.tokens(40)

KEPT = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q1_0"]
KEPT += ["IQ4_NL", "IQ4_XS", "MXFP4"]
TERNARY = ["TQ1_0", "TQ2_0", "I2_S", "Q2_0", "Q2_0 of 128", "PQ2_0", "PTQ1_0"]
WIDENED = ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"]


def logits(path, **options):
    with citric_rs.load(path, **options) as llm:
        return llm.logits(IDS)


@pytest.fixture(scope="module")
def wide():
    """A model whose rows are whole blocks of every type."""
    tiny = tiny_models.build(
        "llama", hidden_size=256, intermediate_size=512, num_attention_heads=4, num_hidden_layers=2
    )
    return tiny_gguf.from_tiny(tiny, "llama")


@pytest.fixture
def small():
    return tiny_gguf.from_tiny(tiny_models.shared_build("qwen3"), "qwen3")


def of_type(model, name, **options):
    rng = np.random.default_rng(0)
    return model.with_matrices(lambda values: random_like(values, name, rng, **options))


def as_floats(model, folder):
    """The same values in F32. One I2_S tensor stays, since the type turns on BitNet's rounding."""
    tensors = {name: quantized(tensor.values, "F32") for name, tensor in model.tensors.items()}
    if any(tensor.type_id == 36 for tensor in model.tensors.values()):
        tensors["token_embd.weight"] = model.tensors["token_embd.weight"]
    return replace(model, tensors=tensors).save(folder / "floats.gguf")


@pytest.mark.parametrize(
    ("family", "architecture"),
    [
        ("llama", "llama"),
        ("llama3", "llama"),
        ("mistral", "llama"),
        ("qwen2", "qwen2"),
        ("qwen3", "qwen3"),
        ("qwen3-yarn", "qwen3"),
        ("qwen3.5", "qwen35"),
        ("gemma3", "gemma3"),
        ("gemma3-multimodal", "gemma3"),
        ("gemma4", "gemma4"),
        ("granite", "granite"),
        ("smollm3", "smollm3"),
        ("ministral3", "mistral3"),
        ("phi3", "phi3"),
        ("minicpm", "minicpm"),
        ("gemma4-12b", "gemma4"),
        ("lfm2", "lfm2"),
        ("lfm3", "lfm3"),
        ("qwen3-moe", "qwen3moe"),
        ("qwen3.5-moe", "qwen35moe"),
        ("gemma4-moe", "gemma4"),
        ("lfm2-moe", "lfm2moe"),
        ("gpt-oss", "gpt-oss"),
    ],
)
def test_families_agree_with_transformers(family, architecture, tmp_path):
    tiny = tiny_models.shared_build(family)
    path = tiny_gguf.from_tiny(tiny, architecture).save(tmp_path / "model.gguf")
    assert relative_error(logits(path, weights="f32"), tiny.logits(IDS)) < 1e-4
    with citric_rs.load(path, weights="f32") as llm:
        assert decoding_error(llm, tiny.logits, IDS[:5], steps=20) < 1e-4


def test_maple_in_tq2_0_keeps_one_scale_a_row(tmp_path):
    tiny = tiny_models.maple(hidden_size=256, moe_intermediate_size=256)
    model = tiny_gguf.from_tiny(tiny, "maple")
    model = model.with_matrices(lambda values: quantized(values, "TQ2_0"), tables=False)
    path, expected = model.save(tmp_path / "model.gguf"), tiny.logits(IDS)
    assert relative_error(logits(path, weights="f32"), expected) < 1e-4
    assert relative_error(logits(path), expected, quantile=0.75) < 0.06


def test_a_granite_file_can_switch_rope_off(tmp_path):
    tiny = tiny_models.build("granite")
    model = tiny_gguf.from_tiny(tiny, "granite")
    model.keys["rope.scaling.finetuned"] = False
    tiny.oracle.model.rotary_emb.inv_freq.zero_()
    path = model.save(tmp_path / "model.gguf")
    assert relative_error(logits(path, weights="f32"), tiny.logits(IDS)) < 1e-4


def test_biases_are_interleaved_like_their_rows(tmp_path):
    tiny = tiny_models.build("llama", attention_bias=True)
    path = tiny_gguf.from_tiny(tiny, "llama").save(tmp_path / "model.gguf")
    assert relative_error(logits(path, weights="f32"), tiny.logits(IDS)) < 1e-4


@pytest.mark.parametrize(
    ("family", "architecture"),
    [
        ("bitnet-2b4t", "bitnet-b1.58"),
        ("bitnet-2b4t", "bitnet-25"),
        ("bitnet-large", "bitnet"),
        ("bitnet-large", "bitnet-b1.58"),
        ("falcon-e", "llama"),
    ],
)
def test_bitnet_gets_its_activation_without_a_key(family, architecture, tmp_path):
    tiny = tiny_models.shared_build(family)
    model = tiny_gguf.from_tiny(tiny, architecture)
    path = model.with_matrices(tiny_gguf.ternary_as_i2_s, tables=False).save(tmp_path / "a.gguf")
    assert relative_error(logits(path, weights="f32"), tiny.logits(IDS)) < 0.05
    assert relative_error(logits(path), tiny.logits(IDS)) < 0.08


def fused(model):
    tensors = dict(model.tensors)
    for name in model.tensors:
        if ".attn_q." in name:
            parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
            tensors[name.replace("attn_q", "attn_qkv")] = tiny_gguf.Stored(
                parts[0].type_id,
                np.concatenate([part.data for part in parts]),
                np.concatenate([part.values for part in parts]),
            )
    return replace(model, tensors=tensors)


@pytest.mark.parametrize(("family", "name"), [("llama", "Q4_0"), ("qwen2", "F32")])
def test_a_fused_qkv_gives_the_logits_of_its_parts(family, name, wide, tmp_path):
    model = (
        wide if family == "llama" else tiny_gguf.from_tiny(tiny_models.shared_build(family), family)
    )
    model = of_type(model, name)
    expected = logits(model.save(tmp_path / "apart.gguf"), weights="q8")
    found = logits(fused(model).save(tmp_path / "fused.gguf"), weights="q8")
    np.testing.assert_array_equal(found, expected)


def test_a_fused_qkv_of_the_wrong_shape_is_named(small, tmp_path):
    model = fused(small)
    model.tensors["blk.1.attn_qkv.weight"] = small.tensors["blk.1.attn_q.weight"]
    with pytest.raises(ModelError, match=r"blk\.1\.attn_qkv\.weight` has shape"):
        citric_rs.load(model.save(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keys": {"general.type": "adapter"}}, "a LoRA adapter"),
        ({"keys": {"general.type": "imatrix"}}, "an importance matrix"),
        ({"architecture": "clip"}, "mmproj"),
        ({"keys": {"tokenizer.ggml.tokens": ["a"]}, "tensors": {}}, "a vocabulary without weights"),
    ],
    ids=["adapter", "imatrix", "mmproj", "vocabulary"],
)
def test_a_file_that_is_no_model_is_called_what_it_is(change, message, small, tmp_path):
    with pytest.raises(ModelError, match=message):
        citric_rs.load(replace(small, **change).save(tmp_path / "model.gguf"))


@pytest.mark.parametrize("name", ["F16", "TQ2_0", "Q8_0"])
def test_scale_tensors_multiply_projections(name, tmp_path):
    tiny = tiny_models.build("bitnet-large", hidden_size=256, intermediate_size=256)
    model = tiny_gguf.from_tiny(tiny, "bitnet")
    scales = {
        key.replace(".weight", ".scale"): quantized(np.abs(tensor.values).max(keepdims=True), "F32")
        for key, tensor in model.tensors.items()
        if key.startswith("blk.") and tensor.values.ndim == 2
    }
    model = model.with_matrices(lambda values: quantized(np.sign(values), name), tables=False)
    path = replace(model, tensors=model.tensors | scales).save(tmp_path / "model.gguf")
    assert relative_error(logits(path), tiny.logits(IDS)) < 0.08


@pytest.mark.parametrize("name", ["F16", "BF16", *KEPT, *TERNARY, *WIDENED])
def test_every_type_decodes_to_its_values(name, wide, tmp_path):
    model = of_type(wide, name)
    path = model.save(tmp_path / "model.gguf")
    expected = logits(as_floats(model, tmp_path), weights="f32")
    np.testing.assert_array_equal(logits(path, weights="f32"), expected)
    # An int8 cache would add noise that has nothing to do with the type.
    fast = logits(path, weights="q8" if "F16" in name else "auto", kv="f16")
    assert relative_error(fast, expected) < 0.06


@pytest.mark.parametrize("name", ["TQ2_0", "Q2_0", "Q2_0 of 128", "I2_S"])
def test_code_3_is_twice_the_scale(name, wide, tmp_path):
    model = of_type(wide, name, code_3=True)
    path = model.save(tmp_path / "model.gguf")
    expected = logits(as_floats(model, tmp_path), weights="f32")
    np.testing.assert_array_equal(logits(path, weights="f32"), expected)
    assert relative_error(logits(path), expected) < 0.1


@pytest.mark.parametrize("name", [*KEPT, *TERNARY, *WIDENED])
def test_values_that_fit_a_format_need_no_cache(name, wide, tmp_path, monkeypatch):
    monkeypatch.setenv("CITRIC_CACHE", str(tmp_path / "cache"))
    model = of_type(wide, name)
    with citric_rs.load(model.save(tmp_path / "model.gguf"), head="exact") as llm:
        assert not (tmp_path / "cache").exists()
        if name in KEPT:
            read = (t for key, t in model.tensors.items() if key != "token_embd.weight")
            assert llm.info.weight_bytes <= 1.1 * sum(tensor.data.nbytes for tensor in read)


@pytest.mark.parametrize("name", ["Q2_K", "IQ4_XS", "TQ2_0", "Q1_0", "IQ3_S", "IQ1_M"])
def test_info_says_which_types_are_widened(name, wide, tmp_path):
    path = of_type(wide, name).save(tmp_path / "model.gguf")
    assert _core.Checkpoint(path).summary()["widened"] == ([name] if name in WIDENED else [])
    text = CliRunner().invoke(main, ["info", str(path)]).output
    assert name in text
    assert ("widened" in text) == (name in WIDENED)


def test_q4_narrows_a_wider_file(wide, tmp_path):
    path = of_type(wide, "Q6_K").save(tmp_path / "model.gguf")
    for weights, bits in [("auto", 6.5625), ("q8", 6.5625), ("q4", 4.5)]:
        with citric_rs.load(path, weights=weights) as llm:
            assert llm.info.bits_per_weight == pytest.approx(bits)


@pytest.mark.parametrize("isa", _core.cpu()["available"])
def test_i2_s_gives_exact_sums_at_the_ends_of_int8(isa, wide, tmp_path, monkeypatch):
    """The layers add nothing, so the head meets embeddings of ±1, which round to ±127."""
    monkeypatch.setenv("CITRIC_ISA", isa)
    rng = np.random.default_rng(0)
    signs = rng.choice([-1, 1], (tiny_models.VOCAB, 256))
    signs[IDS[:2]] = [[1], [-1]]
    codes = rng.integers(0, 3, signs.shape)
    codes[:2] = [[0], [2]]
    model = wide.with_matrices(lambda values: tiny_gguf.i2_s(np.ones_like(values), 1))
    model.tensors["token_embd.weight"] = quantized(signs, "F32")
    model.tensors["output_norm.weight"] = quantized(np.ones(256), "F32")
    model.tensors["output.weight"] = tiny_gguf.i2_s(codes, 127)
    with citric_rs.load(model.save(tmp_path / "model.gguf")) as llm:
        assert llm.info.isa == isa
        for ids in (IDS[:1], IDS):
            sums = 127 * signs[ids] @ (codes - 1).T
            np.testing.assert_array_equal(np.rint(llm.logits(ids)), sums)


def test_version_2(small, tmp_path):
    path = small.save(tmp_path / "model.gguf")
    older = tmp_path / "older"
    older.write_bytes(b"GGUF\2" + path.read_bytes()[5:])
    np.testing.assert_array_equal(logits(older), logits(path))


def test_stop_tokens_come_from_keys_and_from_texts(small, tmp_path):
    texts = [f"t{index}" for index in range(tiny_models.VOCAB)]
    texts[40], texts[41] = "<|im_end|>", "<end_of_turn>"
    ids = {"eos_token_id": 5, "eot_token_id": 6, "eom_token_id": 7, "tokens": texts}
    small.keys |= {f"tokenizer.ggml.{key}": value for key, value in ids.items()}
    config = _core.Checkpoint(small.save(tmp_path / "model.gguf")).config()
    assert config["stop_tokens"] == [5, 6, 7, 40, 41]


def test_split_files(small, tmp_path):
    expected = logits(small.save(tmp_path / "whole.gguf"))
    folder = tmp_path / "split"
    folder.mkdir()
    first, second, third = small.save(folder / "model.gguf", parts=3)
    for path in (first, second, folder):
        np.testing.assert_array_equal(logits(path), expected)

    third.write_bytes(second.read_bytes())
    with pytest.raises(ModelError, match=third.name):
        citric_rs.load(first)
    third.unlink()
    with pytest.raises(ModelError, match=f"{third.name}.*missing"):
        citric_rs.load(first)
    with pytest.raises(ModelError, match="one of 3 parts"):
        citric_rs.load(first.rename(folder / "renamed.gguf"))


HUGE = struct.pack("<Q", 1 << 60)
DAMAGE = {
    "cut in the header": (lambda data: data[:10], "header is cut short"),
    "cut in the metadata": (lambda data: data[:100], "metadata is cut short"),
    "cut in the tensor list": (lambda data: data[:1000], "list of tensors is cut short"),
    "cut in the last tensor": (lambda data: data[:-40], "output_norm.weight` runs past"),
    "empty": (lambda data: b"", "empty"),
    "HTML": (lambda data: b"<!DOCTYPE html><html>Sign in</html>", "HTML"),
    "LFS": (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    "version 1": (lambda data: b"GGUF\1" + data[5:], "version 1"),
    "big-endian": (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
    "huge tensor count": (lambda data: data[:8] + HUGE + data[16:], "impossible count"),
    "huge key count": (lambda data: data[:16] + HUGE + data[24:], "impossible count"),
    "huge string": (lambda data: data[:24] + HUGE + data[32:], "cut short"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damaged_files(case, small, tmp_path):
    damage, message = DAMAGE[case]
    path = small.save(tmp_path / "model.gguf")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=f"model.gguf: .*{message}"):
        citric_rs.load(path)


@pytest.mark.parametrize("weights", ["auto", "f32"])
@pytest.mark.parametrize("tensor", ["blk.1.ffn_up.weight", "output.weight", "token_embd.weight"])
@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "Q4_1", "TQ2_0"])
def test_a_nan_block_scale_gives_no_tokens(name, tensor, weights, wide, tmp_path):
    model = of_type(wide, name)
    offset = tiny_gguf.BLOCK_TYPES[name][3][-1]
    model.tensors[tensor].data[0, offset : offset + 2] = np.float16([np.nan]).view(np.uint8)
    path = model.save(tmp_path / "model.gguf")
    with (
        pytest.raises(citric_rs.CitricError, match=r"NaN|finite"),
        citric_rs.load(path, weights=weights) as llm,
    ):
        llm.generate([0, 5], max_tokens=2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"expert_count": 8}, "mixture of experts"),
        ({"rope.scaling.type": "dynamic"}, "RoPE type `dynamic`"),
        ({"rope.scaling.type": "longrope"}, "`rope_factors_long.weight` is missing"),
        ({"prism.hadamard.version": 1}, "rotation key `prism.hadamard.version` in a qwen3"),
        ({"rope.dimension_count": 16}, "rope.dimension_count"),
        ({"attention.causal": False}, "bidirectional"),
        ({"block_count": 2}, r"`blk\.2\..* has no place"),
        ({"block_count": 4}, r"`blk\.3\..* is missing"),
        ({"block_count": 1 << 30}, "block_count"),
        ({"feed_forward_length": 100}, r"ffn_gate.weight` has shape \[172, 96\]"),
    ],
    ids=json.dumps,
)
def test_keys_that_are_refused(keys, message, small, tmp_path):
    small.keys |= keys
    with pytest.raises(ModelError, match=message):
        citric_rs.load(small.save(tmp_path / "model.gguf"))


def test_an_unknown_architecture_is_named(small, tmp_path):
    with pytest.raises(ModelError, match="architecture `mamba`"):
        citric_rs.load(replace(small, architecture="mamba").save(tmp_path / "model.gguf"))


@pytest.mark.parametrize(("type_id", "name"), [(15, "Q8_K"), (40, "NVFP4"), (999, "999")])
def test_an_unknown_type_is_named(type_id, name, small, tmp_path):
    key = "blk.1.attn_q.weight"
    small.tensors[key] = replace(small.tensors[key], type_id=type_id)
    with pytest.raises(ModelError, match=f"type {name}.* `{key}`"):
        citric_rs.load(small.save(tmp_path / "model.gguf"))

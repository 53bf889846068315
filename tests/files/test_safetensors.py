"""Hugging Face folders and Citric's file: what is found in them, and what is refused."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import citric_rs
import tiny_models
from citric_rs import ModelError
from tiny_models import relative_error

IDS = tiny_models.tokens(20)
UP = "model.layers.1.mlp.up_proj"


def logits(path, **options):
    with citric_rs.load(path, **options) as llm:
        return llm.logits(IDS)


def changed(family, *, config=(), tensors=()):
    """A value of None takes a key or a tensor out."""
    tiny = tiny_models.shared_build(family)

    def merged(old, new):
        new = dict(new)
        return {k: v for k, v in (old | new).items() if v is not None or k not in new}

    return replace(tiny, config=merged(tiny.config, config), tensors=merged(tiny.tensors, tensors))


def rewrite_header(path, change):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    text = json.dumps(change(json.loads(data[8:end]))).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def test_split_files(tmp_path):
    tiny = changed("llama")
    expected = logits(tiny.save(tmp_path / "whole") / "model.safetensors")
    folder = tiny.save(tmp_path / "split", parts=3)
    second = folder / "model-00002-of-00003.safetensors"
    for path in (folder, second):
        np.testing.assert_array_equal(logits(path), expected)
    second.unlink()
    with pytest.raises(ModelError, match=f"{second.name}.*missing"):
        citric_rs.load(folder)


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    folder = changed("llama").save(tmp_path, parts=2)
    index = {"weight_map": {"lm_head.weight": "../model.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ModelError, match="a file in the same folder"):
        citric_rs.load(folder)


def test_stop_tokens_are_the_union_of_both_configs(tmp_path):
    (changed("gemma3").save(tmp_path) / "generation_config.json").write_text('{"eos_token_id": 50}')
    with citric_rs.load(tmp_path) as llm:
        assert llm.stop_tokens == (1, 50, 106)


@pytest.mark.parametrize("family", ["llama3", "gemma3"])
def test_a_tied_matrix_may_be_stored_as_the_head(family, tmp_path):
    table = "model.embed_tokens.weight"
    tiny = changed(family)
    renamed = changed(family, tensors={table: None, "lm_head.weight": tiny.tensors[table]})
    with (
        citric_rs.load(tiny.save(tmp_path / "table")) as expected,
        citric_rs.load(renamed.save(tmp_path / "head")) as found,
    ):
        np.testing.assert_array_equal(found.logits(IDS), expected.logits(IDS))
        assert found.info.parameters == expected.info.parameters


def test_an_untied_model_needs_its_table(tmp_path):
    with pytest.raises(ModelError, match=r"embed_tokens.*missing"):
        citric_rs.load(changed("llama", tensors={"model.embed_tokens.weight": None}).save(tmp_path))


def test_a_tied_model_may_be_saved_without_its_prefix(tmp_path):
    tiny = changed("llama3")
    bare = {name.removeprefix("model."): tensor for name, tensor in tiny.tensors.items()}
    found = logits(replace(tiny, tensors=bare).save(tmp_path / "bare"))
    np.testing.assert_array_equal(found, logits(tiny.save(tmp_path / "whole")))


@pytest.mark.parametrize(
    "keys", [["quantization"], ["quantization_config"], ["quantization", "quantization_config"]]
)
def test_an_mlx_folder_is_called_so(keys, tmp_path):
    config = {key: {"group_size": 64, "bits": 4} for key in keys}
    with pytest.raises(ModelError, match=r"MLX.*float weights"):
        citric_rs.load(changed("llama", config=config).save(tmp_path))


def test_a_peft_folder_stands_for_its_base_unless_it_holds_a_model(tmp_path):
    adapter = tmp_path / "adapter_model.safetensors"
    save_file({f"base_model.model.{UP}.lora_A.weight": torch.zeros(4, 96)}, adapter)
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "./own-base"}')
    for path in (tmp_path, adapter):
        with pytest.raises(ModelError, match=r"adapter.s base model ./own-base cannot be had"):
            citric_rs.load(path)
    assert logits(changed("llama").save(tmp_path)).shape == (len(IDS), tiny_models.VOCAB)


@pytest.mark.parametrize("group", ["tensor", "row", 128, 32])
def test_ternary_floats_are_packed_without_loss(group, tmp_path):
    tiny = tiny_models.build("llama", hidden_size=256, intermediate_size=384, num_attention_heads=4)
    for name, module in tiny_models.projections(tiny.oracle).items():
        weight = module.weight.data
        span = {"tensor": weight.numel(), "row": weight.shape[1]}.get(group, group)
        groups = weight.view(-1, span)
        scales = groups.abs().mean(1, keepdim=True).bfloat16().float()
        groups.copy_((groups / scales).round().clamp(-1, 1) * scales)
        tiny.tensors[f"{name}.weight"] = weight.bfloat16()
    with citric_rs.load(tiny.save(tmp_path)) as llm:
        scale_bits = 32 / (group if isinstance(group, int) else 256)
        assert llm.info.bits_per_weight < 1.63 + scale_bits
        assert relative_error(llm.logits(IDS), tiny.logits(IDS)) < 0.05


def test_citrics_file_is_trusted_only_for_its_offsets(tmp_path):
    tiny = changed("citric")
    expected = logits(tiny.save(tmp_path / "declared"))

    def forget(header):
        for entry in header.values():
            start, end = entry["data_offsets"]
            entry |= {"dtype": "U8", "shape": [end - start]}
        return header

    rewrite_header(tiny.save(tmp_path / "raw") / tiny.file, forget)
    np.testing.assert_array_equal(logits(tmp_path / "raw"), expected)


def test_citrics_two_files_give_the_same_logits(tmp_path):
    found = [logits(changed(name).save(tmp_path / name)) for name in tiny_models.CITRIC_FAMILIES]
    np.testing.assert_array_equal(*found)


def test_citrics_file_without_a_config_is_taken_for_gemma_3_1b(tmp_path):
    (changed("citric").save(tmp_path) / "config.json").unlink()
    with pytest.raises(ModelError, match=r"\[262144, 1152\]"):
        citric_rs.load(tmp_path)


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("llama", {"model_type": "mamba"}, "architecture `mamba`"),
        ("llama", {"model_type": "mixtral"}, "architecture `mixtral`.*qwen3_moe"),
        ("llama", {"model_type": None}, "lacks `model_type`"),
        ("llama", {"hidden_size": None}, "lacks `hidden_size`"),
        ("llama", {"hidden_size": "96"}, "`hidden_size` is"),
        ("llama", {"num_hidden_layers": 10**12}, "`num_hidden_layers` is"),
        ("llama", {"num_key_value_heads": 4}, "divisor of the 6 query heads"),
        ("llama", {"hidden_act": "tanh"}, "activation `tanh`"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "RoPE type `dynamic`"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "`short_factor` is a list of 0"),
        ("qwen3-moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("qwen3-moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3-moe", {"num_experts_per_tok": 7}, "at most the 6 experts"),
        ("qwen3-moe", {"num_experts": 7}, "has shape"),
        ("gpt-oss", {"intermediate_size": 32}, "gate_up_proj` has shape"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "method `gptq`"),
        ("llama", {"num_local_experts": 8}, "mixture of experts"),
        ("qwen3", {"num_experts": 8}, "mixture of experts"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3", {"layer_types": ["linear_attention"] * 4}, "`linear_attention`"),
        ("gemma3", {"layer_types": ["full_attention"]}, "one for each layer"),
    ],
    ids=str,
)
def test_configs_that_are_refused(family, config, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        citric_rs.load(changed(family, config=config).save(tmp_path))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("enable_moe_block", True, "lacks `num_experts`"),
        ("attention_k_eq_v", True, "v_proj.weight` has no place"),
        ("num_kv_shared_layers", 7, "num_kv_shared_layers"),
    ],
)
def test_gemma4_keys_that_do_not_fit_the_weights(key, value, message, tmp_path):
    text = changed("gemma4").config["text_config"] | {key: value}
    with pytest.raises(ModelError, match=message):
        citric_rs.load(changed("gemma4", config={"text_config": text}).save(tmp_path))


def filled(shape, value, dtype=torch.float32):
    return torch.full(shape, value, dtype=dtype)


@pytest.mark.parametrize(
    ("family", "name", "tensor", "message"),
    [
        ("llama", f"{UP}.weight", None, "is missing"),
        ("llama", "lm_head.weight", None, "is missing"),
        ("qwen2", "model.layers.0.self_attn.k_proj.bias", None, "is missing"),
        ("citric", f"{UP}.scale", None, "is missing"),
        ("llama", f"{UP}.weight", filled((96, 172), 1), r"has shape \[96, 172\].*\[172, 96\]"),
        ("llama", "model.norm.weight", filled((95,), 1), r"has shape \[95\]"),
        ("citric", f"{UP}.weight", filled((192, 19), 1, torch.uint8), r"has shape \[192, 19\]"),
        ("falcon-e", f"{UP}.weight", filled((224, 32), 1, torch.uint8), r"has shape \[224, 32\]"),
        ("llama", f"{UP}.bias", filled((172,), 1), "has no place"),
        ("llama", f"{UP}.weight", filled((172, 96), 1, torch.float64), "is not supported"),
        ("llama", f"{UP}.weight", filled((172, 96), np.nan), "holds NaN"),
        ("llama", "lm_head.weight", filled((259, 96), np.inf), "holds NaN, infinite"),
        ("llama", "model.norm.weight", filled((96,), np.nan), "holds NaN"),
        ("bitnet-large", f"{UP}.weight", filled((224, 128), np.nan), "holds NaN"),
        ("falcon-e", f"{UP}.weight_scale", filled((1,), 0), "holds a divisor of zero"),
        ("citric", f"{UP}.scale", filled((1,), np.nan), "holds NaN"),
        ("citric", f"{UP}.weight", filled((192, 20), 250, torch.uint8), "holds codes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tensors_are_named(family, name, tensor, message, tmp_path):
    with pytest.raises(ModelError, match=f"`{name}` {message}"):
        citric_rs.load(changed(family, tensors={name: tensor}).save(tmp_path))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda data: b"", "empty"),
        ("model.safetensors", lambda data: b"<html></html>", "HTML"),
        ("model.safetensors", lambda data: b"\xff" * 100, "neither safetensors nor GGUF"),
        ("model.safetensors", lambda data: data[:100], "within its header"),
        ("model.safetensors", lambda data: data[:-1], "runs past its end"),
        ("config.json", lambda data: data[:-1], "not a JSON object"),
    ],
)
def test_damaged_files(file, damage, message, tmp_path):
    path = changed("llama").save(tmp_path) / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=f"{file}: .*{message}"):
        citric_rs.load(tmp_path)


def test_folders_that_hold_no_one_model(tmp_path):
    with pytest.raises(ModelError, match=r"no \.safetensors or \.gguf file"):
        citric_rs.load(tmp_path)
    for name in ("a.gguf", "b.gguf"):
        (tmp_path / name).touch()
    with pytest.raises(ModelError, match=r"name one of a\.gguf, b\.gguf"):
        citric_rs.load(tmp_path)
    (changed("llama").save(tmp_path) / "config.json").unlink()
    with pytest.raises(ModelError, match=r"no config\.json"):
        citric_rs.load(tmp_path)

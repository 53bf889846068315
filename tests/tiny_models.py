"""Tiny random models of every family, saved as the real ones are published.

    tiny = tiny_models.build("gemma3")
    llm = citric_rs.load(tiny.save(tmp_path), weights="f32")
    assert relative_error(llm.logits(ids), tiny.logits(ids)) < 1e-4

The weights are large and the norms random, so that a mistake anywhere shows in the logits.
"""

import copy
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.bitnet import pack_weights

import tiny_experts
from tiny_configs import CONFIGS, VOCAB

FAMILIES = tuple(CONFIGS)
BITNET_FAMILIES = ("bitnet-large", "bitnet-2b4t", "bitnet-2b4t-masters", "falcon-e")
EXPERT_FAMILIES = ("qwen3-moe", "qwen3.5-moe", "gemma4-moe", "lfm2-moe", "gpt-oss")
CITRIC_FAMILIES = ("citric", "citric-int8")
FLOAT_FAMILIES = tuple(name for name, (_, storage) in CONFIGS.items() if storage == "float")

# How the names of the oracles' modules end, for each role in a layer.
_MODULES = {
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "head_gates": "g_proj",
    "output": "o_proj self_attn.out_proj",
    "conv.input": "conv.in_proj",
    "conv.output": "conv.out_proj",
    "delta.qkv": "in_proj_qkv",
    "delta.gate": "in_proj_z",
    "delta.beta": "in_proj_b",
    "delta.alpha": "in_proj_a",
    "delta.output": "linear_attn.out_proj",
    "gate": "gate_proj w1",
    "up": "up_proj w3",
    "down": "down_proj w2",
    "per_layer.gate": "per_layer_input_gate",
    "per_layer.projection": "per_layer_projection",
}

_FILES = {"trit5": "model-trit5.safetensors", "int8": "model-ternary.safetensors"}


@dataclass
class Tiny:
    config: dict
    """The contents of `config.json`."""
    tensors: dict[str, torch.Tensor]
    file: str
    oracle: transformers.PreTrainedModel
    """In f32, with exactly the stored values."""
    rounding_floor: float | None
    """Set if the model rounds each projection's input to int8."""
    rounds_in_reference: bool

    def save(self, folder, *, parts=1) -> Path:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        if parts == 1:
            save_file(self.tensors, folder / self.file)
            return folder
        files = [f"model-{part:05}-of-{parts:05}.safetensors" for part in range(1, parts + 1)]
        places = {name: files[index % parts] for index, name in enumerate(self.tensors)}
        for file in files:
            save_file({k: v for k, v in self.tensors.items() if places[k] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        return folder

    def logits(self, ids, *, rounded=None) -> np.ndarray:
        """The oracle's logits. `rounded` forces the rounding of activations on or off."""

        def round_input(_, inputs):
            scale = 127 / inputs[0].abs().amax(-1, keepdim=True).clamp(min=self.rounding_floor)
            return (inputs[0] * scale).round().clamp(-128, 127) / scale

        rounded = self.rounds_in_reference if rounded is None else rounded
        modules = projections(self.oracle).values() if rounded else ()
        hooks = [module.register_forward_pre_hook(round_input) for module in modules]
        try:
            return oracle_logits(self.oracle, ids)
        finally:
            for hook in hooks:
                hook.remove()


def build(family, *, seed=0, **overrides) -> Tiny:
    """A new model. `overrides` replace keys of its text config."""
    config, storage = CONFIGS[family]
    config = copy.deepcopy(config | overrides)
    dtype = getattr(torch, config.get("torch_dtype") or config["dtype"])
    oracle = _random_oracle(family, config, dtype, seed)
    tensors = {name: tensor.to(dtype, copy=True) for name, tensor in oracle.state_dict().items()}
    if oracle.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    if storage != "float":
        for name, module in projections(oracle).items():
            tensors |= _ternarize(name, module, storage, dtype)
    config, tensors = _as_published(family, config, tensors)
    return Tiny(
        config,
        tensors,
        _FILES.get(storage, "model.safetensors"),
        oracle,
        rounding_floor=None if storage == "float" else 1e-8 if storage in _FILES else 1e-5,
        rounds_in_reference=family in BITNET_FAMILIES,
    )


@cache
def shared_build(family) -> Tiny:
    """As `build`, made once. Do not change it."""
    return build(family)


def tokens(count, seed=0, vocab=VOCAB) -> list[int]:
    return np.random.default_rng(seed).integers(3, vocab, count).tolist()


def maple(**overrides) -> Tiny:
    return tiny_experts.make_maple(build("qwen3-moe", **overrides))


def rounded_error(family, found, expected) -> float:
    """As `relative_error`, but a rounding may send a few positions to another expert."""
    return relative_error(found, expected, quantile=0.75 if family in EXPERT_FAMILIES else 1)


def relative_error(found, expected, quantile=1) -> float:
    """The relative L2 error at the worst position."""
    assert found.shape == expected.shape
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return float(np.quantile(errors, quantile))


def oracle_logits(oracle, ids) -> np.ndarray:
    with torch.no_grad():
        return oracle(torch.tensor([ids])).logits[0].numpy()


def projections(oracle) -> dict[str, torch.nn.Linear]:
    return {name: module for name, module in oracle.named_modules() if name.endswith("_proj")}


def weight_of(oracle, role) -> torch.Tensor:
    """A view of the oracle's values for a matrix of the packed file."""
    if role == "per_layer.projection":
        return oracle.model.per_layer_model_projection.weight.data
    _, index, name = role.split(".", 2)
    modules = dict(oracle.model.layers[int(index)].named_modules())

    def ending(*ends):
        return next((it for path, it in modules.items() if path.endswith(ends)), None)

    if name.startswith("experts."):
        _, expert, part = name.split(".")
        return tiny_experts.matrices(ending("experts"), int(expert))[part]
    if name in ("gate", "up") and (fused := ending("gate_up_proj")):
        return fused.weight.data.chunk(2)[name == "up"]
    if name in ("query", "key", "value") and (fused := ending("self_attn.qkv_proj")):
        keys = (fused.out_features - fused.in_features) // 2
        return fused.weight.data.split([fused.in_features, keys, keys])["qkv".index(name[0])]
    return ending(*_MODULES[name].split()).weight.data


def _random_oracle(family, config, dtype, seed):
    keys = {k: v for k, v in copy.deepcopy(config).items() if k != "quantization_config"}
    model_type = keys.pop("model_type")
    if family == "bitnet-large":  # `transformers` would take it for a plain Llama.
        model_type = "bitnet"
    oracle = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **keys),
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
    )
    randomize(oracle, model_type, dtype, seed)
    return oracle.eval()


def randomize(module, model_type, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith(("sinks", "_bias")) and "linear_attn" not in name:
            values = noise * (1 if "sinks" in name else 0.2)
        elif name.endswith("conv.conv.weight"):
            values = noise * 0.5 * tensor.shape[2] ** -0.5
        elif ".experts." in name:
            values = noise * tensor.shape[1 if model_type == "gpt_oss" else 2] ** -0.5
        elif tensor.ndim == 2:
            values = noise * tensor.shape[1] ** -0.5 * (2 if "embed" in name else 1)
            if model_type == "qwen3_5_text" and "down_proj" in name:
                values /= 4  # Its recurrent layers magnify the MLP's roundings.
        elif name.endswith(".bias"):
            values = noise * (0.03 if "v_proj" in name else 0.3)
        elif name.endswith("A_log"):  # Some heads remember for long, and others do not.
            values = noise * 1.5 - 3
        elif name.endswith("conv1d.weight"):
            values = noise * 2
        elif model_type.startswith(("gemma3", "qwen3_5")) and "linear_attn" not in name:
            values = noise * 0.2
        elif model_type.startswith("gemma4"):
            # Its scores are unscaled, and its eight layers would magnify every rounding.
            size = 0.2 if "q_norm" in name else 0.5 if ".post_" in name else 1
            values = (1 + noise * 0.2) * size
        else:
            values = 1 + noise * 0.2
        tensor.copy_(values.to(dtype))


def _ternarize(name, module, storage, dtype):
    """Makes the oracle's projection ternary, and returns the tensors that a file holds for it."""
    weight = module.weight.data
    scale = weight.abs().mean().clamp(min=1e-5)
    signs = (weight * (1 / scale)).round().clamp(-1, 1)
    if storage == "masters":
        stored = {}
    elif storage in _FILES:
        codes = trit5(signs) if storage == "trit5" else signs.to(torch.int8)
        stored = {"weight": codes, "scale": scale.reshape(1)}
    else:
        factor = (scale if storage == "packed" else 1 / scale).to(dtype).reshape(1)
        scale = factor.float() if storage == "packed" else 1 / factor.float()
        stored = {"weight": pack_weights(signs.clone()), "weight_scale": factor}
    weight.copy_(signs * scale)
    return {f"{name}.{key}": tensor for key, tensor in stored.items()}


def trit5(signs, padding=2):
    """Five digits a byte. The padding is not zero weights, since a reader must ignore it."""
    digits = torch.nn.functional.pad(signs + 1, (0, -signs.shape[1] % 5), value=padding)
    return (digits.reshape(len(signs), -1, 5) @ 3.0 ** torch.arange(5)).to(torch.uint8)


def _as_published(family, config, tensors):
    def renamed(*pairs):
        names = list(tensors)
        for old, new in pairs:
            names = [name.replace(old, new, 1) for name in names]
        return dict(zip(names, tensors.values(), strict=True))

    if family == "bitnet-large":
        tensors = renamed(("attn_sub_norm", "inner_attn_ln"), ("ffn_sub_norm", "ffn_layernorm"))
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    elif family == "gemma3-multimodal":
        # The published configs leave out whatever has its default value.
        defaults = ("rope_theta", "rope_local_base_freq", "hidden_activation", "rms_norm_eps")
        text = {key: value for key, value in config.items() if key not in defaults}
        config = {"model_type": "gemma3", "eos_token_id": text.pop("eos_token_id")}
        config["text_config"] = text
        tensors = renamed(("model.", "language_model.model."))
        tensors["vision_tower.vision_model.post_layernorm.bias"] = torch.ones(8)
        tensors["multi_modal_projector.mm_input_projection_weight"] = torch.ones(8, 8)
    elif family == "ministral3":
        tied = {"tie_word_embeddings": config["tie_word_embeddings"]}
        config = {"model_type": "mistral3", "text_config": config, **tied}
        tensors = renamed(
            ("model.", "language_model.model."), ("lm_head", "language_model.lm_head")
        )
    elif family == "minicpm":  # The oracle is a Granite.
        config = {key: value for key, value in config.items() if key != "model_type"} | {
            "architectures": ["MiniCPMForCausalLM"],
            "scale_emb": config["embedding_multiplier"],
            "scale_depth": config["residual_multiplier"] * config["num_hidden_layers"] ** 0.5,
            "dim_model_base": config["hidden_size"] / config["logits_scaling"],
        }
        config = {key: it for key, it in config.items() if not key.endswith(("plier", "s_scaling"))}
    elif family == "lfm3":
        tensors = renamed(("g_proj", "gate_proj"))
        config["rope_parameters"]["full_attention"]["rope_type"] = "default"
    elif family == "qwen3-moe":
        tensors = tiny_experts.apart(tensors, ("gate_proj", "up_proj", "down_proj"))
    elif family == "lfm2-moe":
        tensors = tiny_experts.apart(tensors, ("w1", "w3", "w2"))
    elif family in ("gemma4-12b", "gemma4-moe"):
        config = {"model_type": config["model_type"].removesuffix("_text"), "text_config": config}
        if family == "gemma4-12b":
            config["architectures"] = ["Gemma4UnifiedForConditionalGeneration"]
        tensors = renamed(("model.", "model.language_model."))
        tensors["model.vision_embedder.patch_dense.weight"] = torch.ones(8, 8)
    elif family in ("qwen3.5", "qwen3.5-moe"):
        tied = {"tie_word_embeddings": config["tie_word_embeddings"]}
        config = {
            "model_type": config["model_type"][: -len("_text")],
            "text_config": config,
            **tied,
        }
        tensors = renamed(("model.", "model.language_model."))
        tensors["model.visual.patch_embed.proj.weight"] = torch.ones(8, 3, 2, 2)
        tensors["mtp.fc.weight"] = torch.ones(8, 8)
    elif family == "gemma4":
        last = config["num_hidden_layers"] - 1
        for unused in ("k_proj", "v_proj", "k_norm"):
            like = tensors[f"model.layers.1.self_attn.{unused}.weight"]
            tensors[f"model.layers.{last}.self_attn.{unused}.weight"] = torch.ones_like(like)
        config = {"model_type": "gemma4", "eos_token_id": [1, 106], "text_config": config}
        tensors = renamed(("model.", "model.language_model."))
        for sense in ("vision_tower", "audio_tower", "embed_vision", "embed_audio"):
            tensors[f"model.{sense}.input_proj.weight"] = torch.ones(8, 8)
    return config, tensors

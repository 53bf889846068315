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

VOCAB = 259
WINDOW = 8

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 172,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_QWEN2 = _LLAMA | {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "hidden_size": 224,
    "num_attention_heads": 14,
    "rope_theta": 1e6,
    "sliding_window": WINDOW,
    "use_sliding_window": False,
    "max_window_layers": 1,
    "tie_word_embeddings": True,
}
_QWEN3 = _QWEN2 | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 96,
    "num_attention_heads": 4,
    "head_dim": 64,
    "sliding_window": None,
}
# Some pairs keep their speed, some are slowed, and some lie between. Tests run past 32 positions.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "beta_fast": 2}
_QWEN35 = {
    "model_type": "qwen3_5_text",
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "attn_output_gate": True,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "mtp_num_hidden_layers": 1,
    # A value head's result can be near zero, and its norm would then magnify every rounding.
    "rms_norm_eps": 3e-3,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
    "eos_token_id": 2,
}
_GEMMA3 = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "query_pre_attn_scalar": 48,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
    "rope_local_base_freq": 10000,
    "rope_scaling": None,
    "sliding_window": WINDOW,
    "sliding_window_pattern": 3,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "torch_dtype": "bfloat16",
    "bos_token_id": 2,
    "eos_token_id": [1, 106],
}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "vocab_size": VOCAB,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size": 96,
    "hidden_size_per_layer_input": 32,
    "intermediate_size": 192,
    "num_hidden_layers": 8,
    "num_kv_shared_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": None,
    "head_dim": 32,
    "global_head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
    "sliding_window": WINDOW,
    "final_logit_softcapping": 4.0,
    "attention_k_eq_v": False,
    "enable_moe_block": False,
    "use_double_wide_mlp": False,
    "use_bidirectional_attention": None,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
    "bos_token_id": 2,
    "eos_token_id": 1,
}
_GRANITE = _LLAMA | {
    "architectures": ["GraniteForCausalLM"],
    "model_type": "granite",
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
_SMOLLM3 = _LLAMA | {
    "architectures": ["SmolLM3ForCausalLM"],
    "model_type": "smollm3",
    "num_hidden_layers": 5,
    "no_rope_layers": [1, 1, 1, 0, 1],
    "no_rope_layer_interval": 4,
    "rope_theta": 5e6,
    "sliding_window": None,
    "use_sliding_window": False,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
}
_TERNARY_LLAMA = _LLAMA | {"hidden_size": 128, "intermediate_size": 224, "num_attention_heads": 4}
_BITNET = _TERNARY_LLAMA | {
    "architectures": ["BitNetForCausalLM"],
    "model_type": "bitnet",
    "hidden_act": "relu2",
    "rope_theta": 500000.0,
    "tie_word_embeddings": True,
}


def _quantization(**keys):
    return {"quantization_config": {"quant_method": "bitnet", **keys}}


# For each family, its text config and how its projections are stored.
_FAMILIES = {
    "llama": (_LLAMA, "float"),
    "llama3": (
        _LLAMA
        | {
            "head_dim": 32,
            "rope_theta": 500000.0,
            "tie_word_embeddings": True,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 32.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
        "float",
    ),
    "mistral": (
        _LLAMA
        | {
            "architectures": ["MistralForCausalLM"],
            "model_type": "mistral",
            "head_dim": 24,
            "sliding_window": WINDOW,
        },
        "float",
    ),
    "qwen2": (_QWEN2, "float"),
    "qwen2-window": (_QWEN2 | {"use_sliding_window": True}, "float"),
    "qwen3": (_QWEN3, "float"),
    "qwen3-yarn": (_QWEN3 | {"rope_scaling": YARN}, "float"),
    "qwen3.5": (_QWEN35, "float"),
    "gemma3": (_GEMMA3, "float"),
    "gemma3-multimodal": (
        _GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "float",
    ),
    "gemma4": (_GEMMA4, "float"),
    "granite": (_GRANITE, "float"),
    "smollm3": (_SMOLLM3, "float"),
    "bitnet-large": (
        _TERNARY_LLAMA
        | {
            "architectures": ["BitnetForCausalLM"],
            "num_key_value_heads": 4,
            "tie_word_embeddings": True,
            "torch_dtype": "float32",
        },
        "masters",
    ),
    "bitnet-2b4t": (
        _BITNET | _quantization(linear_class="autobitlinear", quantization_mode="offline"),
        "packed",
    ),
    "bitnet-2b4t-masters": (
        _BITNET | _quantization(linear_class="autobitlinear", quantization_mode="online"),
        "masters",
    ),
    "falcon-e": (_TERNARY_LLAMA | _quantization(), "packed-inverse"),
    "citric": (_GEMMA3, "trit5"),
    "citric-int8": (_GEMMA3, "int8"),
}

FAMILIES = tuple(_FAMILIES)
BITNET_FAMILIES = ("bitnet-large", "bitnet-2b4t", "bitnet-2b4t-masters", "falcon-e")
CITRIC_FAMILIES = ("citric", "citric-int8")
FLOAT_FAMILIES = tuple(name for name, (_, storage) in _FAMILIES.items() if storage == "float")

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
    config, storage = _FAMILIES[family]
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


def relative_error(found, expected) -> float:
    """The relative L2 error at the worst position."""
    assert found.shape == expected.shape
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return float(errors.max())


def oracle_logits(oracle, ids) -> np.ndarray:
    with torch.no_grad():
        return oracle(torch.tensor([ids])).logits[0].numpy()


def projections(oracle) -> dict[str, torch.nn.Linear]:
    return {name: module for name, module in oracle.named_modules() if name.endswith("_proj")}


def module_name(role):
    """The oracle's name for a matrix of the packed file."""
    if role == "per_layer.projection":
        return "model.per_layer_model_projection"
    _, layer, name = role.split(".", 2)
    others = {
        "per_layer.gate": "per_layer_input_gate",
        "per_layer.projection": "per_layer_projection",
        "delta.qkv": "linear_attn.in_proj_qkv",
        "delta.gate": "linear_attn.in_proj_z",
        "delta.beta": "linear_attn.in_proj_b",
        "delta.alpha": "linear_attn.in_proj_a",
        "delta.output": "linear_attn.out_proj",
    }
    plain = f"mlp.{name}_proj" if name in ("gate", "up", "down") else f"self_attn.{name[0]}_proj"
    return f"model.layers.{layer}.{others.get(name, plain)}"


def _random_oracle(family, config, dtype, seed):
    keys = {k: v for k, v in copy.deepcopy(config).items() if k != "quantization_config"}
    model_type = keys.pop("model_type")
    if family == "bitnet-large":  # `transformers` would take it for a plain Llama.
        model_type = "bitnet"
    oracle = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **keys),
        dtype=torch.float32,
        attn_implementation="eager",
    )
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in oracle.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim == 2:
            values = noise * tensor.shape[1] ** -0.5 * (2 if "embed" in name else 1)
            if model_type == "qwen3_5_text" and "down_proj" in name:
                values /= 4  # Its recurrent layers magnify the MLP's roundings.
        elif name.endswith(".bias"):
            values = noise * (0.03 if "v_proj" in name else 0.3)
        elif name.endswith("A_log"):  # Some heads remember for long, and others do not.
            values = noise * 1.5 - 3
        elif name.endswith("conv1d.weight"):
            values = noise * 2
        elif model_type in ("gemma3_text", "qwen3_5_text") and "linear_attn" not in name:
            values = noise * 0.2
        elif model_type == "gemma4_text":
            # Its scores are unscaled, and its eight layers would magnify every rounding.
            size = 0.2 if "q_norm" in name else 0.5 if ".post_" in name else 1
            values = (1 + noise * 0.2) * size
        else:
            values = 1 + noise * 0.2
        tensor.copy_(values.to(dtype))
    return oracle.eval()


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
    elif family == "qwen3.5":
        tied = {"tie_word_embeddings": config["tie_word_embeddings"]}
        config = {"model_type": "qwen3_5", "text_config": config, **tied}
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

"""GGUF files of the tiny models, with matrices of any type."""

from dataclasses import dataclass, replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType

import tiny_experts

# For each type: its id, the weights and bytes in a block, and the offsets of its f16 scales.
BLOCK_TYPES = {
    "Q4_0": (2, 32, 18, [0]),
    "Q4_1": (3, 32, 20, [0, 2]),
    "Q5_0": (6, 32, 22, [0]),
    "Q5_1": (7, 32, 24, [0, 2]),
    "Q8_0": (8, 32, 34, [0]),
    "IQ4_NL": (20, 32, 18, [0]),
    "Q2_K": (10, 256, 84, [80, 82]),
    "Q3_K": (11, 256, 110, [108]),
    "Q4_K": (12, 256, 144, [0, 2]),
    "Q5_K": (13, 256, 176, [0, 2]),
    "Q6_K": (14, 256, 210, [208]),
    "IQ4_XS": (23, 256, 136, [0]),
    "IQ3_S": (21, 256, 110, [0]),
    "IQ3_XXS": (18, 256, 98, [0]),
    "IQ2_S": (22, 256, 82, [0]),
    "IQ2_XS": (17, 256, 74, [0]),
    "IQ2_XXS": (16, 256, 66, [0]),
    "IQ1_S": (19, 256, 50, [0]),
    "IQ1_M": (29, 256, 56, []),
    "MXFP4": (39, 32, 17, []),
    "TQ1_0": (34, 256, 54, [52]),
    "TQ2_0": (35, 256, 66, [64]),
    "Q1_0": (41, 128, 18, [0]),
    "Q2_0": (42, 64, 18, [0]),
    "Q2_0 of 128": (42, 128, 34, [0]),
    "PQ2_0": (142, 128, 34, [0]),
    "PTQ1_0": (143, 128, 28, [26]),
}

# What makes a type with two scales average zero, as the ratio of the second to the first.
_SECOND_SCALE = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}

# The architectures whose Q and K the converter reorders.
_INTERLEAVED = ("llama", "granite", "smollm3", "mistral3", "minicpm")

# Architectures that the `gguf` package does not know, and those whose tensors they have.
_RELATIVES = {"lfm3": "lfm2", "maple": "qwen3moe"}

# Ends of names that the package does not map, and their GGUF spellings.
_OWN_NAMES = {
    "self_attn.g_proj.weight": "attn_gate.weight",
    "post_operator_norm.weight": "post_attention_norm.weight",
    "post_ffn_norm.weight": "post_ffw_norm.weight",
    "sinks": "attn_sinks.weight",
    "expert_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}


@dataclass(frozen=True)
class Stored:
    type_id: int
    data: np.ndarray
    values: np.ndarray
    """What the data stands for."""


@dataclass
class Gguf:
    architecture: str
    keys: dict
    """Without the architecture's prefix, but for `tokenizer.*`, `general.*` and `prism.*`."""
    tensors: dict[str, Stored]

    def save(self, path, *, parts=1):
        """Returns the file, or a list of the parts."""
        per_part = -(-len(self.tensors) // parts) if parts > 1 else 0
        writer = gguf.GGUFWriter(path, self.architecture, split_max_tensors=per_part)
        for key, value in self.keys.items():
            is_whole = key.startswith(("tokenizer.", "general.", "prism."))
            name = key if is_whole else f"{self.architecture}.{key}"
            kind = gguf.GGUFValueType.get_type(value)
            is_count = type(value) is int and value >= 0
            writer.add_key_value(name, value, gguf.GGUFValueType.UINT32 if is_count else kind)
        for name, tensor in self.tensors.items():
            # As int8, the writer takes the shape and the type on trust.
            data = np.ascontiguousarray(tensor.data).view(np.int8)
            writer.add_tensor(name, data, raw_shape=tensor.values.shape, raw_dtype=tensor.type_id)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path) if parts > 1 else path

    def with_matrices(self, convert, *, tables=True):
        """`convert(values)` gives each matrix anew."""
        tensors = {
            name: convert(tensor.values)
            if is_matrix(name, tensor) and (tables or name.startswith("blk."))
            else tensor
            for name, tensor in self.tensors.items()
        }
        return replace(self, tensors=tensors)


def is_matrix(name, tensor):
    is_small = any(part in name for part in ("conv1d", "conv.conv", "gate_inp", ".bias"))
    return tensor.values.ndim >= 2 and not is_small


def from_tiny(tiny, architecture) -> Gguf:
    """The oracle's weights in F32, under GGUF's conventions."""
    config = tiny.oracle.config
    layers, heads = config.num_hidden_layers, config.num_attention_heads
    family = "bitnet" if architecture.startswith("bitnet") else architecture
    known = _RELATIVES.get(family, family)
    arch = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == known)
    names = gguf.get_tensor_name_map(arch, layers)
    state = {name: tensor.numpy() for name, tensor in tiny.oracle.state_dict().items()}
    text = tiny.config.get("text_config", tiny.config)
    head_dim = text.get("head_dim", text["hidden_size"] // heads)
    if family.startswith("qwen35"):
        state = dict(_qwen35_tensors(config, state))
    if config.tie_word_embeddings:
        del state["lm_head.weight"]
    tensors = dict(_stacked_experts(tiny.oracle, is_fused=family == "gemma4"))
    for name, values in state.items():
        if ".experts." in name:
            continue
        if family in _INTERLEAVED and ("q_proj" in name or "k_proj" in name):
            halves = values.reshape(-1, 2, head_dim // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if family == "gemma3" and name.endswith("norm.weight"):
            values = values + 1
        name = name.replace("attn_sub_norm", "inner_attn_ln")
        name = name.replace("ffn_sub_norm", "ffn_layernorm")
        name = name.replace("layer_scalar", "layer_scalar.weight")
        own = _OWN_NAMES.get(next(filter(name.endswith, _OWN_NAMES), None))
        name = (
            f"blk.{name.split('.')[2]}.{own}" if own else names.get_name(name, (".weight", ".bias"))
        )
        tensors[name] = quantized(values.squeeze(1) if values.ndim == 3 else values, "F32")

    keys = {
        "block_count": layers,
        "context_length": text["max_position_embeddings"],
        "embedding_length": text["hidden_size"],
        "feed_forward_length": text.get("intermediate_size")
        or len(tensors["blk.0.ffn_up.weight"].values),
        "attention.head_count": heads,
        "attention.head_count_kv": text["num_key_value_heads"],
        "attention.key_length": head_dim,
        "attention.layer_norm_rms_epsilon": text.get("norm_eps") or config.rms_norm_eps,
        "rope.freq_base": float(text.get("rope_theta", 1e6)),
    }
    if text.get("sliding_window") and text.get("use_sliding_window", True):
        keys["attention.sliding_window"] = text["sliding_window"]
    if family in ("granite", "minicpm"):
        keys |= {
            "embedding_scale": config.embedding_multiplier,
            "attention.scale": config.attention_multiplier,
            "residual_scale": config.residual_multiplier,
            "logit_scale": config.logits_scaling,
        }
    if count := text.get("num_experts") or text.get("num_local_experts"):
        keys |= {
            "expert_count": count,
            "expert_used_count": text.get("top_k_experts") or text["num_experts_per_tok"],
            "expert_feed_forward_length": text.get(
                "moe_intermediate_size", text["intermediate_size"]
            ),
            "expert_shared_feed_forward_length": text.get("shared_expert_intermediate_size", 0),
            "leading_dense_block_count": text.get("num_dense_layers", 0),
        }
    if family.startswith("lfm"):
        kv_heads = [text["num_key_value_heads"] * (kind != "conv") for kind in config.layer_types]
        keys |= {"attention.head_count_kv": kv_heads, "shortconv.l_cache": text["conv_L_cache"]}
    if family in ("lfm3", "maple", "gemma4"):
        keys["attention.sliding_window_pattern"] = ["sliding" in it for it in text["layer_types"]]
    if family in ("maple", "phi3"):
        keys["rope.dimension_count"] = int(head_dim * text["partial_rotary_factor"])
    if family == "gpt-oss":
        keys["swiglu_clamp_exp"] = text["swiglu_limit"]

    scaling = text.get("rope_scaling") or text.get("rope_parameters") or {}
    if family.startswith("qwen35"):
        keys |= {
            "rope.freq_base": text["rope_parameters"]["rope_theta"],
            "rope.dimension_count": head_dim // 4,
            "rope.dimension_sections": [*text["rope_parameters"]["mrope_section"], 0],
            "attention.value_length": head_dim,
            "full_attention_interval": text["full_attention_interval"],
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
        }
    elif scaling.get("rope_type") == "yarn":
        keys |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": scaling["factor"],
            "rope.scaling.original_context_length": scaling["original_max_position_embeddings"],
            "rope.scaling.yarn_beta_fast": float(scaling["beta_fast"]),
            "rope.scaling.yarn_log_multiplier": scaling.get("mscale_all_dim", 0.0),
            "rope.freq_base": scaling.get("rope_theta", keys["rope.freq_base"]),
            "attention.temperature_scale": scaling.get("llama_4_scaling_beta", 0.0),
        }
    elif "long_factor" in scaling:
        keys["rope.scaling.original_context_length"] = 32
        keys["rope.scaling.attn_factor"] = float(tiny.oracle.model.rotary_emb.attention_scaling)
        for kind in ("long", "short"):
            tensors[f"rope_factors_{kind}.weight"] = quantized(
                np.array(scaling[f"{kind}_factor"]), "F32"
            )
    elif family == "lfm3":
        tensors["output_norm.weight"] = tensors.pop("token_embd_norm.weight")
        tensors["rope_freqs.weight"] = quantized(np.repeat([1, 1e30], head_dim // 4), "F32")
    elif family == "gemma3":
        keys["attention.sliding_window_pattern"] = text["sliding_window_pattern"]
        keys["attention.scale"] = text["query_pre_attn_scalar"] ** -0.5
        if scaling:
            keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": scaling["factor"]}
    elif family == "gemma4":
        keys |= {
            "attention.key_length": text["global_head_dim"],
            "attention.key_length_swa": head_dim,
            "attention.head_count_kv": [
                ("full" in kind and text["num_global_key_value_heads"])
                or text["num_key_value_heads"]
                for kind in text["layer_types"]
            ],
            "attention.shared_kv_layers": text["num_kv_shared_layers"],
            "embedding_length_per_layer_input": text["hidden_size_per_layer_input"],
            "final_logit_softcapping": text["final_logit_softcapping"],
        }
        pairs = np.arange(text["global_head_dim"] // 2)
        divisors = np.where(pairs < len(pairs) // 4, 1, 1e30)
        tensors["rope_freqs.weight"] = quantized(divisors, "F32")
    elif scaling:
        plain = text["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
        divisors = plain / tiny.oracle.model.rotary_emb.inv_freq.numpy()
        tensors["rope_freqs.weight"] = quantized(divisors, "F32")
    return Gguf(architecture, keys, tensors)


def _stacked_experts(oracle, is_fused):
    for path, experts in oracle.named_modules():
        if not path.endswith(".experts"):
            continue
        each = [tiny_experts.matrices(experts, index) for index in range(len(experts.down_proj))]
        found = {f"{name}_exps.weight": np.stack([own[name] for own in each]) for name in each[0]}
        if is_fused:
            parts = [found.pop(f"{name}_exps.weight") for name in ("gate", "up")]
            found["gate_up_exps.weight"] = np.concatenate(parts, 1)
        if hasattr(experts, "down_proj_bias"):
            both, down = experts.gate_up_proj_bias.data.numpy(), experts.down_proj_bias.data.numpy()
            found |= {
                "gate_exps.bias": both[:, 0::2],
                "up_exps.bias": both[:, 1::2],
                "down_exps.bias": down,
            }
        for name, values in found.items():
            yield f"blk.{path.split('.')[2]}.ffn_{name}", quantized(values, "F32")


def tiled(config, values):
    """Rows that belong to value heads, in the order of GGUF files."""
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    return (
        values.reshape(key_heads, value_heads // key_heads, -1).swapaxes(0, 1).reshape(values.shape)
    )


def _qwen35_tensors(config, state):
    first_value = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    for name, values in state.items():
        if "conv1d" in name or "in_proj_qkv" in name:
            values = np.concatenate([values[:first_value], tiled(config, values[first_value:])])
        elif "out_proj" in name:
            values = tiled(config, values.T).T
        elif "linear_attn" in name and "norm" not in name:
            values = tiled(config, -np.exp(values) if name.endswith("A_log") else values)
        elif "linear_attn" not in name and name.endswith("norm.weight"):
            values = values + 1
        yield name.replace("dt_bias", "dt_proj.bias"), values.squeeze()


def quantized(values, name) -> Stored:
    """In one of the types that the `gguf` package can write."""
    kind = GGMLQuantizationType[name]
    data = gguf.quants.quantize(values.astype(np.float32), kind)
    return Stored(kind.value, data, gguf.quants.dequantize(data, kind))


def i2_s(codes, scale) -> Stored:
    planes = codes.astype(np.uint8).reshape(-1, 4, 32) << np.uint8([[6], [4], [2], [0]])
    trailer = np.float32([scale] + [0] * 7).view(np.uint8)
    data = np.concatenate([planes.sum(1, dtype=np.uint8).ravel(), trailer])
    return Stored(36, data, (codes.astype(np.float32) - 1) * np.float32(scale))


def ternary_as_i2_s(values) -> Stored:
    return i2_s(np.sign(values) + 1, np.abs(values).max())


def random_like(values, name, rng, *, code_3=False, grouped=False) -> Stored:
    """Random data of a type, with about the size of `values`.

    Code 3 is twice a ternary scale. `grouped` gives Q2_0 a scale for each 128 weights.
    """
    if name in ("F32", "F16", "BF16"):
        return quantized(values, name)
    if name == "I2_S":
        return i2_s(rng.integers(0, 3 + code_3, values.shape), values.std())
    type_id, weights, size, offsets = BLOCK_TYPES[name]
    blocks = rng.integers(0, 256, (values.size // weights, size), np.uint8)
    if name.startswith(("TQ2_0", "Q2_0", "PQ2_0")) and not code_3:
        blocks &= ~(blocks >> 1 & 0x55)

    def decode(scales):
        for offset, ratio in zip(offsets, (1, _SECOND_SCALE.get(name)), strict=False):
            blocks[:, offset : offset + 2] = (scales * ratio).astype(np.float16).view(np.uint8)
        if name == "MXFP4":
            blocks[:, :1] = 128 + np.log2(abs(scales)).round()
        elif name == "IQ1_M":  # Its scale lies in four nibbles.
            nibbles = scales.astype(np.float16).view(np.uint16) >> np.uint16([0, 4, 8, 12]) & 15
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
        if type_id < 41:
            return gguf.quants.dequantize(blocks, GGMLQuantizationType(type_id))
        if name == "PTQ1_0":
            runs = [(blocks[:, :16], 5), (blocks[:, 16:24], 5), (blocks[:, 24:26], 4)]
            digits = [
                run.astype(int) * 3**n % 256 * 3 // 256 for run, count in runs for n in range(count)
            ]
            return (np.hstack(digits).astype(np.float32) - 1) * blocks[:, 26:].copy().view(
                np.float16
            )
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        codes = 2 * bits if name == "Q1_0" else bits[:, 0::2] + 2 * bits[:, 1::2]
        return (codes - 1) * blocks[:, :2].copy().view(np.float16)

    scales = rng.uniform(0.5, 1.5, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1))
    if name == "Q2_0" and grouped:
        scales[1::2] = scales[::2]
    decoded = decode(scales * values.std() / decode(scales).std())
    return Stored(type_id, blocks, decoded.reshape(values.shape))

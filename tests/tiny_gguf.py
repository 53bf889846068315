"""GGUF files of the tiny models, with matrices of any type."""

from dataclasses import dataclass, replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType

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
_INTERLEAVED = ("llama", "granite", "smollm3")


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
    return tensor.values.ndim == 2 and "conv1d" not in name


def from_tiny(tiny, architecture) -> Gguf:
    """The oracle's weights in F32, under GGUF's conventions."""
    config = tiny.oracle.config
    layers, heads = config.num_hidden_layers, config.num_attention_heads
    family = "bitnet" if architecture.startswith("bitnet") else architecture
    arch = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(arch, layers)
    state = {name: tensor.numpy() for name, tensor in tiny.oracle.state_dict().items()}
    if family == "qwen35":
        head_dim, state = config.head_dim, dict(_qwen35_tensors(config, state))
    else:
        head_dim = len(state["model.layers.0.self_attn.q_proj.weight"]) // heads
    if config.tie_word_embeddings:
        del state["lm_head.weight"]
    tensors = {}
    for name, values in state.items():
        if family in _INTERLEAVED and ("q_proj" in name or "k_proj" in name):
            halves = values.reshape(-1, 2, head_dim // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if family == "gemma3" and name.endswith("norm.weight"):
            values = values + 1
        name = name.replace("attn_sub_norm", "inner_attn_ln")
        name = name.replace("ffn_sub_norm", "ffn_layernorm")
        name = name.replace("layer_scalar", "layer_scalar.weight")
        tensors[names.get_name(name, (".weight", ".bias"))] = quantized(values, "F32")

    text = tiny.config.get("text_config", tiny.config)
    keys = {
        "block_count": layers,
        "context_length": text["max_position_embeddings"],
        "embedding_length": text["hidden_size"],
        "feed_forward_length": text["intermediate_size"],
        "attention.head_count": heads,
        "attention.head_count_kv": text["num_key_value_heads"],
        "attention.key_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(text.get("rope_theta", 1e6)),
    }
    if text.get("sliding_window") and text.get("use_sliding_window", True):
        keys["attention.sliding_window"] = text["sliding_window"]
    if family == "granite":
        keys |= {
            "embedding_scale": text["embedding_multiplier"],
            "attention.scale": text["attention_multiplier"],
            "residual_scale": text["residual_multiplier"],
            "logit_scale": text["logits_scaling"],
        }
    if family == "qwen35":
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
    elif family == "qwen3" and (scaling := text["rope_scaling"]):
        keys |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": scaling["factor"],
            "rope.scaling.original_context_length": scaling["original_max_position_embeddings"],
            "rope.scaling.yarn_beta_fast": float(scaling["beta_fast"]),
        }
    elif family == "gemma3":
        keys["attention.sliding_window_pattern"] = text["sliding_window_pattern"]
        keys["attention.scale"] = text["query_pre_attn_scalar"] ** -0.5
        if scaling := text["rope_scaling"]:
            keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": scaling["factor"]}
    elif family == "gemma4":
        keys |= {
            "attention.key_length": text["global_head_dim"],
            "attention.key_length_swa": head_dim,
            "attention.sliding_window_pattern": ["sliding" in kind for kind in text["layer_types"]],
            "attention.shared_kv_layers": text["num_kv_shared_layers"],
            "embedding_length_per_layer_input": text["hidden_size_per_layer_input"],
            "final_logit_softcapping": text["final_logit_softcapping"],
        }
        pairs = np.arange(text["global_head_dim"] // 2)
        divisors = np.where(pairs < len(pairs) // 4, 1, 1e30)
        tensors["rope_freqs.weight"] = quantized(divisors, "F32")
    elif text["rope_scaling"]:
        plain = text["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
        divisors = plain / tiny.oracle.model.rotary_emb.inv_freq.numpy()
        tensors["rope_freqs.weight"] = quantized(divisors, "F32")
    return Gguf(architecture, keys, tensors)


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

"""Shapes that are published as GGUF files, so that other engines can run the very same file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from citric_rs.bench import random_blocks
from citric_rs.support import extras


def _qwen3(layers: int, hidden: int, mlp: int, heads: int, trained: int) -> dict[str, Any]:
    return {
        "block_count": layers,
        "embedding_length": hidden,
        "feed_forward_length": mlp,
        "vocab_size": 151669,
        "context_length": 4 * trained,
        "attention.head_count": heads,
        "attention.head_count_kv": 8,
        "attention.key_length": 128,
        "attention.value_length": 128,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 4.0,
        "rope.scaling.original_context_length": trained,
    }


def _qwen35(layers: int, hidden: int, mlp: int, heads: tuple[int, int, int]) -> dict[str, Any]:
    query_heads, kv_heads, value_heads = heads
    return {
        "block_count": layers,
        "embedding_length": hidden,
        "feed_forward_length": mlp,
        "vocab_size": 248320,
        "context_length": 262144,
        "attention.head_count": query_heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
        "ssm.group_count": 16,
        "ssm.time_step_rank": value_heads,
        "ssm.state_size": 128,
        "ssm.inner_size": 128 * value_heads,
        "ssm.conv_kernel": 4,
    }


def _qwen3_moe(layers: int, heads: int, experts: int, size: int) -> dict[str, Any]:
    keys = _qwen3(layers, 2048, 6144, heads, trained=10240)
    return {key: value for key, value in keys.items() if "scaling" not in key} | {
        "vocab_size": 151936,
        "attention.head_count_kv": 4,
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": size,
    }


_MAPLE = _qwen3_moe(24, heads=16, experts=256, size=512) | {
    "attention.sliding_window": 512,
    "attention.sliding_window_pattern": [True, True, True, False] * 6,
    "rope.dimension_count": 64,
    "swiglu_clamp_exp": [7.0] * 24,
}
_LFM2 = {
    "block_count": 16,
    "embedding_length": 2048,
    "feed_forward_length": 8192,
    "vocab_size": 65536,
    "context_length": 128000,
    "attention.head_count": 32,
    "attention.head_count_kv": [8 * (layer in (2, 5, 8, 10, 12, 14)) for layer in range(16)],
    "attention.key_length": 64,
    "attention.value_length": 64,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 1e6,
    "shortconv.l_cache": 3,
}

# Random layers make all tokens' states alike, and so would send all to the same experts. In a
# mixture of experts the embeddings are this much larger, so that they keep the states apart.
_EMBEDDING_GAIN = 200


@dataclass(frozen=True)
class GgufShape:
    architecture: str
    config: Mapping[str, Any]
    """The keys under the architecture's name."""
    kind: str
    """Q1_0, Q2_0, TQ2_0, Q4_0 or Q4_K_M; or F16, with ternary values."""
    is_tied: bool = True
    rotation: int = 0
    """The size of the Hadamard blocks, if the matrices are stored rotated."""

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...], str]]:
        """The name, shape and type of each."""
        config, hidden = self.config, self.config["embedding_length"]
        table = (config["vocab_size"], hidden)
        yield "token_embd.weight", table, self._type("output", 0)
        final_norm = "token_embd_norm" if self.architecture == "lfm2" else "output_norm"
        yield f"{final_norm}.weight", (hidden,), "F32"
        if not self.is_tied:
            yield "output.weight", table, self._type("output", 0)
        for layer in range(config["block_count"]):
            for name, shape in self._layer(layer).items():
                is_matrix = len(shape) >= 2 and not name.endswith(("conv1d", "conv", "gate_inp"))
                whole = name if name in ("ssm_a", "ssm_dt.bias") else f"{name}.weight"
                yield f"blk.{layer}.{whole}", shape, self._type(name, layer) if is_matrix else "F32"

    def _layer(self, index: int) -> dict[str, tuple[int, ...]]:
        config, is_hybrid = self.config, self.architecture == "qwen35"
        hidden, mlp = config["embedding_length"], config["feed_forward_length"]
        shapes: dict[str, tuple[int, ...]] = {
            "attn_norm": (hidden,),
            "post_attention_norm" if is_hybrid else "ffn_norm": (hidden,),
        }
        if count := config.get("expert_count"):
            mlp = config["expert_feed_forward_length"]
            shapes["ffn_gate_inp"] = count, hidden
        end, stack = ("_exps", (count,)) if count else ("", ())
        shapes |= {
            f"ffn_gate{end}": (*stack, mlp, hidden),
            f"ffn_up{end}": (*stack, mlp, hidden),
            f"ffn_down{end}": (*stack, hidden, mlp),
        }
        kv_heads = config["attention.head_count_kv"]
        kv_heads = kv_heads[index] if isinstance(kv_heads, list) else kv_heads
        if not kv_heads:
            return shapes | {
                "shortconv.in_proj": (3 * hidden, hidden),
                "shortconv.conv": (hidden, config["shortconv.l_cache"]),
                "shortconv.out_proj": (hidden, hidden),
            }
        if is_hybrid and (index + 1) % config["full_attention_interval"]:
            heads, values = config["ssm.time_step_rank"], config["ssm.inner_size"]
            channels = 2 * config["ssm.group_count"] * config["ssm.state_size"] + values
            return shapes | {
                "attn_qkv": (channels, hidden),
                "attn_gate": (values, hidden),
                "ssm_beta": (heads, hidden),
                "ssm_alpha": (heads, hidden),
                "ssm_conv1d": (channels, config["ssm.conv_kernel"]),
                "ssm_a": (heads,),
                "ssm_dt.bias": (heads,),
                "ssm_norm": (config["ssm.state_size"],),
                "ssm_out": (hidden, values),
            }
        size = config["attention.key_length"]
        queries = config["attention.head_count"] * size
        keys = kv_heads * size
        return shapes | {
            "attn_q": (queries * (1 + is_hybrid), hidden),
            "attn_k": (keys, hidden),
            "attn_v": (keys, hidden),
            "attn_q_norm": (size,),
            "attn_k_norm": (size,),
            "attn_output": (hidden, queries),
        }

    def _type(self, name: str, layer: int) -> str:
        if name == "output" and self.kind in ("Q4_0", "TQ2_0"):
            return "Q6_K" if self.kind == "Q4_0" else "Q4_K"
        if self.kind != "Q4_K_M":
            return "F16" if name in ("ssm_beta", "ssm_alpha") else self.kind
        # The outer eighths of the layers and every third between get more bits.
        count = self.config["block_count"]
        is_wide = not count // 8 <= layer < 7 * count // 8 or (layer - count // 8) % 3 == 2
        is_sensitive = name in ("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps")
        return "Q6_K" if name == "output" or (is_wide and is_sensitive) else "Q4_K"

    def write(self, path: Path) -> None:
        with extras.needing("bench"):
            import gguf
        import numpy as np

        keys = {f"{self.architecture}.{key}": value for key, value in self.config.items()}
        keys |= {"tokenizer.ggml.model": "no_vocab"} | self._rotation_keys()
        writer = gguf.GGUFWriter(path, self.architecture)
        for key, value in keys.items():
            found = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if type(value) is int else found
            )
        for name, shape, kind in self.tensors():
            type_id: Any = random_blocks.TYPES[kind].id
            size = random_blocks.size(shape, kind)
            writer.add_tensor_info(name, shape, np.dtype(np.int8), size, type_id)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        rng = np.random.default_rng(0)
        for name, shape, kind in self.tensors():
            if kind == "F32" and "gate_inp" not in name:
                writer.write_tensor_data(np.full(shape, -0.1 if "ssm_a" in name else 0.5, "f4"))
                continue
            is_raised = name == "token_embd.weight" and "expert_count" in self.config
            gain = _EMBEDDING_GAIN if is_raised else 1
            writer.write_tensor_data(random_blocks.matrix(shape, kind, rng, gain))
        writer.close()

    def _rotation_keys(self) -> dict[str, Any]:
        if not self.rotation:
            return {}
        rotated = {name: shape[1] for name, shape, kind in self.tensors() if kind == self.kind}
        widths = sorted(set(rotated.values()))
        keys = {
            "version": 1 + self.is_tied,
            "tied_output": self.is_tied,
            "transform": "normalized-sylvester-walsh-hadamard",
            "axis": "input-last-dimension",
            "block_size": self.rotation,
            "sign_mode": "explicit",
            "sign_widths": widths,
            "sign_values": [1 - 2 * (index.bit_count() % 3 == 0) for index in range(sum(widths))],
            "weight_names": [name for name in rotated if name != "token_embd.weight"],
            "inverse_weight_names": ["token_embd.weight"],
            "gdn_v_grouped": True,
        }
        return {f"prism.hadamard.{key}": value for key, value in keys.items()}


_QWEN3_1_7B = _qwen3(28, 2048, 6144, heads=16, trained=8192)

SHAPES = {
    "bonsai-1.7b": GgufShape("qwen3", _QWEN3_1_7B, "Q1_0"),
    "ternary-bonsai-1.7b": GgufShape("qwen3", _QWEN3_1_7B, "Q2_0"),
    "ternary-bonsai-8b": GgufShape(
        "qwen3", _qwen3(36, 4096, 12288, heads=32, trained=16384), "Q2_0", is_tied=False
    ),
    "ternary-bonsai-2-2b": GgufShape(
        "qwen35", _qwen35(24, 2048, 6144, heads=(8, 2, 16)), "Q2_0", rotation=512
    ),
    "ternary-bonsai-2-27b": GgufShape(
        "qwen35", _qwen35(64, 5120, 17408, heads=(24, 4, 48)), "Q2_0", is_tied=False, rotation=1024
    ),
    "qwen3.5-4b": GgufShape("qwen35", _qwen35(32, 2560, 9216, heads=(16, 4, 32)), "Q4_K_M"),
    "lfm2-1.2b": GgufShape("lfm2", _LFM2, "Q4_0"),
    "maple": GgufShape("maple", _MAPLE, "TQ2_0", is_tied=False),
    "qwen3-30b-a3b": GgufShape("qwen3moe", _qwen3_moe(48, 32, 128, 768), "Q4_K_M", is_tied=False),
    "qwen3-30b-a3b-16-layers": GgufShape(
        "qwen3moe", _qwen3_moe(16, 32, 128, 768), "Q4_K_M", is_tied=False
    ),
}

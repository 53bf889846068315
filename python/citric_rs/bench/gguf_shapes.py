"""Shapes that are published as GGUF files, so that other engines can run the very same file."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from citric_rs.support import extras

if TYPE_CHECKING:
    from numpy.typing import NDArray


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


@dataclass(frozen=True)
class _Type:
    id: int
    weights: int
    """In a run that shares its scales."""
    size: int
    scales: Mapping[int, float]
    """The usual size of the f16 at each offset."""


_TYPES = {
    "Q1_0": _Type(41, 128, 18, {0: 0.02}),
    "Q2_0": _Type(42, 128, 36, {0: 0.02, 18: 0.02}),
    "Q4_K": _Type(12, 256, 144, {0: 1e-4, 2: 7.5e-4}),
    "Q6_K": _Type(14, 256, 210, {208: 1.5e-5}),
}
_F32, _F16 = 0, 1
_DISTINCT_RUNS = 40_009


@dataclass(frozen=True)
class GgufShape:
    architecture: str
    config: Mapping[str, Any]
    """The keys under the architecture's name."""
    kind: str
    """Q1_0, Q2_0 or Q4_K_M; or F16, with ternary values."""
    is_tied: bool = True
    rotation: int = 0
    """The size of the Hadamard blocks, if the matrices are stored rotated."""

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...], str]]:
        """The name, shape and type of each."""
        config, hidden = self.config, self.config["embedding_length"]
        table = (config["vocab_size"], hidden)
        yield "token_embd.weight", table, self._type("output", 0)
        yield "output_norm.weight", (hidden,), "F32"
        if not self.is_tied:
            yield "output.weight", table, self._type("output", 0)
        for layer in range(config["block_count"]):
            for name, shape in self._layer(layer).items():
                is_matrix = len(shape) == 2 and name != "ssm_conv1d"
                whole = name if name in ("ssm_a", "ssm_dt.bias") else f"{name}.weight"
                yield f"blk.{layer}.{whole}", shape, self._type(name, layer) if is_matrix else "F32"

    def _layer(self, index: int) -> dict[str, tuple[int, ...]]:
        config, is_hybrid = self.config, self.architecture == "qwen35"
        hidden, mlp = config["embedding_length"], config["feed_forward_length"]
        shapes = {
            "attn_norm": (hidden,),
            "post_attention_norm" if is_hybrid else "ffn_norm": (hidden,),
            "ffn_gate": (mlp, hidden),
            "ffn_up": (mlp, hidden),
            "ffn_down": (hidden, mlp),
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
        keys = config["attention.head_count_kv"] * size
        return shapes | {
            "attn_q": (queries * (1 + is_hybrid), hidden),
            "attn_k": (keys, hidden),
            "attn_v": (keys, hidden),
            "attn_q_norm": (size,),
            "attn_k_norm": (size,),
            "attn_output": (hidden, queries),
        }

    def _type(self, name: str, layer: int) -> str:
        if self.kind != "Q4_K_M":
            return "F16" if name in ("ssm_beta", "ssm_alpha") else self.kind
        # The outer eighths of the layers and every third between get more bits.
        count = self.config["block_count"]
        is_wide = not count // 8 <= layer < 7 * count // 8 or (layer - count // 8) % 3 == 2
        is_sensitive = name in ("attn_v", "attn_qkv", "ffn_down")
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
            type_id: Any = _TYPES[kind].id if kind in _TYPES else _F32 if kind == "F32" else _F16
            writer.add_tensor_info(name, shape, np.dtype(np.int8), _size(shape, kind), type_id)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        rng = np.random.default_rng(0)
        runs = {kind: _random_runs(kind, rng) for kind in (*_TYPES, "F16")}
        for name, shape, kind in self.tensors():
            if kind == "F32":
                writer.write_tensor_data(np.full(shape, -0.1 if "ssm_a" in name else 0.5, "f4"))
            else:
                shifted = np.roll(runs[kind], rng.integers(_DISTINCT_RUNS), axis=0)
                writer.write_tensor_data(np.resize(shifted, _size(shape, kind)))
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


def _size(shape: tuple[int, ...], kind: str) -> int:
    count = math.prod(shape)
    if kind in _TYPES:
        return count // _TYPES[kind].weights * _TYPES[kind].size
    return count * (4 if kind == "F32" else 2)


def _random_runs(kind: str, rng: Any) -> NDArray[Any]:
    """The bytes of a prime number of runs, to be repeated."""
    import numpy as np

    if kind == "F16":
        values: NDArray[Any] = rng.choice(np.array([-0.02, 0, 0.02], "f2"), (_DISTINCT_RUNS, 128))
        return values.view(np.uint8)
    runs: NDArray[Any] = rng.integers(0, 256, (_DISTINCT_RUNS, _TYPES[kind].size), np.uint8)
    if kind == "Q2_0":  # Its fourth code is not ternary.
        runs &= ~(runs >> 1 & 0x55)
    factors = rng.uniform(0.5, 1.5, (_DISTINCT_RUNS, 1))
    for offset, scale in _TYPES[kind].scales.items():
        runs[:, offset : offset + 2] = (scale * factors).astype(np.float16).view(np.uint8)
    return runs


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
}

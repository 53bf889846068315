"""Models of well-known sizes with random weights. They show speed, and nothing about accuracy."""

from __future__ import annotations

import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from citric_rs import ModelError
from citric_rs.bench import gguf_shapes
from citric_rs.support import environment, tensor_files
from citric_rs.support.tensor_files import Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

_GEMMA_3_1B = {
    "model_type": "gemma3_text",
    "architectures": ["Gemma3ForCausalLM"],
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window": 512,
    "sliding_window_pattern": 6,
    "bos_token_id": 2,
    "eos_token_id": [1, 106],
}

_BITNET_2B4T = {
    "model_type": "bitnet",
    "architectures": ["BitNetForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 2560,
    "intermediate_size": 6912,
    "num_hidden_layers": 30,
    "num_attention_heads": 20,
    "num_key_value_heads": 5,
    "head_dim": 128,
    "hidden_act": "relu2",
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 4096,
    "rope_theta": 5e5,
    "tie_word_embeddings": True,
    "quantization_config": {
        "quant_method": "bitnet",
        "linear_class": "autobitlinear",
        "quantization_mode": "offline",
    },
    "bos_token_id": 128000,
    "eos_token_id": 128001,
}


@dataclass(frozen=True)
class Shape:
    config: Mapping[str, Any]
    storage: Literal["trit5", "bitnet", "bf16"]
    """How the published files hold the projections."""

    def projections(self) -> dict[str, tuple[int, int]]:
        """The rows and columns of one layer's matrices."""
        hidden, mlp = self.config["hidden_size"], self.config["intermediate_size"]
        queries = self.config["num_attention_heads"] * self.config["head_dim"]
        keys = self.config["num_key_value_heads"] * self.config["head_dim"]
        return {
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (mlp, hidden),
            "mlp.up_proj": (mlp, hidden),
            "mlp.down_proj": (hidden, mlp),
        }

    def norms(self) -> dict[str, int]:
        """The widths of one layer's norms."""
        hidden = self.config["hidden_size"]
        norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        if self.config["model_type"] == "bitnet":
            mlp = self.config["intermediate_size"]
            return norms | {"self_attn.attn_sub_norm": hidden, "mlp.ffn_sub_norm": mlp}
        return norms | {
            "pre_feedforward_layernorm": hidden,
            "post_feedforward_layernorm": hidden,
            "self_attn.q_norm": self.config["head_dim"],
            "self_attn.k_norm": self.config["head_dim"],
        }


SHAPES = {
    "gemma3-1b-ternary": Shape(_GEMMA_3_1B, "trit5"),
    "gemma3-1b-q4": Shape(_GEMMA_3_1B, "bf16"),
    "bitnet-2b4t": Shape(_BITNET_2B4T, "bitnet"),
}
NAMES = (*SHAPES, *gguf_shapes.SHAPES)

SHORTLIST = 4096
"""Random weights give flat logits, among which no bound can rule a token out. So shapes are timed
with this `sketch_candidates`, which is more than real Gemma 3's mean in greedy decoding."""


def shortlist(name: str) -> int | None:
    """None for a ternary or 1-bit head, which is read whole."""
    shape = gguf_shapes.SHAPES.get(name)
    return None if shape and shape.kind in ("Q1_0", "Q2_0") else SHORTLIST


def folder(name: str) -> Path:
    """The model of one of `NAMES`, written into the cache on first use."""
    target = environment.cache_dir() / "shapes" / name
    if target.is_dir():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=f".{name}-", dir=target.parent))
        try:
            if name in SHAPES:
                write(SHAPES[name], draft)
            else:
                gguf_shapes.SHAPES[name].write(draft / "model.gguf")
            draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        if not target.is_dir():  # Otherwise another process was quicker.
            raise ModelError(f"cannot write {target}: {error}. Set CITRIC_CACHE") from error
    return target


def write(shape: Shape, destination: Path) -> None:
    """Writes a config and weights, laid out as the real model's are."""
    (destination / "config.json").write_text(json.dumps(shape.config, indent=2))
    file = "model-trit5.safetensors" if shape.storage == "trit5" else "model.safetensors"
    tensor_files.write(destination / file, list(_tensors(shape)))


def _tensor(
    name: str, dtype: str, shape: tuple[int, ...], values: Callable[[int], NDArray[Any]]
) -> Tensor:
    """`values` makes as many elements as it is asked for."""
    count, piece = math.prod(shape), 1 << 20
    return Tensor(
        name, dtype, shape, (values(min(piece, count - done)) for done in range(0, count, piece))
    )


def _tensors(shape: Shape) -> Iterator[Tensor]:
    import numpy as np

    rng = np.random.default_rng(0)

    def floats(count: int) -> NDArray[Any]:
        # Random sign, mantissa and lowest exponent bit: magnitudes from 1/128 to 1/32.
        bits: NDArray[Any] = rng.integers(0, 1 << 16, count, np.uint16) & 0x80FF | 0x3C00
        return bits

    def bytes_among(choices: list[int]) -> Callable[[int], NDArray[Any]]:
        table = np.resize(np.array(choices, np.uint8), 256)
        return lambda count: table[rng.integers(0, 256, count, np.uint8)]

    def constant(value: float, dtype: type) -> Callable[[int], NDArray[Any]]:
        return lambda count: np.full(count, value, dtype)

    five_trits = bytes_among(list(range(243)))
    four_trits = bytes_among([byte for byte in range(256) if not byte & (byte >> 1) & 0x55])
    # Gemma adds 1 to its norms' weights. 0x3F80 is 1 in bfloat16.
    norm = constant(0x3F80 if shape.config["model_type"] == "bitnet" else 0, np.uint16)
    scale = constant(0.02, np.float32)

    hidden = shape.config["hidden_size"]
    yield _tensor("model.embed_tokens.weight", "BF16", (shape.config["vocab_size"], hidden), floats)
    yield _tensor("model.norm.weight", "BF16", (hidden,), norm)
    for layer in range(shape.config["num_hidden_layers"]):
        for name, width in shape.norms().items():
            yield _tensor(f"model.layers.{layer}.{name}.weight", "BF16", (width,), norm)
        for name, (rows, cols) in shape.projections().items():
            stem = f"model.layers.{layer}.{name}"
            if shape.storage == "trit5":
                yield _tensor(f"{stem}.weight", "U8", (rows, math.ceil(cols / 5)), five_trits)
                yield _tensor(f"{stem}.scale", "F32", (1,), scale)
            elif shape.storage == "bitnet":
                yield _tensor(f"{stem}.weight", "U8", (rows // 4, cols), four_trits)
                yield _tensor(f"{stem}.weight_scale", "F32", (1,), scale)
            else:
                yield _tensor(f"{stem}.weight", "BF16", (rows, cols), floats)

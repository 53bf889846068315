"""The models of the comparison, and the GGUF files that the peers run in their place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from citric_rs.bench import shapes
from peers import IK, LLAMA, Peer


@dataclass(frozen=True)
class Model:
    title: str
    types: Mapping[str, str] | None = None
    """For a random shape: the type that each peer runs it in. Otherwise all share one file."""

    @property
    def shortlist(self) -> int | None:
        return shapes.SHORTLIST if self.types else None


MODELS = {
    "gemma-3-270m-Q4_K_M": Model("Gemma 3 270M, Q4_K_M"),
    "SmolLM2-360M-Q4_0": Model("SmolLM2-360M, Q4_0"),
    "SmolLM2-1.7B-Q4_K_M": Model("SmolLM2-1.7B, Q4_K_M"),
    "gemma3-1b-ternary": Model("Gemma 3 1B shape, ternary", {LLAMA: "Q2_0", IK: "IQ2_BN_R4"}),
    "bitnet-2b4t": Model("BitNet 2B4T shape, ternary", {LLAMA: "TQ2_0", IK: "IQ2_BN_R4"}),
    "gemma3-1b-q4": Model("Gemma 3 1B shape, 4-bit", {LLAMA: "Q4_0", IK: "Q4_0"}),
}


def peer_file(folder: Path, name: str, peer: Peer) -> Path:
    types = MODELS[name].types
    return folder / (f"{name}.{types[peer.name]}.gguf" if types else f"{name}.gguf")


def our_model(folder: Path, name: str) -> Path:
    return shapes.folder(name) if MODELS[name].types else folder / f"{name}.gguf"


def prepare(folder: Path, name: str, peers: Sequence[Peer]) -> None:
    """Has each peer quantise a random shape with its own program, unless that is done."""
    types = MODELS[name].types
    floats = folder / f"{name}.F16.gguf"
    for peer in peers:
        target = peer_file(folder, name, peer)
        if target.exists():
            continue
        if types is None:
            raise SystemExit(
                f"{target} is missing; make it with llama.cpp's converter and quantiser"
            )
        if not floats.exists():
            _write_floats(shapes.SHAPES[name], floats)
        peer.quantize(floats, target, types[peer.name])
    floats.unlink(missing_ok=True)


def _write_floats(shape: shapes.Shape, path: Path) -> None:
    """An F16 file of ternary values, without a vocabulary."""
    config = shape.config
    is_bitnet = config["model_type"] == "bitnet"
    architecture = gguf.MODEL_ARCH.BITNET if is_bitnet else gguf.MODEL_ARCH.GEMMA3
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]

    draft = path.with_suffix(".draft")
    writer = gguf.GGUFWriter(draft, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(layers)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if not is_bitnet:
        writer.add_sliding_window(config["sliding_window"])

    # Every matrix is a window on the same values: speed does not depend on them.
    size = config["vocab_size"] * hidden
    values = np.resize(
        np.random.default_rng(0).choice([-0.02, 0, 0.02], 1 << 22).astype("f2"), size
    )
    writer.add_tensor("token_embd.weight", values.reshape(-1, hidden))
    writer.add_tensor("output_norm.weight", np.ones(hidden, np.float32))
    names = gguf.get_tensor_name_map(architecture, layers)
    sub_norms = {"self_attn.attn_sub_norm": "attn_sub_norm", "mlp.ffn_sub_norm": "ffn_sub_norm"}
    for layer in range(layers):
        tensors: dict[str, NDArray[Any]]
        tensors = {name: np.ones(width, np.float32) for name, width in shape.norms().items()}
        for name, (rows, cols) in shape.projections().items():
            tensors[name] = values[layer : layer + rows * cols].reshape(rows, cols)
        for name, tensor in tensors.items():
            stem = (
                names.get_name(f"model.layers.{layer}.{name}") or f"blk.{layer}.{sub_norms[name]}"
            )
            writer.add_tensor(f"{stem}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.rename(path)

"""The models of the comparison, and the GGUF files that the peers run in their place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from citric_rs.bench import gguf_shapes, shapes
from peers import IK, LLAMA, Peer


@dataclass(frozen=True)
class Model:
    title: str
    shape: str | None = None
    """For a model with random weights."""
    types: Mapping[str, str] = field(default_factory=dict)
    """The type that a peer runs it in, if that peer does not run our file."""
    peers: tuple[str, ...] = (LLAMA, IK)
    streams: int = 32
    batching_peers: tuple[str, ...] = (LLAMA, IK)
    rival: str | None = None
    """For a folder from `citric convert`, the GGUF file that the peers run beside it."""

    def has_peer(self, peer: Peer, measure: str) -> bool:
        return peer.name in self.peers and (
            measure != "streams" or peer.name in self.batching_peers
        )

    @property
    def shortlist(self) -> int | None:
        return shapes.shortlist(self.shape) if self.shape else None

    @property
    def has_sketch(self) -> bool:
        return self.shape is None or self.shortlist is not None

    @property
    def head(self) -> str:
        if self.shape is None:
            return "real; sketch"
        return f"random; shortlist of {self.shortlist:,}" if self.shortlist else "random; exact"


MODELS = {
    "gemma-3-270m-Q4_K_M": Model("Gemma 3 270M, Q4_K_M"),
    "SmolLM2-360M-Q4_0": Model("SmolLM2-360M, Q4_0"),
    "SmolLM2-1.7B-Q4_K_M": Model("SmolLM2-1.7B, Q4_K_M"),
    "gemma3-1b-ternary": Model(
        "Gemma 3 1B shape, ternary", "gemma3-1b-ternary", {LLAMA: "Q2_0", IK: "IQ2_BN_R4"}
    ),
    "bitnet-2b4t": Model(
        "BitNet 2B4T shape, ternary", "bitnet-2b4t", {LLAMA: "TQ2_0", IK: "IQ2_BN_R4"}
    ),
    "gemma3-1b-q4": Model("Gemma 3 1B shape, 4-bit", "gemma3-1b-q4", {LLAMA: "Q4_0", IK: "Q4_0"}),
    # ik_llama.cpp does not read Q2_0.
    "ternary-bonsai-1.7b": Model(
        "Ternary-Bonsai 1.7B shape, Q2_0", "ternary-bonsai-1.7b", peers=(LLAMA,), streams=16
    ),
    "ternary-bonsai-1.7b-ik": Model(
        "The same shape, beside IQ2_BN_R4", "ternary-bonsai-1.7b", {IK: "IQ2_BN_R4"}, (IK,), 16
    ),
    "ternary-bonsai-8b": Model(
        "Ternary-Bonsai 8B shape, Q2_0", "ternary-bonsai-8b", peers=(LLAMA,), streams=16
    ),
    "ternary-bonsai-2-2b": Model(
        "Ternary Bonsai 2 2B shape, Q2_0", "ternary-bonsai-2-2b", {LLAMA: "Q2_0"}, (LLAMA,), 16
    ),
    "bonsai-1.7b": Model("Bonsai 1.7B shape, Q1_0", "bonsai-1.7b", streams=16),
    # With 16 streams, ik_llama.cpp's graph outgrows its fixed limit.
    "qwen3.5-4b": Model(
        "Qwen3.5-4B shape, Q4_K_M", "qwen3.5-4b", streams=16, batching_peers=(LLAMA,)
    ),
    "qwen3-30b-a3b-16-layers": Model(
        "Qwen3-30B-A3B shape in 16 layers, Q4_K_M", "qwen3-30b-a3b-16-layers", streams=16
    ),
    # ik_llama.cpp knows neither of the next two architectures.
    "maple": Model("Maple shape, TQ2_0", "maple", peers=(LLAMA,), streams=16),
    "lfm2-1.2b": Model("LFM2-1.2B shape, Q4_0", "lfm2-1.2b", peers=(LLAMA,), streams=16),
    **{
        f"SmolLM2-1.7B-{kind}": Model(f"SmolLM2-1.7B, {kind}", streams=16)
        for kind in ("IQ4_XS", "Q3_K_M", "Q2_K")
    },
    **{
        f"SmolLM2-{size}-mixed-{bits}": Model(
            f"SmolLM2-{size}, mixed {bits}, beside {kind}", rival=f"SmolLM2-{size}-imatrix-{kind}"
        )
        for size, bits, kind in [("360M", 3.7, "Q4_0"), ("1.7B", 3.3, "Q3_K_M")]
    },
}


def peer_file(folder: Path, name: str, peer: Peer) -> Path:
    if rival := MODELS[name].rival:
        return folder / f"{rival}.gguf"
    kind = MODELS[name].types.get(peer.name)
    return folder / f"{name}.{kind}.gguf" if kind else our_model(folder, name)


def our_model(folder: Path, name: str) -> Path:
    shape = MODELS[name].shape
    if shape is None:
        return folder / (name if MODELS[name].rival else f"{name}.gguf")
    return shapes.folder(shape) / ("model.gguf" if shape in gguf_shapes.SHAPES else "")


def prepare(folder: Path, name: str, peers: Sequence[Peer]) -> None:
    """Has each peer quantise a random shape with its own program, unless that is done."""
    model, floats = MODELS[name], folder / f"{name}.F16.gguf"
    for peer in peers:
        target = peer_file(folder, name, peer)
        if peer.name not in model.peers or target.exists():
            continue
        if model.shape is None:
            raise SystemExit(
                f"{target} is missing; make it with llama.cpp's converter and quantiser"
            )
        kind, published = model.types[peer.name], gguf_shapes.SHAPES.get(model.shape)
        if published and published.kind == kind:  # The peer is spared the rotations.
            replace(published, rotation=0).write(floats)
            floats.rename(target)
            continue
        if published:
            replace(published, kind="F16").write(floats)
        elif not floats.exists():
            _write_floats(shapes.SHAPES[model.shape], floats)
        peer.quantize(floats, target, kind)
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

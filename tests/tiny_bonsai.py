"""A tiny Ternary Bonsai 2: a Qwen3.5 whose matrices are ternary once they are rotated."""

import gguf
import numpy as np
import scipy.linalg
import torch

import tiny_gguf
import tiny_models

SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}


def build(kind, *, tied=True, block=128, signs=True, grouped=True):
    """The GGUF model, and the plain one that it stands for.

    `grouped` keeps the columns of `ssm_out` in their original order.
    """
    tiny = tiny_models.build("qwen3.5", tie_word_embeddings=tied, **SIZES)
    config, rng = tiny.oracle.config, np.random.default_rng(0)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, config.num_hidden_layers)
    rotation = scipy.linalg.hadamard(block) / np.sqrt(block)
    by_width = {width: rng.choice([-1 if signs else 1, 1], width) for width in (256, 384, 512)}
    stored = {}
    for name, weight in tiny.oracle.named_parameters():
        if weight.ndim != 2 or name.endswith(("proj_a.weight", "proj_b.weight")):
            continue
        tensor = tiny_gguf.random_like(weight.detach().numpy(), kind, rng, grouped=True)
        stored[names.get_name(name, (".weight",))] = tensor
        rows, cols = weight.shape
        plain = (tensor.values.reshape(-1, block) @ rotation).reshape(rows, cols) * by_width[cols]
        weight.data = torch.tensor(_untiled(config, name, plain, grouped), dtype=torch.float32)

    model = tiny_gguf.from_tiny(tiny, "qwen35")
    model.tensors |= stored
    keys = {
        "version": 2 if tied else 1,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "block_size": block,
        "sign_mode": "explicit" if signs else "identity",
        "weight_names": [name for name in stored if name != "token_embd.weight"],
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": grouped,
        "tied_output": tied,
    }
    if signs:
        keys["sign_widths"] = list(by_width)
        keys["sign_values"] = np.concatenate(list(by_width.values())).tolist()
    model.keys |= {f"prism.hadamard.{key}": value for key, value in keys.items()}
    return model, tiny


def _untiled(config, name, values, grouped):
    """A matrix of the file, with its value heads in the oracle's order."""
    width = config.linear_num_value_heads * config.linear_value_head_dim
    order = np.argsort(tiny_gguf.tiled(config, np.arange(width)))
    if "in_proj" in name:
        return np.concatenate([values[:-width], values[-width:][order]])
    return values[:, order] if "out_proj" in name and not grouped else values

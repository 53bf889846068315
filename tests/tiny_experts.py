"""What the tiny mixtures of experts need beyond their `transformers` classes."""

from unittest import mock

import gguf
import torch
from transformers.models.phi3 import modeling_phi3
from transformers.models.qwen3_moe import modeling_qwen3_moe

MAPLE_WINDOW, MAPLE_LIMIT = 8, 7


def modules(oracle):
    return [module for name, module in oracle.named_modules() if name.endswith(".experts")]


def matrices(experts, index):
    """Views of an expert's gate, up and down, with a row for each output."""
    both, down = experts.gate_up_proj.data[index], experts.down_proj.data[index]
    if hasattr(experts, "down_proj_bias"):  # gpt-oss
        return {"gate": both.T[0::2], "up": both.T[1::2], "down": down.T}
    return dict(zip(("gate", "up", "down"), (*both.chunk(2), down), strict=True))


def rewrite(experts, *, prepare=lambda x: x, gated=None):
    """Has each product take `prepare(input)`, and `gated(gate, up)` stand for the activation."""

    def run(index, x):
        own = matrices(experts, index)
        gate, up = (prepare(x) @ own[name].T for name in ("gate", "up"))
        if hasattr(experts, "down_proj_bias"):
            both = torch.stack([gate, up], -1).flatten(-2) + experts.gate_up_proj_bias[index]
            return (
                prepare(experts._apply_gate(both)) @ own["down"].T + experts.down_proj_bias[index]
            )
        return prepare(gated(gate, up) if gated else experts.act_fn(gate) * up) @ own["down"].T

    def forward(x, chosen, weights):
        total = torch.zeros_like(x)
        for index in chosen.unique():
            rows, places = torch.where(chosen == index)
            total[rows] += weights[rows, places, None] * run(index, x[rows])
        return total

    experts.forward = forward


def apart(tensors, names):
    """Each expert's own tensors in place of the stacked ones. `names` are of gate, up and down."""
    gate, up, down = names
    found = {}
    for name, tensor in tensors.items():
        stem, _, end = name.rpartition(".")
        if not stem.endswith("experts"):
            found[name] = tensor
            continue
        ends = (gate, up) if end == "gate_up_proj" else (down,)
        for index, expert in enumerate(tensor):
            for own, part in zip(ends, expert.chunk(len(ends)), strict=True):
                found[f"{stem}.{index}.{own}.weight"] = part.clone()
    return found


def store_as_mxfp4(tiny):
    """Rounds gpt-oss's experts, in the oracle too, and stores them as the published model does."""
    kind, state = gguf.GGMLQuantizationType.MXFP4, tiny.oracle.state_dict()
    for name in [name for name in tiny.tensors if name.endswith("_proj")]:
        data = gguf.quants.quantize(tiny.tensors.pop(name).mT.float().numpy(), kind)
        state[name].copy_(torch.tensor(gguf.quants.dequantize(data, kind)).mT)
        blocks = torch.tensor(data).unflatten(-1, (-1, 17))
        codes = torch.cat([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], -1)
        tiny.tensors[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
        tiny.tensors[f"{name}_scales"] = blocks[..., 0].contiguous()
    tiny.config["quantization_config"] = {"quant_method": "mxfp4"}


def make_maple(tiny):
    """Turns a Qwen3-MoE of three layers into Maple, for which `transformers` has no class."""
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    oracle, config = tiny.oracle, tiny.config
    oracle.config.tie_word_embeddings = False

    def clamped(gate, up):
        limited = gate.clamp(max=MAPLE_LIMIT)
        return torch.nn.functional.silu(limited) * up.clamp(-MAPLE_LIMIT, MAPLE_LIMIT)

    for kind, layer in zip(kinds, oracle.model.layers, strict=True):
        _attend_as_maple(layer.self_attn, config, is_local=kind == "sliding_attention")
        rewrite(layer.mlp.experts, gated=clamped)
        for name in "qkvo":
            _ternarize(getattr(layer.self_attn, f"{name}_proj").weight.data, 1)
        # Large enough for the limit to act.
        _ternarize(layer.mlp.experts.gate_up_proj.data, 8)
        _ternarize(layer.mlp.experts.down_proj.data, 1 / 32)

    state = {name: tensor.bfloat16() for name, tensor in oracle.state_dict().items()}
    state["model.word_embeddings.weight"] = state.pop("model.embed_tokens.weight")
    tiny.tensors = apart(state, ("gate_proj", "up_proj", "down_proj"))
    config |= {
        "architectures": ["MapleForCausalLM"],
        "model_type": "maple",
        "layer_types": kinds,
        "sliding_window": MAPLE_WINDOW,
        "partial_rotary_factor": 0.5,
        "nope_on_global_attention": True,
        "tie_word_embeddings": False,
    }
    del config["use_sliding_window"]
    return tiny


def _ternarize(weight, factor):
    """With a scale for each row."""
    scales = weight.abs().mean(-1, keepdim=True)
    weight.copy_((weight / scales).round().clamp(-1, 1) * (scales * factor).bfloat16())


def _attend_as_maple(attention, config, is_local):
    plain, turned = attention.forward, config["head_dim"] // 2

    def forward(hidden_states, **keywords):
        positions = torch.arange(hidden_states.shape[1])
        ages = positions[:, None] - positions
        is_seen = (ages >= 0) & (ages < (MAPLE_WINDOW if is_local else len(positions)))
        frequencies = config["rope_theta"] ** -(torch.arange(0, turned, 2) / turned)
        angles = (positions[None, :, None] * frequencies * is_local).tile(2)
        keywords["position_embeddings"] = angles.cos(), angles.sin()
        keywords["attention_mask"] = torch.where(is_seen, 0, -torch.inf)[None, None]
        partial_rope = modeling_phi3.apply_rotary_pos_emb
        with mock.patch.object(modeling_qwen3_moe, "apply_rotary_pos_emb", partial_rope):
            return plain(hidden_states, **keywords)

    attention.forward = forward

"""Draft heads for the tiny models, with their oracles from `transformers`."""

import copy
import json

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from transformers.modeling_layers import MtpLayer

import tiny_experts
from tiny_gguf import from_tiny, quantized
from tiny_models import Tiny, randomize


def final_states(tiny, ids, **options):
    return tiny.oracle.model(torch.tensor([ids]), **options)


class MultiTokenHead:
    NAMES = (
        ("mtp_block", "layers.0", "blk.{}"),
        ("eh_proj", "fc", "blk.{}.nextn.eh_proj"),
        ("enorm", "pre_fc_norm_embedding", "blk.{}.nextn.enorm"),
        ("hnorm", "pre_fc_norm_hidden", "blk.{}.nextn.hnorm"),
        ("post_norm", "norm", "blk.{}.nextn.shared_head_norm"),
    )
    """The oracle's, the safetensors files' and GGUF's."""

    def __init__(self, tiny):
        model = tiny.oracle.model
        self.tiny, self.index = tiny, model.config.layer_types.index("full_attention")
        self.oracle = MtpLayer(model.config, type(model.layers[0]), type(model.norm), self.index)
        randomize(self.oracle, "qwen3_5_text", torch.float32, seed=1)

    def save(self, folder):
        """The model, with the head in its file."""
        own, tensors = self.oracle.state_dict(), dict(self.tiny.tensors)
        for name, tensor in tiny_experts.apart(own, ("gate_proj", "up_proj", "down_proj")).items():
            old, new, _ = next(names for names in self.NAMES if name.startswith(names[0]))
            tensors["mtp." + name.replace(old, new, 1)] = tensor.contiguous()
        save_file(tensors, self.tiny.save(folder) / self.tiny.file)
        return folder

    def gguf(self):
        file, count = from_tiny(self.tiny, "qwen35"), len(self.tiny.oracle.model.layers)
        file.keys |= {"block_count": count + 1, "nextn_predict_layers": 1}
        holder = copy.deepcopy(self.tiny)
        holder.oracle.model.layers[self.index] = self.oracle.mtp_block
        for name, tensor in from_tiny(holder, "qwen35").tensors.items():
            if name.startswith(block := f"blk.{self.index}."):
                file.tensors[name.replace(block, f"blk.{count}.")] = tensor
        for module, _, name in self.NAMES[1:]:
            values = getattr(self.oracle, module).weight.data.numpy() + ("norm" in module)
            file.tensors[f"{name.format(count)}.weight"] = quantized(values, "F32")
        return file

    @torch.no_grad()
    def logits(self, ids, draft):
        """After `ids`, and after each token of `draft`."""
        model, rows = self.tiny.oracle.model, []
        states = final_states(self.tiny, ids[:-1]).last_hidden_state
        for length in range(len(draft) + 1):
            tokens = torch.tensor([ids[1:] + draft[:length]])
            positions = torch.arange(1, tokens.shape[1] + 1)[None]
            angles = model.rotary_emb(states, positions.expand(3, 1, -1))
            mask = torch.full((tokens.shape[1],) * 2, -torch.inf).triu(1)[None, None]
            result = self.oracle(model.embed_tokens(tokens), states, angles, mask, positions, None)
            states = torch.cat([states, result[:, -1:]], 1)
            rows.append(self.tiny.oracle.lm_head(result[0, -1]).numpy())
        return np.array(rows)


class Assistant:
    def __init__(self, tiny, *, clusters=False, hidden_size=64):
        self.tiny, target = tiny, tiny.config["text_config"]
        self.text = copy.deepcopy(target) | {
            "hidden_size": hidden_size,
            "num_hidden_layers": 3,
            "num_kv_shared_layers": 3,
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
            "final_logit_softcapping": None,
        }
        self.config = {
            "text_config": self.text,
            "backbone_hidden_size": target["hidden_size"],
            "use_ordered_embeddings": clusters,
            "num_centroids": 37,
            "centroid_intermediate_top_k": 5,
        }
        config = transformers.Gemma4AssistantConfig(**copy.deepcopy(self.config))
        self.oracle = transformers.Gemma4AssistantForCausalLM(config).float().eval()
        randomize(self.oracle, "gemma4_text", torch.float32, seed=1)
        if clusters:
            order = np.random.default_rng(0).permutation(target["vocab_size"])
            self.oracle.masked_embedding.token_ordering[:] = torch.tensor(order)

    def save(self, folder):
        folder.mkdir()
        config = self.config | {"model_type": "gemma4_assistant", "tie_word_embeddings": True}
        (folder / "config.json").write_text(json.dumps(config))
        tensors = {k: v for k, v in self.oracle.state_dict().items() if k != "lm_head.weight"}
        save_file(tensors, folder / "model.safetensors")
        return folder

    def gguf(self):
        body = copy.deepcopy(self.oracle)
        body.config = body.model.config
        del body.pre_projection, body.post_projection
        file = from_tiny(Tiny(self.text, {}, "", body, None, False), "gemma4")
        file.architecture = "gemma4-assistant"
        del file.keys["final_logit_softcapping"]
        file.keys["embedding_length_out"] = self.config["backbone_hidden_size"]
        file.keys["nextn_predict_layers"] = self.text["num_hidden_layers"]
        for name in ("pre_projection", "post_projection"):
            values = getattr(self.oracle, name).weight.data.numpy()
            file.tensors[f"nextn.{name}.weight"] = quantized(values, "F32")
        return file

    @torch.no_grad()
    def logits(self, ids, draft):
        """The assistant sees all keys that it is given, so those outside the window are cut."""
        run = final_states(self.tiny, ids[:-1], use_cache=False, return_shared_kv_states=True)
        shared, state, rows = dict(run.shared_kv_states), run.last_hidden_state[:, -1:], []
        seen = self.text["sliding_window"] - 1
        shared["sliding_attention"] = [it[:, :, -seen:] for it in shared["sliding_attention"]]
        for token in [ids[-1], *draft]:
            embedding = self.tiny.oracle.model.embed_tokens(torch.tensor([[token]]))
            result = self.oracle(
                inputs_embeds=torch.cat([embedding, state], -1),
                position_ids=torch.tensor([[len(ids) - 1]]),
                shared_kv_states=shared,
            )
            state = result.last_hidden_state
            rows.append(result.logits[0, 0].numpy())
        return np.array(rows)

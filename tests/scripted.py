"""A real, tiny Llama whose greedy reply is written in advance, with a SentencePiece tokenizer.

Its layers add nothing, so each token's successor depends on that token alone.
"""

import json
from itertools import pairwise

import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file
from tokenizers import AddedToken, decoders, models, normalizers, processors

CONTROL = ["<unk>", "<s>", "</s>", "<|eot_id|>"]
MERGES = [
    *[("l", "i"), ("m", "e"), ("li", "me"), ("▁", "lime"), ("▁", "a")],
    *[("x", "E"), ("D", "y"), ("<", "|")],
]
TOKENS = [
    *CONTROL,
    *(f"<0x{byte:02X}>" for byte in range(256)),
    *"▁abcdefghijklmnopqrstuvwxyzDEN<>|_",
    *(left + right for left, right in MERGES),
]
ID = {token: id_ for id_, token in enumerate(TOKENS)}
BOS, EOS, EOT = ID["<s>"], ID["</s>"], ID["<|eot_id|>"]

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def byte_tokens(text):
    return [f"<0x{byte:02X}>" for byte in text.encode()]


def backend(normalized=False):
    tokenizer = tokenizers.Tokenizer(models.BPE(ID, MERGES, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    tokenizer.add_special_tokens([AddedToken(token, normalized=normalized) for token in CONTROL])
    return tokenizer


def write(folder, reply, *, template=TEMPLATE, context=4096, with_tokenizer=True, control=()):
    """Any token outside `reply` is followed by its first; so is its last, unless that stops.

    Tokens that the vocabulary lacks are added to it, as control tokens if they are in `control`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    added = [token for token in dict.fromkeys([*reply, *control]) if token not in ID]
    tokens = TOKENS + added
    ids = [tokens.index(token) for token in reply]
    assert len(set(ids)) == len(ids)
    hidden = 32
    embedding = np.zeros((len(tokens), hidden), np.float32)
    head = np.zeros_like(embedding)
    embedding[:, 0] = head[ids[0], 0] = 4
    for axis, (token, successor) in enumerate(pairwise(ids), start=1):
        embedding[token, 0] = 0
        embedding[token, axis] = head[successor, axis] = 4

    layer = {f"self_attn.{name}_proj": np.zeros((hidden, hidden)) for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": np.zeros((hidden, hidden)) for name in ("gate", "up", "down")}
    layer |= {"input_layernorm": np.ones(hidden), "post_attention_layernorm": np.ones(hidden)}
    tensors = {f"model.layers.0.{name}": values for name, values in layer.items()}
    tensors |= {"model.embed_tokens": embedding, "model.norm": np.ones(hidden), "lm_head": head}
    save_file(
        {f"{name}.weight": values.astype(np.float32) for name, values in tensors.items()},
        folder / "model.safetensors",
    )

    config = {
        "model_type": "llama",
        "vocab_size": len(tokens),
        "hidden_size": hidden,
        "intermediate_size": hidden,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": context,
        "rms_norm_eps": 1e-5,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOT]}))
    if with_tokenizer:
        tokenizer = backend()
        for token in added:
            tokenizer.add_tokens([AddedToken(token, normalized=False, special=token in control)])
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": template}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def edit(file, **changes):
    """Sets keys of a JSON file."""
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def write_gguf(folder, reply, *, control=(), keys=(), model_keys=()):
    """The model of `write` as a GGUF file. `keys` are without the prefix `tokenizer.`."""
    import gguf

    import tiny_gguf

    write(folder / "source", reply, control=control, with_tokenizer=False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    tensors = {
        names.get_name(name, (".weight",)): tiny_gguf.quantized(values, "F32")
        for name, values in load_file(folder / "source/model.safetensors").items()
    }
    tokens = list(dict.fromkeys([*TOKENS, *reply, *control]))
    vocabulary = {
        "ggml.model": "llama",
        "ggml.tokens": tokens,
        "ggml.scores": [0.0] * len(tokens),
        "ggml.token_type": [3 if token in (*CONTROL, *control) else 1 for token in tokens],
        "chat_template": TEMPLATE,
    }
    shape = {
        "block_count": 1,
        "context_length": 4096,
        "embedding_length": 32,
        "feed_forward_length": 32,
        "attention.head_count": 1,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    prefixed = {f"tokenizer.{key}": value for key, value in (vocabulary | dict(keys)).items()}
    all_keys = shape | dict(model_keys) | prefixed
    return tiny_gguf.Gguf("llama", all_keys, tensors).save(folder / "model.gguf")

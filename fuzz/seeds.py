"""Writes tiny models into the working folder, and their files as a fuzzer's first inputs."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import torch

import scripted
import tiny_gguf
import tiny_models
import tiny_qtea
from citric_rs import quantize
from tiny_configs import CONFIGS

SOURCE = Path(__file__).parents[1] / "rust/checkpoint/src"
SMALL = {
    "vocab_size": 16,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
GEMMA4 = {
    "vocab_size_per_layer_input": 16,
    "num_hidden_layers": 3,
    "num_kv_shared_layers": 1,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "global_head_dim": 32,
}


def small(family, **sizes):
    """A family whose config lists its layers or its RoPE's pairs keeps its tiny model's sizes."""
    if family != "gemma4" and re.search(r"layer_types|_idxs|long_factor", str(CONFIGS[family])):
        return tiny_models.build(family, **sizes)
    return tiny_models.build(family, **SMALL | (GEMMA4 if family == "gemma4" else {}) | sizes)


def gguf():
    rng = np.random.default_rng(0)
    kinds = [
        ("llama3", "llama", "Q4_0"),
        ("qwen2", "qwen2", "Q5_1"),
        ("qwen3", "qwen3", "IQ4_NL"),
        ("gemma3", "gemma3", "Q8_0"),
        ("gemma4", "gemma4", "Q4_0"),
        ("bitnet-2b4t", "bitnet-b1.58", "I2_S"),
        ("mistral", "llama", "F16"),
    ]
    for family, architecture, kind in kinds:
        model = tiny_gguf.from_tiny(small(family), architecture)
        model = model.with_matrices(lambda it, kind=kind: tiny_gguf.random_like(it, kind, rng))
        yield (model.save(f"{family}.gguf"),) * 2
    # Only the down projection is wide enough for blocks of 256.
    ternary = ["TQ1_0", "TQ2_0", "Q1_0", "Q2_0", "PTQ1_0"]
    for kind in ["Q2_K", "Q3_K", "Q4_K", "Q6_K", "IQ4_XS", "IQ3_S", "IQ1_M", "MXFP4", *ternary]:
        model = tiny_gguf.from_tiny(small("llama", intermediate_size=256), "llama").with_matrices(
            lambda it, kind=kind: tiny_gguf.random_like(
                it, "Q4_0" if it.shape[1] < 256 else kind, rng
            )
        )
        yield (model.save(f"{kind}.gguf"),) * 2
    yield (tiny_gguf.from_tiny(small("llama"), "llama").save(Path("split.gguf"), parts=2)[0],) * 2


def packed():
    base = small("llama").save("base")
    for weights in ["mixed", "q4", "q8", "qtea", "ternary"]:
        bits = 3.4 if weights in ("mixed", "ternary") else None
        folder = Path(weights)
        quantize.convert(base, folder, weights=weights, bits=bits, windows=4, window_tokens=32)
        yield folder / "citric.json", folder
        # Checksums would turn every change away, so these are opened through an index.
        bare = Path(shutil.copytree(folder, f"{weights}-bare"))
        (bare / "citric.json").unlink()
        index = {"weight_map": {file.stem: file.name for file in bare.glob("*.safetensors")}}
        (bare / "model.safetensors.index.json").write_text(json.dumps(index))
        yield from ((file, bare) for file in bare.glob("*.safetensors"))
    for family in ["citric", "citric-int8", "bitnet-2b4t", "bitnet-large"]:
        tiny = small(family)
        yield tiny.save(family) / tiny.file, family


def config():
    for family in tiny_models.FAMILIES:
        yield small(family).save(family) / "config.json", family
    folder = small("llama").save("parts", parts=2)
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    yield from ((file, folder) for file in sorted(folder.glob("*.json")))


def qtea():
    tiny = small("llama", hidden_size=128, intermediate_size=128, num_attention_heads=8)
    projections = tiny_models.projections(tiny.oracle).items()
    layers = {name: tiny_qtea.layer_of(it.weight.data, salient=4)[1] for name, it in projections}
    torch.save({"model_name": "tiny", "layers": layers}, "packed.pt")
    yield "packed.pt", tiny.save("base")


def vocabulary():
    tokens = ["<unk>", "<s>", "<0x41>", "a", "b", "ab", "▁", "▁a", "Ġ", "<tool>"]
    keys = {"tokens": tokens, "token_type": [2, 3, 6, 1, 1, 1, 1, 1, 1, 4], "bos_token_id": 1}
    keys |= {"scores": [0.5] * len(tokens), "merges": ["a b", "▁ a"], "pre": "llama-bpe"}
    for model in ["llama", "gpt2", "gemma4"]:
        own = {f"tokenizer.ggml.{key}": it for key, it in (keys | {"model": model}).items()}
        own["tokenizer.chat_template"] = scripted.TEMPLATE
        yield (tiny_gguf.Gguf("llama", own, {}).save(f"{model}.gguf"),) * 2


def main(kind):
    files = list({f.__name__: f for f in (gguf, packed, config, qtea, vocabulary)}[kind]())
    Path("files.txt").write_text("".join(f"{file} {model}\n" for file, model in files))
    Path("seeds").mkdir()
    for line, (file, _) in enumerate(files):
        Path("seeds", str(line)).write_bytes(bytes([line, 0]) + Path(file).read_bytes())
    source = "".join(file.read_text() for file in SOURCE.rglob("*.rs"))
    words = {
        *re.findall(r'"([\w.]{3,48})"', source),
        "null",
        "true",
        "[]",
        "{}",
        "16777216",
        "1e38",
    }
    Path("words.dict").write_text("".join(f'"{word}"\n' for word in sorted(words)))


if __name__ == "__main__":
    main(sys.argv[1])

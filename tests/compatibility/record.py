"""Writes the files of the installed release that later releases must still read.

Run it once for each release. What it wrote is committed, and never written again.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import citric_rs
import scripted
import tiny_models
from citric_rs import quantize

METHODS = {
    "q4": {"weights": "q4"},
    "q8": {"weights": "q8"},
    "qtea": {"weights": "qtea"},
    "ternary": {"weights": "ternary"},
    "ternary-3-bits": {"weights": "ternary", "bits": 3.0},
}
PROMPT = "a ripe lime"
ROWS = [
    '{"id": 1, "prompt": "é🍋", "text": "mine", "score": NaN}',
    "",
    "{oops",
    '{"prompt": "a", "top_p": 7, "line": "mine"}',
    '{"prompt": "a", "max_tokens": 1.0}',
    '{"messages": [{"role": "user", "content": "a"}]}',
    '{"prompt": "a", "stop": "z"}',
]


def record_conversions(release, scratch):
    # The feed-forward's 160 columns are one whole group and a short one.
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4}
    sizes |= {"num_hidden_layers": 1}
    model = tiny_models.build(
        "llama", vocab_size=len(scripted.TOKENS), tie_word_embeddings=True, **sizes
    ).save(scratch / "float")
    scripted.backend().save(str(model / "tokenizer.json"), pretty=False)
    logits = {}
    for name, method in METHODS.items():
        folder = release / "converted" / name
        quantize.convert(model, folder, windows=8, window_tokens=64, threads=1, **method)
        with citric_rs.load(folder, kv="f16", threads=1) as llm:
            logits[name] = llm.logits(llm.tokenize(PROMPT))
    np.savez(release / "logits.npz", **logits)


def record_batch(release, scratch):
    """`begun.jsonl` is `whole.jsonl` as a kill in the middle of its fifth row would leave it."""
    model = scripted.write(scratch / "xyz", ["x", "y", "z", "</s>"])
    (folder := release / "batch").mkdir()
    (folder / "in.jsonl").write_text("\n".join(ROWS) + "\n", "utf-8")
    command = ["batch", folder / "in.jsonl", "-o", folder / "whole.jsonl", "-m", model]
    subprocess.run([sys.executable, "-m", "citric_rs", *command], check=True)
    lines = (folder / "whole.jsonl").read_bytes().splitlines(keepends=True)
    assert json.loads(lines[4])["text"] == "xyz"
    (folder / "begun.jsonl").write_bytes(b"".join(lines[:4]) + lines[4][:20])


if __name__ == "__main__":
    release = Path(__file__).parent / citric_rs.__version__
    release.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        record_conversions(release, Path(scratch))
        record_batch(release, Path(scratch))

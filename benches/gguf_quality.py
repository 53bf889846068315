"""Checks GGUF loading against llama.cpp's own programs.

python benches/gguf_quality.py perplexity LLAMA_PERPLEXITY TEXT FILE.gguf...
python benches/gguf_quality.py converter LLAMA_CPP_SOURCE
"""

import importlib
import math
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np

import citric_rs

EXISTING = click.Path(exists=True, path_type=Path)

# Tiny models carry no tokenizer, so the converter runs with that one step left out.
CONVERT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion import gemma, llama, qwen
gemmas = gemma.Gemma3Model, gemma.Gemma4Model
for model in (llama.LlamaModel, qwen.Qwen2Model, qwen.Qwen3Model, *gemmas):
    model.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
sys.argv[:2] = [sys.argv[1] + "/convert_hf_to_gguf.py"]
runpy.run_path(sys.argv[0], run_name="__main__")
"""

# GGUF's Gemma 3 has no keys for the layer pattern or the score scale, so those stay as published.
TINY_MODELS: dict[str, dict[str, int]] = {
    "gemma3": {"num_hidden_layers": 7, "sliding_window_pattern": 6, "query_pre_attn_scalar": 32},
    "gemma4": {},
    "qwen2": {},
    "qwen3": {},
    "llama3": {},
}


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("program", type=EXISTING)
@click.argument("text", type=EXISTING)
@click.argument("files", nargs=-1, required=True, type=EXISTING)
@click.option("--windows", default=8, show_default=True)
@click.option("--context", default=512, show_default=True)
def perplexity(program: Path, text: Path, files: list[Path], windows: int, context: int) -> None:
    """Scores llama.cpp's tokens as it does: the second half of each window."""
    click.echo("| File | Weights | llama.cpp | citric-rs | Ratio |\n|---|---|---:|---:|---:|")
    ratios = []
    for file in files:
        theirs, tokens = llama_perplexity(program, file, text, windows, context)
        # Left to "auto", a file of floats would become 4-bit, which llama.cpp does not do.
        is_float = re.search("F16|F32", file.name, re.IGNORECASE)
        for weights in ("f32", "q8") if is_float else ("auto",):
            with citric_rs.load(file, weights=weights, head="exact") as llm:
                if start := llm.tokenize(""):
                    tokens = [start + window[1:] for window in tokens]
                scores = [llm.score(window)[context // 2 :] for window in tokens]
            ours = math.exp(-np.mean(scores, dtype=np.float64))
            ratios.append(ours / theirs)
            click.echo(
                f"| {file.stem} | {weights} | {theirs:.3f} | {ours:.3f} | {ratios[-1]:.4f} |"
            )
    if not all(abs(ratio - 1) < 0.01 for ratio in ratios):
        raise SystemExit("a perplexity is more than 1% from llama.cpp's")


def llama_perplexity(
    program: Path, model: Path, text: Path, windows: int, context: int
) -> tuple[float, list[list[int]]]:
    """Also the windows of tokens, which the program writes at the head of its file of logits."""
    with tempfile.TemporaryDirectory() as folder:
        logits = Path(folder, "logits")
        options = ["-m", model, "-f", text, "-c", context, "--chunks", windows]
        options += ["-t", os.cpu_count(), "--save-all-logits", logits]
        log = output_of(program, *options)
        ids = np.fromfile(logits, np.int32, windows * context, offset=len("_logits_") + 12)
    estimate = re.findall(r"Final estimate: PPL = ([\d.]+)", log)[-1]
    return float(estimate), ids.reshape(windows, context).tolist()


@main.command()
@click.argument("source", type=EXISTING)
def converter(source: Path) -> None:
    """Compares tiny models, once converted, with `transformers` on the originals."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    tiny_models = importlib.import_module("tiny_models")
    ids, errors = tiny_models.tokens(70), []
    for family, changes in TINY_MODELS.items():
        tiny = tiny_models.build(family, **changes)
        with tempfile.TemporaryDirectory() as folder:
            tiny.oracle.save_pretrained(folder)
            # The converter counts Gemma's tokens here.
            vocab = ", ".join(f'"{token}": {token}' for token in range(tiny_models.VOCAB))
            tokenizer = f'{{"model": {{"vocab": {{{vocab}}}}}, "added_tokens": []}}'
            Path(folder, "tokenizer.json").write_text(tokenizer)
            file = Path(folder, "model.gguf")
            options = ("--outtype", "f32", "--outfile", file)
            output_of(sys.executable, "-c", CONVERT, source, folder, *options)
            with citric_rs.load(file, weights="f32") as llm:
                errors.append(tiny_models.relative_error(llm.logits(ids), tiny.logits(ids)))
        click.echo(f"{family}: relative error {errors[-1]:.1e}")
    if not all(error < 1e-4 for error in errors):
        raise SystemExit("a converted model is more than 1e-4 from its original")


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


if __name__ == "__main__":
    main()

"""Compares perplexities with llama.cpp's, on the same files.

python benches/gguf_quality.py LLAMA_PERPLEXITY TEXT FILE.gguf...
"""

import math
import os
import re
import tempfile
from pathlib import Path

import click
import numpy as np

import citric_rs
from peers import output_of

EXISTING = click.Path(exists=True, resolve_path=True, path_type=Path)


@click.command(help=__doc__)
@click.argument("program", type=EXISTING)
@click.argument("text", type=EXISTING)
@click.argument("files", nargs=-1, required=True, type=EXISTING)
@click.option("--windows", default=8, show_default=True)
@click.option("--context", default=512, show_default=True)
def main(program: Path, text: Path, files: list[Path], windows: int, context: int) -> None:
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


if __name__ == "__main__":
    main()

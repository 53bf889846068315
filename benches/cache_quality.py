"""Perplexity with an int8 KV cache against an f16 one."""

import math
from pathlib import Path
from typing import Literal

import click
import numpy as np

import citric_rs
import tables

# More than any tokenizer packs into a token of English, on average.
CHARACTERS_PER_TOKEN = 6


def perplexity(model: str, kv: Literal["int8", "f16"], text: str, windows: int, size: int) -> float:
    with citric_rs.load(model, weights="q8", head="exact", kv=kv) as llm:
        start, ids = llm.tokenize(""), llm.tokenize(text[: windows * size * CHARACTERS_PER_TOKEN])
        scores = [llm.score(start + ids[1 + size * it :][:size]) for it in range(windows)]
    return math.exp(-np.mean(scores, dtype=np.float64))


@click.command(help=__doc__)
@click.argument("text", type=click.Path(exists=True, path_type=Path))
@click.argument("models", nargs=-1, required=True)
@click.option("--windows", default=4, show_default=True)
@click.option("--context", default=2048, show_default=True)
def main(text: Path, models: list[str], windows: int, context: int) -> None:
    rows = []
    for model in models:
        f16 = perplexity(model, "f16", text.read_text("utf-8"), windows, context)
        int8 = perplexity(model, "int8", text.read_text("utf-8"), windows, context)
        name = Path(model).name.removesuffix(".gguf")
        rows.append([name, f"{f16:.3f}", f"{int8:.3f}", f"{int8 / f16 - 1:+.2%}"])
    tables.show(["Model", "f16", "int8", "Change"], rows)


if __name__ == "__main__":
    main()

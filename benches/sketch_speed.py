"""Decoding with the sketch head against the exact head, script by script; and the first load."""

import os
import tempfile
import time
from statistics import median
from typing import Any

import click

import citric_rs
import tables
from citric_rs.bench import measure
from citric_rs.bench.texts import OPENINGS

TOKENS = 32


def rate(llm: citric_rs.LLM, opening: str, **params: Any) -> float:
    stats = llm.generate(opening, max_tokens=TOKENS + 1, **(measure.PLAIN | params)).stats
    return TOKENS / stats.decode_seconds


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("model")
@click.option("--pairs", default=3, show_default=True, help="For each script.")
def decode(model: str, pairs: int) -> None:
    """Each ratio is a script's median over interleaved runs of 32 tokens."""
    gains, shares = {}, {}
    with (
        citric_rs.load(model, head="sketch") as sketch,
        citric_rs.load(model, head="exact") as exact,
    ):
        for llm in (sketch, exact):
            measure.warm_up(llm)
        for script, opening in OPENINGS.items():
            runs = [
                (
                    rate(exact, opening),
                    rate(sketch, opening),
                    rate(sketch, opening, **measure.SAMPLED, seed=seed),
                )
                for seed in range(pairs)
            ]
            gains[script] = median(greedy / slow for slow, greedy, _ in runs)
            shares[script] = median(sampled / greedy for _, greedy, sampled in runs)

    def row(title: str, ratios: dict[str, float]) -> list[object]:
        worst = min(ratios, key=ratios.__getitem__)
        return [title, ratios["Latin"], median(ratios.values()), f"{ratios[worst]:.2f} ({worst})"]

    tables.show(
        ["Speed of", "English", "Median script", "Worst script"],
        [
            row("The sketch against the exact head, greedy", gains),
            row("Temperature 1 against greedy, with the sketch", shares),
        ],
    )


@main.command()
@click.argument("models", nargs=-1, required=True, metavar="TITLE=MODEL...")
@click.option("--pairs", default=3, show_default=True)
def load(models: tuple[str, ...], pairs: int) -> None:
    """A load with an empty cache, and the next one."""

    def seconds(model: str) -> float:
        began = time.perf_counter()
        with citric_rs.load(model):
            return time.perf_counter() - began

    rows = []
    for title, model in (it.split("=") for it in models):
        runs = []
        for _ in range(pairs):
            with tempfile.TemporaryDirectory() as os.environ["CITRIC_CACHE"]:
                runs.append((seconds(model), seconds(model)))
        first, later = map(median, zip(*runs, strict=True))
        rows.append([title, first, later])
    tables.show(["Model", "First load, s", "Later loads, s"], rows)


if __name__ == "__main__":
    main()

"""How often the sketch head picks another token than the exact head, and what it reads.

The text is none that the sketch is built from: the model's own continuations of an opening in
each of 27 scripts, the source of Python's standard library, and random token ids.
"""

import argparse
import inspect
import json
import random
import sys
import textwrap
from collections.abc import Iterable, Iterator
from itertools import count

import click

import citric_rs
import tables
from citric_rs.bench import heads
from citric_rs.bench.texts import OPENINGS

WINDOW = 128
TITLES = ("Greedy", "Default sampling", "Temperature 1", "Temperature 1, `top_p=0.95`")


def continuations(llm: citric_rs.LLM, opening: str) -> Iterator[list[int]]:
    for first in count(0, 8):
        yield from heads.continued(llm, [opening] * 8, WINDOW, first_seed=first)


def code(llm: citric_rs.LLM) -> Iterator[list[int]]:
    for module in (argparse, inspect, json.decoder, textwrap):
        source = inspect.getsource(module)
        for start in range(len(source) // 3, len(source), len(source) // 16):
            yield llm.tokenize(source[start : start + 8 * WINDOW])[:WINDOW]


def random_ids(llm: citric_rs.LLM) -> Iterator[list[int]]:
    rng = random.Random(0)
    while True:
        yield llm.tokenize("") + rng.choices(range(llm.info.vocab_size), k=WINDOW)


def enough(texts: Iterable[list[int]], positions: int) -> Iterator[list[int]]:
    for ids in texts:
        yield ids[:positions]
        positions -= len(ids)
        if positions <= 0:
            return


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True, metavar="TITLE=MODEL=POSITIONS...")
def main(models: tuple[str, ...]) -> None:
    rows = []
    for title, model, positions in (it.split("=") for it in models):
        with citric_rs.load(model, head="sketch") as llm:
            kinds = {script: continuations(llm, opening) for script, opening in OPENINGS.items()}
            kinds |= {"code": code(llm), "random ids": random_ids(llm)}
            each, found = -(-int(positions) // len(kinds)), []
            for kind, texts in kinds.items():
                found.append(heads.compare(llm, enough(texts, each)))
                print(title, kind, found[-1], file=sys.stderr)
        total = heads.add_up(found)
        for way, misses, work in zip(TITLES, heads.MISSES, total["work"], strict=True):
            means = {name: value / total["positions"] for name, value in work.items()}
            rows.append(
                [
                    title,
                    way,
                    f"{total[misses]} of {total['positions']:,}",
                    f"{means['refined_rows']:,.0f}",
                    f"{means['rescored_rows']:,.0f}",
                    f"{means['fallback_positions']:.2%}",
                ]
            )
    columns = ["Model", "Sampling", "Misses", "Rows refined", "Rows rescored", "Fell back"]
    tables.show(columns, rows, text_columns=2)


if __name__ == "__main__":
    main()

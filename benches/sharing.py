"""What two engines on the same cores decode together, against one alone."""

import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from statistics import median

import click

import citric_rs
import tables
from citric_rs.bench import measure


@cache
def loaded(model: str) -> citric_rs.LLM:
    return citric_rs.load(model, prefix_cache=False)


def decode(model: str, tokens: int) -> None:
    measure.decode(loaded(model), tokens)


@click.command(help=__doc__)
@click.argument("model")
@click.option("--pairs", default=9, show_default=True)
@click.option("--tokens", default=128, show_default=True)
def main(model: str, pairs: int, tokens: int) -> None:
    processes = [ProcessPoolExecutor(1, get_context("spawn")) for _ in range(2)]

    def rate(engines: int) -> float:
        start = time.perf_counter()
        for job in [process.submit(decode, model, tokens) for process in processes[:engines]]:
            job.result()
        return engines * tokens / (time.perf_counter() - start)

    # The first pair loads the models.
    _, *ratios = (rate(2) / rate(1) for _ in range(pairs + 1))
    row = [f"{median(ratios):.0%}", f"{min(ratios):.0%} to {max(ratios):.0%}", pairs]
    tables.show(["Two engines against one", "Range", "Pairs"], [row])


if __name__ == "__main__":
    main()

"""What streaming text through Python costs, against the bare Rust loop.

Build the loop first: cargo build --release -p citric-engine --example decode
"""

import subprocess
from pathlib import Path
from statistics import median

import click

import citric_rs
import tables
from citric_rs.bench import measure
from citric_rs.sources import hub
from citric_rs.support import environment

LOOP = Path(__file__).resolve().parents[1] / "target" / "release" / "examples" / "decode"


@click.command(help=__doc__)
@click.argument("model")
@click.option("--pairs", default=15, show_default=True)
@click.option("--tokens", default=64, show_default=True)
@click.option("--threads", default=2, show_default=True)
def main(model: str, pairs: int, tokens: int, threads: int) -> None:
    path = hub.resolve(model)
    command = [str(word) for word in (LOOP, path, environment.cache_dir(), threads, tokens)]
    with (
        citric_rs.load(path, head="sketch", threads=threads, prefix_cache=False) as llm,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as loop,
    ):
        prompt = measure.shortest_prompt(llm)

        def rust() -> float:
            assert loop.stdin is not None and loop.stdout is not None
            print(*prompt, file=loop.stdin, flush=True)
            return float(loop.stdout.readline())

        # The first pair only warms up.
        _, *rates = ((rust(), measure.decode(llm, tokens)) for _ in range(pairs + 1))

    bare, streamed = zip(*rates, strict=True)
    cost = median(1 - python / rust for rust, python in rates)
    row = [round(median(bare)), round(median(streamed)), f"{cost:.1%}", pairs]
    tables.show(["Rust loop, tok/s", "Python stream, tok/s", "Median cost", "Pairs"], [row], 0)


if __name__ == "__main__":
    main()

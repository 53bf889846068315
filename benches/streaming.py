"""What streaming text through Python costs, against the bare Rust loop.

Build the loop first: cargo build --release -p citric-engine --example decode
"""

import subprocess
from pathlib import Path
from statistics import median

import click

import citric_rs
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

        def rust() -> float:
            assert loop.stdin is not None and loop.stdout is not None
            print(file=loop.stdin, flush=True)
            return float(loop.stdout.readline())

        # The first pair only warms up.
        _, *rates = ((rust(), measure.decode(llm, tokens)) for _ in range(pairs + 1))

    bare, streamed = zip(*rates, strict=True)
    cost = median(1 - python / rust for rust, python in rates)
    click.echo(f"Rust loop: {median(bare):.1f} tok/s; Python stream: {median(streamed):.1f} tok/s")
    click.echo(f"Cost of streaming text: {cost:.1%}, the median of {pairs} pairs")


if __name__ == "__main__":
    main()

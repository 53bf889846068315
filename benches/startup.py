"""From process start to first token, and peak memory, beside llama-cpp-python on one GGUF file."""

import os
import subprocess
import sys
import time
from statistics import median

import click

PROMPT = "The capital of France is"
TOKENS = 16

# Each prints a line at every token. The arguments are the model, the threads and the prompt.
OURS = f"""
import sys, citric_rs
llm = citric_rs.load(sys.argv[1], threads=int(sys.argv[2]))
for chunk in llm.stream(sys.argv[3], max_tokens={TOKENS}, temperature=0):
    print(flush=True)
"""
THEIRS = f"""
import sys, llama_cpp
threads = int(sys.argv[2])
llm = llama_cpp.Llama(sys.argv[1], n_threads=threads, n_threads_batch=threads, verbose=False)
for chunk in llm(sys.argv[3], max_tokens={TOKENS}, temperature=0, stream=True):
    print(flush=True)
"""


def start(python: str, script: str, model: str, threads: int) -> tuple[float, int]:
    """Seconds to the first token, and the peak resident bytes."""
    began = time.perf_counter()
    command = [python, "-c", script, model, str(threads), PROMPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        process.stdout.readline()
        seconds = time.perf_counter() - began
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"{python} failed")
    return seconds, usage.ru_maxrss * 1024


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, dir_okay=False))
@click.option("--peer-python", required=True, help="A Python that can import llama_cpp.")
@click.option("--pairs", default=5, show_default=True)
@click.option("--threads", default=2, show_default=True)
def main(model: str, peer_python: str, pairs: int, threads: int) -> None:
    engines = {"citric-rs": (sys.executable, OURS), "llama-cpp-python": (peer_python, THEIRS)}
    # The first round only warms the caches.
    _, *rounds = (
        [start(*engine, model, threads) for engine in engines.values()] for _ in range(pairs + 1)
    )
    click.echo("| Engine | First token, s | Peak RSS, MB |\n|---|---:|---:|")
    for name, runs in zip(engines, zip(*rounds, strict=True), strict=True):
        seconds, peaks = zip(*runs, strict=True)
        click.echo(f"| {name} | {median(seconds):.2f} | {median(peaks) / 1e6:.0f} |")
    time_ratio, peak_ratio = (median(a[i] / b[i] for a, b in rounds) for i in (0, 1))
    click.echo(f"| Median of {pairs} paired ratios | {time_ratio:.2f} | {peak_ratio:.2f} |")


if __name__ == "__main__":
    main()

"""How time and memory grow with the context. `compare.py run --measure long` times the peers."""

import re
from collections.abc import Sequence
from pathlib import Path

import click

import citric_rs
from citric_rs.bench import measure, shapes

DECODE_TOKENS = 32


def resident_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) * 1024


@click.command(help=__doc__)
@click.argument("model")
@click.argument("contexts", type=click.IntRange(2 * DECODE_TOKENS), nargs=-1)
@click.option("--threads", default=2, show_default=True)
def main(model: str, contexts: Sequence[int], threads: int) -> None:
    path = shapes.folder(model) if model in shapes.SHAPES else model
    shortlist = shapes.SHORTLIST if model in shapes.SHAPES else None
    with citric_rs.load(
        path, sketch_candidates=shortlist, threads=threads, prefix_cache=False
    ) as llm:
        measure.warm_up(llm)
        click.echo(
            "| Context | Prompt, s | Prompt, tok/s | Decode, tok/s | KV, MB | Peak RSS, MB |"
        )
        click.echo("|---:|---:|---:|---:|---:|---:|")
        # Peaks only rise, so the sizes must too.
        for context in sorted(contexts or (512, 1024, 2048, 4096, 8192)):
            Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak of loading.
            prompt = context - DECODE_TOKENS
            prompt_rate, decode_rate = measure.at_depth(llm, prompt, DECODE_TOKENS)
            kv_bytes = llm.engine.usage()["kv_peak_bytes"]
            click.echo(
                f"| {context} | {prompt / prompt_rate:.1f} | {prompt_rate:.0f} | {decode_rate:.1f} "
                f"| {kv_bytes / 1e6:.0f} | {resident_bytes('VmHWM') / 1e6:.0f} |"
            )


if __name__ == "__main__":
    main()

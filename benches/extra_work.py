"""What further rows and a long context cost, as medians of interleaved rounds."""

import statistics

import click

import citric_rs
import tables
from citric_rs.bench import measure

TOKENS = 32
DEPTH = 4096


def one_round(llm: citric_rs.LLM) -> dict[str, float]:
    found = {}
    for rows in (4, 6):
        alone, together = (measure.streams(llm, count, TOKENS) for count in (1, rows))
        found[f"Time of a step of {rows} rows, against 1"] = rows * alone / together
    short_prompt = measure.prompt(llm, 512)
    long_prompt, deep = measure.at_depth(llm, DEPTH, TOKENS)
    _, shallow = measure.at_depth(llm, 1, TOKENS)
    found[f"Decode rate at {DEPTH:,} tokens, against none"] = deep / shallow
    found[f"Rate of a prompt of {DEPTH:,}, against 512"] = long_prompt / short_prompt
    return found


@click.command(help=__doc__)
@click.argument("model")
@click.option("--rounds", default=5, show_default=True)
@click.option("--threads", default=2, show_default=True)
def main(model: str, rounds: int, threads: int) -> None:
    with citric_rs.load(model, threads=threads, prefix_cache=False) as llm:
        measure.warm_up(llm)
        found = [one_round(llm) for _ in range(rounds)]
    ratios = {name: [it[name] for it in found] for name in found[0]}
    rows = [
        [name, statistics.median(each), f"{min(each):.2f} to {max(each):.2f}"]
        for name, each in ratios.items()
    ]
    tables.show(["Measure", "Median", "Range"], rows)


if __name__ == "__main__":
    main()

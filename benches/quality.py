"""Quality against stored bits and speed.

\b
    quality.py measure BASE LABEL=MODEL... --data-dir DIR --output results.json
    quality.py report results.json

Each MODEL runs through the kernels with the exact head, and is compared with BASE in floats.
`measure` adds to the JSON file, and `report` writes its table and its plot beside it.
"""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import click
import gguf

import citric_rs
from citric_rs.bench import measure as timing
from citric_rs.evaluate import data, perplexity
from citric_rs.evaluate.scorers import open_scorer

TEXTS = ("wikitext2", "c4")
FLOATS = "floats"


def gguf_bits(path: str) -> float:
    """Of the decoder's matrices in the file, some of which the engine widens."""
    tensors = gguf.GGUFReader(path).tensors
    matrices = [it for it in tensors if it.name.startswith("blk.") and len(it.shape) == 2]
    return 8 * sum(it.n_bytes for it in matrices) / sum(it.n_elements for it in matrices)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("base")
@click.argument("models", nargs=-1)
@click.option("--data-dir", type=click.Path(exists=True, path_type=Path))
@click.option("--windows", default=4, show_default=True)
@click.option(
    "--only", type=click.Choice(["quality", "speed"]), help="Speed needs an idle machine."
)
@click.option("--output", type=click.Path(path_type=Path), required=True)
def measure(
    base: str,
    models: Sequence[str],
    data_dir: Path | None,
    windows: int,
    only: str | None,
    output: Path,
) -> None:
    named = dict(model.split("=", 1) for model in models)

    def record(label: str, **figures: Any) -> None:
        results = json.loads(output.read_text()) if output.exists() else {}
        results.setdefault(Path(base).name, {}).setdefault(label, {}).update(figures)
        output.write_text(json.dumps(results, indent=1) + "\n")
        click.echo(f"{label}: {figures}", err=True)

    for text in () if only == "speed" else TEXTS:
        with open_scorer(base) as scorer:
            cut = perplexity.cut(scorer, data.corpus(text, data_dir).text)[:windows]
            reference = list(perplexity.logprobs(scorer, cut))
        for label, model in named.items():
            with open_scorer(model, weights="auto") as scorer:
                found = perplexity.measure(scorer, cut, reference)
            record(FLOATS, **{text: {"perplexity": found.pop("against_perplexity")}})
            bits = scorer.source.weights.summary()["bits_per_weight"]
            record(
                label, bits=gguf_bits(model) if model.endswith(".gguf") else bits, **{text: found}
            )
    if only != "quality":
        with ExitStack() as stack:
            llms = [stack.enter_context(citric_rs.load(it, head="sketch")) for it in named.values()]
            _, *rounds = ([timing.decode(llm, 48) for llm in llms] for _ in range(6))
        for label, rates in zip(named, zip(*rounds, strict=True), strict=True):
            record(label, decode=median(rates))


@main.command()
@click.argument("file", type=click.Path(exists=True, path_type=Path))
def report(file: Path) -> None:
    from matplotlib.figure import Figure

    results = json.loads(file.read_text())
    canvas = Figure(figsize=(11, 4.6), layout="constrained")
    by_bits, by_speed = canvas.subplots(1, 2, sharey=True)
    lines = [
        "| Model | Weights | Bits | WikiText-2 | Ratio | C4 | Ratio | KL | Same top | Decode |",
        "|---|---|" + "---:|" * 8,
    ]
    for colour, (base, models) in enumerate(results.items()):
        name, floats = (
            base.removesuffix("-Instruct"),
            {text: models[FLOATS][text]["perplexity"] for text in TEXTS},
        )
        lines.append(
            f"| {name} | {FLOATS} | 16 | "
            + " | | ".join(f"{it:.2f}" for it in floats.values())
            + " | | | | |"
        )
        packed = [(label, it) for label, it in models.items() if label != FLOATS]
        for index, (label, found) in enumerate(sorted(packed, key=lambda pair: -pair[1]["bits"])):
            ratios = {text: found[text]["perplexity"] / floats[text] for text in TEXTS}
            cells = " | ".join(
                f"{found[text]['perplexity']:.2f} | {ratios[text]:.3f}" for text in TEXTS
            )
            wiki, decode = found[TEXTS[0]], found.get("decode")
            lines.append(
                f"| | {label} | {found['bits']:.2f} | {cells} | {wiki['kl']:.3f} "
                f"| {wiki['top_agreement']:.1%} | {round(decode) if decode else ''} |"
            )
            for panel, x in ((by_bits, found["bits"]), (by_speed, decode)):
                if x is None:
                    continue
                panel.scatter(x, wiki["kl"], color=f"C{colour}", label=None if index else name)
                # Neighbours' labels go to different corners.
                corner = 5 if colour else -5, -8 if (index + colour) % 2 else 3
                panel.annotate(
                    label,
                    (x, wiki["kl"]),
                    xytext=corner,
                    textcoords="offset points",
                    ha="left" if colour else "right",
                    color=f"C{colour}",
                    fontsize=7,
                )
    by_bits.set(
        xlabel="stored bits a weight",
        ylabel="KL divergence from floats (lower is better)",
        yscale="log",
    )
    by_speed.set(xlabel="decode, tokens a second")
    for panel in (by_bits, by_speed):
        panel.margins(x=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    by_bits.legend(frameon=False, loc="lower left")
    file.with_suffix(".md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    canvas.savefig(file.with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    main()

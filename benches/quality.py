"""Quality against stored bytes and speed.

\b
    quality.py measure BASE LABEL=MODEL... --data-dir DIR --output results.json
    quality.py tasks BASE [LABEL=MODEL...] --data-dir DIR --output results.json
    quality.py report results.json

Each MODEL runs through the kernels with the exact head, and is compared with BASE in floats.
Without a MODEL, `tasks` scores BASE. Both add to the JSON file, and `report` writes its tables and
its plot beside it.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import click
import gguf

import citric_rs
import tables
from citric_rs.bench import measure as timing
from citric_rs.evaluate import SEVEN_TASKS, data, harness, perplexity
from citric_rs.evaluate import tasks as zero_shot
from citric_rs.evaluate.scorers import open_scorer
from citric_rs.sources.source import Source
from compare_report import COLOURS, OURS
from peers import IK, LLAMA

TEXTS = ("wikitext2", "c4")
FLOATS = "floats"
EXAMPLES = 200

Results = Mapping[str, Any]


def sizes(source: Source) -> dict[str, float]:
    """The bits a weight of the decoder's matrices, and the bytes of the whole model."""
    summary = source.weights.summary()
    if source.path.suffix != ".gguf":
        # Floats are packed at first load, and take what that leaves.
        size = min(summary["file_bytes"], summary["memory_bytes"])
        return {"bits": summary["bits_per_weight"], "bytes": size}
    tensors = gguf.GGUFReader(source.path).tensors  # The engine widens some types.
    matrices = [it for it in tensors if it.name.startswith("blk.") and len(it.shape) == 2]
    bits = 8 * sum(it.n_bytes for it in matrices) / sum(it.n_elements for it in matrices)
    return {"bits": bits, "bytes": sum(it.n_bytes for it in tensors)}


def add_figures(output: Path, base: str, label: str, **figures: Any) -> None:
    results = json.loads(output.read_text()) if output.exists() else {}
    results.setdefault(Path(base).name, {}).setdefault(label, {}).update(figures)
    output.write_text(json.dumps(results, indent=1) + "\n")
    click.echo(f"{label}: {figures}", err=True)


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
    record = partial(add_figures, output, base)
    for text in () if only == "speed" else TEXTS:
        with open_scorer(base) as scorer:
            cut = perplexity.cut(scorer, data.corpus(text, data_dir).text)[:windows]
            reference = list(perplexity.logprobs(scorer, cut))
        for label, model in named.items():
            with open_scorer(model, weights="auto") as scorer:
                found = perplexity.measure(scorer, cut, reference)
            record(FLOATS, **{text: {"perplexity": found.pop("against_perplexity")}})
            record(label, **sizes(scorer.source), **{text: found})
    if only != "quality":
        with ExitStack() as stack:
            llms = [stack.enter_context(citric_rs.load(it, head="sketch")) for it in named.values()]
            _, *rounds = ([timing.decode(llm, 32) for llm in llms] for _ in range(6))
        for label, rates in zip(named, zip(*rounds, strict=True), strict=True):
            record(label, decode=median(rates), cpu=tables.cpu_name())


@main.command()
@click.argument("base")
@click.argument("models", nargs=-1)
@click.option("--data-dir", type=click.Path(exists=True, path_type=Path))
@click.option("--output", type=click.Path(path_type=Path), required=True)
def tasks(base: str, models: Sequence[str], data_dir: Path | None, output: Path) -> None:
    loaded = zero_shot.load(list(SEVEN_TASKS), data_dir)
    for label, model in [model.split("=", 1) for model in models] or [[FLOATS, base]]:
        with open_scorer(model, weights="auto" if models else "f32") as scorer:
            found = zero_shot.run(harness.CitricLM(scorer=scorer), loaded, EXAMPLES)
        add_figures(output, base, label, tasks={name: found[name]["acc"] for name in SEVEN_TASKS})


@main.command()
@click.argument("file", type=click.Path(exists=True, path_type=Path))
def report(file: Path) -> None:
    results = json.loads(file.read_text())
    file.with_suffix(".md").write_text(table(results) + "\n", encoding="utf-8")
    file.with_name(f"{file.stem}-tasks.md").write_text(task_table(results) + "\n", encoding="utf-8")
    plot(results, file.with_suffix(".png"))


def packed(models: Results) -> list[tuple[str, Any]]:
    """The largest first."""
    pairs = (pair for pair in models.items() if pair[0] != FLOATS)
    return sorted(pairs, key=lambda pair: -pair[1]["bytes"])


def table(results: Results) -> str:
    rows = []
    for base, models in results.items():
        floats = [f"{models[FLOATS][text]['perplexity']:.2f}" for text in TEXTS]
        rows.append([base.removesuffix("-Instruct"), FLOATS, 16, "", "", "", "", *floats, ""])
        for label, found in packed(models):
            rows.append(
                [
                    *("", label, found["bits"], round(found["bytes"] / 1e6)),
                    *(f"{found[text]['kl']:.3f}" for text in TEXTS),
                    f"{found[TEXTS[0]]['top_agreement']:.1%}",
                    *(found[text]["perplexity"] for text in TEXTS),
                    f"{found['decode']:.1f}" if "decode" in found else "",
                ]
            )
    columns = ["Model", "Weights", "Bits", "MB", "KL", "KL, C4", "Same top", "Perplexity"]
    body = tables.table([*columns, "Perplexity, C4", "Decode"], rows, text_columns=2)
    cpus = {it["cpu"] for models in results.values() for it in models.values() if "cpu" in it}
    return f"{body}\n\nOn {' and '.join(sorted(cpus))}."


def task_table(results: Results) -> str:
    rows = []
    for base, models in results.items():
        for label, found in [(FLOATS, models[FLOATS]), *packed(models)]:
            if shares := found.get("tasks"):
                cells = (
                    f"{100 * share:.1f}" for share in [*shares.values(), fmean(shares.values())]
                )
                rows.append([f"{base.removesuffix('-Instruct')}, {label}", *cells])
    return tables.table(["Model", *SEVEN_TASKS, "Mean"], rows)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    canvas = Figure(figsize=(10, 3.4 * len(results)), layout="constrained")
    grid = canvas.subplots(len(results), 2, sharey="row", squeeze=False)
    for panels, (base, models) in zip(grid, results.items(), strict=True):
        panels[0].set(ylabel=f"{base.removesuffix('-Instruct')}\nKL divergence", yscale="log")
        panels[0].yaxis.set_major_formatter("{x:g}")
        panels[0].yaxis.set_minor_formatter("{x:.2g}")
        for label, found in packed(models):
            colour = COLOURS[IK if label.startswith(LLAMA) else OURS]
            for panel, x in zip(panels, (found["bytes"] / 1e6, found.get("decode")), strict=True):
                if x is None:
                    continue
                point = x, found[TEXTS[0]]["kl"]
                panel.scatter(*point, color=colour)
                panel.annotate(label, point, xytext=(5, -3), textcoords="offset points", fontsize=8)
        for panel, title in zip(panels, ("megabytes", "decode, tokens a second"), strict=True):
            panel.set(xlabel=title)
            panel.margins(x=0.3, y=0.1)
            panel.spines[["top", "right"]].set_visible(False)
    canvas.savefig(path, dpi=110)


if __name__ == "__main__":
    main()

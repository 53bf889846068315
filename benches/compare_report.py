"""The table and the chart of `compare.py`. Run it on a JSON file to make them again."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import tables
from peer_models import MODELS
from peers import IK, LLAMA

OURS, EXACT, LIMIT = "citric-rs", "citric-rs, exact head", "memory limit"

TITLES = {
    "decode": "Decode",
    "sampled": "Decode at temperature 1",
    "prompt": "Prompt of 512",
    "16 streams": "16 streams",
    "32 streams": "32 streams",
    "long prompt": "Prompt of 4,064",
    "long decode": "Decode at 4,096",
}
COLOURS = {OURS: "#e8a400", EXACT: "#f3d68a", IK: "#4c6a92", LLAMA: "#a3b4cb"}


@dataclass(frozen=True)
class Result:
    """One figure of one model: tokens a second by engine, in each round."""

    model: str
    figure: str
    rounds: list[dict[str, float]]

    def rate(self, engine: str) -> float | None:
        rates = [rates[engine] for rates in self.rounds if engine in rates]
        return median(rates) if rates else None

    def ratios(self, engine: str) -> list[float]:
        """To the faster peer of the same round."""
        return [rates[engine] / max(rates.get(IK, 0), rates.get(LLAMA, 0)) for rates in self.rounds]


def results(data: Mapping[str, Any]) -> list[Result]:
    found = []
    for model in MODELS:
        records = data["models"].get(model, {}).values()
        rounds = [figures for record in records for figures in record.get("rounds", ())]
        for figure in TITLES:
            rates = [
                {engine: its[figure] for engine, its in figures.items() if figure in its}
                for figures in rounds
                if figure in figures[OURS]
            ]
            if rates:
                found.append(Result(model, figure, rates))
    return found


def table(data: Mapping[str, Any]) -> str:
    rows = []
    for result in results(data):
        for engine in (OURS, EXACT) if result.rate(EXACT) else (OURS,):
            title = TITLES[result.figure]
            if engine == EXACT:
                title += ", exact head"
            elif result.figure == "decode":
                share = median(rates[OURS] / rates[LIMIT] for rates in result.rounds)
                title += f" ({share:.0%} of the {LIMIT})"
            rates = (result.rate(name) for name in (engine, IK, LLAMA))
            ratios = result.ratios(engine)
            rows.append(
                [
                    MODELS[result.model].title,
                    title,
                    *("" if rate is None else f"{rate:.1f}" for rate in rates),
                    f"**{median(ratios):.2f}**",
                    f"{min(ratios):.2f}–{max(ratios):.2f}",
                    len(ratios),
                ]
            )
    columns = ["Model", "Measure", OURS, IK, LLAMA, "Ratio", "Range", "Pairs"]
    return tables.table(columns, rows, text_columns=2) + _caption(data)


def summary(data: Mapping[str, Any]) -> str:
    """The ratios alone, with a row for each model."""
    found = {(result.model, result.figure): result for result in results(data)}
    cells = [
        ("decode", OURS),
        ("sampled", OURS),
        ("decode", EXACT),
        ("prompt", OURS),
        ("16 streams", OURS),
        ("32 streams", OURS),
    ]

    def ratio(name: str, figure: str, engine: str) -> str:
        result = found.get((name, figure))
        return f"{median(result.ratios(engine)):.1f}" if result and result.rate(engine) else ""

    rows = [
        [
            model.title,
            model.head,
            *(ratio(name, *cell) for cell in cells),
        ]
        for name, model in MODELS.items()
        if name in data["models"]
    ]
    columns = ["Model", "Weights; head", "Greedy", "Temperature 1", "Greedy, exact head"]
    return tables.table([*columns, *(TITLES[name] for name, _ in cells[3:])], rows, 2) + _caption(
        data
    )


def _caption(data: Mapping[str, Any]) -> str:
    return "\n\nOn {cpu} ({isa}, {threads} threads).".format_map(data["setup"])


def chart(data: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    found = results(data)
    models = list(dict.fromkeys(result.model for result in found))
    figures = [name for name in ("decode", "prompt") if name in {r.figure for r in found}]
    if not figures:
        return
    canvas = Figure(figsize=(2.5 + 4 * len(figures), 1.2 + 0.7 * len(models)), layout="constrained")
    panels = canvas.subplots(1, len(figures), sharey=True, squeeze=False)[0]
    legend = {}
    for panel, figure in zip(panels, figures, strict=True):
        for result in (result for result in found if result.figure == figure):
            bars = [(engine, rate) for engine in COLOURS if (rate := result.rate(engine))]
            for index, (engine, rate) in enumerate(bars):
                y = models.index(result.model) + 0.2 * (index - (len(bars) - 1) / 2)
                legend[engine] = panel.barh(y, rate, height=0.19, color=COLOURS[engine])
                panel.bar_label(legend[engine], fmt="%.0f", padding=2, fontsize=8)
        panel.set(title=TITLES[figure], xlabel="tokens a second")
        panel.margins(x=0.12)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(models)), [MODELS[m].title.replace(", ", "\n") for m in models])
    panels[0].invert_yaxis()
    canvas.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    canvas.savefig(path, dpi=120)


def write(data: Mapping[str, Any], json_path: Path) -> None:
    json_path.with_suffix(".md").write_text(table(data) + "\n", encoding="utf-8")
    short = json_path.with_name(f"{json_path.stem}-summary.md")
    short.write_text(summary(data) + "\n", encoding="utf-8")
    chart(data, json_path.with_suffix(".png"))


def round_line(figures: Mapping[str, Mapping[str, float]]) -> str:
    return "; ".join(
        f"{engine} {name} {rate:.1f}"
        for engine, its in figures.items()
        for name, rate in its.items()
    )


if __name__ == "__main__":
    write(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[1]))

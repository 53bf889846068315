"""Times citric-rs beside llama.cpp and ik_llama.cpp.

\b
    compare.py prepare --llama BIN --ik BIN --gguf DIR
    compare.py run --llama BIN --ik BIN --gguf DIR --output results.json

Every engine gets the same shapes, threads and token counts. The first round of a measure tries
each peer with flash attention on and off. Later rounds keep the faster setting, and drop a peer
that was far behind the other. Rounds accumulate in the JSON file, so a run can be cut in pieces.
Keep the machine idle: one busy core slows the peers' spinning threads tenfold.
"""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

import citric_rs
import compare_report
import peer_models
import tables
from citric_rs import LLM, _core
from citric_rs.bench import measure
from compare_report import EXACT, OURS
from peers import IK, LLAMA, Peer

DECODE_TOKENS, PROMPT_TOKENS = 64, 512
STREAM_TOKENS = 16
LONG_PROMPT, LONG_DECODE = 4096 - 32, 32

# A peer at this share of the other's speed or more is timed in every round.
CONTENDER_SHARE = 0.75

Figures = dict[str, float]
"""Tokens a second, by the name of what was measured."""


@dataclass(frozen=True)
class Measure:
    ours: Callable[[LLM], Figures]
    theirs: Callable[[Peer, Path, bool], Figures]


def _long_figures(rates: tuple[float, float]) -> Figures:
    return {"long prompt": rates[0], "long decode": rates[1]}


def _our_decode(llm: LLM) -> Figures:
    return {
        "decode": measure.decode(llm, DECODE_TOKENS),
        "sampled": measure.decode(llm, DECODE_TOKENS, **measure.SAMPLED),
    }


def _their_decode(peer: Peer, file: Path, flash: bool) -> Figures:
    """`llama-bench` samples nothing, so a peer gets its sampling for free."""
    return dict.fromkeys(("decode", "sampled"), peer.decode(file, flash, DECODE_TOKENS))


def _streams(count: int) -> Measure:
    name = f"{count} streams"
    return Measure(
        lambda llm: {name: measure.streams(llm, count, STREAM_TOKENS)},
        lambda peer, file, flash: {name: peer.batched(file, flash, count, 1, STREAM_TOKENS)[1]},
    )


def _measures(model: peer_models.Model) -> dict[str, Measure]:
    return {
        "decode": Measure(_our_decode, _their_decode),
        "prompt": Measure(
            lambda llm: {"prompt": measure.prompt(llm, PROMPT_TOKENS)},
            lambda peer, file, flash: {"prompt": peer.prompt(file, flash, PROMPT_TOKENS)},
        ),
        "streams": _streams(model.streams),
        "long": Measure(
            lambda llm: _long_figures(measure.at_depth(llm, LONG_PROMPT, LONG_DECODE)),
            lambda peer, file, flash: _long_figures(
                peer.batched(file, flash, 1, LONG_PROMPT, LONG_DECODE)
            ),
        ),
    }


class Contest:
    """One model under one measure. `record` is its part of the JSON file."""

    def __init__(
        self,
        test: Measure,
        record: dict[str, Any],
        files: Mapping[Peer, Path],
        ours: dict[str, LLM],
    ) -> None:
        self.test, self.files, self.ours = test, files, ours
        self.trials: dict[str, dict[str, Figures]] = record.setdefault("flash_trials", {})
        self.rounds: list[dict[str, Figures]] = record.setdefault("rounds", [])

    def play_round(self) -> dict[str, Figures]:
        # Taking turns to go first cancels a steady drift in the machine's speed.
        sides = [self._time_peers, self._time_ours][:: -1 if len(self.rounds) % 2 else 1]
        self.rounds.append(sides[0]() | sides[1]())
        return self.rounds[-1]

    def _time_ours(self) -> dict[str, Figures]:
        figures = {OURS: self.test.ours(self.ours[OURS])}
        if EXACT in self.ours:
            figures[EXACT] = {"decode": measure.decode(self.ours[EXACT], DECODE_TOKENS)}
        if "decode" in figures[OURS]:
            info = self.ours[OURS].info
            read_rate = _core.limits(info.threads)["read_bytes_per_second"]
            figures[compare_report.LIMIT] = {
                "decode": read_rate / info.bytes_per_token,
                "read GB/s": read_rate / 1e9,
            }
        return figures

    def _time_peers(self) -> dict[str, Figures]:
        results = {}
        for peer, file in self.files.items():
            tried = peer.name in self.trials
            runs = {
                flash: self.test.theirs(peer, file, flash == "on")
                for flash in (self._settings(peer) if tried else ("off", "on"))
            }
            if not tried:
                self.trials[peer.name] = runs
            if runs:
                names = next(iter(runs.values()))
                results[peer.name] = {
                    name: max(run[name] for run in runs.values()) for name in names
                }
        return results

    def _settings(self, peer: Peer) -> set[str]:
        """The peer's faster setting for each figure in which it is a contender."""
        trial, settings = self.trials[peer.name], set()
        for name in trial["on"]:
            flash = "on" if trial["on"][name] >= trial["off"][name] else "off"
            best = max(run[name] for runs in self.trials.values() for run in runs.values())
            if not self.rounds or trial[flash][name] >= CONTENDER_SHARE * best:
                settings.add(flash)
        return settings


def _peers(llama: Path | None, ik: Path | None, threads: int) -> list[Peer]:
    folders = {LLAMA: llama, IK: ik}
    peers = [Peer(name, folder, threads) for name, folder in folders.items() if folder]
    if not peers:
        raise click.UsageError("give --llama, --ik or both")
    return peers


def _common_options(command: Callable[..., None]) -> Callable[..., None]:
    folder = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
    models = list(peer_models.MODELS)
    for option in (
        click.option("--llama", type=folder, help="The folder of llama.cpp's programs."),
        click.option("--ik", type=folder, help="The folder of ik_llama.cpp's programs."),
        click.option("--gguf", type=folder, required=True, help="The folder of the GGUF files."),
        click.option(
            "-m", "--model", "models", type=click.Choice(models), multiple=True, default=models
        ),
        click.option("--threads", default=2, show_default=True),
    ):
        command = option(command)
    return command


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@_common_options
def prepare(
    llama: Path | None, ik: Path | None, gguf: Path, models: Sequence[str], threads: int
) -> None:
    """Writes the random models and fills our cache. Real ones must be there, as MODEL.gguf."""
    for name in models:
        peer_models.prepare(gguf, name, _peers(llama, ik, threads))
        _load(gguf, name, OURS, threads).close()


@main.command()
@_common_options
@click.option(
    "--measure",
    "measures",
    type=click.Choice(["decode", "prompt", "streams", "long"]),
    multiple=True,
    default=["decode", "prompt", "streams"],
    help="Default: all but long, which is a prompt and decoding that end at 4,096 tokens.",
)
@click.option("--pairs", default=5, show_default=True, help="Rounds to have when done.")
@click.option("--seconds", type=float, help="Start no round after this long; run again to go on.")
@click.option("--afresh", is_flag=True, help="Forget earlier rounds, but not the peers' settings.")
@click.option("--output", type=click.Path(path_type=Path), required=True, help="The JSON file.")
def run(
    llama: Path | None,
    ik: Path | None,
    gguf: Path,
    models: Sequence[str],
    threads: int,
    measures: Sequence[str],
    pairs: int,
    seconds: float | None,
    afresh: bool,
    output: Path,
) -> None:
    """Adds rounds to OUTPUT, and writes the table and the chart beside it."""
    deadline = time.monotonic() + (seconds or float("inf"))
    peers = _peers(llama, ik, threads)
    data = _open_results(output, threads)
    records = {
        name: {test: data["models"].setdefault(name, {}).setdefault(test, {}) for test in measures}
        for name in models
    }
    for record in (record for tests in records.values() for record in tests.values()):
        record["rounds"] = [] if afresh else record.get("rounds", [])

    def is_due(record: dict[str, Any]) -> bool:
        return len(record["rounds"]) < pairs and time.monotonic() < deadline

    for name, tests in records.items():
        model = peer_models.MODELS[name]
        with ExitStack() as stack:
            loaded: dict[str, LLM] = {}
            for test, record in tests.items():
                heads = [OURS, EXACT] if test == "decode" and model.has_sketch else [OURS]
                able = (peer for peer in peers if model.has_peer(peer, test))
                files = {peer: peer_models.peer_file(gguf, name, peer) for peer in able}
                while files and is_due(record):
                    for head in set(heads) - set(loaded):
                        loaded[head] = stack.enter_context(_load(gguf, name, head, threads))
                    ours = {head: loaded[head] for head in heads}
                    figures = Contest(_measures(model)[test], record, files, ours).play_round()
                    click.echo(f"{name} {compare_report.round_line(figures)}", err=True)
                    output.write_text(json.dumps(data, indent=1) + "\n")

    compare_report.write(data, output)
    click.echo(compare_report.table(data))
    missing = sum(max(pairs - len(r["rounds"]), 0) for it in records.values() for r in it.values())
    if missing:
        click.echo(f"{missing} rounds are still to run", err=True)


def _load(folder: Path, name: str, engine: str, threads: int) -> LLM:
    model = peer_models.MODELS[name]
    llm = citric_rs.load(
        peer_models.our_model(folder, name),
        head="sketch" if engine == OURS and model.has_sketch else "exact",
        sketch_candidates=model.shortlist,
        threads=threads,
        prefix_cache=False,
    )
    measure.warm_up(llm)
    return llm


def _open_results(output: Path, threads: int) -> dict[str, Any]:
    setup = {
        "cpu": tables.cpu_name(),
        "isa": _core.cpu()["isa"],
        "threads": threads,
        "citric-rs": citric_rs.__version__,
    }
    if not output.exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        return {"setup": setup, "models": {}}
    data: dict[str, Any] = json.loads(output.read_text())
    if data["setup"] != setup:
        raise click.UsageError(f"{output} was measured with {data['setup']}; name a new file")
    return data


if __name__ == "__main__":
    main()

"""Times Spec-Bench with a draft model, beside each peer's server at its best way of drafting.

Each peer first tries all its ways on a few short prompts. Then the engines take turns on two
others of each category. Replies are greedy, and only their decoding is timed.
"""

import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import click

import citric_rs
import speculation
import tables
from peers import IK, LLAMA

THREADS, TRIAL_TOKENS, TOKENS = 2, 32, 96
FOLDER = click.Path(exists=True, resolve_path=True, path_type=Path)

Timing = tuple[int, float]
"""Tokens decoded, and seconds."""
Complete = Callable[[list[int], int], Timing]


def ways(peer: str, draft: Path) -> dict[str, str]:
    """A peer's flags for each way of drafting."""
    model, lookup = {
        LLAMA: ("draft-simple --spec-draft-n-max {} --spec-draft-p-min {}", "ngram-simple"),
        IK: ("draft:n_max={},p_min={}", "ngram-simple"),
    }[peer]
    found = {"none": "", "lookup": f"--spec-type {lookup}"}
    for length, least in [(2, 0.0), (3, 0.5), (7, 0.75)]:
        flags = f"-md {draft} --spec-type {model.format(length, least)}"
        found[f"the model, up to {length} above p = {least}"] = flags
    return found


@contextmanager
def serving(peer: str, programs: Path, model: Path, flags: str) -> Iterator[Complete]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [programs / "llama-server", "-m", model, "-t", THREADS, "-c", 2048, "-np", 1]
    command += ["--host", "127.0.0.1", "--port", port, *flags.split(), *["-rtr"] * (peer == IK)]

    def complete(prompt: list[int], tokens: int) -> Timing:
        body = json.dumps({"prompt": prompt, "n_predict": tokens, "temperature": 0}).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/completion", body, headers)
        with urllib.request.urlopen(request) as response:
            timings = json.load(response)["timings"]
        # The first token comes with the prompt.
        return timings["predicted_n"] - 1, timings["predicted_ms"] / 1000

    silent = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, command)), stdout=silent, stderr=silent) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    complete([1], 2)
                    break
                time.sleep(0.2)
            else:
                raise SystemExit(f"{' '.join(map(str, command))} did not start")
            yield complete
        finally:
            server.kill()


def rate(timings: Sequence[Timing]) -> float:
    return sum(tokens for tokens, _ in timings) / sum(seconds for _, seconds in timings)


@click.command(help=__doc__)
@click.argument("questions", type=FOLDER)
@click.argument("model", type=FOLDER)
@click.argument("draft", type=FOLDER)
@click.option("--llama", type=FOLDER, required=True, help="The folder of llama.cpp's programs.")
@click.option("--ik", type=FOLDER, required=True, help="The folder of ik_llama.cpp's programs.")
def main(questions: Path, model: Path, draft: Path, llama: Path, ik: Path) -> None:
    with ExitStack() as stack:
        llm = stack.enter_context(citric_rs.load(model, draft=draft, threads=THREADS))

        def ours(prompt: list[int], tokens: int) -> Timing:
            stats = llm.generate(prompt, max_tokens=tokens, temperature=0).stats
            return stats.generated_tokens - 1, stats.decode_seconds

        # Reading a long prompt takes a peer far longer than the reply.
        trials = [it for _, it in speculation.read_prompts(llm, questions, 40, 3) if len(it) < 200]
        engines: dict[tuple[str, str], Complete] = {("citric-rs", "automatic"): ours}
        for peer, programs in {IK: ik, LLAMA: llama}.items():
            rates = {}
            for way, flags in ways(peer, draft).items():
                with serving(peer, programs, model, flags) as complete:
                    rates[way, flags] = rate([complete(it, TRIAL_TOKENS) for it in trials])
                click.echo(f"{peer}, {way}: {rates[way, flags]:.1f}", err=True)
            way, flags = max(rates, key=rates.__getitem__)
            engines[peer, way] = stack.enter_context(serving(peer, programs, model, flags))

        timings: dict[tuple[str, str], list[Timing]] = {name: [] for name in engines}
        for turn, (_, prompt) in enumerate(speculation.read_prompts(llm, questions, 20, 5)):
            for name in list(engines)[:: -1 if turn % 2 else 1]:
                timings[name].append(engines[name](prompt, TOKENS))
    own, *_ = map(rate, timings.values())
    rows = [[*name, f"{rate(its):.1f}", own / rate(its)] for name, its in timings.items()]
    tables.show(["Engine", "Drafts", "Decode, tok/s", "Our lead"], rows, 2)


if __name__ == "__main__":
    main()

"""`citric ids`: Citric's token-id protocol."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import click

from citric_rs import LLM, RequestError, Stats
from citric_rs.cli import report
from citric_rs.cli.options import ModelChoice, given, model_options
from citric_rs.support import text_files

_MOST_STREAMS = 32
_MOST_DIGITS = 30
_PENALTY_WINDOW = 64

Number = TypeVar("Number", int, float)


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:  # The protocol's status for bad usage is 1, not 2.
            raise click.ClickException(error.format_message()) from error


@click.command(cls=_Command, short_help="Token ids in, token ids out.")
@click.argument("words", metavar="[MODEL] (N ID... | -)", nargs=-1)
@model_options
def ids(choice: ModelChoice, words: Sequence[str]) -> None:
    """Prints up to N ids that follow ID..., one a line. Nothing adds BOS.

    With -, answers each line `N ID...` of standard input with ids, then END.

    Reads the variables THREADS, BATCH, TEMP, TOPK, REP, SEED, SPEC, SKETCH_K, PPL, PROF, EXACT
    and SKETCHCHECK.
    """
    if words and choice.name is None and _names_a_model(words[0]):
        choice, words = choice.with_argument(words[0]), words[1:]
    from_input = list(words) == ["-"]
    if not from_input and len(words) < 2:
        raise click.ClickException("usage: citric ids MODEL N ID..., or citric ids MODEL -")
    request = None if from_input else _parse(words)

    session = _Session()
    with choice.load(prefix_cache=False, **session.load_options) as llm:
        if request is not None:
            session.answer(llm, *request)
        elif not _serve(llm, session):
            sys.exit(1)


def _names_a_model(word: str) -> bool:
    return word != "-" and (not word.isdecimal() or Path(word).exists())


def _parse(words: Sequence[str]) -> tuple[int, list[int]]:
    for word in words:
        if not word.isdecimal():
            raise RequestError(f"expected N ID... as non-negative integers, but found {word!r}")
        if len(word) > _MOST_DIGITS:
            raise RequestError(f"a number of {len(word)} digits is far out of range")
    return int(words[0]), [int(word) for word in words[1:]]


def _serve(llm: LLM, session: "_Session") -> bool:
    """Answers every line, even a bad one, so that the client never waits. True if none was bad."""
    click.echo("ready", err=True)
    all_good = True
    for line in text_files.lines(sys.stdin.buffer, errors="replace"):
        words = line.split()
        try:
            if len(words) > 1:
                session.answer(llm, *_parse(words))
        except RequestError as error:
            click.echo(f"Error: {error}", err=True)
            all_good = False
        click.echo("END")
    return all_good


def _variable(name: str, kind: Callable[[str], Number]) -> Number | None:
    text = os.environ.get(name, "")
    try:
        return kind(text) if text else None
    except ValueError:
        expected = "an integer" if kind is int else "a number"
        raise RequestError(f"the variable {name} must be {expected}, not {text!r}") from None


class _Session:
    """What the protocol's variables ask for."""

    def __init__(self) -> None:
        self.temperature = 0.0
        with suppress(RequestError):  # On many systems TEMP names a folder.
            self.temperature = _variable("TEMP", float) or 0.0
        top_k, penalty = _variable("TOPK", int), _variable("REP", float)
        self.top_k = 40 if top_k is None else top_k
        self.penalty = 1.0 if penalty is None else penalty
        self.seed = _variable("SEED", int) or 0
        self.draft_length = _variable("SPEC", int) or 0
        streams = _variable("BATCH", int)
        self.streams = 1 if streams is None else streams
        if not 1 <= self.streams <= _MOST_STREAMS:
            raise RequestError(f"BATCH must be from 1 to {_MOST_STREAMS}, not {streams}")

        self.perplexity = "PPL" in os.environ
        self.profile = "PROF" in os.environ
        self.check_sketch = "SKETCHCHECK" in os.environ
        self.load_options = given(
            {
                "threads": _variable("THREADS", int),
                "sketch_candidates": _variable("SKETCH_K", int),
                "head": "exact" if "EXACT" in os.environ else None,
            }
        )
        if self.check_sketch:
            self.load_options.setdefault("head", "sketch")

    def answer(self, llm: LLM, count: int, prompt: list[int]) -> None:
        llm.engine.set_profiling(self.profile)
        requests = [
            llm.engine.submit(
                llm.prompt_ids(prompt),
                max_tokens=count,
                temperature=self.temperature,
                top_k=self.top_k,
                repetition_penalty=self.penalty,
                repetition_window=_PENALTY_WINDOW,
                seed=(self.seed + stream) % 2**64,
                stop_tokens=llm.stop_tokens,
                first_logits=5 if stream == 0 else 0,
                speculate=self.draft_length,
            )
            for stream in range(self.streams)
        ]
        reply = []
        while update := requests[0].wait():
            if update.first_logits:
                best = " ".join(f"{id_}({logit:.2f})" for id_, logit in update.first_logits)
                click.echo(f"top5: {best}", err=True)
            reply += update.token_ids
            for id_ in (*update.token_ids, update.stop_token):
                if id_ is not None:
                    click.echo(id_)
            if update.finish_reason is not None:
                break
        for request in requests[1:]:
            request.result()

        lines = [report.timing_line([Stats(**request.stats()) for request in requests])]
        if self.profile:
            lines += ["profile:", *report.profile_lines(dict(llm.engine.take_profile()))]
            llm.engine.set_profiling(False)
        if self.perplexity and len(prompt) > 1:
            lines.append(report.perplexity_line(len(prompt) - 1, report.perplexity(llm, prompt)))
        if self.check_sketch:
            lines.append(report.sketch_line(report.compare_heads(llm, prompt + reply)))
        click.echo("\n".join(lines), err=True)

"""Prints a reply as it is made: its text to standard output, and all else to standard error."""

import json
import sys
import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any, TextIO

import click

from citric_rs import LLM, Stats
from citric_rs.cli import report
from citric_rs.llm import Prompt
from citric_rs.params import Params

# A terminal obeys these: they can redraw the screen, retitle the window or fill the clipboard.
_CONTROLS = (*range(0x20), *range(0x7F, 0xA0))
_SPELLED_OUT = {code: f"\\x{code:02x}" for code in _CONTROLS} | str.maketrans("\t\n", "\t\n", "\r")


def printable(text: str, stream: TextIO) -> str:
    """For a terminal, control characters are spelled out. A pipe or a file gets the exact text."""
    return text.translate(_SPELLED_OUT) if stream.isatty() else text


def print_answer(
    llm: LLM, prompt: Prompt, params: Mapping[str, Any], *, quiet: bool, brief: bool = False
) -> str:
    """Returns the reply's text. With `brief`, the speed line is one for people to glance at."""
    start = time.perf_counter()
    pieces, calls = [], []
    is_thinking = False
    with closing(llm.stream(prompt, **params)) as chunks:
        for chunk in chunks:
            if chunk.reasoning and not quiet:
                click.secho(printable(chunk.reasoning, sys.stderr), err=True, dim=True, nl=False)
                is_thinking = True
            if is_thinking and (chunk.text or chunk.tool_calls):
                click.echo("\n", err=True)
                is_thinking = False
            print(printable(chunk.text, sys.stdout), end="", flush=True)
            pieces.append(chunk.text)
            calls += chunk.tool_calls
            for entry in chunk.logprobs or ():
                rivals = "".join(f" {token}({logprob:.3f})" for token, logprob in entry.top)
                report.note(f"[citric] {entry.token_id}({entry.logprob:.3f}) |{rivals}")
    if any(pieces) or not calls:
        click.echo()
    for call in calls:
        click.echo(printable(json.dumps(dict(call), ensure_ascii=False), sys.stdout))
    if chunk.stats and chunk.finish_reason == "length":
        report.note(f"[citric] {_cut_notice(chunk.stats, params)}")
    if chunk.stats and not quiet:
        tokens = chunk.stats.generated_tokens
        rate = tokens / (time.perf_counter() - start)
        used = chunk.stats.prompt_tokens + tokens
        detail = (
            f"context {used} of {llm.engine.capacity()}"
            if brief
            else report.timing_line([chunk.stats])
        )
        report.note(f"[citric] {tokens} tokens, {rate:.0f} tok/s wall | {detail}")
    return "".join(pieces)


def _cut_notice(stats: Stats, params: Mapping[str, Any]) -> str:
    cut = f"the answer was cut at {stats.generated_tokens} tokens"
    if stats.generated_tokens == params.get("max_tokens", Params.max_tokens):
        return f"{cut}; raise -n (--max-tokens), or lift the limit with -n -1"
    return f"{cut}: the context is full. Shorten the prompt, or raise --context or --kv-budget"

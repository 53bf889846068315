"""`citric run`: stream an answer, or chat."""

import select
import sys
import time
from pathlib import Path
from typing import Any

import click

from citric_rs.cli import chat, report, slips
from citric_rs.cli.conversation import Conversation
from citric_rs.cli.options import ModelChoice, model_options
from citric_rs.cli.parameters import chosen, parameter_options
from citric_rs.support import text_files

# Beside a PROMPT, standard input may be a pipe that was merely inherited and never closes.
_PIPE_WAIT_SECONDS = 1.0


@click.command(short_help="Stream an answer, or chat.")
@click.argument("words", metavar="[PROMPT]", nargs=-1)
@model_options
@click.option("-i", "--interactive", is_flag=True, help="Chat. Type /help there for its keys.")
@click.option("--system", help="A system message.")
@click.option("--raw", is_flag=True, help="Continue the text, without the chat template.")
@click.option("-q", "--quiet", is_flag=True, help="No load or speed lines, and no thinking.")
@parameter_options
@click.option("--fast", is_flag=True, help="The same as --head sketch.")
@click.option("--check", is_flag=True, help="The same as `citric check`.")
@click.option("--bench", is_flag=True, help="Print Citric's six lines of timings.")
def run(
    choice: ModelChoice,
    words: tuple[str, ...],
    interactive: bool,
    system: str | None,
    raw: bool,
    quiet: bool,
    fast: bool,
    check: bool,
    bench: bool,
    **flags: Any,
) -> None:
    """Streams the answer to PROMPT, to piped standard input, or to both.

    Piped text follows PROMPT. End PROMPT with a lone - to wait for a pipe that is slow to start.
    On a terminal and with -i, an answer has no limit unless -n sets one.
    """
    if fast and choice.options.setdefault("head", "sketch") != "sketch":
        raise click.UsageError("--fast means --head sketch; give only one of the two")
    if check or bench:
        if words or interactive:
            raise click.UsageError("--check and --bench take no prompt")
        return _measure(choice, check=check, bench=bench)

    if choice.name is None:
        slips.refuse_model(words)
    wait = words[-1:] == ("-",)
    typed = " ".join(words[:-1] if wait else words)
    piped = _piped(wait=wait or not typed) if wait or _may_read_pipe(interactive) else ""
    if not piped and slips.UNNAMED_RUN in click.get_current_context().meta:
        slips.refuse_command(words)
    prompt = "\n\n".join(filter(None, [typed, piped]))
    if not prompt.strip() and not interactive:
        raise click.UsageError("the prompt is empty; give one, pipe one in, or chat with -i")
    params = chosen(flags)
    # A person can stop an answer. A program that reads the output relies on the default limit.
    if interactive or sys.stdout.isatty():
        params.setdefault("max_tokens", None)

    start = time.perf_counter()
    with choice.load() as llm:
        if not quiet:
            report.note(
                f"[citric] {Path(choice.model).name} on the {llm.info.architecture} engine, "
                f"loaded in {time.perf_counter() - start:.1f}s"
            )
        # A base model may borrow a built-in template, which serves only when chat is asked for.
        wants_chat = interactive or system is not None or params.keys() & {"tools", "template_args"}
        raw = raw or llm.chat_template is None or not (llm.is_chat_model or wants_chat)
        if raw and system is not None:
            raise click.UsageError("--system needs a chat template, and none is in use")
        conversation = Conversation(llm, params, system=system, raw=raw, quiet=quiet)
        if interactive:
            chat.start(conversation, prompt)
        else:
            conversation.answer_alone(prompt)


def _measure(choice: ModelChoice, *, check: bool, bench: bool) -> None:
    from citric_rs.cli.bench import print_citric_rows
    from citric_rs.cli.check import run_checks

    if check:
        run_checks(choice, as_json=False)
    if bench:
        print_citric_rows(choice)


def _may_read_pipe(interactive: bool) -> bool:
    return not interactive and sys.stdin is not None and not sys.stdin.isatty()


def _piped(*, wait: bool) -> str:
    if not wait and not _input_is_ready():
        report.note("[citric] standard input is silent and was not read; end with - to wait for it")
        return ""
    return text_files.read(sys.stdin.buffer).removesuffix("\n")


def _input_is_ready() -> bool:
    try:
        return bool(select.select([sys.stdin], [], [], _PIPE_WAIT_SECONDS)[0])
    except (OSError, ValueError):  # Not a descriptor, so nothing to block on.
        return True

"""The `citric` command. Results go to standard output, and all else to standard error."""

import importlib
import io
import sys
from itertools import takewhile
from typing import Any

import click

from citric_rs import CitricError, __version__
from citric_rs.cli import slips
from citric_rs.cli.slips import COMMANDS


class _Commands(click.Group):
    """Imports only the command that runs, and takes `run` when none is named."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name in slips.MODEL_COMMANDS:
            module, function = "models", f"{cmd_name}_command"
        else:
            module = function = cmd_name
        command: click.Command = getattr(importlib.import_module(f".{module}", __name__), function)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        match args:
            case ["help"] | ["version"]:
                args = [f"--{args[0]}"]
            case ["help", name] if name in COMMANDS:
                args = [name, "--help"]
            case ["-h" | "--help" | "--version", *_]:
                pass
            case [first, *_] if first in COMMANDS and not slips.is_sentence(args):
                pass
            case _:
                ctx.meta[slips.UNNAMED_RUN] = args
                args = ["run", *args]
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.NoSuchOption:
            # The flag may be right, for a command that was mistyped.
            typed = ctx.meta.get(slips.UNNAMED_RUN, [])
            slips.refuse_command(list(takewhile(lambda word: not word.startswith("-"), typed)))
            raise
        except CitricError as error:
            raise click.ClickException(str(error)) from error
        except KeyboardInterrupt:
            click.echo(err=True)
            ctx.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="citric")
def main() -> None:
    """Runs language models on the CPU.

    \b
      citric "Why is the sky blue?"     stream an answer; `run` may be left out
      citric -i                         chat
      citric run --help                 the options of both
    """
    # A terminal that cannot show a character should not end the answer. A pipe or a file can take
    # them all, whatever the system's code page.
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors=errors)

"""The `citric` command. Results go to standard output, and all else to standard error."""

import importlib
import io
import sys
from typing import Any

import click

from citric_rs import CitricError, __version__

_COMMANDS = ("run", "batch", "serve", "convert", "eval", "info", "check", "bench", "ids")


class _Commands(click.Group):
    """Imports only the command that runs, and takes `run` when none is named."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        command: click.Command = getattr(
            importlib.import_module(f".{cmd_name}", __name__), cmd_name
        )
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        first = args[0] if args else None
        if first not in (*_COMMANDS, "-h", "--help", "--version"):
            args = ["run", *args]
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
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
    # A terminal that cannot show a character should not end the answer.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")

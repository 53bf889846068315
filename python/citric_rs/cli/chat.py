"""`citric -i`: messages and commands from a terminal, or a message a line from a pipe."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from citric_rs import ContextOverflowError, RequestError
from citric_rs.cli import report
from citric_rs.cli.answer import printable
from citric_rs.cli.conversation import Conversation
from citric_rs.support import text_files

_HELP = """\
Enter          Send. A paste is one message, however many lines it has.
Alt-Enter      Start a new line.
Up, Down       Go through earlier messages. Ctrl-R searches them.
Ctrl-C         Clear the line, or stop an answer.
/clear         Forget the chat.
/undo          Forget the last turn.
/system TEXT   Set the system message. Without TEXT, show it; with -, remove it.
/help          Show this.
/exit, Ctrl-D  Quit."""

# Neither a path such as /usr/bin, nor a comment such as /* this */.
_COMMAND = re.compile(r"/([a-z]+|\?)(?:\s+(.*))?", re.DOTALL)


def start(conversation: Conversation, first_message: str) -> None:
    if sys.stdin.isatty() and (sys.stdout.isatty() or sys.stderr.isatty()):
        _chat_on_terminal(conversation, first_message)
    else:
        _chat_by_lines(conversation, first_message)


def _chat_on_terminal(conversation: Conversation, first_message: str) -> None:
    from citric_rs.cli.line_editor import LineEditor

    editor = LineEditor()
    if not conversation.quiet:
        report.note("[citric] /help lists the keys and commands; Ctrl-D quits")
    if first_message:
        _send(conversation, first_message)
    while True:
        try:
            text = editor.read()
            if command := _COMMAND.fullmatch(text.rstrip()):
                _run_command(conversation, *command.groups())
            elif text.strip():
                _send(conversation, text.strip("\n"))
        except KeyboardInterrupt:
            report.note("[citric] Ctrl-D or /exit quits")
        except EOFError:
            return


def _send(conversation: Conversation, message: str) -> None:
    try:
        with _typing_held_back():
            conversation.answer(message, brief=True)
    except KeyboardInterrupt:
        click.echo()
        report.note("[citric] stopped; the model will not see this turn")
    except RequestError as error:
        _print_error(str(error))
    click.echo(err=True)


@contextmanager
def _typing_held_back() -> Iterator[None]:
    """Left to itself, a terminal echoes keys into the answer, and cuts a pasted line at 4 kB."""
    if sys.platform == "win32":  # Its console does neither.
        yield
        return
    import termios
    import tty

    mode = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin, termios.TCSANOW)
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, mode)


def _run_command(conversation: Conversation, name: str, argument: str | None) -> None:
    match name, argument:
        case "help" | "?", None:
            click.echo(_HELP, err=True)
        case "exit" | "quit" | "bye", None:
            raise EOFError
        case "clear", None:
            conversation.turns.clear()
            report.note("[citric] the chat is forgotten")
        case "undo", None if conversation.turns:
            conversation.turns.pop()
            report.note("[citric] the last turn is forgotten")
        case "undo", None:
            _print_error("there is no turn to forget")
        case "system", _ if conversation.raw:
            _print_error("/system needs a chat template, and none is in use")
        case "system", None:
            shown = conversation.system or "[citric] there is no system message"
            report.note(printable(shown, sys.stderr))
        case "system", _:
            conversation.system = None if argument == "-" else argument
            report.note(f"[citric] the system message is {'removed' if argument == '-' else 'set'}")
        case _:
            typed = f"/{name} with text after it" if argument else f"/{name}"
            _print_error(f"{typed} is no command; see /help. To send it, put a space before it")


def _chat_by_lines(conversation: Conversation, first_message: str) -> None:
    if first_message:
        conversation.answer(first_message)
    if not conversation.quiet:
        report.note("[citric] Ctrl-C stops an answer, /clear forgets the chat, Ctrl-D quits")
    for line in _prompted_lines():
        if line.strip() == "/clear":
            conversation.turns.clear()
        elif line.strip():
            try:
                conversation.answer(line)
            except KeyboardInterrupt:
                click.echo()
            except ContextOverflowError as error:
                _print_error(str(error))


def _prompted_lines() -> Iterator[str]:
    click.echo("> ", nl=False, err=True)
    for line in sys.stdin if sys.stdin.isatty() else text_files.lines(sys.stdin.buffer):
        yield line.removesuffix("\n")
        click.echo("> ", nl=False, err=True)
    click.echo(err=True)


def _print_error(message: str) -> None:
    click.echo(f"Error: {printable(message, sys.stderr)}", err=True)

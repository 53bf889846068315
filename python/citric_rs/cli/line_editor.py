"""The chat's input line. Only a chat on a terminal imports this, and with it prompt_toolkit."""

import os
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import create_output

from citric_rs.cli import report

_WHITESPACE_KEYS = (Keys.ControlM, Keys.ControlJ, Keys.ControlI)

_bindings = KeyBindings()


class LineEditor:
    def __init__(self) -> None:
        # With standard output in a file or a pipe, the line is drawn on standard error.
        self._output = create_output(always_prefer_tty=True)
        with create_app_session(output=self._output):
            self._session: PromptSession[str] = PromptSession(
                [("bold", "> ")],
                multiline=True,
                prompt_continuation="  ",
                history=_open_history(),
                key_bindings=_bindings,
                input_processors=[TabsProcessor(char1=" ", char2=" ")],
                enable_suspend=True,
            )

    def read(self) -> str:
        """The next message. On an empty line, Ctrl-D and Ctrl-C raise as they do in `input`."""
        with create_app_session(output=self._output):
            return self._session.prompt()


@_bindings.add("enter", filter=~is_searching)
def _send(event: KeyPressEvent) -> None:
    if _is_more_text_waiting(event):
        event.current_buffer.insert_text("\n")
    else:
        event.current_buffer.validate_and_handle()


@_bindings.add("escape", "enter")
def _start_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


@_bindings.add("tab")
def _insert_tab(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\t")


@_bindings.add("c-c", filter=~is_searching)
def _clear(event: KeyPressEvent) -> None:
    if event.current_buffer.text:
        event.current_buffer.text = ""
    else:
        event.app.exit(exception=KeyboardInterrupt)


def _is_more_text_waiting(event: KeyPressEvent) -> bool:
    """Tells the line ends of a paste from Enter where the terminal does not mark pastes.

    No terminal does while an answer is being printed.
    """
    waiting = event.key_processor.input_queue
    if not waiting:
        waiting.extend(event.app.input.read_keys())
    return any(not isinstance(it.key, Keys) or it.key in _WHITESPACE_KEYS for it in waiting)


class _SavedHistory(FileHistory):
    def store_string(self, string: str) -> None:
        """A full disk, or bytes that are no text, must not end the chat."""
        with suppress(OSError):
            super().store_string(string.encode(errors="replace").decode())


def _open_history() -> History:
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    if not (name := os.environ.get("CITRIC_HISTORY", str(state / "citric-rs" / "history"))):
        return InMemoryHistory()
    try:
        file = Path(name).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(file, os.O_RDWR | os.O_CREAT, mode=0o600))
    except (OSError, RuntimeError) as error:
        report.note(f"[citric] the history is not saved ({error}); set CITRIC_HISTORY to a file")
        return InMemoryHistory()
    return _SavedHistory(file)

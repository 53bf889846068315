"""`citric -i` on a pseudo-terminal, whose screen a terminal emulator draws."""

import json
import os
import shlex
import stat
import sys
import time
from contextlib import ExitStack, suppress

import pexpect
import pyte
import pytest

import scripted

CTRL_C, CTRL_D, CTRL_R, ALT_ENTER, UP = "\x03", "\x04", "\x12", "\x1b\r", "\x1b[A"

# The command, with each request's messages written to the file that is its first argument.
RECORDING_CITRIC = """
import json, sys
from citric_rs import LLM, cli

log, stream = open(sys.argv.pop(1), "w", buffering=1), LLM.stream

def record(llm, messages, **params):
    print(json.dumps([message["content"] for message in messages]), file=log)
    return stream(llm, messages, **params)

LLM.stream = record
cli.main()
"""


class Terminal:
    def __init__(self, command, environment, log):
        self.process = pexpect.spawn(
            "sh", ["-c", command], env=environment, dimensions=(100, 120), timeout=60
        )
        self.process.delaybeforesend = None
        self.screen = pyte.Screen(120, 100)
        self.screen.write_process_input = self.process.send  # Answers "where is the cursor?"
        self.received = b""
        self._stream, self._log = pyte.ByteStream(self.screen), log

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    @property
    def requests(self):
        return [json.loads(line) for line in self._log.read_text().splitlines()]

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, self.text
            with suppress(pexpect.TIMEOUT):
                output = self.process.read_nonblocking(1 << 16, timeout=1)
                self.received += output
                self._stream.feed(output)

    def type(self, keys, *, until):
        self.process.send(keys)
        self.wait_until(lambda: self.text.endswith(until))

    def enter(self, keys="", last="\r"):
        """Types, and waits for the next prompt, which turns on the marking of pastes."""
        prompts = self.received.count(b"\x1b[?2004h")
        self.process.send(os.fsencode(keys + last))
        self.wait_until(
            lambda: self.received.count(b"\x1b[?2004h") > prompts and self.text.endswith("\n>")
        )

    def quit(self, keys=CTRL_D):
        self.process.send(keys)
        self.process.expect(pexpect.EOF)
        assert self.process.wait() == 0


@pytest.fixture
def chat(tmp_path):
    """Starts a chat, and waits for its first prompt."""
    with ExitStack() as stack:

        def start(*arguments, redirection="", **variables):
            log = tmp_path / "requests.jsonl"
            words = [sys.executable, "-c", RECORDING_CITRIC, log, "-i", "--threads", 1, *arguments]
            environment = {name: it for name, it in os.environ.items() if name != "CITRIC_HISTORY"}
            environment |= {"TERM": "xterm", "XDG_STATE_HOME": str(tmp_path), "PYTHONUTF8": "1"}
            command = f"exec {shlex.join(map(str, words))} {redirection}"
            terminal = Terminal(command, environment | variables, log)
            stack.callback(terminal.process.close, force=True)
            terminal.enter(last="")
            return terminal

        yield start


def test_a_paste_is_one_message_and_ctrl_c_clears_the_line(chat, model):
    terminal = chat("-m", model)
    terminal.type("\x1b[200~def f():\r\n\treturn '🍋'\r\x1b[201~", until="return '🍋'")
    assert terminal.requests == []
    terminal.enter()
    terminal.enter("unmarked\r\r\tpaste")
    terminal.type("never sent", until="> never sent")
    terminal.type(CTRL_C, until="\n>")
    terminal.enter(last=CTRL_C)
    assert terminal.text.endswith("Ctrl-D or /exit quits\n>")
    terminal.type(f"two{ALT_ENTER}lines", until="> two\n  lines")
    terminal.enter()
    assert terminal.requests[-1] == [
        *("def f():\n\treturn '🍋'", "xyz", "unmarked\n\n\tpaste", "xyz", "two\nlines")
    ]
    terminal.quit()


def test_commands(chat, model):
    terminal = chat("-m", model, "first")
    for line in ["/help", "second", "/undo", "/system Be brief.", "/system", "/hlep", "/usr/bin?"]:
        terminal.enter(line)
    for line in ["/clear", "/undo", " /help", "/system -", "last"]:
        terminal.enter(line)
    assert terminal.requests == [
        ["first"],
        ["first", "xyz", "second"],
        ["Be brief.", "first", "xyz", "/usr/bin?"],
        ["Be brief.", " /help"],
        [" /help", "xyz", "last"],
    ]
    for shown in ["/undo   ", "> /system\nBe brief.\n", "/hlep is no command", "no turn to forget"]:
        assert shown in terminal.text
    terminal.quit("/exit\r")


def test_history_is_private_and_outlasts_the_chat(chat, model, tmp_path):
    terminal = chat("-m", model)
    for line in ["a ripe lime", "caf\udce9", "a lemon"]:  # The second is not UTF-8.
        terminal.enter(line)
    terminal.quit()
    assert stat.S_IMODE((tmp_path / "citric-rs/history").stat().st_mode) == 0o600

    terminal = chat("-m", model, redirection=f"> {tmp_path}/answers")
    terminal.type(UP, until="> a lemon")
    terminal.type(CTRL_C, until="\n>")
    terminal.process.send(f"{CTRL_R}ripe")
    terminal.wait_until(lambda: "a ripe lime" in terminal.text)
    terminal.type("\r", until="> a ripe lime")
    terminal.enter()
    terminal.quit()
    assert terminal.requests == [["a ripe lime"]]
    assert (tmp_path / "answers").read_text() == "xyz\n"


def test_ctrl_c_stops_an_answer_and_an_unsaved_history_is_only_a_note(chat, tmp_path):
    endless = scripted.write(tmp_path / "endless", ["x", "▁lime"], context=1 << 20)
    terminal = chat("-m", endless, CITRIC_HISTORY=str(endless))
    assert "history is not saved" in terminal.text
    for question in ["one", "two"]:
        seen = len(terminal.received)
        terminal.process.send(f"{question}\r")
        terminal.wait_until(lambda seen=seen: b"lime" in terminal.received[seen:])
        assert not terminal.process.getecho()
        terminal.enter(last=CTRL_C)
        assert terminal.text.endswith("the model will not see this turn\n\n>")
    assert terminal.requests == [["one"], ["two"]]
    terminal.quit()


def test_escape_codes_are_shown_and_not_obeyed(chat, tmp_path):
    codes = "\x1b]0;title\x07\x1b[2J\x9b1m\x1b]52;c;eA==\x07\b"
    shown = r"\x1b]0;title\x07\x1b[2J\x9b1m\x1b]52;c;eA==\x07\x08"
    reply = [f"<think>hm{codes}", "</think>", f"so\r{codes}", "</s>"]
    model = scripted.write(tmp_path / "model", reply, template="{# <think> #}" + scripted.TEMPLATE)
    terminal = chat("-m", model, CITRIC_HISTORY="")
    terminal.enter(f"\x1b[200~{codes}\x1b[201~")
    assert terminal.requests == [[codes]]
    assert f"\nhm{shown}\n\nso{shown}\n" in terminal.text
    assert terminal.screen.title == "" and "loaded in" in terminal.text
    assert b"\x1b]" not in terminal.received and "\x9b".encode() not in terminal.received
    terminal.quit()
    assert not (tmp_path / "citric-rs").exists()

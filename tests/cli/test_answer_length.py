"""Where the command ends an answer, and what it says of a cut."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

import scripted


@pytest.fixture
def endless(tmp_path):
    """Never ends its turn."""
    return scripted.write(tmp_path / "endless", ["x"], context=300)


def test_piped_output_keeps_the_default_limit_and_the_cut_is_reported(citric, endless):
    result = citric("-q", "-m", endless, "hi")
    assert result.stdout == "x" * 128 + "\n"
    assert "cut at 128 tokens" in result.stderr and "-n -1" in result.stderr


@pytest.mark.parametrize("flags", [["-n", -1, "hi"], ["-i"]])
def test_without_a_limit_only_the_context_cuts(citric, endless, flags):
    result = citric("-q", "-m", endless, *flags, stdin="hi\n")
    assert result.stdout.count("x") > 250 and "the context is full" in result.stderr


@pytest.mark.parametrize(("flags", "counts"), [([], range(250, 300)), (["-n", "5"], [5])])
def test_a_terminal_has_no_limit_unless_one_is_given(endless, flags, counts):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "citric_rs", "-q", "-m", endless, *flags, "hi"]
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=terminal, check=True)
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # How Linux ends a terminal that has been closed.
        while more := os.read(screen, 4096):
            shown += more
    os.close(screen)
    assert shown.count(b"x") in counts


def test_json_that_is_cut_is_reported_even_when_quiet(citric, model):
    flags = "-q", "-m", model, "--json-schema", '{"const": "a long string"}', "hi"
    assert "cut at 3 tokens" in citric(*flags, "-n", 3).stderr
    assert citric(*flags).stderr == ""


def test_a_batch_counts_its_cuts(citric, endless, tmp_path):
    (file := tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n{"prompt": "a", "stop": "xx"}\n')
    result = citric("batch", file, "-m", endless, "-o", "-")
    assert f'"{"x" * 128}"' in result.stdout and "1 of the replies were cut" in result.stderr
    assert "x" * 250 in citric("batch", file, "-m", endless, "-o", "-", "-n", -1).stdout

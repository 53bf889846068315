"""Text in and out of the commands, whatever saved it or reads it."""

import gzip
import json
import os
import subprocess
import sys

import pytest

import citric_rs
import scripted

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.fixture
def prompts(monkeypatch):
    """The text of the last message of each request."""
    seen, stream = [], citric_rs.LLM.stream

    def record(llm, prompt, **params):
        seen.append(prompt[-1]["content"])
        return stream(llm, prompt, **params)

    monkeypatch.setattr(citric_rs.LLM, "stream", record)
    return seen


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_piped_text_is_read_as_files_are(citric, model, prompts, encoding):
    data = "café 🍋\r\nлайм\r\n".encode(encoding)
    citric("-m", model, stdin=data)
    citric("-m", model, stdin=gzip.compress(data))
    citric("-m", model, "-i", stdin=data)
    assert prompts == ["café 🍋\nлайм", "café 🍋\nлайм", "café 🍋", "лайм"]
    ids = citric("ids", model, "-", stdin="1 1 5\r\n".encode(encoding)).stdout
    assert ids == f"{scripted.ID['x']}\nEND\n"


@pytest.mark.parametrize(
    "data",
    ["café".encode("cp1252"), "ライム".encode("shift_jis"), b"PK\x03\x04\x14\0\0\0\x08\0\x9b"],
    ids=["a code page", "Shift JIS", "a workbook"],
)
def test_what_would_be_misread_is_refused(citric, model, tmp_path, data):
    assert "not UTF-8" in citric("-m", model, stdin=data, status=1).stderr
    (file := tmp_path / "file").write_bytes(data)
    assert "not UTF-8" in citric("-m", model, "--json-schema", file, "hi", status=2).stderr
    assert "not UTF-8" in citric("serve", model, "--chat-template", file, status=1).stderr


def test_zero_bytes_are_kept_and_reported(citric, model, prompts, caplog):
    citric("-m", model, stdin=b"one\0two\n\0")
    assert prompts == ["one\0two\n\0"] and caplog.text.count("zero bytes") == 1
    citric("-m", model, stdin="лайм\nлимон\n".encode("utf-16-le"))
    assert caplog.text.count("zero bytes") == 2


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_schemas_and_templates_are_read_alike(citric, model, tmp_path, monkeypatch, encoding):
    (file := tmp_path / "file").write_bytes('{\r\n"const": "é🍋"}\r\n'.encode(encoding))
    assert json.loads(citric("-m", model, "--json-schema", file, "hi").stdout) == "é🍋"

    def show_template(name, *, chat_template):
        raise citric_rs.ModelError(ascii(chat_template))

    monkeypatch.setattr(citric_rs, "load", show_template)
    file.write_bytes("{{ messages }}\r\né🍋".encode(encoding))
    said = citric("serve", model, "--port", 0, "--chat-template", file, status=1).stderr
    assert ascii("{{ messages }}\né🍋") in said


def test_an_empty_template_is_not_passed_over(citric, tmp_path):
    (file := tmp_path / "chat.jinja").write_bytes("".encode("utf-8-sig"))
    assert "is empty" in citric("serve", "./absent", "--chat-template", file, status=2).stderr


def test_a_pipe_gets_utf_8_whatever_the_code_page(tmp_path):
    model = scripted.write(tmp_path, ["é🍋", "</s>"])
    output = subprocess.check_output(
        [sys.executable, "-m", "citric_rs", "-q", "-m", model],
        input="hi".encode("utf-16"),
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert output == "é🍋\n".encode()

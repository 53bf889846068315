"""What follows from the one declaration of a parameter."""

import dataclasses
import inspect
import os
import re
import subprocess
import sys
from typing import get_type_hints

import pytest

import citric_rs
from citric_rs import _core
from citric_rs.params import Keywords, Params

CALLS = ("generate", "stream", "astream", "batch")

GOOD = """
    "a", temperature=0, top_p=0.5, max_tokens=None, seed=1, speculate="auto"
    "a", stop="x", logit_bias={1: -5}
    "a", stop=["x", "y"], json_schema={"type": "object"}
    "a", json_schema=Fruit
    "a", tools=[{"name": "f"}], tool_choice={"function": {"name": "f"}}
"""
BAD = """
    "a", temprature=0.5
    "a", temperature="hot"
    "a", top_k=0.5
    "a", speculate="always"
    "a", json_schema="{}"
"""
PROGRAM = """
from typing import Any
import citric_rs

class Fruit:
    @classmethod
    def model_json_schema(cls, by_alias: bool = True) -> dict[str, Any]:
        return {}

llm = citric_rs.load("model")
"""


def test_the_typed_keywords_are_the_declared_parameters():
    typed = get_type_hints(Keywords)
    assert list(typed) == [field.name for field in dataclasses.fields(Params)]
    for field in dataclasses.fields(Params):
        assert typed[field.name] | field.type == typed[field.name], field.name


def test_every_call_that_takes_keywords_has_them_typed():
    annotations = {
        name: parameter.annotation
        for name, method in inspect.getmembers(citric_rs.LLM, inspect.isfunction)
        for parameter in inspect.signature(method).parameters.values()
        if parameter.kind is parameter.VAR_KEYWORD
    }
    assert annotations == dict.fromkeys(CALLS, "Unpack[Keywords]")


def test_mypy_refuses_a_misspelt_or_mistyped_parameter_and_no_other(tmp_path):
    def calls(cases):
        return [
            f"llm.{call}({case.strip()})" for call in CALLS for case in cases.strip().split("\n")
        ]

    lines = [*PROGRAM.split("\n"), *calls(GOOD), *calls(BAD)]
    (tmp_path / "program.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--cache-dir", os.devnull, "program.py"]
    # Following the package's imports of these would take a minute.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\n[mypy-huggingface_hub.*,numpy.*,tokenizers.*,jinja2.*,tqdm.*]\n"
        "follow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    refused = {lines[int(at) - 1] for at in re.findall(r"(?m)^program\.py:(\d+): error", report)}
    assert refused == set(calls(BAD)), report


def test_the_defaults_are_the_documented_ones_in_python_and_in_the_engine():
    assert (Params.max_tokens, Params.temperature, Params.top_k) == (128, 0.7, 40)
    sent, own = Params().for_engine(tokens_that_fit=1), _core.default_params()
    assert sent.pop("logit_bias") is None
    assert sent == pytest.approx({name: own[name] for name in sent})

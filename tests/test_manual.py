"""Runs every snippet of the manual, page by page, and follows every link.

A local path wins over a hub name, so tiny models in the working folder stand in for those named.
"""

import importlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import scripted
import tiny_gguf
import tiny_models
import tiny_qtea
from citric_rs import quantize

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPET = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)

CITY = '{"name": "Lima", "coastal": true}'
TASK = """
task: capitals
dataset_path: json
dataset_kwargs: {data_files: {test: my-tasks/capitals.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}]
"""


def write_models(folder):
    smol = scripted.write(
        folder / "HuggingFaceTB/SmolLM2-360M-Instruct", [CITY, "</s>"], context=2048
    )
    quantize.convert(smol, folder / "converted", weights="q4", windows=2, window_tokens=16)
    scripted.write(folder / "models/bitnet-large", ["▁lime", "</s>"])
    call = [
        "<tool_call>",
        f'\n{{"name": "weather", "arguments": {CITY}}}\n',
        "</tool_call>",
        "</s>",
    ]
    scripted.write(
        folder / "Qwen/Qwen3-0.6B", call, template="{# <tool_call> #}" + scripted.TEMPLATE
    )

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
    tiny = tiny_models.build("llama", vocab_size=len(scripted.TOKENS), num_hidden_layers=1, **sizes)
    scripted.backend().save(str(tiny.save(folder / "Qwen/Qwen3-14B-Base") / "tokenizer.json"))
    projections = tiny_models.projections(tiny.oracle).items()
    layers = {name: tiny_qtea.layer_of(it.weight.data)[1] for name, it in projections}
    torch.save({"layers": layers}, folder / "packed_qwen3_14b.pt")

    gguf = tiny_gguf.from_tiny(tiny, "llama")
    gguf.keys |= {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": scripted.TOKENS,
        "tokenizer.ggml.scores": [0.0] * len(scripted.TOKENS),
        "tokenizer.chat_template": scripted.TEMPLATE,
    }
    gguf.save(folder / "model-Q4_K_M.gguf")


@pytest.fixture(scope="module")
def props(tmp_path_factory):
    """The files that snippets mention."""
    folder = tmp_path_factory.mktemp("props")
    write_models(folder)
    question = {"question": "Peru?", "choices": ["Lima", "Oslo"], "answer": 0}
    for name, text in {
        "notes.txt": "a ripe lime\n",
        "book.txt": "a ripe lime, and more\n" * 300,
        "questions.txt": "a lime?\n",
        "questions.jsonl": '{"prompt": "a lime?"}\n',
        "my-tasks/capitals.jsonl": json.dumps(question),
        "my-tasks/capitals.yaml": TASK,
        "data/wikitext2/test.txt": "a ripe lime, and more\n" * 600,
        "data/tasks/piqa-validation.jsonl": '{"goal": "a", "sol1": "b", "sol2": "c", "label": 0}',
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def run(command):
    match shlex.split(command):
        case ["scripts/test"]:  # It is running now.
            assert os.access(ROOT / "scripts/test", os.X_OK)
        case ["pip", "install", wanted]:  # So is what this installs; see scripts/check-install.
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert wanted in [".", *(f".[{extra}]" for extra in project["optional-dependencies"])]
        case ["citric", "serve", *_] as words:
            with subprocess.Popen([*words, "--port", "0"], stderr=subprocess.PIPE) as server:
                assert any(b"serving" in line for line in server.stderr)
                server.send_signal(signal.SIGTERM)
            assert server.returncode in (0, -signal.SIGTERM)
        case _:
            subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, check=True, timeout=300)


@pytest.mark.parametrize(
    "page",
    [it for it in PAGES if re.search("```(?!text)\\w", it.read_text("utf-8"))],
    ids=lambda it: it.name,
)
def test_the_snippets_run(page, props, tmp_path, monkeypatch):
    for prop in props.iterdir():
        (tmp_path / prop.name).symlink_to(prop)
    if page.name == "evaluation.md":
        (tmp_path / "converted").rename(tmp_path / "smol-q4")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    names = {}
    for language, code in SNIPPET.findall(page.read_text("utf-8")):
        if language == "python":
            exec(code, names)
        elif language == "sh":
            for command in re.split(r"\n| && ", code.replace("\\\n", "").strip()):
                run(command)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_name_their_language_and_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    assert {language for language, _ in SNIPPET.findall(text)} <= {"python", "rust", "sh", "text"}
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", SNIPPET.sub("", text)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings
            ]


def test_the_tables_are_those_of_the_result_files(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benches")
    tables = importlib.import_module("tables")
    pages = [page.read_text("utf-8") for page in tables.PAGES]
    assert [tables.filled(page) for page in pages] == pages, "run benches/tables.py update"
    shown = set(re.findall(r"<!-- results/(\S+) -->", "".join(pages)))
    assert shown == {file.name for file in tables.RESULTS.glob("*.md")}

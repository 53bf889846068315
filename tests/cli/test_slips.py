"""Command lines that are not meant as prompts."""

import pytest

import citric_rs


@pytest.fixture(autouse=True)
def default_model(model, monkeypatch):
    monkeypatch.setattr("citric_rs.cli.options.DEFAULT_MODEL", str(model))


def test_help_and_version_are_commands(citric):
    assert citric("help").stdout == citric("--help").stdout
    assert citric("help", "batch").stdout == citric("batch", "--help").stdout
    assert citric("version").stdout == f"citric, version {citric_rs.__version__}\n"


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("serv", "serve"),
        ("Server", "serve"),
        ("serv owner/repo --port 80", "serve"),
        ("--threads 1 serve", "serve"),
        ("bacth in.jsonl -o out.jsonl", "batch"),
        ("conv gemma", "convert"),
        ("rnu", "run"),
        ("benchmark", "bench"),
        ("chat", "-i"),
        ("ls", "list"),
        ("lsit --json", "list"),
        ("remove owner/repo", "rm"),
        ("hlep", "help"),
        ("verison", "version"),
    ],
)
def test_a_mistyped_command_gets_the_nearest(citric, line, meant):
    assert f"did you mean `citric {meant}`" in citric(*line.split(), status=2).stderr


@pytest.mark.parametrize(
    "words",
    [
        ["run", "serv"],
        ["hello"],
        ["hi"],
        ["list", "three", "fruits"],
        ["list", "-q", "fruits"],
        ["pull", "up", "a", "chair"],
        ["lisp"],
        ["help", "me", "write"],
        ["server rooms?"],
        ["Evaluate", "x + y"],
        ["TCP/IP", "explained"],
        ["1/2", "plus", "1/3"],
        ["owner/repo is what?"],
        ["gemma", "is", "a", "name"],
        ["q" * 300],
    ],
    ids=lambda words: " ".join(words)[:30],
)
def test_prompts_are_still_answered(citric, words):
    assert citric(*words).stdout == "xyz\n"


def test_a_word_beside_piped_text_is_an_instruction(citric):
    assert citric("evaluate", stdin="an essay").stdout == "xyz\n"


@pytest.mark.parametrize("command", [["run"], []])
def test_a_model_in_the_place_of_a_prompt_is_pointed_to_its_flag(citric, model, command):
    for name in ("owner/repo", "hf.co/a/b:Q4_K_M", "qwen3:0.6b", "./a.gguf", "gemma3t", model):
        for prompt in (["hello"], []):
            assert f"-m {name} " in citric(*command, name, *prompt, status=2).stderr
    assert citric(*command, "-m", model, "owner/repo", "hello").stdout == "xyz\n"

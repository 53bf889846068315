"""`citric [run]`."""

import json
import re
import signal
import subprocess
import sys
from subprocess import DEVNULL, PIPE

import pytest

import citric_rs
import scripted

CITRIC = [sys.executable, "-m", "citric_rs"]


@pytest.fixture
def calls(monkeypatch):
    """The prompt and parameters of each `LLM.stream`."""
    seen, stream = [], citric_rs.LLM.stream

    def record(llm, prompt, **params):
        seen.append((prompt, params))
        return stream(llm, prompt, **params)

    monkeypatch.setattr(citric_rs.LLM, "stream", record)
    return seen


def user(text):
    return {"role": "user", "content": text}


def test_the_default_model_answers_paris(citric):
    assert "Paris" in citric("-t", 0, "What is the capital of France?").stdout


def test_standard_output_holds_only_the_answer(citric, model):
    result = citric("run", "-m", model, "hi")
    assert result.stdout == "xyz\n"
    assert re.fullmatch(
        r"\[citric\] xyz on the llama engine, loaded in [\d.]+s\n"
        r"\[citric\] 3 tokens, \d+ tok/s wall \| prefill \d+ tok .* aggregate\n",
        result.stderr,
    )
    assert citric("-m", model, "-q", "hi").stderr == ""


def test_every_parameter_has_a_flag(citric, model, calls):
    flags = (
        "-n 2 -t 0.5 --top-k 3 --top-p 0.9 --min-p 0.1 --rep 1.1 --presence-penalty 0.2 "
        '--frequency-penalty 0.3 --logit-bias {"5":-1} --seed 0 --stop q --stop r --ignore-eos '
        '--logprobs 1 --spec 4 --template-args {"a":1}'
    )
    result = citric("-m", model, *flags.split(), "hi")
    assert result.stdout == "xy\n"
    assert f"[citric] {scripted.ID['x']}(" in result.stderr
    assert calls[0][1] == {
        **{"max_tokens": 2, "temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1},
        **{"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.3},
        **{"logit_bias": {5: -1}, "seed": 0, "stop": ("q", "r"), "ignore_eos": True},
        **{"logprobs": 1, "speculate": 4, "template_args": {"a": 1}},
        **{"continue_final_message": False},
    }
    # These exclude one another.
    citric("-m", model, "--regex", "x", "hi")
    flags = "--json-schema {} --tools [] --tool-choice none --parallel-tool-calls no -n 1"
    citric("-m", model, *flags.split(), "hi")
    assert calls[1][1]["regex"] == "x" and calls[2][1]["parallel_tool_calls"] is False
    assert {name for _, params in calls for name in params} == vars(
        citric_rs.params.Params()
    ).keys()


def test_load_flags_reach_the_loader(citric, model, monkeypatch):
    seen, load = {}, citric_rs.load
    monkeypatch.setattr(citric_rs, "load", lambda name, **o: seen.update(o) or load(name))
    flags = "--weights q8 --fast --kv f16 --kv-budget 1.5MiB --threads 1 --context 99"
    citric("-m", model, *flags.split(), "hi")
    assert seen == {
        **{"weights": "q8", "head": "sketch", "kv": "f16"},
        **{"kv_budget": 3 << 19, "threads": 1, "context": 99},
    }


@pytest.mark.parametrize(
    ("arguments", "stdin", "prompt"),
    [
        (["two", "words"], None, [user("two words")]),
        ([], "piped 🍋\n", [user("piped 🍋")]),
        (["Sum up:"], "\ufeffpiped", [user("Sum up:\n\npiped")]),
        (["Sum up:", "-"], "piped", [user("Sum up:\n\npiped")]),
        (["--raw", "a ripe"], None, "a ripe"),
        (
            ["--system", "Be brief.", "hi"],
            None,
            [user("Be brief.") | {"role": "system"}, user("hi")],
        ),
    ],
)
def test_the_prompt_comes_from_arguments_and_pipes(citric, model, calls, arguments, stdin, prompt):
    citric("-m", model, *arguments, stdin=stdin)
    assert calls[0][0] == prompt


def test_a_model_without_a_template_continues_the_text(citric, tmp_path):
    base = scripted.write(tmp_path, ["▁lime", "</s>"], template=None)
    assert citric("-m", base, "a ripe").stdout == " lime\n"


def test_a_base_model_borrows_a_template_only_when_chat_is_asked_for(citric, tmp_path, calls):
    base = scripted.write(tmp_path, ["x", "</s>"], template=None, control=["<start_of_turn>"])
    citric("-m", base, "a ripe")
    citric("-m", base, "--system", "Be brief.", "hi")
    citric("-m", base, "-i", stdin="hi\n")
    assert calls[0][0] == "a ripe" and calls[1][0][-1] == calls[2][0][-1] == user("hi")


def test_chat_keeps_its_history_until_cleared(citric, model, calls):
    result = citric("-m", model, "-i", stdin="one\n\ntwo\n/clear\nthree\n")
    assert result.stdout == "xyz\n" * 3
    answer = {"role": "assistant", "content": "xyz"}
    assert [prompt for prompt, _ in calls] == [
        [user("one")],
        [user("one"), answer, user("two")],
        [user("three")],
    ]


def test_ctrl_c_drops_the_turn_and_the_chat_goes_on(citric, model, calls, monkeypatch):
    stream = citric_rs.LLM.stream

    def interrupted(llm, prompt, **params):
        for chunk in stream(llm, prompt, **params):
            yield chunk
            if prompt[-1] == user("one"):
                raise KeyboardInterrupt

    monkeypatch.setattr(citric_rs.LLM, "stream", interrupted)
    assert citric("-m", model, "-i", stdin="one\ntwo\n").stdout == "x\nxyz\n"
    assert calls[1][0] == [user("two")]


@pytest.mark.parametrize("length", [100, 100_000])
def test_chat_outlives_a_turn_that_does_not_fit(citric, model, calls, length):
    result = citric("-m", model, "-i", "--context", 80, stdin=f"a\n{'q' * length}\nb\n")
    assert "too long for the context of 80 tokens, even alone" in result.stderr
    assert result.stdout == "xyz\n" * 2
    assert [message["content"] for message in calls[-1][0]] == ["a", "xyz", "b"]


@pytest.mark.parametrize(
    "flags",
    [["--context", 256], ["--kv-budget", "24KiB"], ["--kv-budget", "24KiB", "-n", 200]],
    ids=["context", "KV budget", "KV budget and a limit"],
)
def test_a_full_context_drops_the_oldest_turns_with_a_note(citric, model, calls, flags):
    questions = [str(number) for number in range(40)]
    result = citric("-qi", "-m", model, "--system", "Be brief.", *flags, stdin="\n".join(questions))
    assert result.stdout == "xyz\n" * 40
    for count, ((system, *messages), _) in enumerate(calls, 1):
        asked = [message["content"] for message in messages[::2]]
        assert system["content"] == "Be brief." and asked == questions[count - len(asked) : count]
        assert len(asked) >= min(count, 3)
    drops = [int(count) for count in re.findall(r"the (\d+) oldest turns were", result.stderr)]
    assert 0 < len(drops) < 15 and sum(drops) == 40 - len(asked)


def test_in_a_pipe_only_clear_is_a_command_and_escape_codes_pass(citric, tmp_path, calls):
    model = scripted.write(tmp_path, ["\x1b[1m", "</s>"])
    assert citric("-m", model, "-i", stdin="/help\n/exit\n").stdout == "\x1b[1m\n" * 2
    assert [prompt[-1] for prompt, _ in calls] == [user("/help"), user("/exit")]


def test_only_a_chat_on_a_terminal_imports_the_line_editor(model):
    command = [sys.executable, "-X", "importtime", *CITRIC[1:], "-m", model, "-i"]
    run = subprocess.run(command, input="hi\n", capture_output=True, text=True, check=True)
    assert "citric_rs.cli.chat" in run.stderr and "prompt_toolkit" not in run.stderr


@pytest.mark.parametrize(
    ("arguments", "stdin", "status", "cause"),
    [
        ([], "", 2, "prompt is empty"),
        ([], b"caf\xe9", 1, "not UTF-8"),
        (["-m", "./absent", "hi"], None, 1, "no file or folder"),
        (["--top-p", 7, "hi"], None, 1, "top_p"),
        (["--context", 4, "hello there"], None, 1, "context"),
        (["--logit-bias", "[1]", "hi"], None, 2, "JSON object"),
        (["--logit-bias", '{"x": 1}', "hi"], None, 2, "token ids"),
        (["--fast", "--head", "exact", "hi"], None, 2, "--fast"),
        (["--check", "hi"], None, 2, "no prompt"),
    ],
)
def test_a_failure_is_one_message(citric, model, arguments, stdin, status, cause):
    result = citric("-q", "-m", model, *arguments, stdin=stdin, status=status)
    assert result.stdout == ""
    assert re.search(f"^Error: .*{cause}.*\n\\Z", result.stderr, re.MULTILINE)


def test_thinking_goes_to_standard_error_and_a_call_is_a_line_of_json(citric, tmp_path):
    reply = ["<think>hm", "</think>", '<tool_call>{"name": "f"}</tool_call>', "</s>"]
    model = scripted.write(tmp_path, reply, template="{{ tools }} <tool_call>:")
    result = citric("-m", model, "--tools", '[{"name": "f"}]', "hello")
    assert json.loads(result.stdout)["name"] == "f" and "hm" in result.stderr


def test_an_idle_pipe_does_not_block_a_prompt(model):
    with subprocess.Popen(
        [*CITRIC, "-m", model, "hi"], stdin=PIPE, stdout=PIPE, stderr=PIPE
    ) as run:
        assert run.stdout.read() == b"xyz\n"
        assert b"was not read" in run.stderr.read()


@pytest.mark.parametrize("ending", ["ctrl-c", "closed pipe"])
def test_an_interrupted_answer_ends_without_a_traceback(smollm_135m, ending):
    command = [*CITRIC, "-q", "-m", smollm_135m, "-n", "8000", "--ignore-eos", "hi"]
    with subprocess.Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE) as run:
        assert run.stdout.read(1)
        if ending == "ctrl-c":
            run.send_signal(signal.SIGINT)
        else:
            run.stdout.close()
        assert run.stderr.read().strip() == b""
        assert run.wait() == (130 if ending == "ctrl-c" else 1)

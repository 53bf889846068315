"""A client written for 0.1.0's server."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest

from scripted import BOS, ID

CHAT = {"messages": [{"role": "user", "content": "a"}]}
COMMON = {
    **{"model": "any", "temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1},
    **{"presence_penalty": 0.1, "frequency_penalty": 0.1, "repetition_penalty": 1.1},
    **{"logit_bias": {str(ID["x"]): 1}, "stop": ["z"], "ignore_eos": True, "speculate": 2},
    **{"n": 2, "stream": False, "response_format": {"type": "text"}, "max_tokens": 9},
    **{"user": "u", "metadata": {}, "store": False, "safety_identifier": "u"},
    **{"service_tier": "auto", "prediction": {"type": "content", "content": "x"}},
    **{"prompt_cache_key": "k", "prompt_cache_options": {}, "prompt_cache_retention": "24h"},
}


@contextmanager
def serving(*flags, **variables):
    command = [sys.executable, "-m", "citric_rs", "serve", "--port", "0", "--threads", "1", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=os.environ | variables) as server:
        try:
            line = next(line for line in server.stderr if b"serving" in line)
            url = re.search(r"http://[\d.:]+", line.decode())[0]
            key = {"Authorization": "Bearer secret"}
            with httpx.Client(base_url=url, headers=key, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.send_signal(signal.SIGTERM)
            server.communicate(timeout=60)
    assert server.returncode == 0


@pytest.fixture(scope="module")
def http(xyz, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text("{{ messages[-1].content }}{{ more }}")
    flags = """--host 127.0.0.1 --api-key secret --allow-origin https://site.example --context 256
        --model-name tiny --max-body 64KB --max-requests 8 --drain-seconds 5"""
    with serving(xyz, "--chat-template", template, *flags.split()) as client:
        yield client


def post(http, route, body):
    return http.post(f"/v1/{route}", json=body).raise_for_status().json()


def test_pages(http):
    (card,) = http.get("/v1/models").json()["data"]
    assert (card["id"], card["object"], card["max_model_len"]) == ("tiny", "model", 256)
    assert http.get("/v1/models/tiny").json() == card
    assert http.get("/health").json() == {"status": "ok"}
    assert http.get("/").headers["content-type"].startswith("text/html")
    post(http, "completions", {"prompt": "a"})
    names = """requests_total requests_running requests_waiting prompt_tokens_total
        cached_tokens_total generated_tokens_total drafted_tokens_total accepted_tokens_total
        first_token_seconds_count between_tokens_seconds_count kv_bytes kv_cached_bytes"""
    assert set(re.findall(r"^citric_(\w+)", http.get("/metrics").text, re.M)) >= set(names.split())


def test_chat(http):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
    ]
    own = {"logprobs": True, "top_logprobs": 2, "modalities": ["text"], "reasoning_effort": "none"}
    own |= {"messages": messages, "chat_template_kwargs": {"more": " lime"}}
    reply = post(http, "chat/completions", COMMON | own)
    assert (reply["object"], reply["model"]) == ("chat.completion", "tiny")
    assert reply["usage"]["prompt_tokens"] == 3
    assert "cached_tokens" in reply["usage"]["prompt_tokens_details"]
    assert [choice["index"] for choice in reply["choices"]] == [0, 1]
    for choice in reply["choices"]:
        assert (choice["message"]["content"], choice["finish_reason"]) == ("xy", "stop")
        first = choice["logprobs"]["content"][0]
        assert (first["token"], first["bytes"], len(first["top_logprobs"])) == ("x", [120], 2)

    def content(**fields):
        return post(http, "chat/completions", CHAT | fields)["choices"][0]["message"]["content"]

    assert content(max_completion_tokens=1) == "x" and content(regex="1") == "1"
    named = {"name": "one", "description": "One.", "strict": True, "schema": {"const": 1}}
    assert content(response_format={"type": "json_schema", "json_schema": named}) == "1"
    assert content(response_format={"type": "json_object"}, max_tokens=3).startswith("{")


def test_a_stream(http):
    options = {"include_usage": True, "include_obfuscation": False}
    body = CHAT | {"stream": True, "stream_options": options}
    *events, done = re.findall(
        r"^data: (.*)", http.post("/v1/chat/completions", json=body).text, re.M
    )
    *pieces, last = map(json.loads, events)
    assert "".join(it["choices"][0]["delta"].get("content", "") for it in pieces) == "xyz"
    assert (done, last["usage"]["completion_tokens"]) == ("[DONE]", 3)


def test_completions(http):
    own = {"prompt": "a", "echo": True, "logprobs": 1, "best_of": 1, "suffix": ""}
    choice = post(http, "completions", COMMON | own)["choices"][0]
    assert choice["text"] == "axy" and choice["logprobs"]["token_logprobs"][0] is None
    assert choice["logprobs"].keys() >= {"tokens", "top_logprobs", "text_offset"}
    for prompt, count in ([BOS], 1), (["a", "b"], 2), ([[BOS], [BOS]], 2):
        choices = post(http, "completions", {"prompt": prompt})["choices"]
        assert [choice["text"] for choice in choices] == ["xyz"] * count
    endless = post(http, "completions", {"prompt": "a", "ignore_eos": True})
    assert endless["usage"]["completion_tokens"] == 16


def test_refusals(http):
    def status(body, **headers):
        return http.post("/v1/completions", json=body, headers=headers).status_code

    assert status({"prompt": "a"}, Authorization="Bearer wrong") == 401
    assert status({"prompt": "a"}, Origin="https://site.example") == 200
    assert status({"prompt": "a"}, Origin="https://other.example") == 403
    assert status({"prompt": "q" * 70_000}) == 413
    long = http.post("/v1/completions", json={"prompt": "q" * 300})
    assert (long.status_code, long.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_tools_and_a_key_from_the_environment(caller):
    tools = [{"type": "function", "function": {"name": "f"}}]
    body = CHAT | {"tools": tools, "tool_choice": "auto", "parallel_tool_calls": True}
    with serving("-m", caller, CITRIC_API_KEY="secret") as http:
        assert http.get("/v1/models", headers={"Authorization": "Bearer no"}).status_code == 401
        (choice,) = post(http, "chat/completions", body)["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], choice["message"]["reasoning_content"]) == ("tool_calls", "hm")
    assert call["function"] == {"name": "f", "arguments": '{"a": 1}'}

"""No request harms the others: each is sent to a real server process with 2 GB of address space."""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import httpx
import pytest

import scripted

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")

CAPPED = """import resource
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
from citric_rs.cli import main
main()"""
# So hot that every token is drawn from the whole vocabulary.
BYSTANDER = {"prompt": "a", "seed": 1, "temperature": 30, "max_tokens": 40, "ignore_eos": True}
HELLO = {"role": "user", "content": "a"}


def fitting(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def chain(length):
    definitions = {
        f"d{at}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{at + 1}"}}}
        for at in range(length)
    }
    return {"$defs": definitions | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def past_call(depth):
    arguments = json.dumps(reduce(lambda inner, _: {"a": inner}, range(depth), 1))
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [HELLO, {"role": "assistant", "tool_calls": [call]}]}


def numbered(count, value):
    return dict.fromkeys(map(str, range(count)), value)


# The fields of each request, and the words that refuse it. None stands for an answer.
REQUESTS = {
    "long chain of references": (lambda: fitting(chain(1000)), "too deep"),
    "chain within the limit": (lambda: fitting(chain(490)), None),
    "optional parts": (lambda: {"regex": "a?" * 30000}, "optional parts"),
    "joined patterns": (
        lambda: fitting({"allOf": [{"pattern": f"a{it}"} for it in range(40)]}),
        "combinations",
    ),
    "forced text": (lambda: {"regex": "a{100000}", "max_tokens": 30}, None),
    "choices of forced text": (lambda: {"regex": "a{100000}", "n": 128}, "at most 10"),
    "endless forced text": (lambda: {"regex": "(a{100000}){100000}"}, "can require over"),
    "wrong stops": (lambda: {"stop": [1] * 2_000_000}, "stop"),
    "wrong prompt": (lambda: {"prompt": [0.5] * 1_000_000}, "prompt"),
    "wrong biases": (lambda: {"logit_bias": numbered(300_000, "")}, "logit_bias"),
    "unknown fields": (lambda: numbered(300_000, 1), "not supported"),
    "many prompts": (lambda: {"prompt": [[5]] * 200_000}, "the limit is 256"),
    "many arrays": (lambda: {"prompt": [[5]] * 1_000_000}, "arrays and objects"),
    "many brackets in a string": (lambda: {"user": '\\"[{' * 600_000}, None),
    "long prompt": (lambda: {"prompt": "a lime " * 590_000}, "prompt is too long"),
    "many messages": (lambda: {"messages": [HELLO] * 130_000}, "prompt is too long"),
    "echoes": (lambda: {"prompt": "ab" * 250, "n": 128, "echo": True, "logprobs": 20}, None),
    "choices of a large schema": (
        lambda: fitting({"enum": [f"word {it}" for it in range(2000)]}) | {"n": 128},
        None,
    ),
    "choices of a large chat": (
        lambda: {"messages": [HELLO], "chat_template_kwargs": {"a": [1] * 150_000}, "n": 128},
        None,
    ),
    "nested arguments": (lambda: past_call(600), "nested"),
    "nested body": (lambda: {"user": reduce(lambda it, _: [it], range(600), [])}, "nested"),
    "huge token id": (lambda: {"logit_bias": {"9" * 5000: 1}}, "token ids"),
    "repetitive reply": (
        lambda: {"regex": "[ab]*", "max_tokens": 6000, "ignore_eos": True, "seed": 1},
        None,
    ),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted.write(tmp_path_factory.mktemp("model"), ["x", "y", "z"], context=8192)


@pytest.fixture(scope="module")
def capped(model):
    """Gives a client of the server, which is started again if a test has killed it."""
    command = [sys.executable, "-c", CAPPED, "serve", model, "--port", "0", "--threads", "1"]
    started = []

    def client():
        if not started or started[-1][0].poll() is not None:
            process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
            url = re.search(r"http://\S+", process.stderr.readline())[0]
            started.append((process, httpx.Client(base_url=url, trust_env=False, timeout=60)))
        return started[-1][1]

    yield client
    for process, http in started:
        with process:
            process.kill()
        http.close()


def bystanders_text(http):
    return http.post("/v1/completions", json=BYSTANDER).json()["choices"][0]["text"]


def longest_wait(http, fields, refusal):
    """Sends the request, and meanwhile asks for the health and for a bystander's text."""
    expected, waits = bystanders_text(http), []
    is_chat = "messages" in fields
    body = {"max_tokens": 4} | ({} if is_chat else {"prompt": "a"}) | fields
    content = json.dumps(body, separators=(",", ":"))
    path = "/v1/chat/completions" if is_chat else "/v1/completions"
    with ThreadPoolExecutor(2) as pool:
        sent = pool.submit(http.post, path, content=content)

        def stand_by():
            texts = {bystanders_text(http)}
            while not sent.done():
                texts.add(bystanders_text(http))
            return texts

        texts = pool.submit(stand_by)
        while not (waits and texts.done()):
            began = time.monotonic()
            assert http.get("/health").json() == {"status": "ok"}
            waits.append(time.monotonic() - began)
            time.sleep(0.02)
    assert texts.result() == {expected}
    response = sent.result()
    assert response.status_code == (400 if refusal else 200), response.text[:500]
    assert not refusal or refusal in response.json()["error"]["message"]
    return max(waits)


@pytest.mark.parametrize("name", REQUESTS)
def test_a_costly_request_leaves_health_and_other_clients_alone(name, capped):
    fields, refusal = REQUESTS[name]
    # A busy machine may stall any one attempt. A request that holds the server up stalls them all.
    assert any(longest_wait(capped(), fields(), refusal) < 1 for _ in range(3))

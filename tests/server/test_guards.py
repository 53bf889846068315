"""Keys, origins, limits, and clients that stall or leave."""

import json
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import httpx
import openai
import pytest

import citric_rs
import scripted

ENDLESS = {"prompt": "a", "max_tokens": 1 << 19}
SHORT = {"prompt": "a", "max_tokens": 3}


@pytest.fixture
def endless(saying):
    return saying(["x", "y", "z"], context=1 << 20)


def post(served, body, *, receive_bytes=None):
    """Sends a request, and reads nothing."""
    connection, data = socket.socket(), json.dumps(body).encode()
    if receive_bytes:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
    connection.connect(("127.0.0.1", served.port))
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s"
        % (len(data), data)
    )
    return connection


def test_a_key_guards_all_but_the_page_and_the_health_check(serve, endless):
    served = serve(endless, api_key="lemon")
    assert served.client.models.list().data
    with pytest.raises(openai.AuthenticationError):
        served.client.with_options(api_key="lime").completions.create(model="any", **SHORT)
    statuses = {
        path: served.http.get(path).status_code
        for path in ("/", "/health", "/metrics", "/v1/models")
    }
    assert statuses == {"/": 200, "/health": 200, "/metrics": 401, "/v1/models": 401}


def test_other_sites_are_refused_unless_allowed(serve, endless):
    closed, friendly = serve(endless), serve(endless, origins=["http://friend.test"])

    def ask(served, **headers):
        response = served.http.post("/v1/completions", json=SHORT, headers=headers)
        return response.status_code, response.headers.get("access-control-allow-origin")

    assert ask(closed, origin=closed.url) == (200, None)
    assert ask(closed, origin="http://friend.test") == ask(friendly, origin="null") == (403, None)
    assert ask(closed, origin="http://rebound.test", host="rebound.test") == (403, None)
    assert ask(friendly, origin="http://friend.test") == (200, "http://friend.test")


def test_a_large_body_is_refused_with_or_without_a_length(serve, endless):
    served, body = serve(endless, max_body_bytes=1000), json.dumps({"prompt": "a" * 1000}).encode()
    for content in (body, iter([body])):
        assert served.http.post("/v1/completions", content=content).status_code == 413


def test_a_full_queue_is_refused_at_once_and_frees_up(serve, endless):
    served = serve(endless, max_requests=2)
    with post(served, ENDLESS | {"n": 2}):
        served.wait_until(lambda usage: usage["running"] == 2)
        response = served.http.post("/v1/completions", json=SHORT)
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    served.wait_until(lambda usage: usage["running"] == 0)
    assert served.http.post("/v1/completions", json=SHORT | {"n": 2}).status_code == 200
    assert served.http.post("/v1/completions", json=SHORT | {"n": 3}).status_code == 400


def test_large_constraints_share_a_budget_that_small_ones_pass(serve, endless):
    served, large = serve(endless), {"regex": "[xyz]{200000}[xyz]*", "ignore_eos": True}

    def status(fields):
        return served.http.post("/v1/completions", json=SHORT | fields).status_code

    with post(served, ENDLESS | large | {"n": 5}):
        served.wait_until(lambda usage: usage["running"] == 5)
        assert (status(large), status({"regex": "[xyz]*"})) == (429, 200)
    served.wait_until(lambda usage: usage["running"] == 0)
    assert (status(large | {"n": 5}), status(large | {"n": 6})) == (200, 400)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        ENDLESS,
        {"prompt": [5] * 400_000},
        {"prompt": [5] * 400_000, "echo": True, "logprobs": 1, "max_tokens": 0},
        ENDLESS | {"n": 70},
    ],
    ids=["decoding", "prefill", "scoring", "queued"],
)
def test_a_client_that_leaves_frees_its_work(body, stream, serve, endless):
    served = serve(endless)
    with post(served, body | {"stream": stream}):
        served.wait_until(lambda usage: usage["running"] + usage["waiting"] == body.get("n", 1))
    usage = served.wait_until(lambda usage: usage["running"] + usage["waiting"] == 0)
    assert usage["kv_bytes"] == usage["kv_cached_bytes"]
    assert served.http.post("/v1/completions", json=SHORT).json()["choices"][0]["text"] == "xyz"


def test_a_client_that_never_reads_holds_up_no_one_and_is_dropped(serve, endless):
    served = serve(endless, stall_seconds=1)
    with post(served, ENDLESS | {"stream": True, "logprobs": 20}, receive_bytes=1024):
        served.wait_until(lambda usage: usage["running"] == 1)
        assert served.http.post("/v1/completions", json=SHORT).json()["choices"][0]["text"] == "xyz"
        served.wait_until(lambda usage: usage["running"] == 0)


def test_without_max_tokens_a_reply_takes_what_the_budget_allows(serve, tmp_path):
    with citric_rs.load(scripted.write(tmp_path, ["x"]), kv="f16", kv_budget=128 * 128) as llm:
        reply = serve(llm).client.chat.completions.create(
            model="any", messages=[{"role": "user", "content": "a"}]
        )
        assert 32 < reply.usage.total_tokens == llm.engine.capacity() <= 128


def test_the_command_binds_to_loopback_and_drains_on_sigterm(tmp_path, citric):
    model = scripted.write(tmp_path / "xyz", ["x", "y", "z"], context=1 << 20)
    command = [sys.executable, "-m", "citric_rs", "serve", model, "--port", "0", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url, port = re.search(
                r"serving xyz at (http://127.0.0.1:(\d+))", process.stderr.readline()
            ).groups()
            assert "--port" in citric("serve", model, "--port", port, status=1).stderr
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
                events = client.completions.create(
                    model="any", prompt="a", max_tokens=9000, stream=True
                )
                first = next(events).choices[0].text
                process.send_signal(signal.SIGTERM)
                assert first + "".join(event.choices[0].text for event in events) == "xyz" * 3000
            assert process.wait(20) == 0
        finally:
            process.kill()


@contextmanager
def command(folder, *flags):
    """`citric serve` in a process of its own, and its port."""
    model = scripted.write(folder, ["x", "y", "z"], context=1 << 20)
    words = [sys.executable, "-m", "citric_rs", "serve", model, "--port", "0", "--threads", "1"]
    words.append("--no-log-requests")
    with subprocess.Popen([*words, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, int(re.search(r"127.0.0.1:(\d+)", process.stderr.readline())[1])
        finally:
            process.kill()


def test_clients_that_stall_are_dropped_but_a_long_reply_is_not(tmp_path):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    # The answer is far more than the sockets' buffers hold.
    large = json.dumps({"prompt": [5] * 4000, "n": 100, "echo": True, "logprobs": 9}).encode()
    starts = {
        "nothing": b"",
        "half the headers": head[:30],
        "half the body": head % 100 + b"{",
        "half a body that no route reads": (head % 100).replace(b"/v1", b"/v2"),
        "never reads": head % len(large) + large,
    }
    with command(tmp_path, "--stall-seconds", "1") as (process, port):
        connections = {name: socket.create_connection(("127.0.0.1", port), 30) for name in starts}
        for name, start in starts.items():
            connections[name].sendall(start)
        url = f"http://127.0.0.1:{port}"
        with httpx.stream("POST", f"{url}/v1/completions", json=ENDLESS | {"stream": True}) as it:
            lines, end = it.iter_lines(), time.monotonic() + 2.5
            while time.monotonic() < end:
                assert "error" not in next(lines)
        deadline = time.monotonic() + 60
        while 'citric_requests_total{status="499"} 2' not in httpx.get(f"{url}/metrics").text:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        received = dict.fromkeys(starts, b"")
        for name, connection in connections.items():
            with connection, suppress(ConnectionResetError):
                while data := connection.recv(1 << 20):
                    received[name] += data
        assert b"usage" not in received["never reads"]
        assert received["half the body"].startswith(b"HTTP/1.1 408")
        process.terminate()
        assert process.stderr.read() == ""


def test_replies_that_outlast_the_drain_end_with_an_error(tmp_path):
    with command(tmp_path, "--drain-seconds", "1") as (process, port):
        served = SimpleNamespace(port=port)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        with client, post(served, ENDLESS) as whole:
            events = client.completions.create(model="any", **ENDLESS, stream=True)
            next(events)
            process.terminate()
            with pytest.raises(openai.APIError, match="server stopped"):
                list(events)
            assert whole.recv(100).startswith(b"HTTP/1.1 503")
        assert process.wait(20) == 0
        assert len(process.stderr.readlines()) == 1

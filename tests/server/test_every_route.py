"""What holds for all the routes alike."""

import logging
import re
import subprocess
import sys

import httpx
import pytest

import scripted

CHAT = {"messages": [{"role": "user", "content": "private"}]}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "private"},
    "/v1/responses": {"input": "private"},
    "/v1/messages": CHAT,
    "/v1/messages/count_tokens": CHAT,
    "/v1/embeddings": {"input": "private"},
}


def test_an_unknown_route_lists_the_known_ones(serve, saying):
    http = serve(saying(["x"])).http
    for response, status in (http.post("/chat/completions"), 404), (http.get("/v1/responses"), 405):
        message = response.json()["error"]["message"]
        assert response.status_code == status and "GET /v1/models" in message
        assert set(re.findall(r"POST ([\w/]+)", message)) == BODIES.keys()
    assert "the only model" in http.get("/v1/models/other").json()["error"]["message"]
    assert http.post("/v1/messages/batches").json()["error"]["type"] == "not_found_error"


@pytest.mark.parametrize("path", BODIES)
def test_the_guards_are_the_same(path, serve, saying):
    served = serve(saying(["x", "</s>"]), api_key="secret", max_body_bytes=500, max_requests=1)
    key = {"x-api-key": "secret"}
    for status, headers, more in [
        (401, {}, {}),
        (401, {"x-api-key": "wrong", "Authorization": "Basic secret"}, {}),
        (403, key | {"Origin": "https://other.example"}, {}),
        (413, key, {"model": "m" * 500}),
        (400, key, {"unheard_of": 1}),
        (200, key, {}),
        (200, {"Authorization": "Bearer secret"}, {}),
    ]:
        response = served.http.post(path, json=BODIES[path] | more, headers=headers)
        assert response.status_code == status, response.text
        is_anthropic_error = status != 200 and path.startswith("/v1/messages")
        assert (response.json().get("type") == "error") == is_anthropic_error


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_work_stops_when_the_client_leaves(path, serve, saying):
    served = serve(saying(["x"], context=1 << 20))
    with served.http.stream("POST", path, json=BODIES[path] | {"stream": True}):
        served.wait_until(lambda usage: usage["running"] == 1)
    assert served.wait_until(lambda usage: usage["running"] == 0)["waiting"] == 0


def test_each_request_gets_a_line_without_its_text(serve, saying, caplog):
    caplog.set_level(logging.INFO, "citric_rs.server.request_log")
    served = serve(saying(["x", "</s>"]))
    for path, body in BODIES.items():
        served.http.post(f"{path}?private", json=body).raise_for_status()
    served.http.post("/v1/responses", json={"private": 1})
    served.http.get("/a%0Ab", headers={"Origin": "https://private.example"})
    served.wait_until(lambda _: len(caplog.messages) == len(BODIES) + 2)
    patterns = [rf"POST {path} 200, [1-9]\d* tokens in, [01] out" for path in BODIES]
    patterns += ["POST /v1/responses 400, 0 tokens in, 0 out", "GET /a%0Ab 403"]
    for pattern, line in zip(patterns, caplog.messages, strict=True):
        assert re.fullmatch(rf"{pattern}, [\d.]+ s", line)


def test_the_command_logs_and_outlives_a_log_that_nobody_reads(tmp_path):
    model = scripted.write(tmp_path, ["x"])
    command = [sys.executable, "-m", "citric_rs", "serve", model, "--port", "0", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, pipesize=8192) as process:
        try:
            url = re.search(r"http://\S+", process.stderr.readline())[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=20) as http:
                assert {http.get(f"/{'a' * 90}").status_code for _ in range(100)} == {404}
            assert re.match(r"\[citric\] [\d :-]+ GET /a+ 404", process.stderr.readline())
        finally:
            process.kill()

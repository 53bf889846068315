import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass

import anthropic
import httpx
import openai
import pytest
import uvicorn

import citric_rs
from citric_rs import server


@dataclass
class Served:
    llm: citric_rs.LLM
    port: int
    url: str
    client: openai.OpenAI
    http: httpx.Client
    anthropic: anthropic.Anthropic

    def wait_until(self, condition):
        """`condition` is asked about the engine's usage."""
        deadline = time.monotonic() + 20
        while not condition(usage := self.llm.engine.usage()):
            assert time.monotonic() < deadline, usage
            time.sleep(0.005)
        return usage


@pytest.fixture
def serve():
    """Serves a loaded model on loopback, from a thread, so that tests can see into its engine."""
    with ExitStack() as stack:

        def start(llm, **settings):
            listener = stack.enter_context(server.listen("127.0.0.1", 0))
            app = server.create_app(llm, server.Settings("tiny", **settings))
            running = uvicorn.Server(
                uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=2)
            )
            thread = threading.Thread(target=running.run, args=([listener],))
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, running, "should_exit", True)
            port = listener.getsockname()[1]
            url = f"http://127.0.0.1:{port}"
            http = stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60))
            options = {"api_key": settings.get("api_key", "none"), "max_retries": 0}
            client = stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", **options))
            other = stack.enter_context(anthropic.Anthropic(base_url=url, **options))
            return Served(llm, port, url, client, http, other)

        yield start


@pytest.fixture
def caller(saying):
    """It thinks "hm", says "so", and calls `f` twice. Its template shows all that it is given."""
    calls = [
        f'<tool_call>{{"name": "f", "arguments": {{"a": {it}}}}}</tool_call>' for it in ("1", "2")
    ]
    template = """{# <tool_call> #}{{ tools | tojson }} {{ enable_thinking }} {{ reasoning_effort }}
        {%- for m in messages %}|{{ m.role }} {{ m.reasoning_content }} {{ m.content }}
        {{- m.tool_call_id }}{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}:"""
    return saying(["<think>", "h", "m", "</think>", "s", "o", *calls, "</s>"], template=template)


@pytest.fixture
def last_prompt(monkeypatch):
    """Gives the text of the latest prompt that any model was given."""
    texts, submit = [], citric_rs.LLM.submit

    def watched(llm, *arguments, **named):
        reply = submit(llm, *arguments, **named)
        texts.append(llm.detokenize(reply.prompt_ids))
        return reply

    monkeypatch.setattr(citric_rs.LLM, "submit", watched)
    return lambda: texts[-1]


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")

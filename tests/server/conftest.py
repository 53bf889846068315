import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass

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
            client = openai.OpenAI(
                base_url=f"{url}/v1", api_key=settings.get("api_key", "none"), max_retries=0
            )
            return Served(llm, port, url, stack.enter_context(client), http)

        yield start


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")

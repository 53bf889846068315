"""Threads, asyncio, cancellation and Ctrl-C, through the public API."""

import asyncio
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import citric_rs
from citric_rs.replies import wakeups

PROMPTS = [f"Chapter {number}. The" for number in range(8)]
PARAMS = {"max_tokens": 10, "temperature": 1.0, "seed": 3}
ENDLESS = {"max_tokens": 8000, "ignore_eos": True, "speculate": 0}


@pytest.fixture(scope="module")
def solo(smollm):
    return [smollm.generate(prompt, **PARAMS).text for prompt in PROMPTS]


@pytest.fixture
def assert_stops(smollm):
    """Checks that the engine falls idle long before an endless request would have ended."""
    steps = smollm.engine.usage()["steps"]

    def check():
        smollm.generate("a", max_tokens=2)
        while (usage := smollm.engine.usage())["running"] and usage["steps"] < steps + 500:
            time.sleep(0.01)
        assert usage["running"] == usage["waiting"] == 0

    return check


async def collect(llm, prompt, **params):
    return "".join([chunk.text async for chunk in llm.astream(prompt, **params)])


def test_eight_threads_get_their_solo_results(smollm, solo):
    def stream(prompt):
        return "".join(chunk.text for chunk in smollm.stream(prompt, **PARAMS))

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(stream, PROMPTS)) == solo


def test_tasks_get_their_solo_results_while_the_loop_runs(smollm, solo):
    async def main():
        replies = asyncio.gather(*(collect(smollm, prompt, **PARAMS) for prompt in PROMPTS))
        turns = 0
        while not replies.done():
            turns += 1
            await asyncio.sleep(0.001)
        return await replies, turns

    for _ in range(2):  # Each run has a new event loop.
        texts, turns = asyncio.run(main())
        assert texts == solo
        assert turns > 3
    assert not wakeups._switchboards


def test_a_loop_that_cannot_poll_is_woken_by_a_thread(smollm, solo):
    class Loop(asyncio.SelectorEventLoop):
        def add_reader(self, *_):
            raise NotImplementedError

    with asyncio.Runner(loop_factory=Loop) as runner:
        assert runner.run(collect(smollm, PROMPTS[0], **PARAMS)) == solo[0]
    for thread in threading.enumerate():
        if thread.name == "citric-wakeups":
            thread.join(10)
            assert not thread.is_alive()


@pytest.mark.parametrize("chunks_read", [0, 2])
@pytest.mark.parametrize("close", [True, False], ids=["closed", "dropped"])
def test_an_abandoned_stream_is_cancelled(smollm, assert_stops, chunks_read, close):
    chunks = smollm.stream("a", **ENDLESS)
    for _ in range(chunks_read):
        next(chunks)
    if close:
        chunks.close()
    else:
        del chunks
    assert_stops()


def test_a_cancelled_task_cancels_its_request(smollm, assert_stops):
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(collect(smollm, "a", **ENDLESS), 0.1))
    assert_stops()


def test_a_stop_string_cancels_the_rest(smollm, assert_stops):
    assert smollm.generate("1, 2, 3,", temperature=0, stop="5", **ENDLESS).text == " 4, "
    assert_stops()


def test_a_bad_prompt_cancels_its_batch(smollm, assert_stops):
    with pytest.raises(citric_rs.RequestError):
        smollm.batch(["a", ""], **ENDLESS)
    assert_stops()


@pytest.mark.parametrize("prompt", [[5], [5] * 8000], ids=["decode", "prefill"])
def test_ctrl_c_interrupts_and_the_next_call_works(smollm, solo, assert_stops, prompt):
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        smollm.generate(prompt, **ENDLESS)
    assert_stops()
    assert smollm.generate(PROMPTS[0], **PARAMS).text == solo[0]


def test_closing_the_model_fails_its_streams(smollm_135m):
    async def main(llm):
        task = asyncio.create_task(collect(llm, "a", **ENDLESS))
        await asyncio.sleep(0.05)
        llm.close()
        await task

    with pytest.raises(citric_rs.CitricError, match="closed"):
        asyncio.run(main(citric_rs.load(smollm_135m)))

"""Cancelling, closing, interrupting, forking and exiting in mid-stream."""

import signal
import subprocess
import sys
import textwrap

import pytest

from citric_rs import CitricError

LONG = {"max_tokens": 2000, "speculate": 0}


@pytest.fixture
def run_script(tiny_folder, citric_cache):
    """Runs code in a new process, where `start()` loads an engine. Returns what it prints."""

    def run(code):
        setup = f"""
            import os, signal, sys, threading
            from citric_rs import CitricError, _core

            def start(**options):
                checkpoint = _core.Checkpoint({str(tiny_folder("llama"))!r})
                return _core.Engine(checkpoint, cache_dir={str(citric_cache)!r}, **options)
        """
        script = textwrap.dedent(setup) + textwrap.dedent(code)
        command = [sys.executable, "-W", "ignore", "-c", script]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split()

    return run


def test_cancelling_frees_a_request_and_leaves_the_others_alone(load, text):
    engine = load(prefix_cache=False)
    params = {"max_tokens": 100, "seed": 1}
    expected = engine.submit(text(0, 9), **params).result().token_ids

    doomed = [engine.submit(text(seed, 9), **LONG) for seed in range(100)]
    survivor = engine.submit(text(0, 9), **params)
    doomed[0].wait()
    last = doomed.pop()
    last.cancel()
    doomed.clear()
    assert (last.result().token_ids, last.result().finish_reason) == ([], "cancelled")
    usage = engine.usage()
    assert usage["running"] + usage["waiting"] <= 1
    assert survivor.result().token_ids == expected
    assert engine.usage()["kv_bytes"] == 0


def test_closing_fails_the_unfinished_requests(load):
    engine = load()
    requests = [engine.submit([5], **LONG) for _ in range(100)]
    engine.close()
    for call in [requests[-1].result, engine.usage, lambda: engine.submit([5])]:
        with pytest.raises(CitricError, match="closed"):
            call()


@pytest.mark.parametrize("call", ["result", "score"])
def test_a_signal_ends_a_wait_and_the_next_call_works(load, call):
    engine = load()
    queue = [engine.submit([5], **LONG) for _ in range(2000)]
    wait = queue[-1].result if call == "result" else lambda: engine.score([5, 6])
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            wait()
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert queue[-1].wait(0) is None
    for request in queue:
        request.cancel()
    assert len(engine.submit([5], max_tokens=3).result().token_ids) == 3


@pytest.mark.parametrize("callback", ["progress", "seed_prompts"])
def test_an_interrupted_load_raises_and_the_next_works(load, tmp_path, callback):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load(cache_dir=tmp_path, head="sketch", **{callback: interrupt})
    # No sketch was cached without its prompts, so they are asked for again.
    asked = []
    load(cache_dir=tmp_path, head="sketch", seed_prompts=lambda: asked.append(True) or [[5]])
    assert asked == [True]


def test_a_process_exits_in_mid_stream(run_script):
    code = """
        engine = start()
        requests = [engine.submit([5], max_tokens=2000) for _ in range(500)]
        threading.Thread(target=requests[-1].result, daemon=True).start()
        print(len(requests[0].wait().token_ids) > 0)
    """
    assert run_script(code) == ["True"]


def test_a_forked_child_is_refused_and_can_load_anew(run_script):
    code = """
        engine = start()
        params = {"max_tokens": 300, "seed": 1}
        expected = engine.submit([5], **params).result().token_ids
        requests = [engine.submit([5], **params) for _ in range(20)]
        if os.fork() == 0:
            for call in [requests[0].wait, lambda: engine.submit([5]), engine.usage]:
                try:
                    call()
                except CitricError as error:
                    print("fork" in str(error))
            engine.close()
            del engine, requests, call
            print(start().submit([5], **params).result().token_ids == expected)
            sys.exit()
        print(os.wait()[1] == 0, requests[-1].result().token_ids == expected)
    """
    assert run_script(code) == ["True"] * 6

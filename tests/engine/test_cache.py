"""The context, sliding windows, prefix reuse and the KV budget."""

import pytest

import tiny_models
from citric_rs import ContextOverflowError, RequestError

GREEDY = {"temperature": 0, "speculate": 0}


def generate(engine, ids, max_tokens, **params):
    """The reply's tokens, the bits of all its logits, and its stats."""
    params = GREEDY | {"logprobs": tiny_models.VOCAB} | params
    request = engine.submit(ids, max_tokens=max_tokens, **params)
    reply = request.result()
    return reply.token_ids, reply.logprobs, request.stats()


def peak_bytes(load, family, tokens):
    engine = load(family, prefix_cache=False)
    engine.submit([5], max_tokens=tokens - 1, **GREEDY).result()
    return engine.usage()["kv_peak_bytes"]


def test_a_prompt_beyond_the_context_is_refused_with_both_numbers(load, text):
    with pytest.raises(ContextOverflowError, match=r"65 tokens.* 64"):
        load(context=64).submit(text(0, 65))


@pytest.mark.parametrize("speculate", [0, 8])
def test_a_reply_stops_when_the_context_is_full(load, text, speculate):
    request = load(context=64).submit(text(0, 6) * 10, max_tokens=20, speculate=speculate)
    reply = request.result()
    assert (len(reply.token_ids), reply.finish_reason) == (4, "length")


@pytest.mark.parametrize("family", ["gemma3", "mistral"])
@pytest.mark.parametrize(("run", "shared", "cached"), [(30, 12, 0), (150, 70, 64)])
def test_a_prefix_that_the_window_has_passed_gives_cold_logits(
    load, text, family, run, shared, cached
):
    warm, cold = load(family), load(family, prefix_cache=False)
    generate(warm, text(0, run), 1)
    prompt = text(0, shared) + text(1, 5)
    *found, stats = generate(warm, prompt, 12)
    assert tuple(found) == generate(cold, prompt, 12)[:2]
    assert stats["cached_tokens"] == cached


@pytest.mark.parametrize("family", ["gemma3", "mistral"])
@pytest.mark.parametrize("accepted", range(5))
@pytest.mark.parametrize("length", [29, 37, 62])
def test_drafts_roll_back_across_the_window(load, family, accepted, length):
    """Biases script the reply, and the prompt starts with a copy that goes wrong at a set place.

    The first draft crosses the end of a page, or the place where a page leaves the window.
    """
    script = list(range(10, 26))
    params = {"logit_bias": {token: 1e4 - 100 * token for token in script}, "presence_penalty": 1e4}
    prompt = script[: 1 + accepted] + list(range(100, 99 + length - accepted))
    plain = generate(load(family), prompt, len(script), **params)
    *drafted, stats = generate(load(family), prompt, len(script), speculate=4, **params)
    assert plain[0] == script
    assert tuple(drafted) == plain[:2]
    assert stats["accepted_tokens"] == accepted
    assert stats["drafted_tokens"] >= 4


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_alone_among_others_cached_and_in_other_chunks(load, text, family):
    prompt, params = text(0, 97), {"max_tokens": 24, "temperature": 1.0, "seed": 7}
    alone = load(family).submit(prompt, **params).result().token_ids

    engine = load(family, threads=2)
    others = [engine.submit(text(seed, 9 * seed), max_tokens=200) for seed in range(1, 8)]
    assert engine.submit(prompt, **params).result().token_ids == alone
    assert all(other.result().finish_reason == "length" for other in others)
    cached = engine.submit(prompt, **params)
    assert (cached.result().token_ids, cached.stats()["cached_tokens"]) == (alone, 96)
    for step_tokens in [1, 5, 64]:
        chunked = load(family, step_tokens=step_tokens).submit(prompt, **params)
        assert chunked.result().token_ids == alone


@pytest.mark.parametrize("family", ["llama", "gemma3", "mistral"])
def test_a_second_turn_reuses_the_first(load, text, family):
    engine = load(family)
    reply, _, _ = generate(engine, text(0, 200), 60)
    prompt = text(0, 200) + reply + text(1, 15)
    *found, stats = generate(engine, prompt, 5)
    assert stats["cached_tokens"] == 256
    assert tuple(found) == generate(engine, prompt, 5, prefix_cache=False)[:2]


def test_the_cache_grows_with_use_and_windows_stop_growing(load):
    assert peak_bytes(load, "llama", 512) == 4 * peak_bytes(load, "llama", 128)
    assert peak_bytes(load, "mistral", 512) == peak_bytes(load, "mistral", 128)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_requests_take_turns_within_the_budget(load, text, family):
    budget = peak_bytes(load, family, 512)
    tight, roomy = load(family, kv_budget=budget), load(family)
    replies = [
        [engine.submit(text(seed, 20), max_tokens=400, seed=seed) for seed in range(6)]
        for engine in (tight, roomy)
    ]
    for waited, free in zip(*replies, strict=True):
        assert waited.result().token_ids == free.result().token_ids
    usage = tight.usage()
    assert usage["kv_peak_bytes"] <= budget == tight.info()["kv_budget"]
    assert usage["preemptions"] > 0


def test_a_request_that_can_never_fit_is_refused_at_once(load, text):
    engine = load(kv_budget=peak_bytes(load, "llama", 64))
    for prompt, max_tokens in [(65, 1), (10, 100)]:
        with pytest.raises(RequestError, match=r"never fit.*enough for 64.*kv_budget"):
            engine.submit(text(0, prompt), max_tokens=max_tokens)
    assert len(engine.submit(text(0, 10), max_tokens=54).result().token_ids) == 54

"""A request's answer depends on its prompt, parameters and seed alone."""

import random
from collections import Counter

import pytest

import tiny_models

SKETCH = {"head": "sketch", "sketch_candidates": 64}
EXACT = {"head": "exact"}


def draw_request(rng, text):
    """Prompts share prefixes of any length, and repeat themselves enough to be drafted from."""
    stem = (text(rng.randrange(2), 25) * 4)[: rng.randrange(100)]
    prompt = stem + text(rng.randrange(2, 5), rng.randrange(1, 20))
    params = {"max_tokens": rng.randrange(1, 50), "seed": rng.randrange(3), "first_logits": 3}
    params |= rng.choice(
        [
            {"temperature": 0},
            {"temperature": 0, "logprobs": 2},
            {"temperature": 0.7},
            {"temperature": 1.0, "top_k": 0, "top_p": 0.9},
            {"temperature": 0.3, "top_k": 5, "min_p": 0.05},
        ]
    )
    params |= rng.choice(
        [
            {},
            {"repetition_penalty": 1.3, "frequency_penalty": 0.2},
            {"repetition_penalty": 1.1, "repetition_window": 64, "presence_penalty": -1.0},
            # A few favourites make a text that drafts often get right.
            {"logit_bias": dict.fromkeys(text(9, 3), 30.0)},
            {"stop_tokens": text(rng.random(), 8)},
        ]
    )
    return prompt, params


def answer(request):
    reply = request.result()
    return reply.token_ids, reply.stop_token, reply.logprobs, reply.first_logits


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", EXACT),
        ("llama", SKETCH | {"kv": "int8"}),
        ("llama", {"weights": "f32"}),
        ("mistral", EXACT | {"weights": "q8", "kv": "f16"}),
        ("gemma3", EXACT),
        ("gemma3", SKETCH),
        ("gemma4", SKETCH),
        ("qwen3.5", EXACT),
        ("qwen3.5", SKETCH),
        ("lfm3", EXACT),
        ("lfm2-moe", SKETCH),
        ("qwen3.5-moe", EXACT),
        ("gemma4-moe", EXACT | {"storage": "mapped"}),
        ("gpt-oss", SKETCH),
        ("citric", SKETCH),
        ("bitnet-2b4t", EXACT),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_batch_mates_chunks_threads_caches_and_drafts_change_nothing(load, text, family, options):
    rng = random.Random(f"{family} {options}")
    reference = load(family, prefix_cache=False, **options)
    assert reference.info()["head"] == options.get("head", "exact")
    requests = [draw_request(rng, text) for _ in range(14)]
    expected = [answer(reference.submit(ids, speculate=0, **params)) for ids, params in requests]
    # Room for the longest request and little more.
    measuring = load(family, prefix_cache=False, **options)
    measuring.submit(text(0, 192), max_tokens=1).result()
    tight = measuring.usage()["kv_peak_bytes"]

    totals = Counter()
    for threads, step_tokens, kv_budget in [
        (1, 1, None),
        (2, rng.randrange(2, 32), tight),
        (3, rng.randrange(32, 100), None),
        (2, None, tight),
    ]:
        engine = load(
            family, threads=threads, step_tokens=step_tokens, kv_budget=kv_budget, **options
        )
        for _wave in range(2):
            running = {}
            for index in rng.sample(range(len(requests)), rng.randrange(5, 12)):
                ids, params = requests[index]
                speculate = rng.choice([None, 0, 1, 2, 4, 9, 31])
                running[index] = engine.submit(ids, speculate=speculate, **params)
            for index, request in running.items():
                assert answer(request) == expected[index], (threads, step_tokens, requests[index])
                totals.update(request.stats())
        engine.close()
    assert totals["cached_tokens"] > 0
    assert totals["drafted_tokens"] > totals["accepted_tokens"] > 0


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5", "lfm2", "qwen3-moe"])
def test_logits_have_the_same_bits_in_any_chunks(load, text, family):
    ids = text(0, 150)
    whole = load(family).logits(ids)
    assert whole.shape == (150, tiny_models.VOCAB)
    for threads, step_tokens in [(1, 1), (2, 7), (3, 33)]:
        assert (load(family, threads=threads, step_tokens=step_tokens).logits(ids) == whole).all()


def test_the_sketch_sees_penalties_and_biases(load, text):
    """The favoured token is the model's last choice, far outside the sketch's candidates."""
    engine = load(**SKETCH)
    ids = text(0, 20)
    logits = engine.logits(ids)[-1]
    worst, *_, second, best = logits.argsort().tolist()

    def first(prompt, **params):
        return engine.submit(prompt, max_tokens=1, temperature=0, **params).result().token_ids

    assert first(ids) == [best]
    assert first(ids, logit_bias={worst: 1000.0}) == [worst]
    assert first(ids, logit_bias={best: float("-inf")}) == [second]
    long = text(1, 150)
    for params in [{"repetition_penalty": 5.0}, {"repetition_penalty": 0.2}]:
        assert first(long, **params) == first(long, exact_head=True, **params)

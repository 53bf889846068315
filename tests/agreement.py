"""Compares cached decoding with an oracle, through the public interface."""

import numpy as np


def decoding_error(llm, oracle, prompt, *, steps) -> float:
    """The worst step's error in its likeliest tokens, relative to the size of its logits.

    `oracle(ids)` gives the logits at every position. The reply is sampled, so that it varies.
    """
    reply = llm.generate(
        prompt, max_tokens=steps, temperature=1.0, seed=0, logprobs=20, speculate=0, ignore_eos=True
    )
    assert reply.stats.steps == len(reply.logprobs) == steps
    rows = oracle(prompt + reply.token_ids[:-1])[len(prompt) - 1 :].astype(np.float64)
    errors = []
    for logits, step in zip(rows, reply.logprobs, strict=True):
        ids, found = map(list, zip(*step.top, strict=True))
        expected = logits[ids] - np.logaddexp.reduce(logits)
        errors.append(np.sqrt(np.mean((found - expected) ** 2) / np.mean(logits**2)))
    return float(np.max(errors))

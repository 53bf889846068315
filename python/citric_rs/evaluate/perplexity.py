"""Perplexity by QTEA's protocol, and the distance from another model's predictions."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from citric_rs.errors import RequestError
from citric_rs.evaluate.scorers import WINDOW_TOKENS, Ids, Scorer, log_softmax
from citric_rs.support.dense import Array
from citric_rs.support.progress import Progress, silent


def cut(
    scorer: Scorer, text: str, *, tokens: int = WINDOW_TOKENS, most: int | None = None
) -> list[list[int]]:
    """Tokenises `text` once and cuts it into disjoint windows. The remainder is dropped."""
    if tokens > scorer.context:
        raise RequestError(
            f"a window of {tokens} tokens exceeds the context of {scorer.context}; "
            "lower --window-tokens"
        )
    ids = scorer.source.tokenizer.encode(text)
    if len(ids) < tokens:
        raise RequestError(
            f"the text has {len(ids)} tokens, and a window takes {tokens}; "
            "give more, or lower --window-tokens"
        )
    return [ids[start : start + tokens] for start in range(0, len(ids) - tokens + 1, tokens)][:most]


def logprobs(scorer: Scorer, windows: Sequence[Ids]) -> Iterator[Array]:
    """For each window, the whole distribution of each token but the first."""
    return map(log_softmax, scorer.logits(window[:-1] for window in windows))


def measure(
    scorer: Scorer,
    windows: Sequence[Ids],
    reference: Iterable[Array] | None = None,
    progress: Progress = silent,
) -> dict[str, float]:
    """`perplexity`. With another model's `logprobs` as the reference, also that model's, the mean
    KL divergence from it, and the share of positions where both put the same token first.
    """
    if reference is None:
        verdicts = scorer.judge((window[:1], [window[1:]]) for window in windows)
        rows: Iterable[Sequence[float]] = ([verdict[0][0]] for verdict in verdicts)
    else:
        rows = map(_compare, windows, logprobs(scorer, windows), reference)
    sums = []
    progress("Perplexity", 0, len(windows))
    for row in rows:
        sums.append(row)
        progress("Perplexity", len(sums), len(windows))
    own, *others = np.sum(sums, axis=0) / sum(len(window) - 1 for window in windows)
    result = {"perplexity": math.exp(-own), "windows": len(windows)}
    if others:
        result |= {
            "against_perplexity": math.exp(-others[0]),
            "kl": float(others[1]),
            "top_agreement": float(others[2]),
        }
    return result


def _compare(window: Ids, own: Array, reference: Array) -> list[float]:
    places = np.arange(len(own)), window[1:]
    return [
        float(own[places].sum(dtype=np.float64)),
        float(reference[places].sum(dtype=np.float64)),
        sum(
            float((np.exp(theirs) * (theirs - ours)).sum())
            for ours, theirs in zip(own, reference, strict=True)
        ),
        float(np.sum(own.argmax(axis=1) == reference.argmax(axis=1))),
    ]

"""Two ways to get a model's predictions: the packed kernels, and dense reference maths."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, Protocol, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

import citric_rs
from citric_rs import _core
from citric_rs.sources import seeds
from citric_rs.sources.source import Name, Source
from citric_rs.support import dense, environment, progress
from citric_rs.support.dense import Array

WINDOW_TOKENS = 2048
BATCH_SIZE = 8

Ids = Sequence[int]
Question = tuple[Ids, Sequence[Ids]]
"""A context, and the endings that may follow it."""
Verdict = tuple[float, bool]
"""An ending's log-likelihood, and whether it is the greedy choice at every token."""

_Item = TypeVar("_Item")


class Scorer(Protocol):
    @property
    def source(self) -> Source: ...

    @property
    def context(self) -> int: ...

    def logits(self, windows: Iterable[Ids]) -> Iterator[Array]:
        """For each window, the logits after each of its tokens."""

    def judge(self, questions: Iterable[Question]) -> Iterator[list[Verdict]]:
        """For each question, a verdict on each ending. Its context is computed once."""


@contextmanager
def open_scorer(
    model: Name, *, backend: str = "lut", batch_size: int = BATCH_SIZE, **options: Any
) -> Iterator[Scorer]:
    """`options` are those of `load`. A float model that they leave as it is runs densely.

    `batch_size` windows' worth of tokens are scored together.
    """
    if backend not in ("lut", "dequant"):
        raise citric_rs.RequestError(f'backend must be "lut" or "dequant", not {backend!r}')
    names = ("revision", "checkpoint", "pre_tokenizer", "adapter")
    source = Source.open(model, *map(options.get, names))
    weights, tokens = options.get("weights", "f32"), batch_size * WINDOW_TOKENS
    is_float = all(
        kind["name"] in ("F32", "F16", "BF16") for kind in source.weights.summary()["types"]
    )
    options = {"head": "exact", "prefix_cache": False, **options}
    if backend == "lut" and not (is_float and weights == "f32"):
        with citric_rs.load(model, **options) as llm:
            yield Packed(source, llm, tokens)
        return
    threads = options.get("threads") or environment.threads() or _core.cpu()["threads"]
    vocab_size = source.weights.config()["vocab_size"]
    with progress.bars() as report:
        runner = _core.LayerRunner(
            source.weights,
            cache_dir=environment.cache_dir(),
            weights=weights,
            threads=threads,
            context=options.get("context"),
            seed_prompts=lambda: seeds.usable_prompts(*source.read_tokenizer(), vocab_size),
            progress=report,
        )
    context = source.weights.preview(head="exact", context=options.get("context"))["context"]
    with threadpool_limits(threads):
        yield Dense(source, runner, context, tokens)


class Packed:
    def __init__(self, source: Source, llm: citric_rs.LLM, batch_tokens: int) -> None:
        self.source, self.llm, self.context = source, llm, llm.info.context
        self._batch_tokens = batch_tokens

    def logits(self, windows: Iterable[Ids]) -> Iterator[Array]:
        return map(self.llm.logits, windows)

    def judge(self, questions: Iterable[Question]) -> Iterator[list[Verdict]]:
        for batch in _batches(questions, _size, self._batch_tokens):
            queued = [self.llm.engine.score_endings(*question, 1) for question in batch]
            for (_, endings), scoring in zip(batch, queued, strict=True):
                found = scoring.wait() or []
                chosen = np.array([logprob for logprob, _ in found])
                yield _verdicts(endings, chosen, np.array([best[0][0] for _, best in found]))


class Dense:
    """Holds one layer's weights at a time, so the model may be larger than memory."""

    def __init__(
        self, source: Source, runner: _core.LayerRunner, context: int, batch_tokens: int
    ) -> None:
        self.source, self.context = source, context
        self._runner, self._batch_tokens = runner, batch_tokens

    def logits(self, windows: Iterable[Ids]) -> Iterator[Array]:
        for batch in _batches(windows, len, self._batch_tokens):
            yield from (dense.logits(self._runner, states) for states in self._states(batch))

    def judge(self, questions: Iterable[Question]) -> Iterator[list[Verdict]]:
        for batch in _batches(questions, _size, self._batch_tokens):
            pairs = [(context, ending) for context, endings in batch for ending in endings]
            states = self._states([[*context, *ending[:-1]] for context, ending in pairs])
            rows = np.concatenate(
                [
                    its[len(its) - len(ending) :]
                    for its, (_, ending) in zip(states, pairs, strict=True)
                ]
            )
            targets = np.array([token for _, ending in pairs for token in ending], int)
            chosen, best = np.empty(len(rows)), np.empty(len(rows), int)
            for start in range(0, len(rows), WINDOW_TOKENS):
                part = slice(start, start + WINDOW_TOKENS)
                logprobs = log_softmax(dense.logits(self._runner, rows[part]))
                chosen[part] = logprobs[np.arange(len(logprobs)), targets[part]]
                best[part] = logprobs.argmax(axis=1)
            verdicts = iter(_verdicts([ending for _, ending in pairs], chosen, best))
            yield from (list(islice(verdicts, len(endings))) for _, endings in batch)

    def _states(self, windows: Sequence[Ids]) -> list[Array]:
        """The final hidden states of each window. Rows with one history are multiplied once."""
        histories: dict[tuple[int, int], int] = {}
        row_history = []
        for window in windows:
            history = -1
            for token in window:
                history = histories.setdefault((history, token), len(histories))
                row_history.append(history)
        _, distinct, copies = np.unique(row_history, return_index=True, return_inverse=True)

        def multiply_distinct(matrices: Sequence[_core.Matrix], inputs: Array) -> Iterator[Array]:
            if len(inputs) < len(copies):  # An expert gets only some of the rows.
                return dense.multiply(matrices, inputs)
            return (results[copies] for results in dense.multiply(matrices, inputs[distinct]))

        # Copying the rows costs about as much as multiplying a tenth of them.
        multiply = multiply_distinct if len(distinct) < 0.9 * len(copies) else dense.multiply
        stream = self._runner.embed(windows, multiply)
        for _ in range(len(self._runner)):
            self._runner.advance(stream, multiply)
        return np.split(stream.states(), np.cumsum([len(window) for window in windows])[:-1])


def log_softmax(logits: Array) -> Array:
    """In place, and a few rows at a time so that they stay in the cache."""
    for start in range(0, len(logits), 8):
        rows = logits[start : start + 8]
        rows -= rows.max(axis=1, keepdims=True)
        rows -= np.log(np.exp(rows).sum(axis=1, keepdims=True))
    return logits


def _verdicts(endings: Sequence[Ids], chosen: np.ndarray, best: np.ndarray) -> list[Verdict]:
    """From each token's log-probability and the likeliest token in its place, end to end."""
    cuts = np.cumsum([len(ending) for ending in endings])[:-1]
    parts = zip(endings, np.split(chosen, cuts), np.split(best, cuts), strict=True)
    return [
        (float(logprobs.sum()), list(ending) == ids.tolist()) for ending, logprobs, ids in parts
    ]


def _size(question: Question) -> int:
    context, endings = question
    return sum(len(context) + len(ending) - 1 for ending in endings)


def _batches(
    items: Iterable[_Item], size: Callable[[_Item], int], most: int
) -> Iterator[list[_Item]]:
    batch: list[_Item] = []
    total = 0
    for item in items:
        if batch and total + size(item) > most:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch

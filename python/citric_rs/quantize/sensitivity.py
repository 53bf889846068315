"""Measures how much the rounding of each matrix would change the model's predictions.

A sample of each matrix is rounded, to see how much noise that puts in its outputs. Each half of a
layer then gets that noise in turn, and the model runs on to its logits. The KL divergence there is
shared among the half's matrices by how far each alone moves the residual stream.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from citric_rs import _core
from citric_rs.evaluate.scorers import log_softmax
from citric_rs.quantize import trellis
from citric_rs.quantize.fitting import damp_for_rounding, token_weights
from citric_rs.quantize.passes import Windows, check_finite, is_calibrated
from citric_rs.quantize.rounding import column_sizes
from citric_rs.support import dense
from citric_rs.support.dense import Array, row_norms
from citric_rs.support.progress import Progress

HEAD = "head"

_BITS = 3
_SAMPLE_TOKENS, _SAMPLE_ROWS, _SAMPLE_COLS = 4096, 128, 1024
_PROBE_WINDOWS, _PROBE_TOKENS = 2, 128


@dataclass
class Sensitivity:
    noise: Array
    """The size of the error in each output, at `_BITS`."""
    columns: Array
    """How much each column matters."""
    harm: float = 0.0
    """The KL divergence, over the squared error of the codes on a unit Gaussian."""


def measure(
    runner: _core.LayerRunner, windows: Windows, workers: _core.Workers, progress: Progress
) -> dict[str, Sensitivity]:
    """By role, for the head and the calibrated matrices."""
    sample = _spread(windows, max(_SAMPLE_TOKENS // len(windows[0]), 1))
    found = _round_samples(runner, sample, workers, progress)
    probe = _Probe(runner, [its[:_PROBE_TOKENS] for its in _spread(windows, _PROBE_WINDOWS)], found)
    unit, halves = trellis.DISTORTIONS[_BITS], 2 * len(runner)
    # Backwards, since noise stays in the keys and values that later layers may share.
    for half in reversed(range(halves)):
        progress("Weighing matrices", halves - 1 - half, halves)
        moves = {role: probe.move(half, role) for role in probe.roles[half]}
        harm = probe.divergence(half, moves) / unit
        for role, move in moves.items():
            found[role].harm = harm * move / (sum(moves.values()) + 1e-30)
    found[HEAD].harm = probe.head_divergence() / unit
    if runner.is_tied:
        found[HEAD].harm += probe.embedding_divergence(unit) / unit
    progress("Weighing matrices", halves, halves)
    return found


def _spread(windows: Windows, count: int) -> Windows:
    return windows[:: max(len(windows) // count, 1)][:count]


def _round_samples(
    runner: _core.LayerRunner, windows: Windows, workers: _core.Workers, progress: Progress
) -> dict[str, Sensitivity]:
    found = {}

    def study(matrices: Sequence[_core.Matrix], inputs: Array) -> None:
        inputs *= token_weights(inputs)[:, None]
        energies = np.einsum("ij,ij->j", inputs, inputs) / len(inputs)
        # Rounding with feedback cancels the error that the inputs' mean would cause.
        variances = np.maximum(energies - inputs.mean(axis=0) ** 2, 0)
        step = -(-len(energies) // _SAMPLE_COLS)
        cols = np.sort(np.argsort(-energies, kind="stable")[step // 2 :: step])
        picked = inputs.take(cols, axis=1)
        hessian = picked.T @ picked
        samples = [trellis.sample_rows(matrix, _SAMPLE_ROWS) for matrix in matrices]
        check_finite(matrices[0], energies, *samples)
        damped = damp_for_rounding(hessian.copy(), len(inputs))
        coder = trellis.Coder(workers, np.concatenate(samples)[:, cols], damped)
        for matrix, sample in zip(matrices, samples, strict=True):
            weights = sample.take(cols, axis=1)
            errors = coder.round(weights, _BITS).dense - weights
            loss = np.sum(errors @ hessian * errors) / len(inputs) / (np.sum(weights**2) + 1e-30)
            norms = np.concatenate([row_norms(piece) for _, piece in dense.pieces(matrix)])
            columns = np.sqrt(variances * column_sizes(sample))
            found[matrix.role] = Sensitivity(norms * np.sqrt(max(loss, 0)), columns)

    def multiply(matrices: Sequence[_core.Matrix], inputs: Array) -> list[Array]:
        results = [workers.to_bytes(matrix.read()).apply(inputs) for matrix in matrices]
        if is_calibrated(matrices[0]):
            study(matrices, inputs)
        return results

    stream = runner.embed(windows, dense.multiply)
    for layer in range(len(runner)):
        progress("Trying codes", layer, len(runner))
        runner.advance(stream, multiply)
    study([runner.head], stream.states())
    progress("Trying codes", len(runner), len(runner))
    return found


class _Probe:
    """A short text that runs from any half of a layer, with noise in some matrices."""

    def __init__(
        self, runner: _core.LayerRunner, windows: Windows, found: dict[str, Sensitivity]
    ) -> None:
        self._runner, self._found, self._random = runner, found, np.random.default_rng(0)
        self._stream = runner.embed(windows, dense.multiply)
        self._states = [self._stream.states()]
        # A window's first token is outsized, and the last layers must cancel that exactly to
        # predict the second. In so short a text, that one prediction would outweigh all the others.
        self._counted = np.concatenate([np.arange(len(window)) > 0 for window in windows])
        self.roles: list[list[str]] = []

        def multiply(matrices: Sequence[_core.Matrix], inputs: Array) -> Iterator[Array]:
            self.roles[-1] += [matrix.role for matrix in matrices if is_calibrated(matrix)]
            return dense.multiply(matrices, inputs)

        for _ in range(2 * len(runner)):
            self.roles.append([])
            runner.advance_half(self._stream, multiply)
            self._states.append(self._stream.states())
        self._logprobs = log_softmax(dense.logits(runner, self._states[-1][self._counted]))

    def move(self, half: int, role: str) -> float:
        """The squared relative change in the residual stream."""
        self._disturb(half, self._states[half], [role])
        clean = self._states[half + 1]
        changes = row_norms(self._stream.states() - clean) / np.maximum(row_norms(clean), 1e-20)
        return float(np.mean(changes[self._counted] ** 2))

    def divergence(self, half: int, roles: Collection[str]) -> float:
        self._disturb(half, self._states[half], roles)
        return self._finish(half + 1)

    def embedding_divergence(self, squared_error: float) -> float:
        states = self._states[0]
        sizes = row_norms(states) * np.float32(np.sqrt(squared_error / states.shape[1]))
        self._disturb(0, states + self._noise(sizes, np.ones_like(states[0])), [])
        return self._finish(1)

    def head_divergence(self) -> float:
        """To second order, which needs no run."""
        chances, noise = np.exp(self._logprobs), self._found[HEAD].noise * self._runner.logit_scale
        return float(np.mean(chances * (1 - chances) @ noise**2)) / 2

    def _disturb(self, half: int, states: Array, roles: Collection[str]) -> None:
        def multiply(matrices: Sequence[_core.Matrix], inputs: Array) -> Iterator[Array]:
            sizes = row_norms(inputs) * token_weights(inputs)
            sizes /= np.sqrt(np.mean(sizes**2)) + 1e-20
            for matrix, results in zip(matrices, dense.multiply(matrices, inputs), strict=True):
                if matrix.role in roles:
                    results += self._noise(sizes, self._found[matrix.role].noise)
                yield results

        self._stream.restart(half // 2, states, half % 2 == 1)
        self._runner.advance_half(self._stream, multiply)

    def _noise(self, by_token: Array, by_output: Array) -> Array:
        noise = self._random.standard_normal((len(by_token), len(by_output)), np.float32)
        return noise * by_token[:, None] * by_output

    def _finish(self, half: int) -> float:
        """Runs on to the logits, and gives their mean KL divergence."""
        for _ in range(half, len(self.roles)):
            self._runner.advance_half(self._stream, dense.multiply)
        changes = log_softmax(dense.logits(self._runner, self._stream.states()[self._counted]))
        changes -= self._logprobs
        # Squares, since the divergence itself is a small difference that rounding would swamp.
        return float(np.vdot(np.exp(self._logprobs), changes**2)) / len(changes) / 2

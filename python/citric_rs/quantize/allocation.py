"""Decides where a budget of bits buys further trits.

Each matrix in turn gets noise like that of rounding, and the change at its layer's end shows how
much it matters. That is shared among its chunks of columns by their importance. Trits then go
where they remove most error for their bytes.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from citric_rs import _core
from citric_rs.quantize import ternary
from citric_rs.quantize.passes import is_calibrated, token_weights
from citric_rs.quantize.rounding import pad
from citric_rs.quantize.ternary import CHUNK, Widths
from citric_rs.support import dense
from citric_rs.support.dense import Array, row_norms
from citric_rs.support.progress import Progress

_PROBE_TOKENS = 768
_NOISE = 0.2


def plan(
    runner: _core.LayerRunner,
    matrices: Sequence[_core.Matrix],
    windows: Sequence[Sequence[int]],
    bits: float | None,
    progress: Progress,
) -> dict[str, Widths]:
    """The widths of each calibrated matrix, within `bits` a weight if one trit is."""
    shapes = {matrix.role: matrix.shape for matrix in matrices if is_calibrated(matrix)}
    widths: dict[str, Widths] = dict.fromkeys(shapes, ())
    budget = (bits or 0) / 8 * sum(rows * cols for rows, cols in shapes.values())
    budget -= sum(ternary.stored_bytes(shape, ()) for shape in shapes.values())
    if budget <= 0:
        return widths

    probe = [window[: _PROBE_TOKENS // 4] for window in windows[:: max(len(windows) // 4, 1)][:4]]
    offers = [
        (harm * (before - after) / shapes[role][0], role, plane)
        for role, harms in _harms(runner, probe, progress)
        for plane, (before, after) in enumerate(pairwise(ternary.DISTORTIONS))
        for harm in harms.tolist()
    ]
    for _, role, plane in sorted(offers, reverse=True):
        wider = [*widths[role], 0, 0][:2]
        wider[plane] += CHUNK
        candidate = tuple(filter(None, wider))
        cost = ternary.stored_bytes(shapes[role], candidate) - ternary.stored_bytes(
            shapes[role], widths[role]
        )
        if cost <= budget and wider[1] <= wider[0]:
            widths[role] = candidate
            budget -= cost
    return widths


def _harms(
    runner: _core.LayerRunner, windows: Sequence[Sequence[int]], progress: Progress
) -> Iterator[tuple[str, Array]]:
    """For each matrix, the harm of a unit of relative error in each chunk of mixed columns."""
    stream = runner.embed(windows, dense.multiply)
    for layer in range(len(runner)):
        progress("Weighing matrices", layer, len(runner))
        start, probe = stream.states(), _Probe()
        runner.advance(stream, probe.record)
        clean = stream.states()
        for role, shares in probe.shares.items():
            stream.restart(layer, start)
            probe.disturbed = role
            runner.advance(stream, probe.replay)
            errors = row_norms(stream.states() - clean) / np.maximum(row_norms(clean), 1e-20)
            yield role, shares * np.mean(errors**2)
        # The last run has left its noise in the keys and values, which a later layer may read.
        if not runner.can_start_at(layer + 1):
            stream.restart(layer, start)
            runner.advance(stream, dense.multiply)
        stream.restart(layer + 1, clean)
    progress("Weighing matrices", len(runner), len(runner))


class _Probe:
    """Runs one layer cleanly, and then again with noise in one matrix."""

    def __init__(self) -> None:
        self.shares: dict[str, Array] = {}
        self.disturbed: str | None = None
        self._weights: dict[str, Array] = {}
        self._results: dict[str, Array] = {}

    def record(self, matrices: Sequence[_core.Matrix], inputs: Array) -> Iterator[Array]:
        tamed = inputs * token_weights(inputs)[:, None]
        for matrix in matrices:
            weights = self._weights[matrix.role] = matrix.read()
            self._results[matrix.role] = inputs @ weights.T
            if is_calibrated(matrix):
                # Rounding with feedback cancels the error that the inputs' mean would cause.
                sizes = ternary.column_sizes(weights)
                roots = np.sort(np.sqrt(tamed.var(axis=0) * sizes))[::-1]
                total = np.mean(tamed**2, axis=0) @ sizes + 1e-30
                self.shares[matrix.role] = (
                    pad(roots, CHUNK).reshape(-1, CHUNK).sum(axis=1) ** 2 / CHUNK / total
                )
            yield self._results[matrix.role]

    def replay(self, matrices: Sequence[_core.Matrix], inputs: Array) -> list[Array]:
        results = []
        for matrix in matrices:
            weights = self._weights[matrix.role]
            if matrix.role == self.disturbed:
                signs = np.random.default_rng(0).integers(0, 2, weights.shape, np.uint8)
                factors = np.array([1 - _NOISE, 1 + _NOISE], np.float32)[signs]
                results.append(inputs @ (weights * factors).T)
            else:  # Until the noise comes in, the results are the clean ones.
                results.append(self._results[matrix.role] if self.disturbed else inputs @ weights.T)
        if any(matrix.role == self.disturbed for matrix in matrices):
            self.disturbed = None
        return results

"""Refits a matrix by least squares, from the moments of what goes in and what should come out."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg

from citric_rs import _core
from citric_rs.quantize.passes import check_finite
from citric_rs.quantize.products import Prepare
from citric_rs.support.dense import Array, row_norms

# How much of the difference from the float model a matrix tries to make up.
_CORRECTION = 0.9

# A fit learns its tokens by heart in proportion to columns over tokens, so damping is that ratio
# times one of these. The gap in the residual stream is mostly noise to a matrix, and needs most.
# They gave the least error on held-out text in SmolLM2-135M.
_FIT_DAMPING, _GAP_DAMPING = 2.0, 8.0
_LEAST_ROUNDING_DAMPING, _MOST_ROUNDING_DAMPING = 0.1, 0.5

# A sequence's first token can be a thousand times the others, and would drown them.
_LARGEST_TOKEN = 4.0

_BAND_ROWS = 256


def token_weights(values: Array) -> Array:
    """Factors that bring the few outsized rows down to a few times the usual size."""
    norms = np.maximum(row_norms(values), 1e-20)
    weights: Array = np.minimum(_LARGEST_TOKEN * np.median(norms) / norms, 1)
    return weights


def damp_for_rounding(hessian: Array, tokens: int) -> Array:
    """In place."""
    share = _FIT_DAMPING * len(hessian) / tokens
    return _damp(hessian, min(max(share, _LEAST_ROUNDING_DAMPING), _MOST_ROUNDING_DAMPING))


class Fit:
    """For matrices that share their inputs."""

    def __init__(
        self, matrices: Sequence[_core.Matrix], workers: _core.Workers, prepare: Prepare
    ) -> None:
        self.matrices, self._workers, self._prepare = matrices, workers, prepare
        rows, cols = matrices[0].shape
        self._is_output = matrices[0].writes_residual
        self._hessian = np.zeros((cols, cols), np.float32)
        self._cross = np.zeros((rows if self._is_output else cols, cols), np.float32)
        self._tokens = 0

    def add(self, inputs: Array, goals: Array) -> None:
        """`goals` are the outputs that are wanted of a matrix that writes to the residual stream,
        and for the others the float model's inputs. Both arrays are used up.
        """
        weights = np.minimum(token_weights(inputs), token_weights(goals))
        outsized = np.flatnonzero(weights < 1)
        for values in (inputs, goals):
            values[outsized] *= weights[outsized, None]
        columns = self._workers.transpose(inputs)
        operand = self._prepare(columns)
        operand.add_to(columns, self._hessian, lower=True)
        operand.add_to(self._workers.transpose(goals), self._cross)
        self._tokens += len(inputs)

    def solve(self) -> tuple[list[Array], Array]:
        """The new weights of each matrix, and the Hessian to round them by. Only once."""
        hessian, cross = _mirror(self._hessian), self._cross
        weights = np.concatenate([matrix.read() for matrix in self.matrices])
        check_finite(self.matrices[0], hessian, cross, weights)

        ridge = len(hessian) / self._tokens * (_GAP_DAMPING if self._is_output else _FIT_DAMPING)
        factor = linalg.cho_factor(
            _damp(hessian.copy(), ridge).T, overwrite_a=True, check_finite=False
        )
        shortfall = cross - (weights @ hessian if self._is_output else hessian)
        change = _CORRECTION * linalg.cho_solve(factor, shortfall.T, check_finite=False).T
        weights += change if self._is_output else weights @ change

        cuts = np.cumsum([matrix.shape[0] for matrix in self.matrices])[:-1]
        return np.split(weights, cuts), damp_for_rounding(hessian, self._tokens)


def _mirror(lower: Array) -> Array:
    """Fills in what lies above the diagonal."""
    for start in range(0, len(lower), _BAND_ROWS):
        band = slice(start, start + _BAND_ROWS)
        lower[:start, band] = lower[band, :start].T
        lower[band, band] = np.tril(lower[band, band]) + np.tril(lower[band, band], -1).T
    return lower


def _damp(hessian: Array, share: float) -> Array:
    """Raises each diagonal entry by a share of itself, and dead inputs off zero. In place."""
    diagonal = hessian.diagonal()
    floor = 0.01 * np.median(diagonal) + 1e-6 * diagonal.mean() + 1e-12
    np.fill_diagonal(hessian, diagonal * (1.01 + share) + floor)
    return hessian

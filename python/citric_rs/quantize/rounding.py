"""Rounds a matrix to a grid so that its *outputs* change least.

The loss is `trace(Eᵀ H E)`, where `E` is the weights' error and `H = Σ x xᵀ` over the inputs.
Weights are `[cols, rows]` here, since the work goes column by column.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from citric_rs import _core
from citric_rs.support.dense import Array, row_norms

# Columns between matrix products. Within them the work is matrix times vector.
_STRIDE = 64
_POLISH_PASSES = 2


@dataclass
class Rounded:
    """A matrix as a file holds it, by the ends of its tensors' names, and what that stands for."""

    tensors: dict[str, NDArray[Any]]
    dense: Array


@dataclass
class Grid:
    """A weight is `scale * level`. A level is its column's `unit` times an integer in bounds."""

    scales: Array
    """`[groups, rows]`"""
    span: int
    """Columns in a group."""
    units: Array
    lowest: Array
    highest: Array
    scale_type: type = np.float32

    def __post_init__(self) -> None:
        self.scales = self.scales.astype(self.scale_type).astype(np.float32)
        self._inverses = reciprocal(self.scales)

    def nearest(self, col: int, values: Array) -> Array:
        levels: Array = values * self._inverses[col // self.span]
        levels /= self.units[col]
        np.rint(levels, out=levels)
        np.minimum(np.maximum(levels, self.lowest[col], out=levels), self.highest[col], out=levels)
        levels *= self.units[col]
        return levels

    def weights(self, levels: Array) -> Array:
        return levels * np.repeat(self.scales, self.span, axis=0)[: len(levels)]

    def rescale(self, group: int, scales: Array) -> None:
        self.scales[group] = scales.astype(self.scale_type)
        self._inverses[group] = reciprocal(self.scales[group])


class Feedback:
    """Rounds columns in turn, each making up for the errors of those before it, as GPTQ does."""

    def __init__(self, hessian: Array, order: NDArray[np.intp]) -> None:
        # With H = U Uᵀ and U upper triangular, the loss is a sum of one square for each column,
        # which holds only that column's error and earlier ones.
        backwards = np.empty_like(hessian, order="C")
        for row, col in zip(backwards, order[::-1], strict=True):
            hessian[col].take(order[::-1], out=row, mode="clip")
        upper = linalg.cholesky(backwards.T, lower=True, overwrite_a=True, check_finite=False)[
            ::-1, ::-1
        ]
        self._order = order
        self.shares: Array = np.ascontiguousarray((upper / upper.diagonal()).T)
        """How much of each earlier column's error a column takes on. Both are in `order`."""
        self.spread = float(np.vdot(self.shares, self.shares)) / len(order) - 1
        """The variance that this adds to a column, in errors' variances."""
        self.costs = np.empty(len(order), np.float32)
        """What a squared error costs in each column, once later ones have made up for it."""
        self.costs[order] = upper.diagonal() ** 2

    def round(self, weights: Array, grid: Grid) -> Array:
        """The levels."""
        levels, errors = np.empty_like(weights), np.empty_like(weights)
        for start in range(0, len(weights), _STRIDE):
            cols = self._order[start : start + _STRIDE]
            shares = self.shares[start : start + _STRIDE]
            wanted = weights[cols] + shares[:, :start] @ errors[:start]
            for place, col in enumerate(cols.tolist()):
                done = slice(start, start + place)
                levels[col] = grid.nearest(col, wanted[place] + shares[place, done] @ errors[done])
                errors[start + place] = weights[col] - levels[col] * grid.scales[col // grid.span]
        return levels


def polish(weights: Array, hessian: Array, grid: Grid, levels: Array) -> None:
    """Lowers the loss by coordinate descent: on the grid's scales, and then on `levels`."""
    errors = weights - grid.weights(levels)
    for group, first in enumerate(range(0, len(weights), grid.span)):
        cols = slice(first, first + grid.span)
        own = hessian[cols, cols] @ levels[cols]
        slope = np.einsum("ij,ij->j", own, errors[cols])
        for others in (slice(cols.start), slice(cols.stop, None)):
            slope += np.einsum("ij,ij->j", hessian[cols, others] @ errors[others], levels[cols])
        curvature = np.einsum("ij,ij->j", own, levels[cols])
        grid.rescale(group, grid.scales[group] + slope * reciprocal(curvature))
        errors[cols] = weights[cols] - levels[cols] * grid.scales[group]

    for start in [*range(0, len(weights), _STRIDE)] * _POLISH_PASSES:
        cols = slice(start, start + _STRIDE)
        diagonal = hessian[cols, cols].diagonal()[:, None]
        slopes, shares = hessian[cols] @ errors / diagonal, hessian[cols, cols] / diagonal
        changes = np.empty_like(slopes)
        for place, col in enumerate(range(start, start + len(slopes))):
            scales = grid.scales[col // grid.span]
            before = levels[col] * scales
            wanted = before + slopes[place] + shares[place, :place] @ changes[:place]
            levels[col] = grid.nearest(col, wanted)
            changes[place] = before - levels[col] * scales
        errors[cols] += changes


def column_sizes(weights: Array) -> Array:
    """Each column's sum of squares, once every row has the same size. Never zero."""
    sizes: Array = row_norms((weights * reciprocal(row_norms(weights))[:, None]).T) ** 2
    sizes += 1e-4 * sizes.mean() + 1e-20
    return sizes


def reciprocal(values: Array) -> Array:
    """Zero for zero, and for what is too small to invert."""
    return np.divide(1, values, out=np.zeros_like(values), where=np.abs(values) > 1e-30)


def trit5(digits: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Packs `[rows, cols]` of signs plus one."""
    return _core.pack_trits(np.ascontiguousarray(digits))


def pad(values: NDArray[Any], multiple: int, value: int = 0) -> NDArray[Any]:
    """Lengthens the last axis to a multiple."""
    widths = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % multiple)]
    return np.pad(values, widths, constant_values=value)

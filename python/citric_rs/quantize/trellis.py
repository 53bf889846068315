"""`mixed`: trellis codes of two to five bits and one scale a row, on rotated inputs.

Columns are scaled so that weights and inputs share their unevenness, and mixed by a Hadamard
transform. That leaves weights that are close to Gaussian, which the codes' levels are made for, and
inputs without outliers, which one scale a token can round.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from citric_rs import _core
from citric_rs.quantize.rounding import Feedback, Rounded, column_sizes, pad, reciprocal
from citric_rs.support import dense
from citric_rs.support.dense import Array, row_norms

BLOCK = 32
_PATH = np.arange(BLOCK).reshape(8, 4).T.ravel()

# For a unit Gaussian, by the codes' bits: the best scale of their levels, and the error left.
_STEPS = {2: 0.0591, 3: 0.0783, 4: 0.0914, 5: 0.0562}
DISTORTIONS = {2: 0.0906, 3: 0.0251, 4: 0.0068, 5: 0.0018}

# Columns between wide matrix products.
_STRIDE = 256
_LARGEST_FACTOR = 64
_SAMPLE_ROWS = 4096


def stored_bytes(shape: tuple[int, int], bits: int) -> int:
    rows, cols = shape
    return rows * (_core.row_bytes(f"trellis{bits}", cols) + 4) + 2 * cols


def quantise(
    workers: _core.Workers,
    plan: Mapping[str, int],
    roles: Sequence[str],
    matrices: Sequence[Array],
    hessian: Array,
) -> list[Rounded]:
    coder = Coder(workers, np.concatenate(matrices), hessian)
    return [coder.round(matrix, plan[role]) for role, matrix in zip(roles, matrices, strict=True)]


def quantise_head(
    workers: _core.Workers, head: _core.Matrix, bits: int, hessian: Array
) -> dict[str, NDArray[np.generic]]:
    """Its tensors. It is too large to hold in floats."""
    coder = Coder(workers, sample_rows(head, _SAMPLE_ROWS), hessian)
    pieces = [coder.round(weights, bits).tensors for _, weights in dense.pieces(head)]
    by_row = (f"trellis{bits}", "scales")
    return pieces[0] | {end: np.concatenate([its[end] for its in pieces]) for end in by_row}


def sample_rows(matrix: _core.Matrix, most: int) -> Array:
    step = -(-matrix.shape[0] // most)
    return np.concatenate([weights[::step].copy() for _, weights in dense.pieces(matrix)])


class Coder:
    """Rounds matrices that share their inputs, which the engine then rotates only once."""

    def __init__(self, workers: _core.Workers, weights: Array, hessian: Array) -> None:
        cols = len(hessian)
        self._workers, self._span = workers, cols & -cols
        self._scale = _input_scale(weights, hessian.diagonal(), self._span)
        rotated = hessian * self._scale
        rotated *= self._scale[:, None]
        rotated = _rotate(_rotate(rotated, self._span, inner=cols), self._span)
        # Rounding in the rotation can swamp inputs that are far smaller than others of their span.
        np.fill_diagonal(rotated, 1.0001 * rotated.diagonal())
        if cols % BLOCK:  # Padding has no input. A little keeps the matrix definite.
            padding = np.eye(-cols % BLOCK, dtype=np.float32) * 1e-3 * rotated.diagonal().min()
            rotated = linalg.block_diag(rotated, padding)
        self._blocks = np.argsort(-rotated.diagonal().reshape(-1, BLOCK).sum(axis=1), kind="stable")
        self._order = (self._blocks[:, None] * BLOCK + _PATH).ravel()
        self._feedback = Feedback(rotated, self._order)

    def round(self, matrix: Array, bits: int) -> Rounded:
        rows, cols = matrix.shape
        rotated = _rotate(matrix / (self._scale * self._span), self._span)
        # Feedback widens the values that are rounded.
        stretch = np.sqrt(1 + DISTORTIONS[bits] * self._feedback.spread)
        scales = row_norms(rotated) * np.float32(_STEPS[bits] * stretch / np.sqrt(cols))
        rotated = pad(rotated * reciprocal(scales)[:, None], BLOCK)

        errors = rotated.take(self._order, axis=1)
        codes = np.empty((rows, len(self._blocks), 4 * bits), np.uint8)
        for block, found in zip(self._blocks, self._search(errors, bits), strict=True):
            codes[:, block] = found
        rotated -= errors.take(np.argsort(self._order), axis=1)
        values = _rotate(rotated[:, :cols] * scales[:, None], self._span)
        values *= self._scale
        tensors = {"scales": scales, "input.scale": self._scale.astype(np.float16)}
        return Rounded({f"trellis{bits}": codes.reshape(rows, -1), **tensors}, values)

    def _search(self, errors: Array, bits: int) -> Iterator[NDArray[np.uint8]]:
        """Each block's codes. `errors` start as the weights, and lose what the codes stand for."""
        shares, costs = self._feedback.shares, self._feedback.costs[self._order]
        for first in range(0, len(shares), _STRIDE):
            owed = errors[:, :first] @ shares[first : first + _STRIDE, :first].T
            for start in range(0, owed.shape[1], BLOCK):
                own = slice(first + start, first + start + BLOCK)
                wanted = errors[:, first : own.stop] @ shares[own, first : own.stop].T
                wanted += owed[:, start : start + BLOCK]
                codes, values = self._workers.search_trellis(
                    bits, wanted, shares[own, own].copy(), (costs[own] / costs[own].max()).tolist()
                )
                errors[:, own] -= values
                yield codes


def _input_scale(weights: Array, energies: Array, span: int) -> Array:
    """With values that f16 holds. The powers gave the least error in SmolLM2-135M."""
    sizes = column_sizes(weights)
    scale = sizes**0.25 / energies**0.15
    # A row has one scale, so the weights of all its spans must come out equally large.
    scale *= np.repeat(np.sqrt((sizes / scale**2).reshape(-1, span).mean(axis=1)), span)
    signs = np.random.default_rng(0).choice([-1, 1], len(scale))
    stored = ((scale / np.median(scale)).clip(1e-3, 1e3) * signs).astype(np.float16)
    return np.asarray(stored, np.float32)


def _rotate(values: Array, span: int, inner: int = 1) -> Array:
    """Multiplies each `span` of values that lie `inner` apart by Sylvester's Hadamard matrix."""
    shape = values.shape
    while span > 1:
        size = min(span, _LARGEST_FACTOR)
        factor = linalg.hadamard(size).astype(np.float32)
        if inner == 1:
            values = values.reshape(-1, size) @ factor
        else:
            values = factor @ values.reshape(-1, size, inner)
        span, inner = span // size, inner * size
    return values.reshape(shape)

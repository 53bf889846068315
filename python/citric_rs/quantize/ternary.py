"""`ternary`: one to three trits a weight and one scale a row, after the inputs have been mixed.

Columns are scaled so that weights and inputs share their unevenness, sorted by importance, and
mixed in chunks of 64. That leaves weights that are close to Gaussian, and that one scale fits. The
leading chunks may get a second and a third trit, each worth a third of the one before.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from citric_rs import _core
from citric_rs.quantize.rounding import (
    Feedback,
    Grid,
    Rounded,
    column_sizes,
    pad,
    polish,
    reciprocal,
    trit5,
)
from citric_rs.support.dense import Array, row_norms

CHUNK = 64
"""Columns that one Hadamard transform mixes."""
MOST_COLUMNS = 1 << 16
_HADAMARD = linalg.hadamard(CHUNK).astype(np.float32)

Widths = tuple[int, ...]
"""How many of the mixed columns have a second trit, and how many a third."""

# For a unit Gaussian and one, two or three trits: the first trit's best step, and the error left.
_STEPS = np.array([1.224, 1.60, 1.94], np.float32)
DISTORTIONS = (0.190, 0.031, 0.0047)

# Feedback widens the values that are rounded, so a wider step can be better.
_STRETCHES = np.array([0.9, 1.0, 1.1, 1.2, 1.35], np.float32)
_TRIAL_ROWS = 48


def quantise(
    plan: Mapping[str, Widths], roles: Sequence[str], matrices: Sequence[Array], hessian: Array
) -> list[Rounded]:
    widths = [plan[role] for role in roles]
    if len(set(widths)) == 1:  # Then the engine mixes their input only once.
        return _quantise_together(matrices, hessian, widths[0])
    pairs = zip(matrices, widths, strict=True)
    return [_quantise_together([matrix], hessian, its)[0] for matrix, its in pairs]


def stored_bytes(shape: tuple[int, int], widths: Widths) -> int:
    rows, cols = shape
    trits = cols + -cols % CHUNK + sum(widths)
    return rows * (_core.row_bytes("trit5", trits) + 4) + 4 * (cols + len(widths))


def _quantise_together(matrices: Sequence[Array], hessian: Array, widths: Widths) -> list[Rounded]:
    stacked = np.concatenate(matrices)
    rows, cols = stacked.shape
    trits = np.ones(cols + -cols % CHUNK, int)
    for width in widths:
        trits[:width] += 1
    order, scale = _input_map(stacked, hessian.diagonal(), trits)

    weights = _mix(pad(stacked[:, order] / (scale * CHUNK), CHUNK)).T.copy()
    scaled = pad(pad(hessian[np.ix_(order, order)] * scale * scale[:, None], CHUNK).T, CHUNK)
    # Padding has no input. A little keeps the matrix definite.
    padding = np.arange(cols, len(trits))
    scaled[padding, padding] = 0.01 * scaled[cols - 1, cols - 1]
    mixed = _mix(_mix(scaled).T)
    del scaled

    units = (3.0 ** (1 - trits)).astype(np.float32)
    highest = ((3**trits - 1) // 2).astype(np.float32)
    feedback = Feedback(mixed, np.argsort(-mixed.diagonal() * units**2, kind="stable"))
    steps = _STEPS[trits - 1]
    sizes = row_norms((weights * steps[:, None]).T) / np.float32(np.sqrt(len(trits)))

    def grid_of(scales: Array) -> Grid:
        return Grid(scales[None], len(trits), units, -highest, highest)

    trial = slice(None, None, -(-rows // _TRIAL_ROWS))
    trials = np.tile(weights[:, trial] * reciprocal(sizes[trial]), len(_STRETCHES))
    grid = grid_of(np.repeat(_STRETCHES, len(sizes[trial])))
    errors = trials - grid.weights(feedback.round(trials, grid))
    losses = np.einsum("ij,ij->j", mixed @ errors, errors).reshape(len(_STRETCHES), -1)

    grid = grid_of(sizes * _STRETCHES[losses.sum(axis=1).argmin()])
    levels = feedback.round(weights, grid)
    polish(weights, mixed, grid, levels)

    dense = (_mix(grid.weights(levels).T)[:, :cols] * scale).take(np.argsort(order), axis=1)
    ninths = np.rint(9 * levels.T + 13).astype(np.uint8)
    planes = zip((9, 3, 1), (len(trits), *widths), strict=False)
    packed = trit5(
        np.concatenate([ninths[:, :width] // worth % 3 for worth, width in planes], axis=1)
    )
    shared: dict[str, NDArray[Any]] = {
        "widths": np.array(widths, np.int32),
        "input.order": order.astype(np.uint16),
        "input.scale": scale.astype(np.float16),
    }
    ends = np.cumsum([len(matrix) for matrix in matrices])
    return [
        Rounded({"trit5": packed[own], "scales": grid.scales[0, own], **shared}, dense[own])
        for own in map(slice, [0, *ends[:-1]], ends)
    ]


def _input_map(
    weights: Array, energies: Array, trits: NDArray[np.int_]
) -> tuple[NDArray[np.intp], Array]:
    """The order of the inputs and their scales, with values that f16 holds."""
    sizes = column_sizes(weights)
    balance = (energies / sizes) ** 0.25
    order = np.argsort(-energies * sizes, kind="stable")
    # Each chunk's gain brings its weights to the size that suits its trits.
    squares = pad((sizes * balance**2)[order], CHUNK).reshape(-1, CHUNK).mean(axis=1)
    gains = np.repeat(np.sqrt(squares), CHUNK) * _STEPS[trits - 1]
    scale = gains[: len(order)] / balance[order]
    scale = (scale / np.median(scale)).clip(1e-3, 1e3) * np.random.default_rng(0).choice(
        [-1, 1], len(order)
    )
    return order, scale.astype(np.float16).astype(np.float32)


def _mix(values: Array) -> Array:
    """Along the last axis."""
    return (values.reshape(-1, CHUNK) @ _HADAMARD).reshape(values.shape)

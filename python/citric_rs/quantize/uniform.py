"""`q4` and `q8`: calibrated rounding into blocks of 32 weights with one scale, as Q4_0 and Q8_0."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from citric_rs import _core
from citric_rs.quantize.rounding import Feedback, Grid, Rounded, pad, polish, reciprocal
from citric_rs.support.dense import Array

BLOCK = 32

# Where a block's extreme value may be put, in steps from zero. Plain Q4_0 puts it at 8.
_REACHES = (6.8, 7.1, 7.4, 7.7, 8.0, 8.3, 8.6, 9.0)


def quantise(
    bits: int, roles: Sequence[str], matrices: Sequence[Array], hessian: Array
) -> list[Rounded]:
    feedback = Feedback(hessian, np.argsort(-hessian.diagonal(), kind="stable"))
    stacked, ones = np.concatenate(matrices), np.ones(len(hessian), np.float32)
    if bits == 4:
        pieces = (stacked[start : start + 64] for start in range(0, len(stacked), 64))
        scales = np.concatenate([_search_scales(piece, feedback.costs) for piece in pieces])
        grid = Grid(scales.T.copy(), BLOCK, ones, -8 * ones, 7 * ones, np.float16)
    else:
        grid = Grid(_scales_8(stacked).T.copy(), BLOCK, ones, -127 * ones, 127 * ones, np.float16)
    weights = stacked.T.copy()
    levels = feedback.round(weights, grid)
    if bits == 4:
        polish(weights, hessian, grid, levels)

    cuts = np.cumsum([len(matrix) for matrix in matrices])[:-1]
    form = f"q{bits}_0"
    packed = np.split(_pack(form, grid.scales.T, levels.T), cuts)
    dense = np.split(grid.weights(levels).T.copy(), cuts)
    return [Rounded({form: its}, values) for its, values in zip(packed, dense, strict=True)]


def _scales_8(weights: Array) -> Array:
    scales: Array = np.abs(_blocks(weights)).max(axis=-1) / 127
    return scales


def _search_scales(weights: Array, costs: Array) -> Array:
    """For each block, the least-squares scale of the best of a few roundings.

    Errors are weighed by `costs` alone. The search at first load tries other reaches, and also
    favours large weights, so it finds other scales.
    """
    blocks, costs = _blocks(weights), pad(costs / costs.max(), BLOCK).reshape(-1, BLOCK)
    # The extreme value takes the negative side, which has one more level.
    high, low = blocks.max(axis=-1), blocks.min(axis=-1)
    unit = np.where(high > -low, -high, -low)
    blocks = blocks * reciprocal(unit)[..., None]
    weighted = blocks * costs
    best_gain, best_step = np.zeros_like(unit), np.zeros_like(unit)
    for reach in _REACHES:
        levels = np.rint(blocks * reach).clip(-8, 7)
        agreement = np.einsum("rgi,rgi->rg", weighted, levels)
        step = agreement * reciprocal(np.einsum("rgi,rgi->rg", levels * costs, levels))
        best_step = np.where(step * agreement > best_gain, step, best_step)
        best_gain = np.maximum(best_gain, step * agreement)
    scales: Array = unit * best_step
    return scales


def _blocks(weights: Array) -> Array:
    return pad(weights, BLOCK).reshape(len(weights), -1, BLOCK)


def _pack(form: str, scales: Array, levels: Array) -> NDArray[np.uint8]:
    padded = np.ascontiguousarray(pad(levels, BLOCK), np.int8)
    return _core.pack_blocks(form, np.ascontiguousarray(scales), padded)

"""`qtea`: the algorithm of QTEA (arXiv 2609.00224), with a short last group where need be.

A weight is `alpha[row, group] * v[col] * trit + beta[row, group]`. Salient columns add an FP8
residual to one row in every four. Arrays are `[cols, rows]` until they are packed.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from citric_rs.quantize.rounding import Rounded, pad, trit5
from citric_rs.support.dense import Array

GROUP = 128
_THRESHOLD = 0.96
_SALIENT_SHARE = 0.05
_DAMPING, _EXTRA_DAMPING, _ATTEMPTS = 0.007, 0.01, 5

# The magnitudes of E4M3, by their byte.
_E4M3 = np.array(
    [m / 512 if e == 0 else (8 + m) * 2.0 ** (e - 10) for e in range(16) for m in range(8)][:-1],
    np.float32,
)


def quantise(matrix: Array, hessian: Array) -> Rounded:
    weights, hessian = matrix.T.copy(), hessian.copy()
    cols, rows = weights.shape
    dead = np.flatnonzero(hessian.diagonal() == 0)
    hessian[dead, dead], weights[dead] = 1, 0

    fits = [_fit(weights[start : start + GROUP]) for start in range(0, cols, GROUP)]
    alpha, beta = map(np.stack, zip(*fits, strict=True))
    count = min(GROUP * max(1, round(_SALIENT_SHARE * len(fits))), cols)
    order = _order(weights, hessian, count)
    upper = _inverse_factor(hessian[np.ix_(order, order)])

    trits, dense = np.empty((cols, rows), np.int8), np.empty_like(weights)
    column_scales = np.empty(cols, np.float32)
    residuals = {}
    weights = weights[order]
    for start in range(0, cols, GROUP):
        chunk = slice(start, start + GROUP)
        diagonal = upper.diagonal()[chunk]
        # Within a chunk, later columns take on less and less of an error.
        decay = np.exp(
            -(diagonal / diagonal.mean()).clip(0.3, 3) * np.arange(len(diagonal)) / GROUP
        )
        shares = (upper[chunk, chunk] * decay[:, None]).T.astype(np.float32, order="C")
        errors = np.empty_like(weights[chunk])
        for place, col in enumerate(order[chunk].tolist()):
            values = weights[start + place] - shares[place, :place] @ errors[:place]
            step, offset = alpha[col // GROUP], beta[col // GROUP]
            trits[col], column_scales[col] = _round_column(values - offset, step)
            dense[col] = step * column_scales[col] * trits[col] + offset
            if start + place < count:
                *residuals[col], decoded = _residual(values - dense[col])
                dense[col] += decoded
            errors[place] = (values - dense[col]) / diagonal[place]
        weights[start + GROUP :] -= upper[chunk, start + GROUP :].T @ errors

    salient = sorted(residuals)
    codes, places, divisors = map(np.array, zip(*(residuals[col] for col in salient), strict=True))
    digits = pad((trits.T + 1).astype(np.uint8), GROUP, value=1).reshape(-1, GROUP)
    tensors = {
        "ternary": trit5(digits).reshape(rows, -1),
        "group_alpha": alpha.T,
        "group_beta": beta.T,
        "col_v": column_scales,
        "salient_cols": np.array(salient, np.int32),
        "residual_value": codes,
        "residual_index": pad(places, 4).reshape(count, -1, 4) @ np.array([1, 4, 16, 64], np.uint8),
        "residual_scale": divisors,
    }
    return Rounded({f"qtea.{name}": tensor for name, tensor in tensors.items()}, dense.T)


def _fit(group: Array) -> tuple[Array, Array]:
    """Each row's scale and offset."""
    mean = group.mean(axis=0)
    centred = group - mean
    trits = np.sign(centred) * (np.abs(centred) > _THRESHOLD * np.abs(centred).mean(axis=0))
    size, total, survivors = len(group), trits.sum(axis=0), np.abs(trits).sum(axis=0)
    agreement, rest = (centred * trits).sum(axis=0), centred.sum(axis=0)
    determinant = size * survivors - total**2
    regular = determinant > 0
    alpha = np.where(
        regular,
        (size * agreement - total * rest) / np.maximum(determinant, 1),
        agreement / np.maximum(survivors, 1),
    )
    shift = np.where(regular, (rest - alpha * total) / size, 0)
    return np.maximum(np.abs(alpha), 1e-8), mean + shift


def _order(weights: Array, hessian: Array, salient: int) -> NDArray[np.intp]:
    scores = np.abs(weights).max(axis=1) * hessian.diagonal()
    order = np.argsort(-scores, kind="stable")
    if len(rest := order[salient:]):
        _, _, pivots = linalg.ldl(_damped(hessian[np.ix_(rest, rest)], _DAMPING), lower=True)
        order[salient:] = rest[pivots]
    return order


def _inverse_factor(hessian: Array) -> Array:
    """The upper triangular `U` with `H⁻¹ = Uᵀ U`."""
    hessian = _damped(hessian, _DAMPING)
    for _ in range(_ATTEMPTS):
        try:
            # This factors H as R Rᵀ with R upper triangular, and U is the inverse of R.
            root = linalg.cholesky(hessian[::-1, ::-1], lower=True)[::-1, ::-1]
            return np.asarray(
                linalg.solve_triangular(root, np.eye(len(root), dtype=np.float32)), np.float32
            )
        except linalg.LinAlgError:
            hessian = _damped(hessian, _EXTRA_DAMPING)
    return np.diag(hessian.diagonal() ** -0.5)


def _damped(hessian: Array, share: float) -> Array:
    """In place."""
    np.fill_diagonal(hessian, hessian.diagonal() + share * hessian.diagonal().mean())
    return hessian


def _round_column(centred: Array, alpha: Array) -> tuple[Array, float]:
    sizes = np.abs(centred)
    survives, scale = sizes > alpha / 2, 1.0
    for _ in range(2):
        scale = max(0.01, float(sizes[survives].mean() / alpha.mean())) if survives.any() else 1.0
        survives = sizes >= alpha * scale / 2
    return np.sign(centred) * survives, scale


def _residual(errors: Array) -> tuple[NDArray[np.uint8], NDArray[np.uint8], np.float32, Array]:
    """The largest error of every four rows: its byte, its place, the divisor and the values."""
    quads = pad(errors, 4).reshape(-1, 4)
    places = np.arange(len(quads)), np.abs(quads).argmax(axis=1)
    largest = quads[places]
    divisor = np.float32(_E4M3[-1] / max(np.abs(largest).max(), 1e-10))
    middles, sizes = (_E4M3[1:] + _E4M3[:-1]) / 2, np.abs(largest * divisor)
    down, up = np.searchsorted(middles, sizes, "left"), np.searchsorted(middles, sizes, "right")
    codes = np.where(down % 2, up, down)  # A tie goes to the even one.
    decoded = np.zeros_like(quads)
    decoded[places] = np.copysign(_E4M3[codes], largest) / divisor
    signed = (codes | (largest < 0) << 7).astype(np.uint8)
    return signed, places[1].astype(np.uint8), divisor, decoded.ravel()[: len(errors)]

"""Dense float maths on a model of any size: what conversion and evaluation share."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from citric_rs import _core
from citric_rs.errors import ModelError

Array = NDArray[np.float32]

# Matrices are expanded to floats this many weights at a time.
_PIECE_WEIGHTS = 1 << 24


def pieces(matrix: _core.Matrix) -> Iterator[tuple[slice, Array]]:
    """The matrix's rows, some at a time."""
    rows, cols = matrix.shape
    step = max(_PIECE_WEIGHTS // cols, 1)
    for start in range(0, rows, step):
        yield slice(start, start + step), matrix.read(start, start + step)


def product(matrix: _core.Matrix, inputs: Array) -> Array:
    """`inputs @ matrix.T`"""
    results = np.empty((len(inputs), matrix.shape[0]), np.float32)
    for rows, weights in pieces(matrix):
        np.matmul(inputs, weights.T, out=results[:, rows])
    return results


def multiply(matrices: Sequence[_core.Matrix], inputs: Array) -> Iterator[Array]:
    """The plain `multiply` of `_core.LayerRunner`."""
    return (product(matrix, inputs) for matrix in matrices)


def logits(runner: _core.LayerRunner, states: Array) -> Array:
    """From the states of a stream that has passed the last layer."""
    found = product(runner.head, states * runner.logit_scale)
    if cap := runner.logit_softcap:
        np.multiply(np.tanh(found / cap), cap, out=found)
    if not np.isfinite(found.max()):
        raise ModelError("the model gave a NaN or infinite logit; download or convert it again")
    return found


def row_norms(values: Array) -> Array:
    norms: Array = np.sqrt(np.einsum("ij,ij->i", values, values))
    return norms

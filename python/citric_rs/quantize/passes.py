"""Takes the calibration text through a layer, and quantises that layer's matrices on the way."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
from scipy import linalg

from citric_rs import _core
from citric_rs.errors import ModelError
from citric_rs.quantize.rounding import Rounded
from citric_rs.support import dense
from citric_rs.support.dense import Array, row_norms

Windows = Sequence[Sequence[int]]

# How much of the difference from the float model a matrix tries to make up.
_CORRECTION = 0.9

# A fit learns its tokens by heart in proportion to columns over tokens, so damping is that ratio
# times one of these. The gap in the residual stream is mostly noise to a matrix, and needs most.
# They gave the least error on held-out text in SmolLM2-135M.
_FIT_DAMPING, _GAP_DAMPING = 2.0, 8.0
_MOST_ROUNDING_DAMPING = 0.5

# A sequence's first token can be a thousand times the others, and would drown them.
_LARGEST_TOKEN = 4.0


class Pass(Protocol):
    streams: list[_core.Stream]
    """All that it carries from one layer to the next."""

    def quantise(self, layer: int) -> dict[str, Rounded]:
        """The layer's matrices by their names in the file."""


def is_calibrated(matrix: _core.Matrix) -> bool:
    """The small matrices that steer a layer are sensitive, and are simply rounded to 8 bits."""
    return not matrix.is_auxiliary


def token_weights(values: Array) -> Array:
    """Factors that bring the few outsized rows down to a few times the usual size."""
    norms = np.maximum(row_norms(values), 1e-20)
    weights: Array = np.minimum(_LARGEST_TOKEN * np.median(norms) / norms, 1)
    return weights


class Compensating:
    """Fits each matrix to give the float model's outputs from the quantised model's inputs.

    The two models run side by side. A matrix that writes to the residual stream is also asked to
    close the gap that has opened there.
    """

    def __init__(
        self,
        runner: _core.LayerRunner,
        windows: Windows,
        method: Callable[[Sequence[str], Sequence[Array], Array], list[Rounded]],
    ) -> None:
        self.streams = [runner.embed(windows, dense.multiply) for _ in range(2)]
        self._runner, self._method = runner, method
        # The float model's outputs where they join the residual stream, and elsewhere its inputs.
        self._seen: dict[str, Array] = {}
        self._gap: Array | None = None
        self._done: dict[str, Rounded] = {}

    def quantise(self, layer: int) -> dict[str, Rounded]:
        floats, quantised = self.streams
        self._done = {}
        self._gap = None
        if not self._runner.norms_outputs:
            self._gap = (floats.states() - quantised.states()) / self._runner.residual_scale
        self._runner.advance(floats, self._watch)
        self._runner.advance(quantised, self._fit)
        return self._done

    def _watch(self, matrices: Sequence[_core.Matrix], inputs: Array) -> Iterator[Array]:
        for results in dense.multiply(matrices, inputs):
            if is_calibrated(matrices[0]):
                self._seen[matrices[0].role] = results if matrices[0].writes_residual else inputs
            yield results

    def _fit(self, matrices: Sequence[_core.Matrix], inputs: Array) -> Iterator[Array]:
        if not is_calibrated(matrices[0]):
            yield from dense.multiply(matrices, inputs)
            return
        seen, is_output = self._seen.pop(matrices[0].role), matrices[0].writes_residual
        if is_output and self._gap is not None:
            seen += self._gap
        hessian, cross = _moments(inputs, seen)
        weights = np.concatenate([matrix.read() for matrix in matrices])
        _check_finite(matrices[0], hessian, cross, weights)
        shortfall = cross - weights @ hessian if is_output else weights @ (cross - hessian)

        scarcity = inputs.shape[1] / len(inputs)
        ridge = scarcity * (_GAP_DAMPING if is_output else _FIT_DAMPING)
        factor = linalg.cho_factor(
            _damp(hessian.copy(), ridge).T, overwrite_a=True, check_finite=False
        )
        weights += _CORRECTION * linalg.cho_solve(factor, shortfall.T, check_finite=False).T
        del factor, shortfall, cross
        _damp(hessian, min(scarcity * _FIT_DAMPING, _MOST_ROUNDING_DAMPING))

        cuts = np.cumsum([matrix.shape[0] for matrix in matrices])[:-1]
        found = self._method([matrix.role for matrix in matrices], np.split(weights, cuts), hessian)
        for matrix, rounded in zip(matrices, found, strict=True):
            self._done[matrix.name] = rounded
            results = inputs @ rounded.dense.T
            if is_output and self._gap is not None:
                self._gap = seen - results
            yield results


class Layerwise:
    """QTEA's way: gather every input with the layer still in floats, quantise, run it again."""

    def __init__(
        self, runner: _core.LayerRunner, windows: Windows, method: Callable[[Array, Array], Rounded]
    ) -> None:
        self.streams = [runner.embed(windows, dense.multiply)]
        self._runner, self._method = runner, method

    def quantise(self, layer: int) -> dict[str, Rounded]:
        done: dict[str, Rounded] = {}

        def gather(matrices: Sequence[_core.Matrix], inputs: Array) -> Iterator[Array]:
            if is_calibrated(matrices[0]):
                hessian = inputs.T @ inputs
                for matrix in matrices:
                    _check_finite(matrix, hessian, weights := matrix.read())
                    done[matrix.name] = self._method(weights, hessian)
            return dense.multiply(matrices, inputs)

        def apply(matrices: Sequence[_core.Matrix], inputs: Array) -> Iterator[Array]:
            for matrix in matrices:
                yield inputs @ (done[matrix.name].dense if matrix.name in done else matrix.read()).T

        (stream,) = self.streams
        start = stream.states()
        self._runner.advance(stream, gather)
        stream.restart(layer, start)
        self._runner.advance(stream, apply)
        return done


def _moments(inputs: Array, seen: Array) -> tuple[Array, Array]:
    """`inputsᵀ inputs` and `seenᵀ inputs`, with outsized tokens tamed."""
    weights = np.minimum(token_weights(inputs), token_weights(seen))
    outsized = np.flatnonzero(weights < 1)
    originals, factors = inputs[outsized], weights[outsized, None]
    inputs[outsized] = originals * factors
    hessian = inputs.T @ inputs
    inputs[outsized] = originals * factors**2
    cross = seen.T @ inputs
    inputs[outsized] = originals
    return hessian, cross


def _damp(hessian: Array, share: float) -> Array:
    """Raises each diagonal entry by a share of itself, and dead inputs off zero. In place."""
    diagonal = hessian.diagonal()
    floor = 0.01 * np.median(diagonal) + 1e-6 * diagonal.mean() + 1e-12
    np.fill_diagonal(hessian, diagonal * (1.01 + share) + floor)
    return hessian


def _check_finite(matrix: _core.Matrix, *arrays: Array) -> None:
    if not all(np.isfinite(array).all() for array in arrays):
        raise ModelError(
            f"{matrix.name} holds or meets NaN or infinite values; download the model again"
        )

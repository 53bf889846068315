"""Takes the calibration text through a layer, and quantises that layer's matrices on the way."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from citric_rs import _core
from citric_rs.errors import ModelError
from citric_rs.quantize.rounding import Rounded
from citric_rs.support import dense
from citric_rs.support.dense import Array

Windows = Sequence[Sequence[int]]

# Only this many tokens' activations within a layer exist at one time.
_STREAM_TOKENS = 2048


class Pass(Protocol):
    streams: list[_core.Stream]
    """All that it carries from one layer to the next."""

    def quantise(self, layer: int) -> dict[str, Rounded]:
        """The layer's matrices by their names in the file."""


def is_calibrated(matrix: _core.Matrix) -> bool:
    """The small matrices that steer a layer are sensitive, and are simply rounded to 8 bits."""
    return not matrix.is_auxiliary


def embed(
    runner: _core.LayerRunner, windows: Windows, openers: Sequence[int] = ()
) -> list[_core.Stream]:
    """Each opener is a window of its own. They are spread, so as to be few in every stream."""
    count = -(-len(windows) // max(_STREAM_TOKENS // len(windows[0]), 1))
    return [
        runner.embed([*windows[at::count], *zip(openers[at::count])], dense.multiply)
        for at in range(count)
    ]


def check_finite(matrix: _core.Matrix, *arrays: Array) -> None:
    if not all(np.isfinite(array).all() for array in arrays):
        raise ModelError(
            f"{matrix.name} holds or meets NaN or infinite values; download the model again"
        )


class Layerwise:
    """QTEA's way: gather every input with the layer still in floats, quantise, run it again."""

    def __init__(
        self, runner: _core.LayerRunner, windows: Windows, method: Callable[[Array, Array], Rounded]
    ) -> None:
        self.streams = embed(runner, windows)
        self._runner, self._method = runner, method

    def quantise(self, layer: int) -> dict[str, Rounded]:
        gathered: dict[str, tuple[Sequence[_core.Matrix], Array]] = {}
        done: dict[str, Rounded] = {}

        def gather(matrices: Sequence[_core.Matrix], inputs: Array) -> Iterator[Array]:
            if is_calibrated(matrices[0]):
                _, earlier = gathered.get(matrices[0].role, (matrices, 0))
                gathered[matrices[0].role] = matrices, earlier + inputs.T @ inputs
            return dense.multiply(matrices, inputs)

        def apply(matrices: Sequence[_core.Matrix], inputs: Array) -> Iterator[Array]:
            for matrix in matrices:
                yield inputs @ (done[matrix.name].dense if matrix.name in done else matrix.read()).T

        for stream in self.streams:
            start = stream.states()
            self._runner.advance(stream, gather)
            stream.restart(layer, start)
        for matrices, hessian in gathered.values():
            for matrix in matrices:
                check_finite(matrix, hessian, weights := matrix.read())
                done[matrix.name] = self._method(weights, hessian)
        for stream in self.streams:
            self._runner.advance(stream, apply)
        return done

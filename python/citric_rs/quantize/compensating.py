"""Fits each matrix to give the float model's outputs from the quantised model's inputs.

The two models run side by side. A matrix that writes to the residual stream is also asked to close
the gap that has opened there.

A matrix needs all the text before it can be rounded, but the text's activations are too many to
hold. So each stream runs up to the first matrix that is not rounded yet, leaves its moments, and
goes back to the start of that half of the layer.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from citric_rs import _core
from citric_rs.quantize import passes
from citric_rs.quantize.fitting import Fit
from citric_rs.quantize.products import Operand, Prepare
from citric_rs.quantize.rounding import Rounded
from citric_rs.support import dense
from citric_rs.support.dense import Array

Method = Callable[[Sequence[str], Sequence[Array], Array], list[Rounded]]
"""From the roles and weights of matrices that share their inputs, and the Hessian of those."""

# Results up to this size are kept, to spare a stream their products when it comes again.
_KEPT_BYTES = 2 << 30


class Compensating:
    def __init__(
        self,
        runner: _core.LayerRunner,
        windows: passes.Windows,
        openers: Sequence[int],
        method: Method,
        workers: _core.Workers,
        prepare: Prepare,
    ) -> None:
        self._floats, self.quantised = (passes.embed(runner, windows, openers) for _ in range(2))
        self.streams = [*self._floats, *self.quantised]
        self._runner, self._method, self._workers, self._prepare = runner, method, workers, prepare

    def quantise(self, layer: int) -> dict[str, Rounded]:
        done = {}
        for halfway in (False, True):
            half = _Half(self._runner, layer, halfway, self._prepare)
            while found := self._round_next(half):
                for matrix, rounded in found:
                    done[matrix.name] = rounded
                    half.rounded[matrix.role] = self._prepare(rounded.dense)
        return done

    def _round_next(self, half: "_Half") -> list[tuple[_core.Matrix, Rounded]]:
        if (fit := self._gather(half)) is None:
            return []
        found = self._method([matrix.role for matrix in fit.matrices], *fit.solve())
        return list(zip(fit.matrices, found, strict=True))

    def _gather(self, half: "_Half") -> Fit | None:
        """For the next matrices of the half. If none is left, the streams have passed it."""
        fit = None
        for floats, quantised in zip(self._floats, self.quantised, strict=True):
            if reached := half.run_quantised(quantised):
                matrices, inputs = reached
                fit = fit or Fit(matrices, self._workers, self._prepare)
                fit.add(inputs, half.goals(floats, quantised, matrices[0]))
        return fit


class _Reached(Exception):
    """Stops a run."""


class _Half:
    """A layer's mixer or its feed-forward. Each ends with a matrix that writes to the residual."""

    def __init__(
        self, runner: _core.LayerRunner, layer: int, halfway: bool, prepare: Prepare
    ) -> None:
        self.rounded: dict[str, Operand] = {}
        self._runner, self._prepare = runner, prepare
        self._go_back = partial(_core.Stream.restart, layer=layer, halfway=halfway)
        self._originals: dict[str, Operand] = {}
        self._kept: dict[tuple[_core.Stream, str], Array] = {}

    def run_quantised(self, stream: _core.Stream) -> tuple[Sequence[_core.Matrix], Array] | None:
        """The first matrices that are not rounded yet, and their inputs."""
        start, reached = stream.states(), None

        def multiply(matrices: Sequence[_core.Matrix], inputs: Array) -> Iterator[Array]:
            nonlocal reached
            if not passes.is_calibrated(matrices[0]):
                return dense.multiply(matrices, inputs)
            if matrices[0].role not in self.rounded:
                reached = matrices, inputs
                raise _Reached
            return (self._apply_rounded(stream, matrix, inputs) for matrix in matrices)

        try:
            self._runner.advance_half(stream, multiply)
        except _Reached:
            self._go_back(stream, states=start)
        return reached

    def goals(self, floats: _core.Stream, quantised: _core.Stream, goal: _core.Matrix) -> Array:
        """What `Fit.add` takes. For the half's last matrix, the float stream passes the half."""
        start, found = floats.states(), []

        def multiply(matrices: Sequence[_core.Matrix], inputs: Array) -> Iterator[Array]:
            for matrix in matrices:
                if matrix.role == goal.role and not goal.writes_residual:
                    found.append(inputs)
                    raise _Reached
                results = self._apply_original(matrix, inputs)
                if matrix.role == goal.role:
                    found.append(results)
                yield results

        with suppress(_Reached):
            self._runner.advance_half(floats, multiply)
        if not goal.writes_residual:
            self._go_back(floats, states=start)
        elif not self._runner.norms_outputs:
            found[0] += (start - quantised.states()) / self._runner.residual_scale
        return found.pop()

    def _apply_original(self, matrix: _core.Matrix, inputs: Array) -> Array:
        if not passes.is_calibrated(matrix):
            return dense.product(matrix, inputs)
        if matrix.role not in self._originals:
            self._originals[matrix.role] = self._prepare(matrix.read())
        return self._originals[matrix.role].apply(inputs)

    def _apply_rounded(self, stream: _core.Stream, matrix: _core.Matrix, inputs: Array) -> Array:
        if (results := self._kept.get((stream, matrix.role))) is None:
            results = self.rounded[matrix.role].apply(inputs)
            size = sum(its.nbytes for its in (results, *self._kept.values()))
            if size <= _KEPT_BYTES and not matrix.writes_residual:
                self._kept[stream, matrix.role] = results
        return results

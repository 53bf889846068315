"""The matrix products that take calibration text through a model."""

from collections.abc import Callable
from typing import Protocol

from citric_rs.support.dense import Array


class Operand(Protocol):
    """Weights that are ready to be multiplied. `_core.ByteMatrix` is the quick kind."""

    def apply(self, inputs: Array) -> Array:
        """`inputs @ weights.T`"""

    def add_to(self, inputs: Array, sums: Array, *, lower: bool = False) -> None:
        """Adds that to `sums`. With `lower`, what lies above the diagonal may be left out."""


Prepare = Callable[[Array], Operand]


class Floats:
    """For a method that is as fine as the 8-bit kernel's own rounding."""

    def __init__(self, weights: Array) -> None:
        self._weights = weights

    def apply(self, inputs: Array) -> Array:
        return inputs @ self._weights.T

    def add_to(self, inputs: Array, sums: Array, *, lower: bool = False) -> None:
        sums += self.apply(inputs)

"""Random tensors of GGUF's types, made about as fast as a disk takes them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True)
class Type:
    id: int
    weights: int
    """In a run that shares its scales."""
    size: int
    scales: Mapping[int, float]
    """The usual size of the f16 at each offset."""


TYPES = {
    "F32": Type(0, 1, 4, {}),
    "F16": Type(1, 1, 2, {}),
    "Q1_0": Type(41, 128, 18, {0: 0.02}),
    "Q2_0": Type(42, 128, 36, {0: 0.02, 18: 0.02}),
    "TQ2_0": Type(35, 256, 66, {64: 0.02}),
    "Q4_0": Type(2, 32, 18, {0: 4e-3}),
    "Q4_K": Type(12, 256, 144, {0: 1e-4, 2: 7.5e-4}),
    "Q6_K": Type(14, 256, 210, {208: 1.5e-5}),
}
_DISTINCT_RUNS = 40_009


def size(shape: tuple[int, ...], kind: str) -> int:
    return math.prod(shape) // TYPES[kind].weights * TYPES[kind].size


def matrix(shape: tuple[int, ...], kind: str, rng: Any, gain: float = 1) -> NDArray[Any]:
    """Its bytes. F16 has ternary values. `gain` multiplies the scales of a block type."""
    import numpy as np

    if kind == "F32":
        values: NDArray[Any] = rng.standard_normal(shape, np.float32) * np.float32(0.05)
        return values
    return np.resize(
        np.roll(_runs(kind, gain), rng.integers(_DISTINCT_RUNS), axis=0), size(shape, kind)
    )


@cache
def _runs(kind: str, gain: float) -> NDArray[Any]:
    """The bytes of a prime number of runs, to be repeated."""
    import numpy as np

    rng = np.random.default_rng(0)
    if kind == "F16":
        values: NDArray[Any] = rng.choice(np.array([-0.02, 0, 0.02], "f2"), (_DISTINCT_RUNS, 128))
        return values.view(np.uint8)
    shape = _DISTINCT_RUNS, TYPES[kind].size
    runs: NDArray[Any] = rng.integers(0, 256, shape, np.uint8)
    if kind in ("Q2_0", "TQ2_0"):  # Their fourth code is not ternary.
        runs = rng.integers(0, 3, (*shape, 4), np.uint8) @ np.array([1, 4, 16, 64], np.uint8)
    # The models in TQ2_0 have one scale for a whole row.
    spread = 0 if kind == "TQ2_0" else 0.5
    factors = gain * rng.uniform(1 - spread, 1 + spread, (_DISTINCT_RUNS, 1))
    for offset, scale in TYPES[kind].scales.items():
        runs[:, offset : offset + 2] = (scale * factors).astype(np.float16).view(np.uint8)
    return runs

"""Sets up the pass that each choice of `weights` takes through the layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from citric_rs import _core
from citric_rs.quantize import allocation, passes, qtea, sensitivity, ternary, trellis, uniform
from citric_rs.quantize.compensating import Compensating, Method
from citric_rs.quantize.fitting import damp_for_rounding
from citric_rs.quantize.folder import PartialFolder
from citric_rs.quantize.products import Floats, Prepare
from citric_rs.quantize.sensitivity import HEAD
from citric_rs.support.progress import Progress


@dataclass
class Job:
    runner: _core.LayerRunner
    workers: _core.Workers
    windows: passes.Windows
    openers: Sequence[int]
    shapes: allocation.Shapes
    """Of the calibrated matrices."""
    bits: float | None
    target: PartialFolder
    progress: Progress

    def sensitivities(self) -> dict[str, sensitivity.Sensitivity]:
        return sensitivity.measure(self.runner, self.windows, self.workers, self.progress)

    def compensating(self, method: Method, prepare: Prepare | None = None) -> Compensating:
        prepare = prepare or self.workers.to_bytes
        return Compensating(self.runner, self.windows, self.openers, method, self.workers, prepare)


@dataclass
class Setup:
    layers: passes.Pass
    head: Callable[[], Mapping[str, NDArray[Any]]] | None = None
    """The head's tensors, once the layers are done. Without it, the head gets 8 bits."""


def _mixed(job: Job) -> Setup:
    head, bits = job.runner.head, job.bits or USUAL_MIXED_BITS
    shapes = {**job.shapes, HEAD: head.shape}
    plan = job.target.remember(
        "plan", lambda: allocation.trellis_bits(shapes, job.sensitivities(), bits)
    )
    method = partial(trellis.quantise, job.workers, plan)
    layers = job.compensating(method)

    def quantise_head() -> Mapping[str, NDArray[Any]]:
        hessian = np.zeros((head.shape[1],) * 2, np.float32)
        for states in map(_core.Stream.states, layers.quantised):
            hessian += states.T @ states
        passes.check_finite(head, hessian)
        damp_for_rounding(hessian, sum(map(len, job.windows)))
        return trellis.quantise_head(job.workers, head, plan[HEAD], hessian)

    return Setup(layers, quantise_head)


def _q4(job: Job) -> Setup:
    return Setup(job.compensating(partial(uniform.quantise, 4)))


def _q8(job: Job) -> Setup:
    return Setup(job.compensating(partial(uniform.quantise, 8), Floats))


def _qtea(job: Job) -> Setup:
    return Setup(passes.Layerwise(job.runner, job.windows, qtea.quantise))


def _ternary(job: Job) -> Setup:
    plan = job.target.remember(
        "plan", lambda: allocation.ternary_widths(job.shapes, job.sensitivities, job.bits)
    )
    method = partial(ternary.quantise, {role: tuple(widths) for role, widths in plan.items()})
    return Setup(job.compensating(method))


METHODS = {"mixed": _mixed, "q4": _q4, "q8": _q8, "qtea": _qtea, "ternary": _ternary}

BIT_RANGES = {"mixed": (2.5, 4.5), "ternary": (1.58, 3.4)}
USUAL_MIXED_BITS = 4.25

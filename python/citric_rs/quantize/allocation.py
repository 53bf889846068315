"""Spends a budget of bits where they remove most KL divergence for their bytes."""

from collections.abc import Callable, Mapping
from itertools import pairwise

import numpy as np

from citric_rs.quantize import ternary, trellis
from citric_rs.quantize.rounding import pad
from citric_rs.quantize.sensitivity import HEAD, Sensitivity
from citric_rs.quantize.ternary import CHUNK, Widths

Shapes = Mapping[str, tuple[int, int]]


def trellis_bits(shapes: Shapes, found: Mapping[str, Sensitivity], bits: float) -> dict[str, int]:
    """The bits of each matrix's codes. The decoder stays within `bits` a weight, with the head and
    without it, if the smallest codes do.
    """
    plan = dict.fromkeys(shapes, min(trellis.DISTORTIONS))
    spare = {
        role: bits / 8 * rows * cols - trellis.stored_bytes((rows, cols), plan[role])
        for role, (rows, cols) in shapes.items()
    }
    offers = [
        (found[role].harm * (before - after) / (rows * cols), role)
        for role, (rows, cols) in shapes.items()
        for before, after in pairwise(trellis.DISTORTIONS.values())
    ]
    for _, role in sorted(offers, reverse=True):
        now, wider = (trellis.stored_bytes(shapes[role], plan[role] + more) for more in (0, 1))
        room = sum(spare.values()) - (0 if role == HEAD else max(spare[HEAD], 0))
        if wider - now <= room:
            plan[role] += 1
            spare[role] -= wider - now
    return plan


def ternary_widths(
    shapes: Shapes, measure: Callable[[], Mapping[str, Sensitivity]], bits: float | None
) -> dict[str, Widths]:
    """The widths of each matrix, within `bits` a weight if one trit is."""
    widths: dict[str, Widths] = dict.fromkeys(shapes, ())
    budget = (bits or 0) / 8 * sum(rows * cols for rows, cols in shapes.values())
    budget -= sum(ternary.stored_bytes(shape, ()) for shape in shapes.values())
    if budget <= 0:
        return widths

    found = measure()
    offers = [
        (harm * (before - after) / shapes[role][0], role, plane)
        for role in shapes
        for harm in _chunk_harms(found[role])
        for plane, (before, after) in enumerate(pairwise(ternary.DISTORTIONS))
    ]
    for _, role, plane in sorted(offers, reverse=True):
        wider = [*widths[role], 0, 0][:2]
        wider[plane] += CHUNK
        candidate = tuple(filter(None, wider))
        cost = ternary.stored_bytes(shapes[role], candidate) - ternary.stored_bytes(
            shapes[role], widths[role]
        )
        if cost <= budget and wider[1] <= wider[0]:
            widths[role] = candidate
            budget -= cost
    return widths


def _chunk_harms(found: Sensitivity) -> list[float]:
    """The matrix's harm, shared among its chunks of sorted and mixed columns."""
    shares = pad(np.sort(found.columns)[::-1], CHUNK).reshape(-1, CHUNK).sum(axis=1) ** 2
    return [found.harm * share for share in (shares / (shares.sum() + 1e-30)).tolist()]

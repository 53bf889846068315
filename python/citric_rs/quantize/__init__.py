"""Calibrated conversion of float models. Needs the `quantize` extra."""

from citric_rs.support import extras

with extras.needing("quantize"):
    from citric_rs.quantize.conversion import Report, convert

__all__ = ["Report", "convert"]

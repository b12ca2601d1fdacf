"""Write a measured figure with its error bars, and with no more digits than it has."""

import math

from specflow.base.intervals import Interval


def with_interval(value: float, interval: Interval | None, signed: bool = False) -> str:
    """An acceptance length, or a difference of two, as in "1.855 (95%: 1.79 to 1.92)"."""
    sign = "+" if signed else ""
    if not interval:
        return f"{value:{sign}.3f}"
    digits = 3 if signed else 2  # a paired difference is known more closely
    low, high = (f"{end:{sign}.{digits}f}" for end in interval)
    return f"{value:{sign}.3f} (95%: {low} to {high})"


def speedup_with_range(speedup: float, extremes: Interval | None) -> str:
    """As in "1.8x (1.6 to 2.0)". It gets a second decimal only if the repeats agree within 0.1."""
    if not extremes:
        return f"{speedup:.1f}x (timed once)"
    low, high = extremes
    digits = 2 if high - low < 0.1 else 1
    # The ends are rounded outwards, so that the range still holds every repeat.
    scale = 10**digits
    low, high = math.floor(round(low * scale, 6)), math.ceil(round(high * scale, 6))
    return f"{speedup:.{digits}f}x ({low / scale:.{digits}f} to {high / scale:.{digits}f})"

"""Where the ranks' rows begin and end."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

# Cuts move only if the busiest rank then has less than this share of its work, since each move plans the pieces anew.
_WORTH_MOVING = 0.9


def of_lengths(lengths: Sequence[int]) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(lengths, initial=0))]


def aligned(cuts: Sequence[float], side: int, unit: int) -> list[range]:
    """The rows between cuts that lie at multiples of `unit`, near the given ones. Every rank gets some."""
    units = -(-side // unit)
    starts = [0]
    for index, cut in enumerate(cuts):
        last = units - len(cuts) + index
        starts.append(min(max(round(cut / unit), starts[-1] + 1), last))
    return [range(start * unit, min(stop * unit, side)) for start, stop in pairwise([*starts, units])]


def shares(work: NDArray[np.float64], rows: Sequence[range]) -> list[float]:
    """Each rank's share of the work, given that of each row."""
    return [float(work[own.start : own.stop].sum() / work.sum()) for own in rows]


def balanced(work: NDArray[np.float64], rows: list[range], unit: int) -> list[range]:
    """Rows that share this work more evenly, or the same ones if that would not pay."""
    goals = np.arange(1, len(rows)) / len(rows) * work.sum()
    even = aligned(np.interp(goals, np.cumsum([0, *work]), np.arange(len(work) + 1)).tolist(), len(work), unit)
    return even if max(shares(work, even)) < _WORTH_MOVING * max(shares(work, rows)) else rows

"""Checks that contenders agree, and times them in turn."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from atca.measuring.records import PAUSE_SECONDS, QUICK_MS
from atca.peers.engine import PeerError


@dataclass(frozen=True)
class Contender:
    record: dict[str, Any]
    time: Callable[[], tuple[float, float]]
    """The milliseconds of the part under study, and of the whole."""


def require_agreement(name: str, found: Tensor, expected: Tensor, tolerance: float) -> float:
    """The larger of the relative L2 error and the worst cell's error. NaN never agrees."""
    error = found.double() - expected.double()
    differences = [float(error.norm() / expected.norm()), float(error.abs().max() / expected.abs().max())]
    if not all(difference < tolerance for difference in differences):
        raise PeerError(f"{name} differs from the engine by {max(differences):.1e}, which is over {tolerance:.0e}")
    return max(differences)


def race(contenders: Sequence[Contender], rounds: int, part: str, pauses: bool) -> list[dict[str, Any]]:
    """Each contender's record, with the medians of `part` and of the total, and the total's spread."""
    series = [[contender.time()] for contender in contenders]
    for _ in range(rounds):
        for contender, times in zip(contenders, series, strict=True):
            time.sleep(PAUSE_SECONDS * pauses)
            if times[-1][1] < QUICK_MS:
                contender.time()
            times.append(contender.time())
    rows = []
    for contender, times in zip(contenders, series, strict=True):
        (_, low), (part_ms, total_ms), (_, high) = np.quantile(times[1:], [0.25, 0.5, 0.75], axis=0).tolist()
        rows.append(contender.record | {part: part_ms, "total_ms": total_ms, "spread": (high - low) / total_ms})
    return rows

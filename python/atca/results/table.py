"""What a table of docs/papers.md is made of."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from atca.results.measure import Bench, Report
from atca.results.study import AnyStudy, Study

Lines = Iterator[list[str]]


@dataclass(frozen=True)
class Table:
    header: str
    lines: Callable[[Bench, Any], Lines]
    """Gives the lines of one study of this `kind`."""
    timed: bool = False
    kind: type[AnyStudy] = Study


def digits(value: float) -> str:
    return f"{value:#.3g}".rstrip(".") if value < 999.5 else f"{value:.0f}"


def error(row: Report) -> str:
    """Formats a row's error in per cent."""
    return "not finite" if row["error"] is None else digits(100 * row["error"])

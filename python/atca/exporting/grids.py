"""Finds the grids on which a file may run.

A trace holds the numbers that the module worked out from one grid, and they may or may not suit another. So the two are
compared at other lengths of each axis, and the file accepts only a range of lengths in which every trial agreed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import safetensors

from atca.exporting.modelfile import manifest_of

Agrees = Callable[[list[int]], bool | None]
"""Whether the module and the engine agree on a grid, or None if the engine refuses it anyway."""

# The trial of a long axis has about this many cells, and at most this length, unless the example is larger.
_LONG_CELLS = 1 << 16
_LONG_SIDE = 1 << 10


@dataclass(frozen=True)
class _Lengths:
    least: int
    step: int
    most: int | None

    def stored(self) -> Any:
        if self.least == self.most:
            return {"exactly": self.least}
        if self.most is None and self.least == self.step <= 2:
            return "any" if self.step == 1 else "even"
        return {"range": {"least": self.least, "step": self.step, "most": self.most}}


def safe_lengths(grid: list[int], agrees: Agrees, holds_modes: Callable[[int, int], bool]) -> list[Any]:
    """The entries of a `check_grid`."""
    trial = cache(lambda *sides: agrees(list(sides)))

    def along(axis: int) -> _Lengths:
        def agrees_at(length: int) -> bool | None:
            return trial(*grid[:axis], length, *grid[axis + 1 :])

        side = grid[axis]
        step = _step(side, agrees_at)
        if step is None:
            return _Lengths(side, 1, side)
        return _Lengths(_least(side, step, agrees_at, lambda length: holds_modes(axis, length)), step, None)

    axes = [along(axis) for axis in range(len(grid))]
    # A module may depend on several axes together, such as on the shortest.
    shortest = [lengths.least for lengths in axes]
    longer = [side + lengths.step * (lengths.most is None) for side, lengths in zip(grid, axes, strict=True)]
    if trial(*longer) is False:
        return [{"exactly": side} for side in grid]
    if trial(*shortest) is False:
        # Even so, a norm of very few cells may only have magnified rounding.
        shortest = [
            min(side, _at_least(4, lengths.least, lengths.step)) for side, lengths in zip(grid, axes, strict=True)
        ]
        shortest = grid if trial(*shortest) is False else shortest
    axes = [replace(lengths, least=least) for lengths, least in zip(axes, shortest, strict=True)]

    for axis, (side, lengths) in enumerate(zip(grid, axes, strict=True)):
        reach = min(_LONG_SIDE, _LONG_CELLS * shortest[axis] // prod(shortest))
        long = _at_least(max(4 * side, reach), side, lengths.step)
        if lengths.most is None and trial(*shortest[:axis], long, *shortest[axis + 1 :]) is False:
            axes[axis] = replace(lengths, most=_at_least(2 * side, side, lengths.step))
    return [lengths.stored() for lengths in axes]


def _at_least(length: int, side: int, step: int) -> int:
    """The first length from `length` on that is `side` plus a number of steps."""
    return side + max(0, -((side - length) // step)) * step


def _step(side: int, agrees_at: Callable[[int], bool | None]) -> int | None:
    """The least number of cells by which the axis can grow again and again."""
    steps = {1 << power for power in range(side.bit_length())} | {n for n in range(1, side + 1) if side % n == 0}
    for step in sorted(steps):
        doubled = _at_least(2 * side, side, step)
        further = [side + count * step for count in (2, 3, 4)]
        if agrees_at(side + step) and agrees_at(doubled) and all(agrees_at(length) is not False for length in further):
            return step
        if side % step == 0 and not agrees_at(2 * side):
            break
    return None


def _least(side: int, step: int, agrees_at: Callable[[int], bool | None], holds_modes: Callable[[int], bool]) -> int:
    shorter = range(side - step, 0, -step)
    roomy = [length for length in shorter if holds_modes(length)]
    # Lengths are tried more closely towards the short end, where modules fail.
    tried = sorted({*roomy[:1], *roomy[-4:], *(roomy[-1 << power] for power in range(len(roomy).bit_length()))})
    least = side
    for length in reversed(tried):
        if agrees_at(length) is False:
            return least
        least = length
    # Where a spectral layer's modes do not fit, the engine leaves out the highest. A module that does otherwise may
    # differ too faintly to notice where only one is over, so it must agree at all such lengths, or none is accepted.
    cramped = shorter[len(roomy) :]
    tried = [*cramped[:: max(1, len(cramped) // 16)], *cramped[-1:]]
    return cramped[-1] if cramped and all(agrees_at(length) is not False for length in tried) else least


def mode_test(path: Path) -> Callable[[int, int], bool]:
    """Says whether every spectral layer of a file has room for all its modes, where an axis has a length."""
    graph = manifest_of(path)["base"]
    with safetensors.safe_open(path, "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118

    def holds_modes(axis: int, length: int) -> bool:
        sides: list[int] = []
        for node in graph:
            side = max((sides[source] for source in node["inputs"]), default=length)
            kind, op = next(iter(node["op"].items())) if isinstance(node["op"], dict) else (node["op"], {})
            if kind == "spectral" and "bins" not in op and op.get("axis", axis) == axis:
                modes = shapes[op["weight"]][2:-1]
                last = "axis" in op or axis == len(modes) - 1
                if (modes[-1] > side // 2 + 1) if last else (modes[axis] > side):
                    return False
            sides.append(1 if op == "params" else _side_after(kind, op, shapes, axis, side))
        return True

    return holds_modes


def _side_after(kind: str, op: Any, shapes: dict[str, list[int]], axis: int, side: int) -> int:
    """The length of an axis of a node. Ops that tie it to one length leave nothing to decide, and are passed over."""
    if kind == "conv":
        span = (shapes[op["weight"]][2 + axis] - 1) * op.get("dilation", [1] * 3)[axis] + 1 - 2 * op["padding"][axis]
        return (side - 1) * op["stride"][axis] + span if op["transposed"] else (side - span) // op["stride"][axis] + 1
    if kind == "pool":
        return -(-side // op["size"][axis]) if op["ceil"] else side // op["size"][axis]
    if kind == "pad":
        return side + op["before"][axis] + op["after"][axis]
    if kind == "resize":
        return side // op["from"][axis] * op["to"][axis]
    return side

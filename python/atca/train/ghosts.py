"""Ghost cells as the engine fills them, so that training shows the networks the sides that they will meet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from atca import _arguments
from atca.nn.ops import per_channel
from atca.nn.pipeline import Problem

Rule = str | dict[str, list[float]]
Rules = list[list[Rule]]
"""The low and the high side's rule for each axis, as a manifest has them."""


def parsed(boundaries: _arguments.Boundaries, axes: int, channels: int) -> Rules:
    """Takes any form that `Engine.predict` does, for a frame of so many predicted `channels`."""

    def rule(text: str) -> Rule:
        if text in ("periodic", "wall", "open"):
            return text
        try:
            values = [float(value) for value in text.split(":")]
        except ValueError:
            raise ValueError(f"`boundaries` has {text!r}; a rule is periodic, wall, open, or values") from None
        if len(values) != channels or not torch.tensor(values).isfinite().all():
            raise ValueError(f"the values of a side in `boundaries` must be {channels} finite number(s)")
        return {"values": values}

    entries = [[rule(side) for side in entry.split("/")] for entry in _arguments.boundary_rules(boundaries).split(",")]
    if len(entries) not in (1, axes) or any(len(sides) > 2 for sides in entries):
        raise ValueError(
            f"`boundaries` needs one entry, or one for each of the {axes} axes, with one or two rules each"
        )
    if any(sides[0] != sides[-1] and "periodic" in sides for sides in entries):
        raise ValueError("in `boundaries`, both sides of an axis are periodic, or neither is")
    return [[sides[0], sides[-1]] for sides in entries * (axes // len(entries))]


@dataclass(frozen=True)
class Ghosts:
    rules: Rules
    problem: Problem
    vector_axes: Sequence[int | None]
    """The axis that each channel of a frame, and each static one, points along."""

    def around_frames(self, frames: Tensor, cells: int) -> Tensor:
        """Extends each axis of `[time, channel, *space]` that does not wrap by so many cells on each side."""
        return self._extended(frames, cells, list)

    def around_input(self, before: Tensor, cells: int) -> Tensor:
        return self._extended(before, cells, self.problem.for_input)

    def _extended(self, field: Tensor, cells: int, laid_out: Callable[[list[float]], list[float]]) -> Tensor:
        """`laid_out` turns a value for each of `vector_axes` into one for each channel of the field."""
        for axis, (low, high) in enumerate(self.rules):
            if low == "periodic":
                continue
            length = field.shape[2 + axis]
            signs = field.new_tensor(laid_out([-1.0 if own == axis else 1.0 for own in self.vector_axes]))
            distances = torch.arange(cells, device=field.device)
            sides = []
            for rule, is_low in [(low, True), (high, False)]:
                inwards = distances.clamp(max=length - 1) if rule == "wall" else torch.zeros_like(distances)
                ghosts = field.index_select(2 + axis, inwards.flip(0) if is_low else length - 1 - inwards)
                if rule == "wall":
                    ghosts = ghosts * per_channel(signs, field)
                elif isinstance(rule, dict):
                    # A static channel has no value of its own, and keeps the nearest cell's.
                    given = laid_out(rule["values"] + [torch.nan] * self.problem.static)
                    values = per_channel(field.new_tensor(given), field)
                    ghosts = torch.where(values.isnan(), ghosts, values)
                sides.append(ghosts)
            field = torch.cat([sides[0], field, sides[1]], 2 + axis)
        return field

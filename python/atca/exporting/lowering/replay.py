"""Runs part of a traced program again, in double precision."""

from typing import Any

import torch
from torch import Tensor, fx

from atca.exporting.lowering.aliases import Aliases
from atca.exporting.lowering.builder import name_of
from atca.exporting.lowering.views import FILLS, filled


def _widened(item: Any) -> Any:
    if isinstance(item, torch.dtype):
        return torch.complex128 if item.is_complex else torch.float64 if item.is_floating_point else item
    return item.to(_widened(item.dtype)) if isinstance(item, Tensor) else item


class Replay:
    """The value of `end` as a function of that of `start`, with the axes of both in `order`."""

    def __init__(
        self,
        start: fx.Node,
        end: fx.Node,
        stored: dict[fx.Node, Any],
        aliases: Aliases,
        order: list[int],
        before: fx.Node | None = None,
    ) -> None:
        """What is written in place counts up to `before`, which is by default `end`."""
        self.start = start
        self.end = end
        self.order = order
        self.shape = [start.meta["val"].shape[index] for index in order]
        needed = aliases.sources(end, lambda node: node is start or name_of(node) in FILLS, before) - {start}
        self.nodes = sorted(needed)
        self.stored = {node: _widened(stored[node]) for node in needed if node in stored}

    def noise(self) -> Tensor:
        dtype = _widened(self.start.meta["val"].dtype)
        return torch.randn(self.shape, dtype=dtype, generator=torch.Generator().manual_seed(0))

    def __call__(self, given: Tensor) -> Tensor:
        placed = given.movedim(list(range(len(self.order))), self.order)
        values = self.stored | {self.start: placed.clone(memory_format=torch.contiguous_format)}
        for node in self.nodes:
            if name_of(node) in FILLS:
                values[node] = _widened(filled(node))
            elif node not in values:
                arguments = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                args, kwargs = fx.node.map_aggregate(arguments, _widened)
                values[node] = _widened(node.target(*args, **kwargs))  # type: ignore[operator]
        return values[self.end].permute(self.order)

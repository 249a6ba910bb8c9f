"""How a module's arguments correspond to the engine's input field and parameters."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from atca.exporting.lowering.builder import Builder
from atca.exporting.lowering.layout import CHANNEL, SAMPLE, Value, dim_of
from atca.nn.pipeline import Parameter

# How many axes of channels come before and after those of space, likeliest first.
_CONVENTIONS = [(1, 0), (0, 1), (2, 0), (0, 2), (0, 0)]


@dataclass(frozen=True)
class Signature:
    grid: list[int]
    fields: dict[int, Value]
    """The layout of each such argument, by its position."""
    scalars: dict[int, Value]

    def inputs(self, builder: Builder, arguments: list[Any]) -> list[Any]:
        """What the graph has for each argument."""
        inputs = list(arguments)
        for source, layouts in (("a", self.fields), ("params", self.scalars)):
            if not layouts:
                continue
            node = builder.input(source)
            widths = [layout.channels for layout in layouts.values()]
            for (index, layout), own in zip(layouts.items(), torch.arange(sum(widths)).split(widths), strict=True):
                inputs[index] = layout.at(builder.select(node, sum(widths), own))
        return inputs

    def field(self, arguments: list[Any]) -> Tensor:
        return torch.cat([layout.to_engine(arguments[index]) for index, layout in self.fields.items()], 1)

    def values(self, arguments: list[Any]) -> Tensor:
        """`[sample, parameter]`."""
        samples = len(arguments[next(iter(self.fields))])
        return torch.cat([torch.empty(samples, 0), *(arguments[i].reshape(samples, -1) for i in self.scalars)], 1)

    def arguments(self, field: Tensor, values: Tensor, example: list[Any]) -> list[Any]:
        """The inverse of `field` and `values`."""
        arguments = list(example)
        for layouts, joined in ((self.fields, field), (self.scalars, values)):
            parts = joined.split([layout.channels for layout in layouts.values()], 1) if layouts else ()
            for (index, layout), part in zip(layouts.items(), parts, strict=True):
                arguments[index] = layout.to_module(part).to(example[index].dtype, copy=True)
        return arguments

    def described(self, arguments: list[Any]) -> list[dict[str, Any]]:
        """The manifest's `arguments`, by which `Engine.predict` takes the same tuple."""

        def one(index: int, argument: Any) -> dict[str, Any]:
            if index in self.fields:
                dims = self.fields[index].dims
                first = next(axis for axis, dim in enumerate(dims) if any(part.role >= 0 for part in dim))
                return {"field": {"rank": len(dims), "first_space_axis": first}}
            return {"parameters": {}} if index in self.scalars else {"constant": {"value": argument}}

        # JSON has no infinite number, so a module that takes one is called with the engine's own layout alone.
        is_storable = all(math.isfinite(argument) for argument in arguments if isinstance(argument, float))
        return [one(index, argument) for index, argument in enumerate(arguments)] if is_storable else []

    def parameters(
        self, arguments: list[Any], module: nn.Module, ranges: Mapping[str, tuple[float, float]] | None
    ) -> list[Parameter]:
        """Unless `ranges` describes them, they have the names of their arguments and the range of the example."""
        columns = self.values(arguments).T.tolist()
        if ranges is None:
            declared = inspect.signature(module.forward).parameters.values()
            stems = dict(enumerate(one.name for one in declared if one.kind < one.VAR_POSITIONAL))
            names = [
                stems.get(index, f"p{index}") + (f"_{column}" if layout.channels > 1 else "")
                for index, layout in self.scalars.items()
                for column in range(layout.channels)
            ]
            ranges = {name: (min(column), max(column)) for name, column in zip(names, columns, strict=True)}
        if len(ranges) != len(columns):
            raise ValueError(f"`parameters` has {len(ranges)} names, and the example has {len(columns)} parameters")
        return [
            Parameter(name=name, default=min(max(column[0], low), high), min=low, max=high)
            for (name, (low, high)), column in zip(ranges.items(), columns, strict=True)
        ]


def signatures(arguments: list[Any]) -> list[Signature]:
    """Each way to read the axes of the example, likeliest first."""
    shapes = {index: tuple(x.shape) for index, x in enumerate(arguments) if isinstance(x, Tensor)}
    if len({shape[0] for shape in shapes.values()}) != 1:
        raise ValueError(
            f"the example needs tensors with one number of samples, not {list(map(list, shapes.values()))}"
        )
    readings = []
    for largest in sorted(set(shapes.values()), key=lambda shape: (len(shape), sum(shape)), reverse=True)[:2]:
        for before, after in _CONVENTIONS:
            grid = list(largest[1 + before : max(len(largest) - after, 0)])
            if 1 <= len(grid) <= 3 and (reading := _reading(shapes, grid, after > 0)) and reading not in readings:
                readings.append(reading)
    if not readings:
        raise ValueError(
            f"the example has the shapes {list(map(list, shapes.values()))}. It needs fields on one grid of one to "
            "three axes, such as [sample, channel, *space], and may have parameters of [sample] or [sample, k]"
        )
    return sorted(readings, key=lambda reading: 1 in reading.grid)


def _reading(shapes: dict[int, tuple[int, ...]], grid: list[int], channels_last: bool) -> Signature | None:
    fields = dict[int, Value]()
    scalars = dict[int, Value]()
    for index, shape in shapes.items():
        starts = [start for start in (len(shape) - len(grid), 1) if start > 0]
        starts = [start for start in starts if list(shape[start : start + len(grid)]) == grid]
        if not starts and any(length > 1 for length in shape[2:]):
            return None
        space = {starts[-channels_last] + axis: axis for axis in range(len(grid))} if starts else {}
        dims = [dim_of(SAMPLE, 2), *(dim_of(space.get(i, CHANNEL), shape[i]) for i in range(1, len(shape)))]
        (fields if starts else scalars)[index] = Value(0, len(grid), tuple(dims))
    return Signature(grid, fields, scalars)

"""Where a tensor of the module has the samples, channels and cells of the node that computes it.

A node is always `[sample, channel, *space]`. The module may permute, flatten or split those axes, and none of that
needs a node: a value lists the parts that its elements run through, and each op checks that they suit it.

An axis of space that is split has a part for each digit of its index. Windows of 8 cells on an axis of 32 are a part of
length 4 and stride 8, which numbers the windows, and one of length 8 and stride 1, which is the place in a window.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

REPEAT = -3
SAMPLE = -2
CHANNEL = -1


class RefusalError(Exception):
    """Says what the engine cannot do. The walk adds the module that does it."""


def require(condition: bool, what: str) -> None:
    if not condition:
        raise RefusalError(what)


class Part(NamedTuple):
    role: int
    """`SAMPLE`, `CHANNEL`, the number of a spatial axis, or `REPEAT` for copies of one value."""
    length: int
    stride: int = 1
    """The cells that one step moves along an axis of space."""

    def joined(self, inner: "Part") -> "Part | None":
        """The one part that this and the next amount to, if there is one."""
        adjoins = self.role == inner.role and (self.role < 0 or self.stride == inner.length * inner.stride)
        return inner._replace(length=self.length * inner.length) if adjoins else None

    def split(self, count: int) -> tuple["Part", "Part"]:
        """An outer part of this length, and the rest."""
        inner = self._replace(length=self.length // count)
        return Part(self.role, count, inner.length * self.stride if self.role >= 0 else 1), inner


Dim = tuple[Part, ...]
"""One axis of the module's tensor, outermost part first. No part has length one, so an axis of length one is empty."""


def dim_of(role: int, length: int) -> Dim:
    return (Part(role, length),) if length > 1 else ()


def length_of(parts: Iterable[Part], role: int | None = None) -> int:
    return prod(part.length for part in parts if role in (None, part.role))


def only_channels(dim: Dim) -> bool:
    return all(part.role == CHANNEL for part in dim)


def only_space(dim: Dim) -> bool:
    return all(part.role >= 0 for part in dim)


def merged(parts: Iterable[Part]) -> Dim:
    """The same order of elements, in as few parts as can be."""
    fewest: list[Part] = []
    for part in parts:
        if fewest and (both := fewest[-1].joined(part)):
            fewest[-1] = both
        else:
            fewest.append(part)
    return tuple(fewest)


@dataclass(frozen=True)
class Value:
    node: int
    axes: int
    """The number of axes of space."""
    dims: tuple[Dim, ...]
    """The node's channels are these channel parts in row-major order."""
    expanded: tuple[int, ...] = ()
    """The tensor's shape. An axis that only repeats one value stays empty in `dims`, since the engine broadcasts."""

    @classmethod
    def field(cls, node: int, shape: Sequence[int]) -> "Value":
        """A tensor that is laid out as its node is."""
        dims = tuple(dim_of(role, length) for role, length in enumerate(shape, SAMPLE))
        return cls(node, len(shape) - 2, dims, tuple(shape))

    @property
    def parts(self) -> list[Part]:
        return [part for dim in self.dims for part in dim]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(length_of, self.dims))

    @property
    def channels(self) -> int:
        return length_of(self.parts, CHANNEL)

    @property
    def sides(self) -> list[int]:
        return [length_of(self.parts, axis) for axis in range(self.axes)]

    @property
    def is_field(self) -> bool:
        return self.dims == Value.field(0, [length_of(self.parts, SAMPLE), self.channels, *self.sides]).dims

    def at(self, node: int, dims: Iterable[Dim] | None = None) -> "Value":
        """Another node, in this layout unless one is given."""
        value = replace(self, node=node, dims=self.dims if dims is None else tuple(dims))
        return replace(value, expanded=value.shape)

    def with_dim(self, index: int, dim: Dim) -> list[Dim]:
        dims = list(self.dims)
        dims[index] = dim
        return dims

    def reshaped(self, shape: Sequence[int]) -> "Value":
        rest = list(reversed(merged(self.parts)))
        dims = []
        for length in shape:
            dim: list[Part] = []
            while (left := length // length_of(dim)) > 1:
                part = rest.pop()
                if left % part.length:
                    require(part.length % left == 0, "a reshape that cuts unevenly across space or the batch")
                    part, inner = part.split(left)
                    rest.append(inner)
                dim.append(part)
            dims.append(tuple(dim))
        return self.at(self.node, dims)

    def is_whole(self, part: Part) -> bool:
        """Whether a part is all of an axis of space."""
        return part.role >= 0 and part.length == self.sides[part.role]

    def axis(self, index: int) -> int | None:
        """The spatial axis that an axis of the tensor is, if it is exactly one."""
        dim = self.dims[index]
        index = index % len(self.dims)
        if len(dim) == 1 and self.is_whole(dim[0]):
            return dim[0].role
        if self.is_field:
            return index - 2 if index >= 2 else None
        return None if dim else self.axis_by_place(index)

    def axis_by_place(self, index: int) -> int | None:
        """The spatial axis of one cell that belongs at an axis of the tensor. It has no part to be known by."""
        starts = {place - dim[0].role for place, dim in enumerate(self.dims) if dim and dim[0].role >= 0}
        channels_last = len(self.dims) > 1 + self.axes and not any(self.dims[1 : 1 + self.axes])
        if not starts and channels_last and self.dims[1 + self.axes]:
            starts = {1}
        axis = index - starts.pop() if len(starts) == 1 else -1
        return axis if 0 <= axis < self.axes and self.sides[axis] == 1 else None

    def are_the_channels(self, indices: Iterable[int]) -> bool:
        """Whether these axes hold all the channels and nothing else."""
        dims = [self.dims[index] for index in indices]
        return all(map(only_channels, dims)) and prod(map(length_of, dims)) == self.channels

    def numbered_channels(self) -> Tensor:
        """The node's channel at each place, with an axis for each of the tensor's."""
        return torch.arange(self.channels).reshape([length_of(dim, CHANNEL) for dim in self.dims])

    def on_grid(self, samples: int, sides: Sequence[int]) -> "Value":
        """This layout for another batch and grid. On each axis, the outermost part takes up the difference."""

        def resized(part: Part) -> Part:
            if part.role == SAMPLE:
                return part._replace(length=samples)
            is_outermost = part.role >= 0 and part.length * part.stride == self.sides[part.role]
            return part._replace(length=sides[part.role] // part.stride) if is_outermost else part

        return self.at(self.node, [tuple(map(resized, dim)) for dim in self.dims])

    def _order(self) -> list[int]:
        parts = self.parts
        return sorted(range(len(parts)), key=lambda index: (parts[index].role, -parts[index].stride))

    def to_engine(self, tensor: Tensor) -> Tensor:
        """`[sample, channel, *space]` for any batch of tensors in this layout."""
        split = tensor.reshape([-1 if part.role == SAMPLE else part.length for part in self.parts])
        return split.permute(self._order()).reshape(-1, self.channels, *self.sides)

    def to_module(self, field: Tensor) -> Tensor:
        """This layout for `[sample, channel, *space]` of any batch and grid."""
        layout = self.on_grid(len(field), field.shape[2:])
        order = layout._order()
        split = field.reshape([layout.parts[index].length for index in order])
        return split.movedim(list(range(len(order))), order).reshape(layout.shape).contiguous()


def joint_dims(layouts: Sequence[Sequence[Dim]]) -> list[Dim]:
    """The axes that tensors of one rank broadcast to."""
    choices = [_distinct(dims) for dims in zip(*layouts, strict=True)]
    joint = [next(iter(choice), ()) for choice in choices]
    others = [(part.role, part.stride) for dim in joint for part in dim if part.role not in (CHANNEL, REPEAT)]
    grids = {frozenset(part for dim in dims for part in dim if part.role >= 0) for dims in layouts} - {frozenset()}
    alike = all(len(choice) <= 1 for choice in choices) and len(set(others)) == len(others) and len(grids) <= 1
    require(alike, "tensors whose axes do not correspond, or a broadcast along only some axes of space")
    return joint


def _distinct(dims: Iterable[Dim]) -> set[Dim]:
    """Leaves out each axis that is empty, or that only has copies where another has cells."""
    given = set(filter(None, dims))
    as_copies = {
        merged(Part(REPEAT, part.length) if part.role >= 0 else part for part in dim)
        for dim in given
        if any(part.role >= 0 for part in dim)
    }
    return given - as_copies

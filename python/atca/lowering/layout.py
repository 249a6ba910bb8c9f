"""Where a tensor of the module has the samples, channels and cells of the node that computes it.

A node is always `[sample, channel, *space]`. The module may permute, flatten or split those axes, and none of that
needs a node: a value lists the parts that its elements run through, and each op checks that they suit it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

SAMPLE, CHANNEL = -2, -1


class RefusalError(Exception):
    """Says what the engine cannot do. The walk adds the module that does it."""


def require(condition: bool, what: str) -> None:
    if not condition:
        raise RefusalError(what)


class Part(NamedTuple):
    role: int
    """`SAMPLE`, `CHANNEL`, or the number of a spatial axis."""
    length: int


Dim = tuple[Part, ...]
"""One axis of the module's tensor, outermost part first. No part has length one, so an axis of length one is empty."""


def dim_of(role: int, length: int) -> Dim:
    return (Part(role, length),) if length > 1 else ()


def length_of(parts: Iterable[Part], role: int | None = None) -> int:
    return prod(part.length for part in parts if role in (None, part.role))


def only_channels(dim: Dim) -> bool:
    return all(part.role == CHANNEL for part in dim)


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
        rest: list[Part] = []
        for part in reversed(self.parts):
            joins = rest and part.role == rest[-1].role == CHANNEL
            rest.append(Part(CHANNEL, part.length * rest.pop().length) if joins else part)
        dims = []
        for length in shape:
            dim: list[Part] = []
            while (left := length // length_of(dim)) > 1:
                part = rest.pop()
                if left % part.length:
                    require(part.role == CHANNEL and part.length % left == 0, "a reshape that cuts space or the batch")
                    rest.append(Part(CHANNEL, part.length // left))
                dim.append(Part(part.role, min(left, part.length)))
            dims.append(tuple(dim))
        return self.at(self.node, dims)

    def axis(self, index: int) -> int | None:
        """The spatial axis that an axis of the tensor is, if it is exactly one."""
        dim, index = self.dims[index], index % len(self.dims)
        if len(dim) == 1 and dim[0].role >= 0:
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

    def _order(self) -> list[int]:
        return sorted(range(len(self.parts)), key=lambda index: self.parts[index].role)

    def to_engine(self, tensor: Tensor) -> Tensor:
        """`[sample, channel, *space]` for any batch of tensors in this layout."""
        split = tensor.reshape([-1 if part.role == SAMPLE else part.length for part in self.parts])
        return split.permute(self._order()).reshape(-1, self.channels, *self.sides)

    def to_module(self, field: Tensor) -> Tensor:
        """This layout for `[sample, channel, *space]` of any batch and grid."""
        lengths = {SAMPLE: len(field)} | dict(enumerate(field.shape[2:]))
        dims = [[lengths.get(part.role, part.length) for part in dim] for dim in self.dims]
        flat, order = [length for dim in dims for length in dim], self._order()
        split = field.reshape([flat[index] for index in order]).movedim(list(range(len(order))), order)
        return split.reshape([prod(dim) for dim in dims]).contiguous()


def joint_dims(layouts: Sequence[Sequence[Dim]]) -> list[Dim]:
    """The axes that tensors of one rank broadcast to."""
    choices = [set(filter(None, dims)) for dims in zip(*layouts, strict=True)]
    joint = [next(iter(choice), ()) for choice in choices]
    others = [part.role for dim in joint for part in dim if part.role != CHANNEL]
    grids = {frozenset(part for dim in dims for part in dim if part.role >= 0) for dims in layouts} - {frozenset()}
    alike = all(len(choice) <= 1 for choice in choices) and len(set(others)) == len(others) and len(grids) <= 1
    require(alike, "tensors whose axes do not correspond, or a broadcast along only some axes of space")
    return joint

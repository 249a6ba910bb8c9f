"""Depth-to-space and space-to-depth: channels that a module lays out as the cells of a finer grid, and the reverse."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from atca.exporting.lowering.builder import Builder, Call, Rules
from atca.exporting.lowering.layout import CHANNEL, Dim, Part, Value, dim_of, length_of, merged, require

RULES = Rules()


def conv_op(builder: Builder, weight: Tensor, bias: Any, groups: int, **given: Any) -> dict[str, Any]:
    axes = weight.dim() - 2
    attributes = {
        "weight": builder.store(weight),
        "bias": None if bias is None else builder.store(bias),
        "stride": [1] * axes,
        "padding": [0] * axes,
        "periodic": [False] * axes,
        "transposed": False,
    }
    return {"conv": attributes | given | ({"groups": groups} if groups > 1 else {})}


def _by_parts(x: Value) -> Value:
    """The same value, as a tensor with an axis for each part."""
    return x.at(x.node, [(part,) for part in x.parts])


def _holds_subcells(x: Value, dim: Dim) -> bool:
    """Whether an axis of the tensor is made of whole axes of space, of which some have channels inside."""
    if not dim or dim[0].role < 0:
        return False
    is_inside = (outer.role >= 0 for outer, inner in pairwise(dim) if inner.role == CHANNEL)
    return length_of(dim, CHANNEL) > 1 and all(is_inside) and all(x.is_whole(p) or p.role == CHANNEL for p in dim)


def on_finer_grid(builder: Builder, x: Value) -> Value:
    """Makes cells of the channels that a reshape has put inside an axis of space."""
    if not any(_holds_subcells(x, dim) for dim in x.dims):
        return x
    inside: dict[int, int] = {}
    dims = list(x.dims)
    first = 0
    for index, dim in enumerate(x.dims):
        if _holds_subcells(x, dim):
            inside |= {dim[place - 1].role: first + place for place, part in enumerate(dim) if part.role == CHANNEL}
            cells = [part.role for part in dim if part.role >= 0]
            factors = [x.parts[inside[axis]].length if axis in inside else 1 for axis in cells]
            dims[index] = tuple(Part(axis, x.sides[axis] * n) for axis, n in zip(cells, factors, strict=True))
        elif [part.role for part in dim] == [CHANNEL] and (axis := x.axis_by_place(index)) is not None:
            inside[axis] = first
            dims[index] = dim_of(axis, x.shape[index])
        first += len(dim)
    places = [inside[axis] for axis in sorted(inside)]
    factors = [x.parts[inside[axis]].length if axis in inside else 1 for axis in range(x.axes)]
    listed = _by_parts(x).numbered_channels().movedim(places, list(range(-len(places), 0)))
    return x.at(_scattered(builder, x, listed.reshape(-1, *factors)), dims)


def as_cells(builder: Builder, x: Value, index: int) -> Value:
    """Makes the channels along one axis of the tensor the innermost part of the last axis of space."""
    count = x.shape[index]
    last = x.axes - 1
    ordered = builder.select(x.node, x.channels, x.numbered_channels().movedim(index, 0))

    def finer(part: Part) -> Part:
        return part._replace(stride=part.stride * count) if part.role == last else part

    dims = [tuple(map(finer, dim)) for dim in x.dims]
    dims[index] = dim_of(last, count)
    return x.at(builder.emit({"reshape": x.channels // count}, ordered), dims)


def from_cells(builder: Builder, x: Value, index: int) -> Value:
    """The inverse of `as_cells`."""
    count = x.shape[index]

    def coarser(part: Part) -> Part:
        return part._replace(stride=part.stride // count) if part.role == x.axes - 1 else part

    dims = [tuple(map(coarser, dim)) for dim in x.dims]
    del dims[index]
    joined = x.at(builder.emit({"reshape": x.channels * count}, x.node), [dim_of(CHANNEL, count), *dims])
    order = list(range(1, len(x.dims)))
    order.insert(index, 0)
    return builder.permuted(joined, order)


@RULES.add("pixel_shuffle")
def _pixel_shuffle(builder: Builder, call: Call) -> Value:
    x = call.x
    require(x.is_field and x.axes == 2, "pixel_shuffle on other axes than [sample, channel, *space]")
    listed = torch.arange(x.channels).reshape(-1, *[call["upscale_factor"]] * 2)
    return Value.field(_scattered(builder, x, listed), call.shape)


def _scattered(builder: Builder, x: Value, listed: Tensor) -> int:
    """A transposed convolution that turns each cell into the `[channel, *space]` block of its `listed` channels.

    Where a linear layer made those channels, the convolution takes its weights and its place.
    """
    earlier, node = builder.look_through(x.node, "select")
    conv, source = builder.look_through(node, "conv")
    if conv is not None and None not in (earlier or []) and "groups" not in conv and not conv["transposed"]:
        rows = listed if earlier is None else torch.tensor(earlier)[listed]
        weight = builder.weights[conv["weight"]]
        bias = builder.weights.get(conv["bias"], torch.zeros(len(weight)))[rows].flatten(1)
        linear = {*weight.shape[2:], *conv["stride"]} == {1} and not any(conv["padding"])
        if linear and bool((bias == bias[:, :1]).all()):
            return _transposed(builder, source, weight.flatten(1)[rows], bias[:, 0] if bias.any() else None)
    ordered = builder.select(x.node, x.channels, listed)
    weight = torch.eye(listed[0].numel()).reshape(-1, 1, *listed.shape[1:]).repeat(len(listed), *[1] * listed.dim())
    op = conv_op(builder, weight, None, len(listed), stride=list(listed.shape[1:]), transposed=True)
    return builder.emit(op, ordered)


def _transposed(builder: Builder, source: int, weight: Tensor, bias: Tensor | None) -> int:
    """`weight` is `[out, *space, in]`."""
    op = conv_op(builder, weight.movedim(-1, 0), bias, 1, stride=list(weight.shape[1:-1]), transposed=True)
    return builder.emit(op, source)


def on_coarser_grid(builder: Builder, x: Value, indices: Sequence[int]) -> Value:
    """Makes channels of the places within blocks of cells, where these axes of the tensor hold such places."""
    places = {part for index in indices for part in x.dims[index] if part.role >= 0}
    if not places or any(part.stride > 1 or x.is_whole(part) for part in places):
        return x
    return as_channels(builder, x, places)


def as_channels(builder: Builder, x: Value, places: set[Part]) -> Value:
    """Each of `places` is the innermost part of an axis of space."""
    factors = [length_of(places, axis) for axis in range(x.axes)]
    node, numbers = _unshuffled(builder, x, factors)
    own = [part for part in x.parts if part.role == CHANNEL or part in places]
    roles = [part.role for part in own]
    split = numbers.reshape([part.length for part in sorted(own, key=lambda part: part.role)])
    listed = split.movedim(list(range(len(own))), sorted(range(len(own)), key=roles.__getitem__))

    def coarser(part: Part) -> Part:
        if part in places:
            return Part(CHANNEL, part.length)
        return part._replace(stride=part.stride // factors[part.role]) if part.role >= 0 else part

    return x.at(builder.select(node, builder.widths[node], listed), [merged(map(coarser, dim)) for dim in x.dims])


def _unshuffled(builder: Builder, x: Value, factors: list[int]) -> tuple[int, Tensor]:
    """A node with the blocks of `factors` cells as channels, and which of those each `[channel, *place]` of `x` is.

    All that is cut from one node shares one such node, so that the pieces can be joined again for nothing.
    """
    earlier, node = builder.look_through(x.node, "select")
    if earlier is None or None in earlier:
        node = x.node
        earlier = list(range(x.channels))
        builder.widths[node] = x.channels
    source, inner = builder.unshuffled.get(node, (node, (1,) * x.axes))
    channels = builder.widths[node] // prod(inner)
    block = tuple(outer * cells for outer, cells in zip(factors, inner, strict=True))
    blocks = next((known for known, key in builder.unshuffled.items() if key == (source, block)), None)
    if blocks is None:
        weight = torch.eye(prod(block)).repeat(channels, 1).reshape(-1, 1, *block)
        blocks = builder.emit(conv_op(builder, weight, None, channels, stride=list(block)), source)
        builder.unshuffled[blocks] = (source, block)
        builder.widths[blocks] = channels * prod(block)
    digits = [length for pair in zip(factors, inner, strict=True) for length in pair]
    numbers = torch.arange(channels * prod(block)).reshape(channels, *digits)
    numbers = numbers.permute(0, *range(2, 1 + len(digits), 2), *range(1, len(digits), 2))
    return blocks, numbers.reshape(-1, *factors)[earlier]


def linear_on_blocks(builder: Builder, x: Value, weight: Tensor, bias: Any) -> int | None:
    """If `x` is blocks of cells, one strided convolution that also applies a linear layer's `[out, in]` weights."""
    earlier, node = builder.look_through(x.node, "select")
    if node not in builder.unshuffled or None in (earlier or []):
        return None
    source, block = builder.unshuffled[node]
    columns = F.one_hot(torch.tensor(earlier or range(x.channels)), builder.widths[node])
    spread = (weight @ columns.to(weight)).reshape(len(weight), -1, *block)
    return builder.emit(conv_op(builder, spread, bias, 1, stride=list(block)), source)


@RULES.add("pixel_unshuffle")
def _pixel_unshuffle(builder: Builder, call: Call) -> Value:
    x = call.x
    require(x.is_field and x.axes == 2, "pixel_unshuffle on other axes than [sample, channel, *space]")
    node, listed = _unshuffled(builder, x, [call["downscale_factor"]] * 2)
    return Value.field(builder.select(node, builder.widths[node], listed), call.shape)

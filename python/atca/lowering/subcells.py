"""Depth-to-space: channels that a module has laid out as the cells of a finer grid."""

import torch
import torch.nn.functional as F
from torch import Tensor

from atca.lowering.builder import Builder, Call, Rules
from atca.lowering.layers import conv_op
from atca.lowering.layout import CHANNEL, Value, dim_of, length_of, require

RULES = Rules()


def on_finer_grid(builder: Builder, x: Value) -> Value:
    """Makes cells of the channels that a reshape has put inside an axis of space."""
    roles = [[part.role for part in dim] for dim in x.dims]
    inside = {own[0]: index for index, own in enumerate(roles) if own[1:] == [CHANNEL] and own[0] >= 0}
    if not inside:
        return x
    for index, own in enumerate(roles):
        if own == [CHANNEL] and (axis := x.axis_by_place(index)) is not None:
            inside[axis] = index
    indices = [inside[axis] for axis in sorted(inside)]
    factors = [length_of(x.dims[inside[axis]], CHANNEL) if axis in inside else 1 for axis in range(x.axes)]
    listed = x.numbered_channels().movedim(indices, list(range(-len(indices), 0))).reshape(-1, *factors)
    dims = list(x.dims)
    for axis, index in inside.items():
        dims[index] = dim_of(axis, x.shape[index])
    return x.at(_scattered(builder, x, listed), dims)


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
    return _transposed(builder, x.node, F.one_hot(listed, x.channels).float(), None)


def _transposed(builder: Builder, source: int, weight: Tensor, bias: Tensor | None) -> int:
    """`weight` is `[out, *space, in]`."""
    op = conv_op(builder, weight.movedim(-1, 0), bias, 1, stride=list(weight.shape[1:-1]), transposed=True)
    return builder.emit(op, source)

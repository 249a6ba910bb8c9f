"""Convolutions, pooling, resizing, and the ops of `atca.nn.ops`."""

from math import gcd, isclose
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from atca.exporting.lowering.builder import Builder, Call, Rules
from atca.exporting.lowering.layout import CHANNEL, Value, dim_of, length_of, only_channels, require
from atca.exporting.lowering.subcells import conv_op, linear_on_blocks, on_coarser_grid
from atca.exporting.lowering.views import padded

RULES = Rules()


def _field(call: Call, axes: int | None = None) -> Value:
    """The input of an op that works on `axes` axes of space."""
    x = call.x
    require(x.is_field and axes in (None, x.axes), f"{call.name} on other axes than [sample, channel, *space]")
    return x


def frames_in_batch(x: Value) -> int:
    """How many groups of channels, such as frames, the module has folded into the batch."""
    return length_of(x.dims[0], CHANNEL)


def _fields(call: Call, axes: int | None = None) -> Value:
    """The same for an op that can take frames in the batch, which it gets as further channels."""
    x = call.x
    if frames_in_batch(x) > 1:
        x = x.at(x.node, [tuple(part for part in x.dims[0] if part.role != CHANNEL), *x.dims[1:]])
        require(only_channels(x.dims[1]), f"{call.name} on other axes than [sample, channel, *space]")
        x = x.at(x.node, x.with_dim(1, dim_of(CHANNEL, call.x.channels)))
    return _field(call.changed(**{next(iter(call.arguments)): x}), axes)


def _layer(builder: Builder, call: Call, op: dict[str, Any], source: int) -> Value:
    result = Value.field(builder.emit(op, source), call.shape)
    return result.at(result.node, result.with_dim(0, call.x.dims[0]))


def _per_axis(values: list[int], axes: int) -> list[int]:
    return list(values) * axes if len(values) == 1 else list(values)


def _for_each_group(tensor: Any, groups: int) -> Any:
    """A layer's weights or bias, for a layer that does the same to several groups of channels."""
    require(not isinstance(tensor, Value), "weights that depend on the input")
    return tensor if tensor is None or groups == 1 else torch.cat([tensor] * groups)


def pointwise(builder: Builder, x: Value, index: int, weight: Any, bias: Any = None, groups: int = 1) -> Value:
    """`[out, in]` weights times one axis, whatever the layout of the others."""
    require(isinstance(weight, Tensor), "weights that depend on the input")
    x = on_coarser_grid(builder, x, [index])
    require(only_channels(x.dims[index]), "a linear layer across another axis than the channels")
    heads = x.channels // x.shape[index]

    def multiplied(x: Value) -> Value:
        node = linear_on_blocks(builder, x, weight.flatten(1), bias) if heads == groups == 1 else None
        if node is None:
            kernel = _for_each_group(weight, heads).reshape(-1, weight.shape[1], *[1] * x.axes)
            node = builder.emit(conv_op(builder, kernel, _for_each_group(bias, heads), heads * groups), x.node)
        return x.at(node, x.with_dim(-1, dim_of(CHANNEL, len(weight))))

    return builder.moved_last(x, [index], multiplied)


@RULES.add(*(f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)))
def _conv(builder: Builder, call: Call) -> Value:
    x = call.x
    weight = call["weight"]
    groups = call["groups"]
    transposed = "transpose" in call.name
    require(isinstance(weight, Tensor), "weights that depend on the input")
    kernel = weight.shape[2:]
    stride, dilation = (_per_axis(call[name], len(kernel)) for name in ("stride", "dilation"))
    x = on_coarser_grid(builder, x, [-1 - len(kernel)])
    if isinstance(call["padding"], str):
        spans = [(call["padding"] == "same") * gap * (taps - 1) for gap, taps in zip(dilation, kernel, strict=True)]
        padding = [span // 2 for span in spans]
        x = padded(builder, x, {2 + axis: (0, 1) for axis, span in enumerate(spans) if span % 2}, "zeros")
    else:
        padding = _per_axis(call["padding"], len(kernel))
    extra = _per_axis(call.get("output_padding", [0]), len(kernel))
    is_pointwise = {*kernel, *stride} == {1} and not any(padding + extra)
    if is_pointwise and (
        transposed or not x.is_field or builder.look_through(x.node, "select")[1] in builder.unshuffled
    ):
        if transposed:
            weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        return pointwise(builder, x, -1 - len(kernel), weight, call["bias"], groups)

    call = call.changed(input=x, stride=stride, padding=padding, dilation=dilation)
    if len(kernel) == x.axes + 1 == len(x.dims) - 2 and x.are_the_channels([1, 2]) and not transposed and groups == 1:
        return _across_frames(builder, call)
    _fields(call, len(kernel))
    require(not transposed or set(dilation) == {1}, "a dilated transposed convolution")
    if any(extra):
        weight = F.pad(weight, [taps for cells in reversed(extra) for taps in (0, cells)])
    source, padding, periodic = _absorb_pad(builder, x.node, padding, (weight, stride) if transposed else None)
    given = {"stride": stride, "padding": padding, "periodic": periodic, "transposed": transposed}
    spacing = {"dilation": dilation} if set(dilation) != {1} else {}
    frames = frames_in_batch(x)
    weight, bias = (_for_each_group(tensor, frames) for tensor in (weight, call["bias"]))
    return _layer(builder, call, conv_op(builder, weight, bias, frames * groups, **given, **spacing), source)


def _across_frames(builder: Builder, call: Call) -> Value:
    """A convolution whose first axis is not one of space, but a second axis of channels such as a history's frames."""
    x = call.x
    weight = call["weight"]
    _, channels, frames, *sides = x.shape
    first = {name: call[name][0] for name in ("stride", "padding", "dilation")}
    taps = F.conv1d(torch.eye(frames)[:, None], torch.eye(weight.shape[2])[:, None], **first)
    weight = torch.einsum("oik...,fkg->ogif...", weight, taps.to(weight)).flatten(2, 3).flatten(0, 1)
    bias = None if call["bias"] is None else call["bias"].repeat_interleave(call.shape[2])
    _field(call.changed(input=x.reshaped([x.shape[0], channels * frames, *sides])))
    op = conv_op(builder, weight, bias, 1, **{name: call[name][1:] for name in first})
    shape = [call.shape[0], len(weight), *call.shape[3:]]
    return Value.field(builder.emit(op, x.node), shape).reshaped(call.shape)


def _absorb_pad(
    builder: Builder, node: int, padding: list[int], transposed: tuple[Tensor, list[int]] | None
) -> tuple[int, list[int], list[bool]]:
    """A convolution's source, padding and periodic axes, if it takes over the pad before it wherever it can."""
    (pad, source) = builder.look_through(node, "pad")
    apart = (node, padding, [False] * len(padding))
    if pad is None or pad["before"] != pad["after"] or min(pad["before"]) < 0:
        return apart
    wraps = pad["mode"] == "circular"
    joint = list(padding)
    for axis, cells in enumerate(pad["before"]):
        if transposed is not None and cells:
            taps = transposed[0].shape[2 + axis]
            stride = transposed[1][axis]
            joint[axis] -= cells * stride
            if joint[axis] < 0 or (taps - 1 - joint[axis]) // stride > cells:
                return apart
        elif cells:
            joint[axis] += cells
            if wraps and padding[axis]:
                return apart
    return (
        (source, joint, [wraps and cells > 0 for cells in pad["before"]]) if wraps or pad["mode"] == "zeros" else apart
    )


@RULES.add(*(f"{kind}_pool{axes}d" for kind in ("avg", "max") for axes in (1, 2, 3)))
def _pool(builder: Builder, call: Call) -> Value:
    x = _fields(call, int(call.name[-2]))
    size = _per_axis(call["kernel_size"], x.axes)
    plain = not any(call["padding"]) and set(call.get("dilation", [1])) == {1} and not call.get("divisor_override")
    require(plain and _per_axis(call["stride"] or size, x.axes) == size, "overlapping, padded or dilated pooling")
    kind = "max" if call.name.startswith("max") else "mean"
    return _layer(builder, call, {"pool": {"kind": kind, "size": size, "ceil": call["ceil_mode"]}}, x.node)


@RULES.add("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
def _adaptive_pool(builder: Builder, call: Call) -> Value:
    x = _fields(call, int(call.name[-2]))
    size, rests = zip(*map(divmod, x.sides, call.shape[2:]), strict=True)
    require(not any(rests), "adaptive pooling into blocks that overlap")
    return _layer(builder, call, {"pool": {"kind": "mean", "size": list(size), "ceil": False}}, x.node)


@RULES.add(
    *(f"{kind}{axes}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for axes in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
)
def _resize(builder: Builder, call: Call) -> Value:
    x = _fields(call)
    sides = call.shape[2:]
    whole = (
        isclose(f * old, new) for f, old, new in zip(call.get("scale_factors") or [], x.sides, sides, strict=False)
    )
    require(all(whole), "a scale factor that does not give a whole number of cells")
    if "linear" in call.name:
        mode = "linear_corners" if call["align_corners"] else "linear"
    else:
        mode = "nearest_exact" if "exact" in call.name else "nearest"
    old, new = (
        [side // gcd(side, other) for side, other in zip(*pair, strict=True)]
        for pair in ((x.sides, sides), (sides, x.sides))
    )
    return _layer(builder, call, {"resize": {"from": old, "to": new, "mode": mode}}, x.node)


@RULES.add("spectral")
def _spectral(builder: Builder, call: Call) -> Value:
    bypass = None if call["bypass"] is None else builder.store(call["bypass"])
    op = {"spectral": {"weight": builder.store(call["weight"]), "bypass": bypass}}
    return _layer(builder, call, op, _field(call).node)


@RULES.add("attention")
def _attention(builder: Builder, call: Call) -> Value:
    return _layer(builder, call, {"attention": {"heads": call["heads"]}}, _field(call).node)


@RULES.add("cross_attention")
def _cross_attention(builder: Builder, call: Call) -> Value:
    operands = [_field_or_constant(builder, call[name]) for name in ("queries", "context")]
    return Value.field(builder.emit({"attention": {"heads": call["heads"]}}, *operands), call.shape)


def _field_or_constant(builder: Builder, operand: Value | Tensor) -> int:
    if isinstance(operand, Value):
        require(operand.is_field, "cross_attention on other axes than [sample, channel, *space]")
        return operand.node
    require(bool((operand == operand[:1]).all()), "a constant that differs from sample to sample")
    return builder.emit({"constant": builder.store(operand[0])})


@RULES.add("step_bias")
def _step_bias(builder: Builder, call: Call) -> Value:
    return builder.apply({"step_bias": builder.store(call["table"])}, _field(call))


@RULES.add("depth_conv")
def _depth_conv(builder: Builder, call: Call) -> Value:
    op = {"depth_conv": {"weight": builder.store(call["weight"]), "bias": builder.store(call["bias"])}}
    return _layer(builder, call, op, _field(call).node)

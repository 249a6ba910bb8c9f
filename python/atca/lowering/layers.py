"""Convolutions, pooling, resizing, attention, and the ops of `atca.nn.ops`."""

from math import gcd, isclose
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from atca.lowering.builder import Builder, Call, Rules
from atca.lowering.constants import with_constant
from atca.lowering.layout import CHANNEL, SAMPLE, Value, dim_of, only_channels, require
from atca.lowering.views import padded

RULES = Rules()


def _field(call: Call, axes: int | None = None) -> Value:
    """The input of an op that works on `axes` axes of space."""
    x = call.x
    require(x.is_field and axes in (None, x.axes), f"{call.name} on other axes than [sample, channel, *space]")
    return x


def _layer(builder: Builder, call: Call, op: dict[str, Any], source: int) -> Value:
    return Value.field(builder.emit(op, source), call.shape)


def _per_axis(values: list[int], axes: int) -> list[int]:
    return list(values) * axes if len(values) == 1 else list(values)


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


def pointwise(builder: Builder, x: Value, index: int, weight: Any, bias: Any = None, groups: int = 1) -> Value:
    """`[out, in]` weights times one axis, whatever the layout of the others."""
    require(isinstance(weight, Tensor), "weights that depend on the input")
    require(x.are_the_channels([index]), "a linear layer across another axis than the channels")
    op = conv_op(builder, weight.reshape(*weight.shape[:2], *[1] * x.axes), bias, groups)
    return x.at(builder.emit(op, x.node), x.with_dim(index, dim_of(CHANNEL, len(weight))))


@RULES.add(*(f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)))
def _conv(builder: Builder, call: Call) -> Value:
    x, weight, groups, transposed = call.x, call["weight"], call["groups"], "transpose" in call.name
    require(isinstance(weight, Tensor), "weights that depend on the input")
    kernel = weight.shape[2:]
    stride, dilation = (_per_axis(call[name], len(kernel)) for name in ("stride", "dilation"))
    if isinstance(call["padding"], str):
        spans = [(call["padding"] == "same") * gap * (taps - 1) for gap, taps in zip(dilation, kernel, strict=True)]
        padding = [span // 2 for span in spans]
        x = padded(builder, x, {2 + axis: (0, 1) for axis, span in enumerate(spans) if span % 2}, "zeros")
    else:
        padding = _per_axis(call["padding"], len(kernel))
    extra = _per_axis(call.get("output_padding", [0]), len(kernel))
    if {*kernel, *stride} == {1} and not any(padding + extra) and (transposed or not x.is_field):
        if transposed:
            weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        return pointwise(builder, x, -1 - len(kernel), weight, call["bias"], groups)

    _field(call, len(kernel))
    require(not transposed or set(dilation) == {1}, "a dilated transposed convolution")
    if any(extra):
        weight = F.pad(weight, [taps for cells in reversed(extra) for taps in (0, cells)])
    source, padding, periodic = _absorb_pad(builder, x.node, padding, (weight, stride) if transposed else None)
    given = {"stride": stride, "padding": padding, "periodic": periodic, "transposed": transposed}
    spacing = {"dilation": dilation} if set(dilation) != {1} else {}
    return _layer(builder, call, conv_op(builder, weight, call["bias"], groups, **given, **spacing), source)


def _absorb_pad(
    builder: Builder, node: int, padding: list[int], transposed: tuple[Tensor, list[int]] | None
) -> tuple[int, list[int], list[bool]]:
    """A convolution's source, padding and periodic axes, if it takes over the pad before it wherever it can."""
    (pad, source), apart = builder.look_through(node, "pad"), (node, padding, [False] * len(padding))
    if pad is None or pad["before"] != pad["after"] or min(pad["before"]) < 0:
        return apart
    wraps, joint = pad["mode"] == "circular", list(padding)
    for axis, cells in enumerate(pad["before"]):
        if transposed is not None and cells:
            taps, stride = transposed[0].shape[2 + axis], transposed[1][axis]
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
    x = _field(call, int(call.name[-2]))
    size = _per_axis(call["kernel_size"], x.axes)
    plain = not any(call["padding"]) and set(call.get("dilation", [1])) == {1} and not call.get("divisor_override")
    require(plain and _per_axis(call["stride"] or size, x.axes) == size, "overlapping, padded or dilated pooling")
    kind = "max" if call.name.startswith("max") else "mean"
    return _layer(builder, call, {"pool": {"kind": kind, "size": size, "ceil": call["ceil_mode"]}}, x.node)


@RULES.add("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
def _adaptive_pool(builder: Builder, call: Call) -> Value:
    x = _field(call, int(call.name[-2]))
    size, rests = zip(*map(divmod, x.sides, call.shape[2:]), strict=True)
    require(not any(rests), "adaptive pooling into blocks that overlap")
    return _layer(builder, call, {"pool": {"kind": "mean", "size": list(size), "ceil": False}}, x.node)


@RULES.add(
    *(f"{kind}{axes}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for axes in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
)
def _resize(builder: Builder, call: Call) -> Value:
    x, sides = _field(call), call.shape[2:]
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


@RULES.add("scaled_dot_product_attention")
def _scaled_dot_product_attention(builder: Builder, call: Call) -> Value:
    queries, keys, values = (call[name] for name in ("query", "key", "value"))
    plain = call["attn_mask"] is None and not call["is_causal"] and not call["dropout_p"]
    alike = all(isinstance(part, Value) and part.dims == call.x.dims for part in (keys, values))
    *outer, tokens, width = queries.dims
    among_cells = all(part.role in (SAMPLE, CHANNEL) for dim in outer for part in dim) and only_channels(width)
    among_cells &= all(part.role >= 0 for part in tokens)
    require(plain and alike and among_cells, "any attention but that of all of a sample's cells to one another")
    if call["scale"] is not None:
        queries = with_constant(builder, "mul", queries, call["scale"] * queries.shape[-1] ** 0.5)
    joined = builder.concat([part.node for part in (queries, keys, values)])
    return queries.at(builder.emit({"attention": {"heads": queries.channels // queries.shape[-1]}}, joined))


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

"""Normalisations and softmax, and the sums and means from which people write their own."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from atca.exporting.lowering.builder import VECTOR, Builder, Call, Rules, in_vectors
from atca.exporting.lowering.cellwise import combined, unary
from atca.exporting.lowering.constants import with_constant
from atca.exporting.lowering.layers import frames_in_batch, pointwise
from atca.exporting.lowering.layout import CHANNEL, SAMPLE, Value, dim_of, length_of, merged, only_channels, require
from atca.exporting.lowering.norm_forms import Norm
from atca.exporting.lowering.subcells import on_coarser_grid

RULES = Rules()

HIDDEN = -1e9
"""A score that gets no weight in a softmax. A file holds only finite numbers."""


def _affine(builder: Builder, x: Value, weight: Any, bias: Any) -> Value:
    for how, constant in (("mul", weight), ("add", bias)):
        require(not isinstance(constant, Value), "weights that depend on the input")
        x = x if constant is None else with_constant(builder, how, x, constant)
    return x


def _grouped(
    builder: Builder,
    x: Value,
    groups: int,
    epsilon: float,
    unbiased: bool = False,
    weight: Any = None,
    bias: Any = None,
) -> Value:
    weight = builder.store(torch.ones(x.channels) if weight is None else weight)
    bias = builder.store(torch.zeros(x.channels) if bias is None else bias)
    op = {"groups": groups, "epsilon": epsilon, "weight": weight, "bias": bias}
    return builder.apply({"group_norm": op | ({"unbiased": True} if unbiased else {})}, x)


@RULES.add("group_norm")
def _group_norm(builder: Builder, call: Call) -> Value:
    x = on_coarser_grid(builder, call.x, [1])
    frames = frames_in_batch(x)
    require(
        only_channels(x.dims[1]) and frames * x.shape[1] == x.channels, "groups along another axis than the channels"
    )
    require(length_of(x.dims[0], SAMPLE) * frames == x.shape[0], "a norm over other axes than those of one sample")
    affine = {name: call[name] for name in ("weight", "bias") if call[name] is not None}
    require(not any(isinstance(tensor, Value) for tensor in affine.values()), "weights that depend on the input")
    if frames > 1:
        affine = {name: tensor.repeat(frames) for name, tensor in affine.items()}
    return _grouped(builder, x, frames * call.get("num_groups", x.shape[1]), call["eps"], **affine)


@RULES.add("batch_norm", "instance_norm")
def _batch_norm(builder: Builder, call: Call) -> Value:
    if call.get("use_input_stats"):
        return _group_norm(builder, call)
    require(not call.get("training"), "BatchNorm with the statistics of the batch")
    mean, variance, weight, bias = (call[name] for name in ("running_mean", "running_var", "weight", "bias"))
    require(not any(isinstance(x, Value) for x in (mean, variance, weight, bias)), "weights that depend on the input")
    gain = (variance.double() + call["eps"]).rsqrt() * (1 if weight is None else weight)
    offset = (0 if bias is None else bias) - mean * gain
    return _affine(builder, call.x, *(values.reshape(-1, *[1] * (len(call.shape) - 2)) for values in (gain, offset)))


@RULES.add("channel_norm")
def _channel_norm(builder: Builder, call: Call) -> Value:
    require(call.x.are_the_channels([1]), "a norm over another axis than the channels")
    return builder.apply({"layer_norm": {"epsilon": call["epsilon"]}}, call.x)


@RULES.add("layer_norm", "rms_norm")
def _layer_norm(builder: Builder, call: Call) -> Value:
    indices = tuple(range(len(call.shape) - len(call["normalized_shape"]), len(call.shape)))
    epsilon = torch.finfo(call.node.meta["val"].dtype).eps if call["eps"] is None else call["eps"]
    x = on_coarser_grid(builder, call.x, indices)
    result = normalised(builder, x, Norm(indices, centred=call.name == "layer_norm", epsilon=epsilon))
    if result is None:
        require(
            all(only_channels(x.dims[index]) for index in indices), f"{call.name} over other axes than the channels"
        )
        x = combined(builder, "sub", x, _mean(builder, x, indices)) if call.name == "layer_norm" else x
        square = with_constant(builder, "add", _mean(builder, combined(builder, "mul", x, x), indices), epsilon)
        result = combined(builder, "mul", x, unary(builder, square, "sqrt", "reciprocal"))
    return _affine(builder, result, call["weight"], call.get("bias"))


def _groups(count: int) -> dict[str, int]:
    return {"groups": count} if count > 1 else {}


def normalised(builder: Builder, x: Value, norm: Norm) -> Value | None:
    """The norm as one of the engine's ops, if it is over a cell's channels, or over channels and all of space."""
    parts = [part for index in norm.indices for part in x.dims[index]]
    width = length_of(parts, CHANNEL)
    groups = x.channels // width
    if length_of(parts) != width:
        is_whole = length_of(parts) == width * prod(x.sides) and all(part.role >= CHANNEL for part in parts)
        if not (is_whole and norm.centred and norm.epsilon > 0 and norm.floor == 0):
            return None
        return builder.moved_last(x, norm.indices, lambda x: _grouped(builder, x, groups, norm.epsilon, norm.unbiased))
    has_op = norm.epsilon > 0 and norm.floor == 0 if norm.centred else max(norm.epsilon, norm.floor) > 0
    if not has_op or width == 1 or (groups > 1 and width % VECTOR):
        return None
    # The engine's ops divide by a mean square, and this one by so many of those.
    squares = width if norm.sums else width / (width - norm.unbiased)
    attributes = {"epsilon": norm.epsilon / squares} | _groups(groups)
    op = {"layer_norm": attributes} if norm.centred else {"rms_norm": attributes | {"floor": norm.floor / squares**0.5}}
    result = builder.moved_last(x, norm.indices, lambda x: builder.apply(op, x))
    return result if squares == 1 else with_constant(builder, "mul", result, squares**-0.5)


@RULES.add("softmax", "_softmax")
def _softmax(builder: Builder, call: Call) -> Value:
    require(only_channels(call.x.dims[call["dim"]]), "a softmax over another axis than the channels, outside attention")
    width = call.x.shape[call["dim"]]
    groups = call.x.channels // width
    wider = width if groups == 1 else in_vectors(width)

    def of_groups(x: Value) -> Value:
        node = builder.padded_groups(x.node, groups, width, wider)
        if wider > width:
            node = builder.emit({"shift": builder.store(HIDDEN * (torch.arange(wider) >= width).repeat(groups))}, node)
        return x.at(builder.padded_groups(builder.emit({"softmax": _groups(groups)}, node), groups, wider, width))

    return builder.moved_last(call.x, [call["dim"]], of_groups)


def _mean(builder: Builder, x: Value, indices: Sequence[int]) -> Value:
    """Averages over some channels, and over whole axes of space or blocks of cells. The axes stay, with length one."""
    parts = [part for index in indices for part in x.dims[index]]
    require(all(part.role >= CHANNEL for part in parts), "a sum or a mean over the batch")
    size = [length_of(parts, axis) for axis in range(x.axes)]
    is_block = all(part.stride < size[part.role] for part in parts if part.role >= 0)
    require(is_block, "a sum or a mean over cells that are not neighbours")
    if set(size) != {1}:
        dims = [
            merged(
                part._replace(stride=part.stride // size[part.role]) if part.role >= 0 else part
                for part in dim
                if part.role < 0 or index not in indices
            )
            for index, dim in enumerate(x.dims)
        ]
        x = x.at(builder.emit({"pool": {"kind": "mean", "size": size, "ceil": False}}, x.node), dims)
    width = length_of(parts, CHANNEL)

    def of_last_axes(x: Value) -> Value:
        others = x.dims[: -len(indices)]
        flat = x.at(x.node, [*others, dim_of(CHANNEL, width)])
        node = pointwise(builder, flat, -1, torch.full((1, width), 1 / width)).node
        return x.at(node, [*others, *[()] * len(indices)])

    return x if width == 1 else builder.moved_last(x, indices, of_last_axes)


def summed(builder: Builder, x: Value, indices: Sequence[int]) -> Value:
    return with_constant(builder, "mul", _mean(builder, x, indices), prod(x.shape[index] for index in indices))


@RULES.add("mean", "sum", "var", "std", "linalg_vector_norm")
def _reduction(builder: Builder, call: Call) -> Value:
    x = call.x
    indices = sorted(index % len(x.dims) for index in call.get("dim") or range(len(x.dims)))
    count = prod(x.shape[index] for index in indices)
    factor = 1.0
    if call.name in ("var", "std"):
        correction = call.get("unbiased", call.get("correction"))
        require(count > 1, "the variance of one value")
        x = combined(builder, "sub", x, _mean(builder, x, indices))
        factor = count / (count - (1 if correction is None else correction))
    elif call.name != "mean":
        require(call.get("ord", 2) == 2, "another norm than the Euclidean")
        factor = count
    squares = call.name not in ("mean", "sum")
    result = _mean(builder, combined(builder, "mul", x, x) if squares else x, indices)
    result = result if factor == 1 else with_constant(builder, "mul", result, factor)
    return unary(builder, result, *["sqrt"] * (squares and call.name != "var")).reshaped(call.shape)

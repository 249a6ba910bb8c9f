"""Normalisations, and the sums and means from which people write their own."""

from math import prod
from typing import Any

import torch

from atca.lowering.builder import Builder, Call, Rules
from atca.lowering.cellwise import combined, unary
from atca.lowering.constants import with_constant
from atca.lowering.layers import pointwise
from atca.lowering.layout import SAMPLE, Value, length_of, require

RULES = Rules()


def _affine(builder: Builder, x: Value, weight: Any, bias: Any) -> Value:
    for how, constant in (("mul", weight), ("add", bias)):
        require(not isinstance(constant, Value), "weights that depend on the input")
        x = x if constant is None else with_constant(builder, how, x, constant)
    return x


def _grouped(builder: Builder, x: Value, groups: int, epsilon: float, weight: Any = None, bias: Any = None) -> Value:
    require([part.role for part in x.dims[0]] == [SAMPLE], "a norm over other axes than those of one sample")
    weight = builder.store(torch.ones(x.channels) if weight is None else weight)
    bias = builder.store(torch.zeros(x.channels) if bias is None else bias)
    return builder.apply({"group_norm": {"groups": groups, "epsilon": epsilon, "weight": weight, "bias": bias}}, x)


@RULES.add("group_norm")
def _group_norm(builder: Builder, call: Call) -> Value:
    require(call.x.are_the_channels([1]), "groups along another axis than the channels")
    return _grouped(builder, call.x, call.get("num_groups", call.x.channels), call["eps"], call["weight"], call["bias"])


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
    x, count = call.x, len(call["normalized_shape"])
    epsilon = torch.finfo(call.node.meta["val"].dtype).eps if call["eps"] is None else call["eps"]
    if x.are_the_channels(range(-count, 0)):
        x = builder.apply({call.name: {"epsilon": epsilon} | ({"floor": 0.0} if call.name == "rms_norm" else {})}, x)
    else:
        whole = call.name == "layer_norm" and count == len(x.dims) - 1
        require(whole, f"{call.name} over other axes than a cell's channels")
        x = _grouped(builder, x, 1, epsilon)
    return _affine(builder, x, call["weight"], call.get("bias"))


def _mean(builder: Builder, x: Value, indices: list[int]) -> Value:
    """Averages over all channels or all of space. The axes stay, with length one."""
    dims = [() if index in indices else dim for index, dim in enumerate(x.dims)]
    if x.are_the_channels(indices):
        flat = x.at(x.node, [*dims, tuple(part for index in indices for part in x.dims[index])])
        return x.at(pointwise(builder, flat, -1, torch.full((1, x.channels), 1 / x.channels)).node, dims)
    parts = [part for index in indices for part in x.dims[index]]
    require(all(part.role >= 0 for part in parts), "a sum or a mean over anything but the channels, or space")
    size = [length_of(parts, axis) for axis in range(x.axes)]
    return x.at(builder.emit({"pool": {"kind": "mean", "size": size, "ceil": False}}, x.node), dims)


@RULES.add("mean", "sum", "var", "std", "linalg_vector_norm")
def _reduction(builder: Builder, call: Call) -> Value:
    x = call.x
    indices = sorted(index % len(x.dims) for index in call.get("dim") or range(len(x.dims)))
    count, factor = prod(x.shape[index] for index in indices), 1.0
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

"""Adds a constant to a value, multiplies by one, or bounds the value by one."""

from math import pi

import torch
from torch import Tensor

from atca.exporting.lowering.builder import Builder
from atca.exporting.lowering.layout import Value, require

_CHANNELWISE = {"add": "shift", "mul": "scale", "max": "at_least", "min": "at_most"}


def with_constant(builder: Builder, how: str, x: Value, constant: Tensor | float) -> Value:
    """`how` is `add`, `mul`, `min` or `max`. The constant has no more axes than `x`."""
    constant = torch.as_tensor(constant)
    require(not constant.is_complex(), "a complex constant in this op")
    require(bool(constant.isfinite().all()), "a constant that is not finite")
    constant = _without_repeats(constant.reshape((1,) * (len(x.dims) - constant.dim()) + constant.shape))
    x = builder.spread(x, constant.shape)
    if constant.shape.numel() == 1:
        field = constant.reshape(1, 1, *[1] * x.axes)
    else:
        field = _without_repeats(x.to_engine(constant.expand(x.shape)))
    require(len(field) == 1, "a constant that differs from sample to sample")
    if field.shape[2:].numel() == 1:
        return builder.apply({_CHANNELWISE[how]: builder.store(field.flatten().expand(x.channels))}, x)
    field = field[0].expand(x.channels, *x.sides)
    if how == "add":
        return _shifted(builder, x, field)
    zeros = x.at(builder.select(x.node, x.channels, torch.full([x.channels], -1)))
    return x.at(builder.emit({"binary": how}, x.node, _shifted(builder, zeros, field).node))


def _without_repeats(constant: Tensor) -> Tensor:
    for axis in range(constant.dim()):
        if bool((constant == constant.narrow(axis, 0, 1)).all()):
            constant = constant.narrow(axis, 0, 1)
    return constant


def _shifted(builder: Builder, x: Value, field: Tensor) -> Value:
    slopes = _slopes(field) if x.sides == builder.grid and min(x.sides) > 2 else None
    if slopes is None:
        return builder.apply({"cell_shift": builder.store(field)}, x)
    # One grid cannot tell whether the last cell lies on the domain's end, but a domain's length is seldom odd.
    lengths = [slopes * (torch.tensor(x.sides) - closed) for closed in (0, 1)]
    closed = _is_round(lengths[1]) and not _is_round(lengths[0])
    x = builder.apply({"ramp": {"weight": builder.store(lengths[closed]), "closed": closed}}, x)
    origin = field.flatten(1)[:, 0]
    return builder.apply({"shift": builder.store(origin)}, x) if origin.any() else x


def _slopes(field: Tensor) -> Tensor | None:
    """The `[channel, axis]` change from one cell to the next, if that is the same everywhere."""
    field, sides = field.double(), field.shape[1:]
    origin = field.flatten(1)[:, :1]
    ends = torch.stack([field.select(1 + axis, -1).reshape(len(field), -1)[:, 0] for axis in range(len(sides))], 1)
    slopes = (ends - origin) / (torch.tensor(sides) - 1)
    cells = torch.stack(torch.meshgrid([torch.arange(side) for side in sides], indexing="ij")).flatten(1)
    errors = (origin + slopes @ cells.double() - field.flatten(1)).abs().amax(1)
    return slopes if bool((errors <= 1e-6 * field.flatten(1).abs().amax(1)).all()) else None


def _is_round(lengths: Tensor) -> bool:
    return any(torch.allclose(lengths / unit, (lengths / unit).round()) for unit in (1, pi))

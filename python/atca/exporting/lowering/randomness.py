"""Normal noise, which the engine draws from its own seeded generator. Any other random op is refused."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from atca.exporting.lowering.builder import Builder
from atca.exporting.lowering.cellwise import combined
from atca.exporting.lowering.constants import with_constant
from atca.exporting.lowering.layout import CHANNEL, RefusalError, Value, dim_of, length_of, only_channels, require

NORMAL = ("randn", "randn_like", "normal")

FIRST_STREAM = 64
"""The streams before this one belong to a denoiser's steps."""


def is_random(op: Any) -> bool:
    """Whether an op always draws numbers. Dropout and attention do so only in training."""
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    return is_tagged and not any(word in op.__name__ for word in ("dropout", "attention"))


def mean_and_deviation(arguments: Mapping[str, Any]) -> tuple[Any, Any]:
    return arguments.get("mean", 0.0), arguments.get("std", 1.0)


def noise(builder: Builder, shape: Sequence[int], arguments: Mapping[str, Any], earlier: Iterable[Value]) -> Value:
    """A tensor of noise. It is laid out like the first of the `earlier` values that its shape fits."""
    require(builder.noise is not None, "noise outside a base model")
    assert builder.noise is not None
    fitting = next(filter(None, (_laid_out(shape, x) for x in earlier)), None)
    if fitting is None:
        raise RefusalError(f"noise of the shape {list(shape)}, whose axes match those of no tensor before it")
    op = {"noise": {"channels": fitting.channels, "stream": FIRST_STREAM + len(builder.noise)}}
    result = fitting.at(builder.emit(op, *[fitting.node] * (set(fitting.sides) != {1})))
    builder.noise.append(result)
    mean, deviation = mean_and_deviation(arguments)
    for how, operand, neutral in (("mul", deviation, 1), ("add", mean, 0)):
        if isinstance(operand, Value):
            result = combined(builder, how, result, operand)
        elif isinstance(operand, Tensor) or operand != neutral:
            result = with_constant(builder, how, result, operand)
    return result


def _laid_out(shape: Sequence[int], like: Value) -> Value | None:
    """The noise has all the cells of `like` or none, any channels, and perhaps no axis for the samples."""
    if len(shape) > len(like.dims):
        return None
    dims = []
    for length, dim in zip(shape, like.dims[len(like.dims) - len(shape) :], strict=True):
        if not only_channels(dim) and length not in (1, length_of(dim)):
            return None
        dims.append(dim_of(CHANNEL, length) if only_channels(dim) or length == 1 else dim)
    layout = like.at(like.node, dims)
    return layout if layout.sides == like.sides or set(layout.sides) == {1} else None

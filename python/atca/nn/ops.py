"""The two operations that depend on the schedule.

They are registered with PyTorch so that `torch.export` keeps each as one node, and they differentiate through
their plain definitions.
"""

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("atca", "DEF")
_LIBRARY.define("step_bias(Tensor x, Tensor table, Tensor step) -> Tensor")
_LIBRARY.define("depth_conv(Tensor x, Tensor weight, Tensor bias, Tensor depth) -> Tensor")


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    """Gives `[..., channel]` one trailing axis for each spatial axis of `like`."""
    return values.reshape(*values.shape, *[1] * (like.dim() - 2))


def _step_bias(x: Tensor, table: Tensor, step: Tensor) -> Tensor:
    return x + per_channel(table.index_select(0, step.clamp(max=len(table) - 1).reshape(1)), x)


def _depth_conv(x: Tensor, weight: Tensor, bias: Tensor, depth: Tensor) -> Tensor:
    every_depth = torch.einsum("doi,bi...->bdo...", weight, x) + per_channel(bias, x)
    row = (depth.clamp(1, len(weight)) - 1).unsqueeze(1).expand(-1, 1, *every_depth.shape[2:])
    return every_depth.gather(1, row).squeeze(1) * (depth > 0)


_LIBRARY.impl("step_bias", _step_bias, "CompositeImplicitAutograd")
_LIBRARY.impl("depth_conv", _depth_conv, "CompositeImplicitAutograd")


def step_bias(x: Tensor, table: Tensor, step: Tensor) -> Tensor:
    """Adds row `step` of a `[steps, channel]` table; the last row serves all later steps."""
    return torch.ops.atca.step_bias(x, table, step)


def depth_conv(x: Tensor, weight: Tensor, bias: Tensor, depth: Tensor) -> Tensor:
    """A 1x1 convolution whose `[depths, out, in]` weights each cell picks by its depth. Depth 0 gives zero."""
    return torch.ops.atca.depth_conv(x, weight, bias, depth)

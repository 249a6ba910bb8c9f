"""The operations that the engine has and PyTorch has not.

They are registered with PyTorch so that `torch.export` keeps each as one node, and they differentiate through
their plain definitions.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_LIBRARY = torch.library.Library("atca", "DEF")
_LIBRARY.define("step_bias(Tensor x, Tensor table, Tensor step) -> Tensor")
_LIBRARY.define("depth_conv(Tensor x, Tensor weight, Tensor bias, Tensor depth) -> Tensor")
_LIBRARY.define("spectral(Tensor x, Tensor weight, Tensor? bypass) -> Tensor")
_LIBRARY.define("channel_norm(Tensor x, float epsilon) -> Tensor")
_LIBRARY.define("attention(Tensor x, int heads) -> Tensor")
_LIBRARY.define("cross_attention(Tensor queries, Tensor context, int heads) -> Tensor")


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    """Gives `[..., channel]` one trailing axis for each spatial axis of `like`."""
    return values.reshape(*values.shape, *[1] * (like.dim() - 2))


def _step_bias(x: Tensor, table: Tensor, step: Tensor) -> Tensor:
    return x + per_channel(table.index_select(0, step.clamp(max=len(table) - 1).reshape(1)), x)


def _depth_conv(x: Tensor, weight: Tensor, bias: Tensor, depth: Tensor) -> Tensor:
    every_depth = torch.einsum("doi,bi...->bdo...", weight, x) + per_channel(bias, x)
    row = (depth.clamp(1, len(weight)) - 1).unsqueeze(1).expand(-1, 1, *every_depth.shape[2:])
    return every_depth.gather(1, row).squeeze(1) * (depth > 0)


def fourier_convolution(x: Tensor, weight: Tensor, bypass: Tensor | None) -> Tensor:
    """The definition of `spectral`. Each axis is cut to its kept modes before the next is transformed."""
    wide = torch.promote_types(x.dtype, torch.float32)  # half precision has transforms only for powers of two
    factors = torch.view_as_complex(weight.to(wide).contiguous())
    spectrum = torch.fft.rfft(x.to(wide))
    kept = min(factors.shape[-1], spectrum.shape[-1])
    factors = factors[..., :kept]
    spectrum = spectrum[..., :kept]
    signed = {}
    for axis in range(2, x.dim() - 1):
        points = x.shape[axis]
        zero = factors.shape[axis] // 2
        negative, others = signed[axis] = min(zero, points // 2), min(factors.shape[axis] - zero, (points + 1) // 2)
        factors = factors.narrow(axis, zero - negative, negative + others)
        spectrum = torch.fft.fft(spectrum, dim=axis)
        spectrum = torch.cat(
            [spectrum.narrow(axis, points - negative, negative), spectrum.narrow(axis, 0, others)], axis
        )
    spectrum = torch.einsum("bi...,io...->bo...", spectrum, factors)
    for axis, sizes in signed.items():
        low, high = spectrum.split(list(sizes), axis)
        gap = spectrum.new_zeros(*spectrum.shape[:axis], x.shape[axis] - sum(sizes), *spectrum.shape[axis + 1 :])
        spectrum = torch.fft.ifft(torch.cat([high, gap, low], axis), dim=axis)
    field = torch.fft.irfft(spectrum, x.shape[-1]).to(x.dtype)
    if bypass is None:
        return field
    return torch.baddbmm(field.flatten(2), bypass.expand(len(x), -1, -1), x.flatten(2)).reshape_as(field)


def _channel_norm(x: Tensor, epsilon: float) -> Tensor:
    return F.layer_norm(x.movedim(1, -1), x.shape[1:2], eps=epsilon).movedim(-1, 1)


def _attention(x: Tensor, heads: int) -> Tensor:
    queries, keys, values = x.flatten(2).mT.contiguous().unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    attended = F.scaled_dot_product_attention(queries, keys, values)
    return attended.transpose(1, 2).flatten(2).unflatten(1, x.shape[2:]).movedim(-1, 1)


def _cross_attention(queries: Tensor, context: Tensor, heads: int) -> Tensor:
    by_head = queries.flatten(2).mT.contiguous().unflatten(2, (heads, -1)).transpose(1, 2)
    keys, values = context.flatten(2).mT.contiguous().unflatten(2, (2, heads, -1)).permute(2, 0, 3, 1, 4)
    attended = F.scaled_dot_product_attention(by_head, keys, values)
    return attended.transpose(1, 2).flatten(2).unflatten(1, queries.shape[2:]).movedim(-1, 1)


_LIBRARY.impl("step_bias", _step_bias, "CompositeImplicitAutograd")
_LIBRARY.impl("depth_conv", _depth_conv, "CompositeImplicitAutograd")
_LIBRARY.impl("spectral", fourier_convolution, "CompositeImplicitAutograd")
_LIBRARY.impl("channel_norm", _channel_norm, "CompositeImplicitAutograd")
_LIBRARY.impl("attention", _attention, "CompositeImplicitAutograd")
_LIBRARY.impl("cross_attention", _cross_attention, "CompositeImplicitAutograd")


def step_bias(x: Tensor, table: Tensor, step: Tensor) -> Tensor:
    """Adds row `step` of a `[steps, channel]` table; the last row serves all later steps."""
    return torch.ops.atca.step_bias(x, table, step)


def depth_conv(x: Tensor, weight: Tensor, bias: Tensor, depth: Tensor) -> Tensor:
    """A 1x1 convolution whose `[depths, out, in]` weights each cell picks by its depth. Depth 0 gives zero."""
    return torch.ops.atca.depth_conv(x, weight, bias, depth)


def spectral(x: Tensor, weight: Tensor, bypass: Tensor | None = None) -> Tensor:
    """Mixes the channels of each kept mode by `[in, out, *modes, 2]` weights, and adds `[out, in]` times each cell.

    On the last axis index j is the frequency j, and on the others j - modes // 2.
    """
    return torch.ops.atca.spectral(x, weight, bypass)


def channel_norm(x: Tensor, epsilon: float = 1e-5) -> Tensor:
    """LayerNorm over each cell's channels, with no weights."""
    return torch.ops.atca.channel_norm(x, epsilon)


def attention(x: Tensor, heads: int) -> Tensor:
    """Self-attention among a sample's cells. The channels of `x` are the queries, the keys and then the values."""
    return torch.ops.atca.attention(x, heads)


def cross_attention(queries: Tensor, context: Tensor, heads: int) -> Tensor:
    """Attention from the cells of `queries` to those of `context`, whose channels are the keys and then the values."""
    return torch.ops.atca.cross_attention(queries, context, heads)

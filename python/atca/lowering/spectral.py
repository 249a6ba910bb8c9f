"""Recognises a spectral layer by what it does, so that neither its class nor the layout of its weights matters.

The ops between a real Fourier transform and its inverse are replayed on spectra of our choosing. A spectrum of ones in
one channel gives that channel's weights at every frequency. A random one then shows whether those weights are all that
the ops do.
"""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor, fx

from atca.lowering.aliases import Aliases
from atca.lowering.builder import Builder, Call, Rules, Schedule
from atca.lowering.layout import CHANNEL, SAMPLE, RefusalError, Value, dim_of, require

RULES = Rules()
INVERSES = ("fft_irfft", "fft_irfft2", "fft_irfftn")
STRAY = "a Fourier transform outside a spectral layer (rfft, a constant matrix for each mode, and irfft)"


@dataclass(frozen=True)
class Spectrum:
    """Anything that is computed from a transform. Only the transform itself has a `source`."""

    source: Value | None = None


@RULES.add("fft_rfft", "fft_rfft2", "fft_rfftn")
def _transform(_builder: Builder, call: Call) -> Spectrum:
    return Spectrum(call.x)


def _geometry(transform: fx.Node, shape: tuple[int, ...]) -> tuple[list[int], list[int] | None, str]:
    """The axes of a transform of a tensor of `shape`, their lengths if it names any, and its normalisation."""
    schema = transform.target._schema.arguments  # type: ignore[union-attr]
    named = {argument.name: argument.default_value for argument in schema}
    named |= dict(zip(named, transform.args, strict=False)) | transform.kwargs
    lengths = named.get("s", None if named.get("n") is None else [named.get("n")])
    indices = range(-len(lengths or shape), 0) if named["dim"] is None else named["dim"]
    indices = [indices] if isinstance(indices, int) else indices
    return [index % len(shape) for index in indices], lengths, named["norm"] or "backward"


class _Middle:
    """The ops between the transforms, as a function of `[sample, channel, *frequency]`."""

    def __init__(self, start: fx.Node, end: Any, nodes: list[fx.Node], values: dict[fx.Node, Any], order: list[int]):
        self.start, self.end, self.nodes, self.values, self.order = start, end, nodes, values, order
        self.dtype, self.shape = start.meta["val"].dtype, [start.meta["val"].shape[index] for index in order]

    def __call__(self, spectrum: Tensor) -> Tensor:
        values = self.values | {
            self.start: spectrum.movedim(list(range(len(self.order))), self.order).contiguous().clone()
        }
        for node in self.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return values[self.end].permute(self.order)


def recognise(builder: Builder, inverse: fx.Node, values: dict[fx.Node, Any], aliases: Aliases) -> Value | None:
    """The layer that ends with an inverse transform, unless that is of a constant."""
    between, starts, queue = set[fx.Node](), [], inverse.all_input_nodes
    while queue:
        node = queue.pop()
        if node in between or node in starts:
            continue
        require(not isinstance(values[node], Value | Schedule), STRAY)
        if isinstance(values[node], Spectrum) and values[node].source is not None:
            starts.append(node)
        elif node.op != "placeholder":
            between.add(node)
            queue += node.all_input_nodes
        queue += aliases.writers(node, inverse)
    if not starts:
        return None
    require(len(starts) == 1, "a spectral layer with more than one input")

    x, shape = values[starts[0]].source, tuple(inverse.meta["val"].shape)
    (space, lengths, norm), (back, _, norm_back) = _geometry(starts[0], x.shape), _geometry(inverse, shape)
    require(len(x.dims) == len(shape) == x.axes + 2, "a Fourier transform of a tensor with merged or extra axes")
    whole = [x.axis(index) for index in space] == list(range(x.axes)) and back == space
    require(whole, "a Fourier transform along other axes than all those of space, in order")
    same = list(lengths or x.sides) == x.sides == [shape[index] for index in space]
    require(same, "a spectral layer that changes the grid")
    sample, channel = sorted(set(range(len(shape))) - set(space), key=lambda i: SAMPLE not in dict(x.dims[i]))
    require(x.are_the_channels([channel]) and shape[sample] == x.shape[sample], "a spectral layer that mixes samples")

    middle = _Middle(starts[0], inverse.args[0], sorted(between), values, [sample, channel, *space])
    powers = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}
    weight = _weights(middle, x.sides) * prod(x.sides) ** (powers[norm_back] - powers[norm])
    op = {"spectral": {"weight": builder.store(torch.view_as_real(weight)), "bypass": None}}
    return x.at(builder.emit(op, x.node), x.with_dim(channel, dim_of(CHANNEL, shape[channel])))


def _weights(middle: _Middle, sides: list[int]) -> Tensor:
    """`[in, out, *modes]`, in the engine's order of the modes."""
    samples, inputs, *bins = middle.shape
    noise = torch.randn(middle.shape, dtype=middle.dtype, generator=torch.Generator().manual_seed(0))
    response = middle(noise)
    require(response.is_complex() and bool(response.isfinite().all()), "spectral weights that are not finite")
    # The inverse fills a short last axis with zeros.
    require(list(response.shape[2:-1]) == bins[:-1], "a spectral layer that changes the grid")
    reached = (response[..., : bins[-1]] != 0).flatten(0, 1).any(0).nonzero().T
    kept = [
        _kept_bins(found, side, axis + 1 == len(sides))
        for axis, (found, side) in enumerate(zip(reached, sides, strict=True))
    ]
    modes: Any = (..., *torch.meshgrid(kept, indexing="ij"))

    rows = []
    for first in range(0, inputs, samples):
        ones = torch.zeros(middle.shape, dtype=middle.dtype)
        for sample, channel in enumerate(range(first, min(first + samples, inputs))):
            ones[sample, channel] = 1
        rows.append(middle(ones)[modes])
    weight = torch.cat(rows)[:inputs].to(middle.dtype)

    def explains(spectrum: Tensor) -> bool:
        error = torch.einsum("bi...,io...->bo...", spectrum[modes], weight) - response[modes]
        return bool(error.abs().max() <= 1e-4 * response.abs().max())

    if not explains(noise):
        odd = [2 + axis for axis, side in enumerate(sides[:-1]) if side % 2]
        if odd and any(explains(noise.roll([shift] * len(odd), odd)) for shift in (-1, 1)):
            raise RefusalError(
                "a shift of each mode to the next frequency (neuraloperator 2.0.0 shifts its spectrum back wrongly "
                f"on the odd axes of a grid such as {sides}; use even sizes)"
            )
        raise RefusalError("a spectral layer that is not one constant complex matrix for each mode")
    return weight


def _kept_bins(reached: Tensor, side: int, last: bool) -> Tensor:
    """The bin of each of the fewest modes that cover the `reached` ones."""
    if last:
        return torch.arange(max(reached.unique().tolist(), default=0) + 1)
    signed = ((reached.unique() + side // 2) % side - side // 2).tolist()
    modes = max(-2 * min(signed, default=0), 2 * max(signed, default=0) + 1)
    return (torch.arange(modes) - modes // 2) % side

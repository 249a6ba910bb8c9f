"""Turns the ops between a Fourier transform and its inverse into one `spectral` op, where that is all that they do.

The ops are first proved affine. Then they are replayed in double precision on spectra of our choosing, so that neither
the module's class nor the layout of its weights matters: a spectrum of ones in one channel gives that channel's weights
at every frequency. Two affine maps that agree on a random field are the same map, so one such field settles whether the
op with those weights is the module's layer. If it is not, the transforms and the ops between are lowered one by one.
"""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor, fx

from atca.exporting.lowering.aliases import Aliases
from atca.exporting.lowering.builder import Builder, name_of
from atca.exporting.lowering.layout import CHANNEL, SAMPLE, Value, dim_of, length_of, require
from atca.exporting.lowering.linearity import Region, is_inverse
from atca.exporting.lowering.replay import Replay
from atca.exporting.lowering.transforms import TRANSFORMS, Transform, twins

# Rounding in double precision stays far below this, and single precision cannot see what hides under it.
_AGREEMENT = 1e-11


@dataclass(frozen=True)
class _Modes:
    """Along one axis, mode j is the frequency `read[j]` of `cells[0]`, and becomes `write[j]` of `cells[1]`."""

    cells: tuple[int, int]
    read: Tensor
    write: Tensor

    @property
    def stay(self) -> bool:
        return self.cells[0] == self.cells[1] and self.read.equal(self.write)


def spectral_layer(
    builder: Builder, x: Value, region: Region, end: fx.Node, stored: dict[fx.Node, Any], aliases: Aliases
) -> Value | None:
    """The real field `end` as one op on `x`, whose transform starts the region. `stored` has the module's tensors."""
    forwards = [min(region.inner)]
    while len(users := list(forwards[-1].users)) == 1 and name_of(users[0]) in TRANSFORMS and not is_inverse(users[0]):
        forwards += users
    indices = {index for node in forwards for index in Transform.of(node).points}
    shape = tuple(end.meta["val"].shape)
    order = _order(x, indices)
    if order is None or len(shape) != len(order):
        return None
    if any(shape[index] != x.shape[index] for index in {*order} - {*indices, order[1]}):
        return None
    space = order[-len(indices) :]
    whole = Replay(forwards[0].all_input_nodes[0], end, stored, aliases, order)
    inverses = [node for node in whole.nodes if node in {*region.inner, end} and is_inverse(node)]
    spectrum = inverses[0].all_input_nodes[0]
    if spectrum.meta["val"].dim() != len(order) or spectrum.meta["val"].shape[order[1]] != shape[order[1]]:
        return None
    middle = Replay(forwards[-1], spectrum, stored, aliases, order, before=inverses[0])
    if any(node.op == "placeholder" and node not in stored for node in middle.nodes):
        return None

    halved = Transform.of(inverses[-1]).halved
    half = space.index(halved) if halved in space else None
    modes = _reached(middle, [(x.shape[index], shape[index]) for index in space], half)
    if modes is None:
        return None
    usual = all(axis.stay for axis in modes)
    # Such a layer is tied to its grid either way, and dense weights for a mere filter would be very large.
    if not usual and not region.contracts:
        return None
    folds = usual and half != len(space) - 1
    modes = [_usual(axis, axis is modes[-1], folds) for axis in modes] if usual else modes
    scale = prod(Transform.of(node).scale for node in forwards + inverses) * prod(axis.cells[0] for axis in modes)
    weight = _weights(middle, modes, half, folds) * scale

    field = whole.noise()
    expected = whole(field)
    if not (_applied(field, weight, modes) - expected).abs().max() <= _AGREEMENT * expected.abs().max():
        return None
    op: dict[str, Any] = {"weight": builder.store(torch.view_as_real(weight)), "bypass": None}
    if len(space) < x.axes:
        op["axis"] = x.axis(space[0])
    if not usual:
        op["bins"] = [
            {"from": axis.cells[0], "to": axis.cells[1], "read": axis.read.tolist(), "write": axis.write.tolist()}
            for axis in modes
        ]
    dims = x.with_dim(order[1], dim_of(CHANNEL, shape[order[1]]))
    for index in space:
        dims[index] = dim_of(x.axis(index) or 0, shape[index])
    return x.at(builder.emit({"spectral": op}, x.node), dims)


def _order(x: Value, transformed: set[int]) -> list[int] | None:
    """The tensor's axes as `[sample, channel, *other space, *transformed]`, if one axis or all are transformed."""
    axes = {index: axis for index in range(len(x.dims)) if (axis := x.axis(index)) is not None}
    rest = sorted(set(range(len(x.dims))) - set(axes), key=lambda index: length_of(x.dims[index], SAMPLE) == 1)
    plain = len(axes) == x.axes and len(rest) == 2 and x.are_the_channels(rest[1:])
    if not (plain and transformed <= set(axes) and len(transformed) in (1, x.axes)):
        return None
    return rest + sorted(axes, key=lambda index: (index in transformed, axes[index]))


def _reached(middle: Replay, cells: list[tuple[int, int]], half: int | None) -> list[_Modes] | None:
    """On each axis, the bins that the inverse finds filled, and the bin that each seems to come from."""
    noise = middle.noise()
    response = middle(noise)
    require(bool(response.isfinite().all()), "spectral weights that are not finite")
    modes = []
    for axis, (before, after) in enumerate(cells):
        index = axis - len(cells)
        # Each bin is marked by a factor, which the response carries to wherever that bin goes.
        marks = torch.arange(1, 1 + noise.shape[index]).reshape(-1, *[1] * (-1 - index))
        power, marked = (
            (response.conj() * other).real.movedim(index, 0).flatten(1).sum(1)
            for other in (response, middle(noise * marks))
        )
        write = power[: after // 2 + 1 if axis == half else after].nonzero().flatten()
        read = (marked[write] / power[write]).round().long() - 1
        if len(write) > before or not ((read >= 0) & (read < before)).all():
            return None
        if len(write) == 0:
            read = write = torch.zeros(1, dtype=torch.long)
        modes.append(_Modes((before, after), read, write))
    return modes


def _usual(reached: _Modes, last: bool, folds: bool) -> _Modes:
    """The fewest modes in the engine's order that cover the `reached` ones, and with `folds` their conjugates."""
    side = reached.cells[0]
    bins = torch.cat([reached.write, -reached.write]) if folds else reached.write
    signed = (bins + side // 2) % side - side // 2
    if last:
        kept = torch.arange(int(signed.abs().max()) + 1)
    else:
        count = max(-2 * int(signed.min()), 2 * int(signed.max()) + 1)
        kept = (torch.arange(count) - count // 2) % side
    return _Modes(reached.cells, kept, kept)


def _weights(middle: Replay, modes: list[_Modes], half: int | None, folds: bool) -> Tensor:
    """`[in, out, *modes]`. With `folds`, a mode also takes its conjugate's weights, since the field is real."""

    def gathered(response: Tensor, sign: int) -> Tensor:
        while response.dim() > 2 + len(modes):
            response = response.select(2, 0)
        for axis, along in enumerate(modes):
            side = along.cells[1]
            bins = sign * along.write % side
            held = response.shape[2 + axis]
            counts = (bins < held) * (twins(bins, side) * (bins <= side // 2) if axis == half else 1.0)
            response = response.index_select(2 + axis, bins.clamp(max=held - 1))
            response = response * counts.reshape(-1, *[1] * (len(modes) - 1 - axis))
        return response

    samples, inputs = middle.shape[:2]
    rows = []
    for first in range(0, inputs, samples):
        ones = torch.zeros(middle.shape, dtype=torch.complex128)
        for sample, channel in enumerate(range(first, min(first + samples, inputs))):
            ones[sample, channel] = 1
        response = middle(ones).to(torch.complex128)
        if folds:
            rows.append((gathered(response, 1) + gathered(response, -1).conj()) / 2)
        else:
            rows.append(gathered(response, 1) / twins(modes[-1].write, modes[-1].cells[1]))
    return torch.cat(rows)[:inputs]


def _applied(field: Tensor, weight: Tensor, modes: list[_Modes]) -> Tensor:
    """What the engine's op gives."""
    indices = list(range(-len(modes), 0))
    read: Any = (..., *torch.meshgrid([axis.read for axis in modes], indexing="ij"))
    write: Any = (..., *torch.meshgrid([axis.write for axis in modes], indexing="ij"))
    mixed = torch.einsum("bi...,io...->bo...", torch.fft.fftn(field, dim=indices, norm="forward")[read], weight)
    spectrum = mixed.new_zeros(*mixed.shape[: -len(modes)], *(axis.cells[1] for axis in modes))
    spectrum[write] = mixed * twins(modes[-1].write, modes[-1].cells[1])
    return torch.fft.ifftn(spectrum, dim=indices, norm="forward").real

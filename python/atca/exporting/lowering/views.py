"""Ops that move values without changing them: reshapes, permutations, slices, pads and concatenation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from atca.exporting.lowering.builder import Builder, Call, Rules, arguments_of, name_of
from atca.exporting.lowering.constants import with_constant
from atca.exporting.lowering.layout import (
    CHANNEL,
    REPEAT,
    Part,
    RefusalError,
    Value,
    dim_of,
    joint_dims,
    length_of,
    merged,
    only_channels,
    require,
)
from atca.exporting.lowering.subcells import as_channels

RULES = Rules()

RESHAPES = ("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
# These take only a shape or a type from their operand, so they give constants.
FILLS = ("zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty")
COPIES = ("contiguous", "clone", "alias", "detach", "to", "_to_copy", "type_as", "resolve_conj")
PERMUTATIONS = ("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "mT", "t")
_NOT_CHANNELS = "indexing, flipping or repetition across space or the batch"


@RULES.add(*COPIES, broadcasts=True)
def _unchanged(_builder: Builder, call: Call) -> Value:
    return call.x


@RULES.add("_assert_tensor_metadata", broadcasts=True)
def _nothing(_builder: Builder, _call: Call) -> None:
    return None


@RULES.add("dropout", "feature_dropout", "alpha_dropout", broadcasts=True)
def _dropout(_builder: Builder, call: Call) -> Value:
    require(not call["train"] or call["p"] == 0, "dropout that is active outside training")
    return call.x


def filled(node: fx.Node) -> Tensor:
    """The result of one of `FILLS`."""
    traced = node.meta["val"]
    value = arguments_of(node, node.args, node.kwargs).get("fill_value", int("ones" in name_of(node)))
    return torch.full(traced.shape, value, dtype=traced.dtype)


def zeros_like(builder: Builder, x: Value) -> Value:
    return x.at(builder.select(x.node, x.channels, torch.full([x.channels], -1)))


@RULES.add("expand", "expand_as", "broadcast_to", broadcasts=True)
def _expand(_builder: Builder, call: Call) -> Any:
    x = call["self"]
    return x.expand(call.shape) if isinstance(x, Tensor) else with_rank(call.x, len(call.shape))


def with_rank(x: Value, rank: int) -> Value:
    return x.at(x.node, [*[()] * (rank - len(x.dims)), *x.dims])


@RULES.add(*RESHAPES)
def _reshape(_builder: Builder, call: Call) -> Any:
    x = call["self"]
    return x.reshape(call.shape) if isinstance(x, Tensor) else call.x.reshaped(call.shape)


@RULES.add(*PERMUTATIONS, broadcasts=True)
def _permute(builder: Builder, call: Call) -> Value:
    return builder.permuted(call.x, order_of(call))


def order_of(call: Call) -> list[int]:
    """The axes that one of `PERMUTATIONS` gives, which it shows on a tensor whose axis i has length i."""
    target = call.node.target
    assert callable(target)
    return list(target(torch.empty(*range(len(call.shape))), *list(call.arguments.values())[1:]).shape)


def _along_channels(builder: Builder, x: Value, index: int, listed: Tensor) -> Value:
    """`listed` is the numbers of the channels, rearranged along one axis."""
    require(only_channels(x.dims[index]), _NOT_CHANNELS)
    require(listed.numel() > 0, "an empty slice")
    return x.at(builder.select(x.node, x.channels, listed), x.with_dim(index, dim_of(CHANNEL, listed.shape[index])))


def _indexed(builder: Builder, x: Value, index: int, wanted: Tensor) -> Value:
    require(only_channels(x.dims[index]), _NOT_CHANNELS)
    return _along_channels(builder, x, index, x.numbered_channels().movedim(index, 0)[wanted].movedim(0, index))


def padded(builder: Builder, x: Value, amounts: dict[int, tuple[int, int]], mode: str) -> Value:
    """Adds cells before and after some of the tensor's axes, or crops them."""
    before = [0] * x.axes
    after = [0] * x.axes
    dims = list(x.dims)
    for index, amount in amounts.items():
        if (axis := x.axis(index)) is None:
            raise RefusalError("a pad or a slice of an axis that is not one of space")
        before[axis], after[axis] = amount
        require(x.sides[axis] + sum(amount) > 0, "an empty slice")
        dims[index] = dim_of(axis, x.sides[axis] + sum(amount))
    if not any(before + after):
        return x
    earlier, source = builder.look_through(x.node, "pad")
    if earlier is None or max(before + after + earlier["before"] + earlier["after"]) > 0:
        source = x.node
    else:
        before, after = (
            [sum(pair) for pair in zip(earlier[end], own, strict=True)]
            for end, own in (("before", before), ("after", after))
        )
    return x.at(builder.emit({"pad": {"before": before, "after": after, "mode": mode}}, source), dims)


@RULES.add("pad", "constant_pad_nd")
def _pad(builder: Builder, call: Call) -> Value:
    x = call.x
    mode = call.get("mode", "constant")
    pairs = zip(call["pad"][::2], call["pad"][1::2], strict=True)
    require(not call["value"], "a pad with another constant than zero")
    amounts = {-1 - index: pair for index, pair in enumerate(pairs) if any(pair)}
    for index in [index for index in amounts if mode == "constant" and x.axis(index) is None]:
        require(only_channels(x.dims[index]), "a pad of flattened space or of the batch")
        wider = [0, 0] * (-1 - index) + list(amounts.pop(index))
        listed = torch.nn.functional.pad(x.numbered_channels(), wider, value=-1)
        x = _along_channels(builder, x, index, listed)
    return padded(builder, x, amounts, "zeros" if mode == "constant" else mode)


@RULES.add("roll")
def _roll(builder: Builder, call: Call) -> Value:
    require(0 < len(call["dims"]) == len(set(call["dims"])), "a roll without distinct axes")
    amounts = {index: (shift, -shift) for index, shift in zip(call["dims"], call["shifts"], strict=True)}
    return padded(builder, call.x, amounts, "circular")


@RULES.add("fft_fftshift", "fft_ifftshift")
def _fftshift(builder: Builder, call: Call) -> Value:
    indices = range(len(call.shape)) if call["dim"] is None else call["dim"]
    shifts = [call.shape[index] // 2 * (1 if call.name == "fft_fftshift" else -1) for index in indices]
    return _roll(builder, call.changed(dims=list(indices), shifts=shifts))


def sliced(builder: Builder, x: Value, index: int, cut: slice) -> Value:
    kept = range(x.shape[index])[cut]
    if len(kept) == x.shape[index]:
        return x
    if (axis := x.axis(index)) is None:
        return _indexed(builder, x, index, torch.tensor(kept).long())
    if kept.step == 1 or len(kept) <= 1:
        return padded(builder, x, {index: (-kept.start, kept.start + len(kept) - x.shape[index])}, "zeros")
    # A strided slice takes one place of each block of cells.
    index %= len(x.dims)
    start = kept.start // kept.step * kept.step
    x = padded(builder, x, {index: (-start, start + len(kept) * kept.step - x.shape[index])}, "zeros")
    blocks = x.reshaped([*x.shape[:index], len(kept), kept.step, *x.shape[index + 1 :]])
    return selected(builder, as_channels(builder, blocks, {Part(axis, kept.step)}), index + 1, kept.start - start)


def selected(builder: Builder, x: Value, index: int, position: int) -> Value:
    one = sliced(builder, x, index, slice(position, position + 1 or None))
    return one.at(one.node, [dim for other, dim in enumerate(one.dims) if other != index % len(x.dims)])


@RULES.add("slice")
def _slice(builder: Builder, call: Call) -> Value:
    return sliced(builder, call.x, call["dim"], slice(call["start"], call["end"], call["step"]))


@RULES.add("narrow")
def _narrow(builder: Builder, call: Call) -> Value:
    return sliced(builder, call.x, call["dim"], slice(call["start"], call["start"] + call["length"] or None))


@RULES.add("select")
def _select(builder: Builder, call: Call) -> Value:
    return selected(builder, call.x, call["dim"], call["index"])


@RULES.add("unbind")
def _unbind(builder: Builder, call: Call) -> list[Value]:
    return [selected(builder, call.x, call["dim"], position) for position in range(call.x.shape[call["dim"]])]


@RULES.add("chunk", "split", "split_with_sizes")
def _split(builder: Builder, call: Call) -> list[Value]:
    pieces = []
    start = 0
    for piece in call.node.meta["val"]:
        pieces.append(sliced(builder, call.x, call["dim"], slice(start, start := start + piece.shape[call["dim"]])))
    return pieces


@RULES.add("index", "index_select")
def _index(builder: Builder, call: Call) -> Value:
    given = dict(enumerate(call["indices"])) if call.name == "index" else {call["dim"]: call["index"]}
    (index, wanted), *others = (item for item in given.items() if item[1] is not None)
    require(not others and isinstance(wanted, Tensor) and wanted.dim() == 1, "indexing by more than one fixed list")
    return _indexed(builder, call.x, index, wanted)


@RULES.add("flip")
def _flip(builder: Builder, call: Call) -> Value:
    x = call.x
    for index in call["dims"]:
        x = _along_channels(builder, x, index, x.numbered_channels().flip(index))
    return x


@RULES.add("repeat")
def _repeat(builder: Builder, call: Call) -> Value:
    x = with_rank(call.x, len(call.shape))
    for index, times in enumerate(call["repeats"]):
        if times > 1 and x.dims[index]:
            x = _along_channels(builder, x, index, torch.cat([x.numbered_channels()] * times, index))
    return x


@RULES.add("repeat_interleave")
def _repeat_interleave(builder: Builder, call: Call) -> Value:
    x = call.x
    index = call["dim"]
    times = call["repeats"]
    require(isinstance(times, int) and index is not None, "repeat_interleave without one count and one axis")
    if (axis := x.axis(index)) is not None:
        factors = [times if other == axis else 1 for other in range(x.axes)]
        op = {"resize": {"from": [1] * x.axes, "to": factors, "mode": "nearest"}}
        return x.at(builder.emit(op, x.node), x.with_dim(index, dim_of(axis, call.shape[index])))
    if only_channels(x.dims[index]):
        return _along_channels(builder, x, index, x.numbered_channels().repeat_interleave(times, index))
    require(set(x.sides) == {1}, _NOT_CHANNELS)
    return x.at(x.node, x.with_dim(index, merged(x.dims[index] + dim_of(REPEAT, times))))


@RULES.add("cat", "concat", "concatenate", "stack", broadcasts=True)
def _cat(builder: Builder, call: Call) -> Value:
    index = call["dim"] % len(call.shape)
    pieces = []
    for piece in call["tensors"]:
        require(isinstance(piece, Tensor | Value), "the schedule in a concatenation")
        if isinstance(piece, Value) and call.name == "stack":
            pieces.append((piece.at(piece.node, [*piece.dims[:index], (), *piece.dims[index:]]), 1))
        elif isinstance(piece, Value):
            pieces.append((piece, piece.expanded[index]))
        elif piece.numel() > 0:
            pieces.append((piece.unsqueeze(index), 1) if call.name == "stack" else (piece, piece.shape[index]))
    return concatenated(builder, pieces, index, call.shape)


def concatenated(
    builder: Builder, pieces: Sequence[tuple[Value | Tensor, int]], index: int, shape: Sequence[int]
) -> Value:
    """Joins values and constants, each with its length, along an axis of channels."""
    values = [piece for piece, _ in pieces if isinstance(piece, Value)]
    require(all(only_channels(x.dims[index]) for x in values), "concatenation along another axis than the channels")
    dims = joint_dims([x.with_dim(index, ()) for x in values])
    lists = []
    constants = []
    channels = 0
    for piece, length in pieces:
        extents = [length if other == index else length_of(dim, CHANNEL) for other, dim in enumerate(dims)]
        if isinstance(piece, Value):
            lists.append((channels + piece.numbered_channels()).expand(extents))
            constants.append(torch.zeros(()).expand(*shape[:index], length, *shape[index + 1 :]))
            channels += piece.channels
        else:
            lists.append(torch.full(extents, -1))
            constants.append(piece)
    dims[index] = dim_of(CHANNEL, shape[index])
    joined = builder.select(builder.concat([x.node for x in values]), channels, torch.cat(lists, index))
    result = values[0].at(joined, dims)
    return result if len(values) == len(pieces) else with_constant(builder, "add", result, torch.cat(constants, index))

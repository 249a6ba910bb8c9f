"""Products of two computed tensors: attention, however a module spells it, and sums between cells and tokens.

The product of queries and keys makes no node. It is followed as `Scores` through its scale, its bias, its masks and its
softmax, and becomes one `attention` op when it meets the values. So the engine never stores the scores.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any

import torch
from torch import Tensor

from atca.exporting.lowering.builder import Builder, Call, Rules, in_vectors
from atca.exporting.lowering.cellwise import combined
from atca.exporting.lowering.layout import (
    CHANNEL,
    Dim,
    RefusalError,
    Value,
    dim_of,
    length_of,
    only_channels,
    only_space,
    require,
)
from atca.exporting.lowering.norms import HIDDEN, summed
from atca.exporting.lowering.subcells import as_cells, from_cells
from atca.exporting.lowering.terms import Term
from atca.exporting.lowering.views import COPIES, PERMUTATIONS, RESHAPES, order_of

RULES = Rules()

_UNLIKE = "a product of two computed tensors that is neither attention nor a sum between cells and tokens"


@dataclass(frozen=True)
class Scores:
    queries: Value
    keys: Value
    """The channels of both are `[head, width]`."""
    layout: Value
    """Its channels are the heads. Its axes of space are the query's cell, and then the key's place in the window."""
    factors: Tensor
    """Each head's product is multiplied by one."""
    bias: Tensor | None = None
    """`[head, *query's cell, *key's place]`, which is added after that."""
    are_weights: bool = False
    """The softmax has been taken."""
    is_within_cells: bool = False
    """The module attends among groups of each cell's channels, which have been made cells of their own."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def window(self) -> list[int]:
        return self.layout.sides[self.keys.axes :]

    def as_keys(self, dim: Dim) -> Dim:
        """Cells of the keys or the values, as the layout has them."""
        return tuple(part._replace(role=part.role + self.keys.axes) for part in dim)

    def spread(self, constant: Any) -> Tensor:
        """A constant that broadcasts against the scores, laid out as the bias is."""
        require(isinstance(constant, Tensor | int | float), "a bias or a scale of attention that depends on the input")
        samples = self.layout.to_engine(torch.as_tensor(constant).float().expand(self.shape))
        require(bool((samples == samples[:1]).all()), "a constant that differs from sample to sample")
        return samples[0]

    def plus(self, constant: Any) -> "Scores":
        require(not self.are_weights, "a sum with attention's weights")
        added = self.spread(constant)
        return replace(self, bias=added if self.bias is None else self.bias + added)

    def times(self, constant: Any) -> "Scores":
        require(isinstance(constant, Tensor | int | float), "a bias or a scale of attention that depends on the input")
        factors = torch.as_tensor(constant).float()
        if factors.numel() > 1:
            factors = self.spread(factors).flatten(1)
            require(bool((factors == factors[:, :1]).all()), "a scale of attention that differs within a head")
        factors = factors.reshape(len(factors) if factors.numel() > 1 else 1, -1)[:, 0]
        require(not self.are_weights, "a factor on attention's weights")
        bias = None if self.bias is None else self.bias * factors.reshape(-1, *[1] * self.layout.axes)
        return replace(self, factors=self.factors * factors, bias=bias)

    def hiding(self, hidden: Tensor) -> "Scores":
        return self.plus(HIDDEN * hidden)

    def softmax(self, index: int) -> "Scores":
        dim = self.layout.dims[index]
        is_over_keys = length_of(dim) == prod(self.window) and all(part.role >= self.keys.axes for part in dim)
        require(is_over_keys and not self.are_weights, "a softmax of attention's scores over anything but the keys")
        return replace(self, are_weights=True)

    def permuted(self, order: Sequence[int]) -> "Scores":
        heads = self.layout.numbered_channels().permute(*order).flatten()
        require(heads.equal(heads.sort().values), "a change in the order of attention's heads")
        return replace(self, layout=self.layout.at(0, [self.layout.dims[index] for index in order]))


def on_scores(call: Call) -> Scores | None:
    """An op that has scores as an operand, and is no matrix product."""
    first, *others = call.arguments.values()
    if call.name == "_assert_tensor_metadata":
        return None
    if call.name in ("add", "mul") and not isinstance(first, Scores):
        first, others[0] = others[0], first
    require(isinstance(first, Scores), f"{call.node.target} of attention's scores")
    if call.name in COPIES or (call.name == "dropout" and not (call["train"] and call["p"])):
        return first
    if call.name in RESHAPES:
        return replace(first, layout=first.layout.reshaped(call.shape))
    if call.name in PERMUTATIONS:
        return first.permuted(order_of(call))
    require(call.shape == first.shape, f"{call.node.target} of attention's scores")
    if call.name in ("softmax", "_softmax"):
        return first.softmax(call["dim"])
    if call.name == "masked_fill" and isinstance(call["mask"], Tensor) and call["value"] <= -1e4:
        return first.hiding(call["mask"])
    is_plain = call.get("alpha", 1) == 1 and call.get("rounding_mode") is None
    if call.name in ("add", "mul") and is_plain:
        return first.plus(others[0]) if call.name == "add" else first.times(others[0])
    if call.name in ("sub", "div") and is_plain and isinstance(others[0], Tensor | int | float):
        return first.plus(-others[0]) if call.name == "sub" else first.times(1 / others[0])
    raise RefusalError(f"{call.node.target} of attention's scores")


@RULES.add("scaled_dot_product_attention")
def _scaled_dot_product_attention(builder: Builder, call: Call) -> Value:
    queries, keys, values = (call[name] for name in ("query", "key", "value"))
    require(all(isinstance(part, Value) for part in (queries, keys, values)), "attention with a constant operand")
    require(not call["dropout_p"], "dropout that is active outside training")
    require(only_channels(queries.dims[-1]), "attention whose heads are not made of channels")
    batch = [str(index) for index in range(len(call.shape) - 2)]
    require(len(keys.dims) == len(values.dims) == len(queries.dims), _UNLIKE)
    pairs = [*batch, "query", "key"]
    scores = _scores(builder, Term([*batch, "query", "in"], queries), Term([*batch, "key", "in"], keys), pairs)
    scores = scores.times(queries.shape[-1] ** -0.5 if call["scale"] is None else call["scale"])
    if call["is_causal"]:
        scores = scores.hiding(torch.ones(scores.shape[-2:]).triu(1))
    if (mask := call["attn_mask"]) is not None:
        scores = scores.hiding(~mask) if isinstance(mask, Tensor) and mask.dtype == torch.bool else scores.plus(mask)
    return _attended(builder, pairs, scores.softmax(-1), Term([*batch, "key", "out"], values), [*batch, "query", "out"])


@dataclass(frozen=True)
class _Labels:
    """What a product does with each axis of its two operands."""

    shared: list[str]
    summed: list[str]
    left: list[str]
    right: list[str]

    @classmethod
    def of(cls, left: Term, right: Term, result: Sequence[str]) -> "_Labels":
        shared = [label for label in left.labels if label in right.labels and label in result]
        require(left.dims(shared) == right.dims(shared), "a product of two tensors whose axes do not correspond")
        return cls(
            shared,
            [label for label in left.labels if label in right.labels and label not in result],
            [label for label in result if label not in right.labels],
            [label for label in result if label not in left.labels],
        )


def product_of_two(
    builder: Builder, first: tuple[list[str], Any], second: tuple[list[str], Any], result: list[str]
) -> Value | Scores:
    """An einsum of two computed operands, each with its labels."""
    for (labels, one), (other_labels, other) in ((first, second), (second, first)):
        if isinstance(one, Scores):
            require(one.are_weights and isinstance(other, Value), "attention without a softmax")
            return _attended(builder, labels, one, Term(other_labels, other), result)
    left = Term(*first)
    right = Term(*second)
    if set(left.labels) <= set(right.labels) or set(right.labels) <= set(left.labels):
        longer = max(left.labels, right.labels, key=len)
        labels = list(dict.fromkeys(longer))
        terms = combined(builder, "mul", left.as_value(builder, labels), right.as_value(builder, labels))
        lost = [index for index, label in enumerate(labels) if label not in result]
        return Term(labels, summed(builder, terms, lost) if lost else terms).as_value(builder, result)
    labels_of = _Labels.of(left, right, result)
    sums = [term.dim(labels_of.summed) for term in (left, right)]
    if all(map(only_channels, sums)):
        return _scores(builder, left, right, result)
    require(all(part.role < 0 for part in left.dim(labels_of.shared)), _UNLIKE)
    if all(map(only_space, sums)):
        return _into_tokens(builder, left, right, result)
    return _from_tokens(builder, *((left, right) if only_channels(sums[0]) else (right, left)), result)


def _is_one_axis_of_channels(term: Term, labels: list[str]) -> bool:
    return len(labels) == 1 and bool(term.dim(labels)) and only_channels(term.dim(labels))


def _as_cells(builder: Builder, term: Term, labels: list[str]) -> Term:
    return Term(term.labels, as_cells(builder, term.value, term.labels.index(labels[0])))


def _scores(builder: Builder, queries: Term, keys: Term, result: list[str]) -> Scores:
    labels = _Labels.of(queries, keys, result)
    if _is_one_axis_of_channels(queries, labels.left) and _is_one_axis_of_channels(keys, labels.right):
        finer = _scores(
            builder, _as_cells(builder, queries, labels.left), _as_cells(builder, keys, labels.right), result
        )
        return replace(finer, is_within_cells=True)
    require(only_space(queries.dim(labels.left)) and only_space(keys.dim(labels.right)), _UNLIKE)
    heads = [label for label in result if label in labels.shared]
    scores = Scores(
        queries.as_value(builder, [*heads, *labels.left, *labels.summed]),
        keys.as_value(builder, [*heads, *labels.right, *labels.summed]),
        layout=queries.value,
        factors=torch.ones(length_of(queries.dim(heads), CHANNEL)),
    )
    dims = [scores.as_keys(keys.dim([label])) if label in labels.right else queries.dim([label]) for label in result]
    scores = replace(scores, layout=Value(0, 2 * keys.value.axes, tuple(dims)))
    places = keys.dim(labels.right)
    require(all(part.stride < scores.window[part.role] for part in places), "attention among cells that lie apart")
    return scores


def _attended(builder: Builder, pairs: list[str], scores: Scores, values: Term, result: list[str]) -> Value:
    """The product of attention's weights, whose axes have the labels `pairs`, and the values."""
    weights = Term(pairs, scores.layout)
    among = [label for label in pairs if label not in result]
    if scores.is_within_cells and _is_one_axis_of_channels(values, among):
        values = _as_cells(builder, values, among)
    labels = _Labels.of(weights, values, result)
    keys = weights.dim(labels.summed)
    has_keys = keys == scores.as_keys(values.dim(labels.summed)) and length_of(keys) == prod(scores.window)
    is_alike = values.value.sides == scores.keys.sides and length_of(weights.dim(labels.left), CHANNEL) == 1
    require(has_keys and is_alike and only_channels(values.dim(labels.right)), "attention whose keys and values differ")
    ordered = values.as_value(builder, [*labels.shared, *labels.summed, *labels.right])
    dims = [*weights.dims([*labels.shared, *labels.left]), *values.dims(labels.right)]
    attended = ordered.at(_attention(builder, scores, ordered), dims)
    if scores.is_within_cells:
        attended = from_cells(builder, attended, len(labels.shared))
    return Term([*labels.shared, *labels.left, *labels.right], attended).as_value(builder, result)


def _attention(builder: Builder, scores: Scores, values: Value) -> int:
    heads = len(scores.factors)
    width = in_vectors(max(scores.queries.channels, values.channels) // heads)
    gains = [(scores.factors * width**0.5).repeat_interleave(width), *[torch.ones(heads * width)] * 2]
    nodes = []
    for index, x in enumerate((scores.queries, scores.keys, values)):
        # A scale is applied after the three are joined, since they are often the parts of one layer's output.
        scale, node = builder.look_through(x.node, "scale")
        own = x.channels // heads
        if scale is not None:
            gains[index] = (
                gains[index]
                * torch.nn.functional.pad(builder.weights[scale].view(heads, own), (0, width - own), value=1).flatten()
            )
        nodes.append(builder.padded_groups(node, heads, own, width))

    def joined(parts: slice) -> int:
        node = builder.concat(nodes[parts])
        gain = torch.cat(gains[parts])
        return (
            node
            if torch.allclose(gain, torch.ones(()), 0, 2e-7)
            else builder.emit({"scale": builder.store(gain)}, node)
        )

    op: dict[str, Any] = {"heads": heads}
    sides = scores.keys.sides
    if scores.queries.sides != sides:
        is_plain = scores.window == sides and scores.bias is None
        require(is_plain, "attention between two grids, with windows or a bias")
        sources = [joined(slice(1)), joined(slice(1, 3))]
    else:
        # An axis that one window spans may grow with the grid, unless a bias ties it to its length.
        window = [
            None if own == side and scores.bias is None else own for own, side in zip(scores.window, sides, strict=True)
        ]
        op |= {"window": window} if any(window) else {}
        op |= {} if scores.bias is None else {"bias": builder.store(_bias_tables(scores.bias, scores.window))}
        sources = [joined(slice(3))]
    return builder.padded_groups(builder.emit({"attention": op}, *sources), heads, width, values.channels // heads)


def _bias_tables(bias: Tensor, window: list[int]) -> Tensor:
    """`[kind, head, key, query]`, with a kind for each set of axes on which a window can be the last."""
    require(not bias.isnan().any() and not bias.isposinf().any(), "a constant that is not finite")
    axes = len(window)
    counts = [side // own for side, own in zip(bias.shape[1:], window, strict=False)]
    digits = [length for pair in zip(counts, window, strict=True) for length in pair]
    split = bias.clamp(min=HIDDEN).reshape(len(bias), *digits, prod(window))
    windows = split.permute(*range(1, 2 * axes, 2), 0, -1, *range(2, 2 * axes + 1, 2)).flatten(axes + 2)
    kinds = torch.stack([windows[place] for place in product((0, -1), repeat=axes)])
    expected = kinds.unflatten(0, [2] * axes)
    for axis, count in enumerate(counts):
        expected = expected.index_select(axis, (torch.arange(count) == count - 1).long())
    require(windows.equal(expected), "a bias of attention that differs between windows, other than by a shift's mask")
    return kinds[:1] if bool((kinds == kinds[:1]).all()) else kinds


def _token_product(builder: Builder, kind: str, heads: int, weights: Value, values: Value) -> int:
    width = values.channels // heads
    tokens = weights.channels // heads
    padded = [
        builder.padded_groups(x.node, heads, own, in_vectors(own)) for x, own in ((weights, tokens), (values, width))
    ]

    def with_tokens(node: int, added: int) -> int:
        amounts = {"before": [0] * values.axes, "after": [0] * (values.axes - 1) + [added]}
        return builder.emit({"pad": amounts | {"mode": "zeros"}}, node) if added else node

    spare = in_vectors(tokens) - tokens
    if kind == "to_tokens":
        node = with_tokens(builder.emit({kind: {"heads": heads}}, *padded), -spare)
    else:
        node = builder.emit({kind: {"heads": heads}}, padded[0], with_tokens(padded[1], spare))
    return builder.padded_groups(node, heads, in_vectors(width), width)


def _into_tokens(builder: Builder, weights: Term, values: Term, result: list[str]) -> Value:
    """A sum over all cells. The other channels of the left operand become tokens, which are cells of the last axis."""
    labels = _Labels.of(weights, values, result)
    has_channels = only_channels(weights.dim(labels.left)) and only_channels(values.dim(labels.right))
    require(has_channels and weights.dims(labels.summed) == values.dims(labels.summed), _UNLIKE)
    left = weights.as_value(builder, [*labels.shared, *labels.summed, *labels.left])
    right = values.as_value(builder, [*labels.shared, *labels.summed, *labels.right])
    node = _token_product(builder, "to_tokens", length_of(weights.dim(labels.shared), CHANNEL), left, right)
    tokens = left.at(node, [dim_of(left.axes - 1, length_of(weights.dim(labels.left)))])
    token_dims = tokens.reshaped([length_of(dim) for dim in weights.dims(labels.left)]).dims
    sums = left.at(node, [*weights.dims(labels.shared), *token_dims, *values.dims(labels.right)])
    return Term([*labels.shared, *labels.left, *labels.right], sums).as_value(builder, result)


def _from_tokens(builder: Builder, weights: Term, tokens: Term, result: list[str]) -> Value:
    """A sum over some channels of `weights`, for each of which the other operand has a token."""
    labels = _Labels.of(weights, tokens, result)
    count = length_of(weights.dim(labels.summed))
    has_tokens = tokens.dim(labels.summed) == dim_of(tokens.value.axes - 1, count)
    require(has_tokens and only_space(weights.dim(labels.left)) and only_channels(tokens.dim(labels.right)), _UNLIKE)
    require(only_channels(weights.dim(labels.summed)), _UNLIKE)
    left = weights.as_value(builder, [*labels.shared, *labels.left, *labels.summed])
    right = tokens.as_value(builder, [*labels.shared, *labels.summed, *labels.right])
    node = _token_product(builder, "from_tokens", length_of(weights.dim(labels.shared), CHANNEL), left, right)
    sums = left.at(node, [*weights.dims([*labels.shared, *labels.left]), *tokens.dims(labels.right)])
    return Term([*labels.shared, *labels.left, *labels.right], sums).as_value(builder, result)

"""The graph that is being built, and the table of rules that add to it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from atca.exporting.lowering.layout import CHANNEL, Dim, Value, dim_of, length_of, require

Graph = list[dict[str, Any]]

MAX_CHANNELS = 1 << 14
MAX_CONCAT_INPUTS = 8

VECTOR = 8
"""The engine's heads and groups have a multiple of this many channels."""


def in_vectors(width: int) -> int:
    return -(-width // VECTOR) * VECTOR


@dataclass(frozen=True)
class Schedule:
    """One of the inputs that the engine supplies itself: `mask`, `step` or `depth`."""

    name: str


def name_of(node: fx.Node) -> str:
    """The name of a node's op, which is the same for the form that works in place."""
    return getattr(node.target, "_opname", getattr(node.target, "__name__", "")).removesuffix("_")


def arguments_of(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of a node's op by name, with the defaults of those that are not given."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    named = {argument.name: argument.default_value for argument in schema}
    return named | dict(zip(named, args, strict=False)) | dict(kwargs)


@dataclass(frozen=True)
class Call:
    """One of PyTorch's ops, with its arguments by name."""

    name: str
    arguments: dict[str, Any]
    node: fx.Node

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.arguments.get(name, default)

    def changed(self, /, **arguments: Any) -> "Call":
        return replace(self, arguments=self.arguments | arguments)

    @property
    def x(self) -> Value:
        """The first argument, which must be computed from the inputs."""
        first = next(iter(self.arguments.values()))
        require(isinstance(first, Value), f"{self.name} of a constant, with other operands that depend on the input")
        return first

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.node.meta["val"].shape)


class Builder:
    def __init__(self, prefix: str, grid: Sequence[int] = (), allows_noise: bool = False) -> None:
        """On `grid`, a constant that is linear in the coordinates is kept as such, so that it suits other grids."""
        self.prefix = prefix
        self.place = prefix
        self.grid = list(grid)
        self.graph: Graph = []
        self.weights: dict[str, Tensor] = {}
        self.names: dict[Tensor, str] = {}
        self.noise: list[Value] | None = [] if allows_noise else None
        """The layout of each tensor of noise that the module draws, in order."""
        self.widths: dict[int, int] = {}
        """The channels of each node that a selection reads."""
        self.unshuffled: dict[int, tuple[int, tuple[int, ...]]] = {}
        """For each node that holds blocks of another's cells as channels: that node, and the sides of a block."""

    def emit(self, op: str | dict[str, Any], *inputs: int) -> int:
        self.graph.append({"name": self.place, "op": op, "inputs": list(inputs)})
        return len(self.graph) - 1

    def input(self, source: str) -> int:
        self.place = f"{self.prefix}.{source}"
        return self.emit({"input": source})

    def apply(self, op: str | dict[str, Any], x: Value) -> Value:
        """An op that keeps the shape."""
        return x.at(self.emit(op, x.node))

    def look_through(self, node: int, kind: str) -> tuple[Any, int]:
        """The attributes and the input of a node of this kind, or else None and the node itself."""
        op = self.graph[node]["op"]
        inputs = self.graph[node]["inputs"]
        return (op[kind], inputs[0]) if isinstance(op, dict) and kind in op else (None, node)

    def store(self, tensor: Any) -> str:
        require(isinstance(tensor, Tensor), "weights that depend on the input")
        require(not tensor.is_complex(), "complex weights in this op")
        name = self.names.setdefault(tensor, f"{self.place}.constant_{len(self.names)}")
        self.weights[name] = tensor.detach().to("cpu", torch.float32, copy=True).contiguous()
        return name

    def select(self, node: int, channels: int, listed: Tensor) -> int:
        """The `listed` channels of a node that has `channels`. A negative number gives zeros."""
        require(listed.numel() <= MAX_CHANNELS, f"more than {MAX_CHANNELS} channels")
        wanted = [None if channel < 0 else channel for channel in listed.flatten().tolist()]
        earlier, source = self.look_through(node, "select")
        if earlier is None:
            self.widths[node] = channels
        else:
            wanted = [None if channel is None else earlier[channel] for channel in wanted]
        return node if wanted == earlier else self._selection(source, wanted)

    def _selection(self, source: int, wanted: list[int | None]) -> int:
        return source if wanted == list(range(self.widths[source])) else self.emit({"select": wanted}, source)

    def concat(self, nodes: list[int]) -> int:
        lists, sources = zip(*(self.look_through(node, "select") for node in nodes), strict=True)
        if len(nodes) > 1 and len(set(sources)) == 1 and None not in lists:
            return self._selection(sources[0], [channel for listed in lists for channel in listed])
        while len(nodes) > MAX_CONCAT_INPUTS:
            nodes = [self.emit("concat", *nodes[:MAX_CONCAT_INPUTS]), *nodes[MAX_CONCAT_INPUTS:]]
        return nodes[0] if len(nodes) == 1 else self.emit("concat", *nodes)

    def permuted(self, x: Value, order: Sequence[int]) -> Value:
        return x.at(self.select(x.node, x.channels, x.numbered_channels().permute(*order)), [x.dims[i] for i in order])

    def moved_last(self, x: Value, indices: Sequence[int], change: Callable[[Value], Value]) -> Value:
        """Applies `change` with these axes of the tensor last, so that their channels are neighbours."""
        last = [index % len(x.dims) for index in indices]
        order = [index for index in range(len(x.dims)) if index not in last] + last
        return self.permuted(change(self.permuted(x, order)), [order.index(index) for index in range(len(order))])

    def padded_groups(self, node: int, groups: int, width: int, wider: int) -> int:
        """Gives each group of a node's channels zeros up to a `wider` size, or crops it."""
        listed = torch.arange(groups * width).reshape(groups, width)
        return self.select(node, groups * width, torch.nn.functional.pad(listed, (0, wider - width), value=-1))

    def broadcast(self, x: Value, dims: Sequence[Dim]) -> int:
        """A node with the channels of `dims`."""
        return self.select(x.node, x.channels, x.numbered_channels().expand([length_of(d, CHANNEL) for d in dims]))

    def spread(self, x: Value, shape: Sequence[int]) -> Value:
        """Repeats the axes of length one to fill `shape`, as channels."""
        dims = [dim or dim_of(CHANNEL, length) for dim, length in zip(x.dims, shape, strict=True)]
        return x.at(self.broadcast(x, dims), dims)

    def finish(self, output: int, weights: dict[str, Tensor]) -> Graph:
        """The nodes that `output` needs. The constants that they name are added to `weights`."""
        graph = pruned(self.graph, output)
        weights |= named_weights(graph, self.weights)
        return graph


def named_weights(graph: Graph, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    named = set(_strings([node["op"] for node in graph]))
    return {name: tensor for name, tensor in weights.items() if name in named}


def pruned(graph: Graph, output: int) -> Graph:
    """The graph's inputs, and the nodes that `output` needs."""
    needed = {output}
    for index in range(output, -1, -1):
        if index in needed or "input" in graph[index]["op"]:
            needed.update([index, *graph[index]["inputs"]])
    places = {old: new for new, old in enumerate(sorted(needed))}
    return [graph[old] | {"inputs": [places[source] for source in graph[old]["inputs"]]} for old in places]


def _strings(item: Any) -> Iterator[str]:
    if isinstance(item, str):
        yield item
    elif isinstance(item, dict | list):
        for member in item.values() if isinstance(item, dict) else item:
            yield from _strings(member)


Lower = Callable[[Builder, Call], Any]


@dataclass(frozen=True)
class Rule:
    lower: Lower
    broadcasts: bool
    """It takes operands whose repeated axes are still empty."""


class Rules(dict[str, Rule]):
    """Lowering rules, by the name of PyTorch's op."""

    def add(self, *names: str, broadcasts: bool = False) -> Callable[[Lower], Lower]:
        def register(lower: Lower) -> Lower:
            self.update(dict.fromkeys(names, Rule(lower, broadcasts)))
            return lower

        return register

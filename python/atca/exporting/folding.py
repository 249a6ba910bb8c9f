"""Folds nodes into the layers before them: a selection, a scale or a shift, and a spectral layer's skip."""

from collections import Counter, defaultdict
from typing import Any

from torch import Tensor

from atca.exporting.lowering.builder import Graph, named_weights, pruned

# A factor outside this range stays apart, in f32, since it could take the weights out of f16's range.
_FOLDED_FACTORS = (1e-2, 1e2)
# A layer is split only into parts with this many outputs, since narrower ones would leave lanes empty.
_FEWEST_ROWS = 32


def folded(graph: Graph, weights: dict[str, Tensor]) -> tuple[Graph, dict[str, Tensor]]:
    folder = _Folder(graph, weights)
    places: list[int] = []
    for index, node in enumerate(graph):
        node["inputs"] = [places[source] for source in node["inputs"]]
        places.append(folder.fold(index))
        if places[-1] != index:
            folder.uses[places[-1]] = folder.uses[index]
            folder.selections[places[-1]] = folder.selections[index]
    graph = _with_early_activations(pruned(graph, places[-1]))
    return graph, named_weights(graph, weights)


def _with_early_activations(graph: Graph) -> Graph:
    """Moves an activation up to a convolution that only it reads, so that the engine can fuse the two."""
    uses = Counter(source for node in graph for source in node["inputs"])

    def turn(index: int) -> tuple[int, int]:
        sources = graph[index]["inputs"]
        follows = "unary" in graph[index]["op"] and "conv" in graph[sources[0]]["op"] and uses[sources[0]] == 1
        return (sources[0] if follows and index + 1 < len(graph) else index), index

    places = {index: place for place, index in enumerate(sorted(range(len(graph)), key=turn))}
    return [graph[index] | {"inputs": [places[source] for source in graph[index]["inputs"]]} for index in places]


class _Folder:
    def __init__(self, graph: Graph, weights: dict[str, Tensor]) -> None:
        self.graph = graph
        self.weights = weights
        self.uses = Counter(source for node in graph for source in node["inputs"])
        self.selections = defaultdict[int, list[Any]](list)
        """The channels that each selection takes from a node."""
        for index, node in enumerate(graph):
            if (listed := self.attributes(index, "select")) is not None:
                self.selections[node["inputs"][0]].append(listed)

    def attributes(self, index: int, kind: str) -> Any:
        op = self.graph[index]["op"]
        return op.get(kind) if isinstance(op, dict) else None

    def unshared(self, index: int, kind: str) -> Any:
        """The attributes of a node of this kind that only one other reads."""
        return self.attributes(index, kind) if self.uses[index] == 1 else None

    def store(self, index: int, tensor: Tensor) -> str:
        """Stores a tensor under a new name, since layers may share weights."""
        name = f"{self.graph[index]['name']}.folded_{len(self.weights)}"
        self.weights[name] = tensor.contiguous().clone()
        return name

    def fold(self, index: int) -> int:
        """The node that now has this one's value."""
        inputs = self.graph[index]["inputs"]
        if self.attributes(index, "binary") == "add":
            joined = (self.join_bypass(index, *pair) for pair in (inputs, inputs[::-1]))
            return next((node for node in joined if node is not None), index)
        if self.attributes(index, "select") is not None:
            self.take_rows(index)
            return index
        if inputs and (norm := self.unshared(inputs[0], "group_norm")) is not None:
            return inputs[0] if self.join_norm(index, norm) else index
        if not inputs or (conv := self.unshared(inputs[0], "conv")) is None:
            return index
        weight = self.weights[conv["weight"]]
        bias = self.weights.get(conv["bias"])
        if (shift := self.weights.get(self.attributes(index, "shift"))) is not None:
            conv["bias"] = self.store(inputs[0], shift if bias is None else bias + shift)
            return inputs[0]
        scale = self.weights.get(self.attributes(index, "scale"))
        (least, most) = _FOLDED_FACTORS
        if scale is None or (conv["transposed"] and "groups" in conv) or not least <= scale.abs().max() <= most:
            return index
        axes = weight.dim() - 1 - conv["transposed"]
        conv["weight"] = self.store(inputs[0], weight * scale.reshape(-1, *[1] * axes))
        conv["bias"] = None if bias is None else self.store(inputs[0], bias * scale)
        return inputs[0]

    def take_rows(self, index: int) -> None:
        """Makes a selection from a convolution a convolution itself, if no output is then computed twice."""
        source = self.graph[index]["inputs"][0]
        conv = self.attributes(source, "conv")
        lists = self.selections[source]
        if conv is None or "groups" in conv or conv["transposed"] or len(lists) < self.uses[source]:
            return
        weight = self.weights[conv["weight"]]
        is_apart = sum(map(len, lists)) <= len(weight) and all(None not in listed for listed in lists)
        if is_apart and (len(lists) == 1 or min(map(len, lists)) >= _FEWEST_ROWS):
            rows = self.attributes(index, "select")
            bias = None if conv["bias"] is None else self.store(source, self.weights[conv["bias"]][rows])
            own = conv | {"weight": self.store(source, weight[rows]), "bias": bias}
            self.graph[index] |= self.graph[source] | {"op": {"conv": own}}
            self.uses[self.graph[source]["inputs"][0]] += len(lists) > 1

    def join_norm(self, index: int, norm: dict[str, Any]) -> bool:
        source = self.graph[index]["inputs"][0]
        weight = self.weights[norm["weight"]]
        bias = self.weights[norm["bias"]]
        scale, shift = (self.weights.get(self.attributes(index, kind)) for kind in ("scale", "shift"))
        added = scale if shift is None else shift
        if (
            added is None
            or added.abs().max() > _FOLDED_FACTORS[1]
            or (shift is None and added.abs().max() < _FOLDED_FACTORS[0])
        ):
            return False
        if shift is None:
            norm["weight"] = self.store(source, weight * added)
        norm["bias"] = self.store(source, bias * added if shift is None else bias + added)
        return True

    def join_bypass(self, index: int, branch: int, skip: int) -> int | None:
        """Makes the 1×1 convolution `skip` the bypass of the spectral layer at `branch`, which may add a bias."""
        layer = branch if self.unshared(branch, "shift") is None else self.graph[branch]["inputs"][0]
        spectral = self.unshared(layer, "spectral")
        conv = self.unshared(skip, "conv")
        if spectral is None or conv is None or spectral["bypass"] or "groups" in conv or conv["transposed"]:
            return None
        if "axis" in spectral or "bins" in spectral:
            return None
        weight = self.weights[conv["weight"]]
        pointwise = {*weight.shape[2:], *conv["stride"]} == {1} and not any(conv["padding"])
        if not pointwise or self.graph[layer]["inputs"] != self.graph[skip]["inputs"]:
            return None
        spectral["bypass"] = self.store(skip, weight.flatten(1))
        if conv["bias"] is None:
            return branch
        self.graph[index] |= {"op": {"shift": conv["bias"]}, "inputs": [branch]}
        return index

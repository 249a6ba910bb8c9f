"""Which nodes of a traced program share memory, which matters where an op writes in place."""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import fx


def _first_alias(node: fx.Node) -> Any:
    results = node.target._schema.returns if hasattr(node.target, "_schema") else []
    return results[0].alias_info if results else None


def writes(node: fx.Node) -> bool:
    alias = _first_alias(node)
    return alias is not None and alias.is_write


class Aliases:
    def __init__(self, graph: fx.Graph) -> None:
        self.families: dict[Any, list[fx.Node]] = defaultdict(list)
        for node in graph.nodes:
            if node.args and (_first_alias(node) is not None or node.target is operator.getitem):
                self.families[node] = self.families[node.args[0]]
            self.families[node].append(node)

    def writers(self, node: fx.Node, before: fx.Node) -> list[fx.Node]:
        return [other for other in self.families[node] if writes(other) and other < before]

    def sources(self, end: fx.Node, stops: Callable[[fx.Node], bool], before: fx.Node | None = None) -> set[fx.Node]:
        """The nodes that `end` depends on, itself included. What is written in place counts up to `before`."""
        found = set[fx.Node]()
        queue = [end]
        while queue:
            node = queue.pop()
            if node not in found:
                found.add(node)
                queue += [] if stops(node) else node.all_input_nodes
                queue += self.writers(node, before or end)
        return found

    def root(self, node: fx.Node) -> fx.Node:
        """The node that made the memory."""
        return self.families[node][0]

    def read_after(self, writer: fx.Node) -> set[fx.Node]:
        """The earlier views through which what a node writes may later be read."""
        earlier = (other for other in self.families[writer] if other < writer)
        return {other for other in earlier if any(user > writer for user in other.users)}

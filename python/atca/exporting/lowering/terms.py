"""An operand or a result of an einsum, whose axes have labels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from atca.exporting.lowering.builder import Builder
from atca.exporting.lowering.layout import Dim, Value, merged, require


@dataclass(frozen=True)
class Term:
    labels: list[str]
    value: Value

    def dim(self, labels: Iterable[str]) -> Dim:
        """The parts of these axes, one after another."""
        return merged(part for dim in self.dims(labels) for part in dim)

    def dims(self, labels: Iterable[str]) -> list[Dim]:
        return [self.value.dims[self.labels.index(label)] if label in self.labels else () for label in labels]

    def as_value(self, builder: Builder, labels: Sequence[str]) -> Value:
        """The value with its axes in this order. An axis of length one may come or go."""
        left_out = [label for label in self.labels if label not in labels]
        require(not self.dim(left_out), "an einsum that sums one of two operands by itself")
        order = [self.labels.index(label) for label in [*labels, *left_out] if label in self.labels]
        return self.value.at(builder.permuted(self.value, order).node, self.dims(labels))

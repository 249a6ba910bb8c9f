"""Goes through a traced program: ops on constants are computed at once, and the others are lowered by their rules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from atca.lowering import assignment, cellwise, complexes, layers, norms, products, subcells, views
from atca.lowering.aliases import Aliases, writes
from atca.lowering.builder import Builder, Call, Schedule, arguments_of, name_of
from atca.lowering.complexes import Complex
from atca.lowering.layout import RefusalError, Value, require
from atca.lowering.linearity import affine_region
from atca.lowering.spectral import spectral_layer
from atca.lowering.transforms import TRANSFORMS

_RULES = assignment.RULES | cellwise.RULES | layers.RULES | norms.RULES | products.RULES | subcells.RULES | views.RULES
# Of the rules for real values, these also serve complex ones.
_PARTWISE = {*assignment.RULES, *views.RULES, "add", "sub", "rsub", "neg", "sum", "mean"}
_PRODUCTS = {"mul", "div", "einsum", "matmul"}


class UnsupportedError(ValueError):
    """The module does something that the engine has no op for."""

    progress = 0
    """How many of its ops were lowered before that."""


def walk(program: torch.export.ExportedProgram, inputs: Sequence[Any], builder: Builder) -> Value:
    """The output of a program whose arguments are `inputs`."""
    outputs = program.graph.output_node().args[0]
    if len(outputs) != 1:
        raise UnsupportedError(f"{builder.prefix} must return one tensor, and it returns {len(outputs)} values")
    state = _Walk(program, inputs, builder)
    try:
        for node in program.graph.nodes:
            if node.op not in ("placeholder", "output") and node not in state.values:
                with torch.no_grad():
                    state.lower(node)
        output = state.values.get(outputs[0])
        require(not isinstance(output, Complex), "complex numbers in its output")
        require(isinstance(output, Value), "no input to compute its output")
        assert isinstance(output, Value)
        return subcells.on_finer_grid(builder, builder.spread(output, output.expanded))
    except RefusalError as what:
        error = UnsupportedError(f"{builder.place} uses {what}, which the engine does not support")
        error.progress = len(state.values)
        raise error from None


class _Walk:
    def __init__(self, program: torch.export.ExportedProgram, inputs: Sequence[Any], builder: Builder) -> None:
        self.builder = builder
        self.aliases = Aliases(program.graph)
        tensors = {**program.state_dict, **program.constants}
        targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
        self.stored: dict[fx.Node, Any] = {}
        arguments = []
        for node in program.graph.find_nodes(op="placeholder"):
            if (target := targets.get(node.name)) is None:
                arguments.append(node)
            else:
                self.stored[node] = tensors[target]
                builder.names[self.stored[node]] = f"{builder.prefix}.{target}"
        self.inputs = set(arguments)
        self.values = self.stored | dict(zip(arguments, inputs, strict=True))

    def lower(self, node: fx.Node) -> None:
        """Gives the node its value. A transform may give those of its whole spectral layer."""
        holders = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        self.builder.place = ".".join(filter(None, [self.builder.prefix, *holders[-1:]]))
        require(node.op == "call_function", "control flow, or a region with its own gradient mode or precision")
        name = name_of(node)
        varying = [self.values[source] for source in node.all_input_nodes]
        varying = [operand for operand in varying if isinstance(operand, Value | Complex | Schedule)]
        if name in views.FILLS:
            self.values[node] = views.filled(node)
        elif not varying:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
            self.values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        elif not (name in TRANSFORMS and isinstance(varying[0], Value) and self.lower_spectral(node, varying[0])):
            self.values[node] = _as_traced(self.by_rule(node, varying), node)
            if writes(node):
                assignment.write_back(self.builder, node, self.values, self.aliases)

    def lower_spectral(self, start: fx.Node, x: Value) -> bool:
        """Whether all that is made of a transform has become `spectral` ops."""
        region = affine_region(start, self.inputs, self.aliases)
        if region is None:
            return False
        x = subcells.on_finer_grid(self.builder, self.builder.spread(x, x.expanded))
        ends = {end: spectral_layer(self.builder, x, region, end, self.stored, self.aliases) for end in region.ends}
        if None in ends.values():
            return False
        self.values |= dict.fromkeys(region.inner) | ends
        return True

    def by_rule(self, node: fx.Node, varying: list[Any]) -> Any:
        name = name_of(node)
        traced = [other.meta.get("val") for other in (node, *node.all_input_nodes)]
        is_complex = name in TRANSFORMS or any(isinstance(x, torch.Tensor) and x.is_complex() for x in traced)
        rule = complexes.RULES.get(name, _RULES.get(name)) if is_complex else _RULES.get(name)
        if rule is None:
            raise RefusalError(node.target)
        # A reshape may yet take back the channels that an earlier one put inside an axis of space.
        layouts = {operand.dims for operand in varying if isinstance(operand, Value)}
        keeps_layout = name in views.RESHAPES or (rule.broadcasts and len(layouts) <= 1)

        def prepared(x: Any) -> Any:
            if isinstance(x, Complex):
                return Complex(prepared(x.real), prepared(x.imag))
            if not isinstance(x, Value):
                return x
            spread = x if rule.broadcasts else self.builder.spread(x, x.expanded)
            return (
                spread if keeps_layout else replace(subcells.on_finer_grid(self.builder, spread), expanded=x.expanded)
            )

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: prepared(self.values[source]))
        call = Call(name, arguments_of(node, args, kwargs), node)
        if not is_complex or name in complexes.RULES:
            return rule.lower(self.builder, call)
        require(name in _PARTWISE | _PRODUCTS, f"{node.target} on complex numbers")
        return (complexes.partwise if name in _PARTWISE else complexes.product)(self.builder, call, rule.lower)


def _as_traced(result: Any, node: fx.Node) -> Any:
    """A rule's result, with the shape that the module's tensor has."""
    if isinstance(result, Complex):
        return Complex(_as_traced(result.real, node), _as_traced(result.imag, node))
    if not isinstance(result, Value):
        return result
    traced = node.meta["val"]
    require(traced.is_floating_point() or traced.is_complex(), f"{node.target} to make {traced.dtype} values")
    return replace(result, expanded=tuple(traced.shape))

"""Goes through a traced program: ops on constants are computed at once, and the others are lowered by their rules."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from atca.exporting.lowering import (
    assignment,
    attention,
    cellwise,
    complexes,
    layers,
    norms,
    products,
    randomness,
    subcells,
    views,
)
from atca.exporting.lowering.aliases import Aliases, writes
from atca.exporting.lowering.attention import Scores
from atca.exporting.lowering.builder import Builder, Call, Rules, Schedule, arguments_of, name_of
from atca.exporting.lowering.complexes import Complex
from atca.exporting.lowering.layout import REPEAT, RefusalError, Value, length_of, require
from atca.exporting.lowering.linearity import affine_region
from atca.exporting.lowering.norm_forms import spelled_norm
from atca.exporting.lowering.spectral import spectral_layer
from atca.exporting.lowering.transforms import TRANSFORMS

_RULES = Rules(
    (name, rule)
    for module in (assignment, attention, cellwise, layers, norms, products, subcells, views)
    for name, rule in module.RULES.items()
)
# Of the rules for real values, these also serve complex ones.
_PARTWISE = {*assignment.RULES, *views.RULES, "add", "sub", "rsub", "neg", "sum", "mean"}
_PRODUCTS = {"mul", "div", "einsum", "matmul"}
# A refusal names this many of the modules that use each op.
_PLACES_SHOWN = 3


class UnsupportedError(ValueError):
    """The module does something that the engine has no op for."""

    progress = 0
    """How many of its ops were lowered before the first such thing."""


class _Unknown:
    """Stands for a tensor that follows from a refused op, and whose layout is lost."""


def walk(program: torch.export.ExportedProgram, inputs: Sequence[Any], builder: Builder, output: int = 0) -> Value:
    """One of the outputs of a program whose arguments are `inputs`. Only what that one needs can be refused."""
    end = [node for node in program.graph.output_node().args[0] if isinstance(node, fx.Node)][output]
    state = _Walk(program, inputs, builder)
    with torch.no_grad():
        for node in program.graph.nodes:
            if node.op not in ("placeholder", "output") and node not in state.values:
                state.attempt(node)
    needed = state.aliases.sources(end, lambda node: name_of(node) in views.FILLS, before=program.graph.output_node())
    refusals = {node: refusal for node, refusal in state.refusals.items() if node in needed}
    if not refusals:
        try:
            return _as_output(builder, state.values.get(end))
        except RefusalError as what:
            refusals[end] = (builder.prefix, str(what))
    error = UnsupportedError(_listed(list(refusals.values())))
    error.progress = list(program.graph.nodes).index(min(refusals))
    raise error


def _as_output(builder: Builder, output: Any) -> Value:
    require(not isinstance(output, Complex), "complex numbers in its output")
    require(not isinstance(output, Scores), "attention's scores as its output")
    require(isinstance(output, Value), "no input to compute its output")
    require(length_of(output.parts, REPEAT) == 1, "copies of each sample in its output")
    output = subcells.on_finer_grid(builder, builder.spread(output, output.expanded))
    for index, dim in enumerate(output.dims):
        if any(part.stride == 1 and part.role >= 0 for part in dim):
            output = subcells.on_coarser_grid(builder, output, [index])
    return output


def _listed(refusals: list[tuple[str, str]]) -> str:
    """One line for each thing that is missing, with the modules that use it."""
    places = defaultdict[str, dict[str, None]](dict)
    for place, what in refusals:
        places[what][place] = None
    lines = []
    for what, (first, *others) in places.items():
        more = [f"{len(others) - _PLACES_SHOWN + 1} more"] if len(others) >= _PLACES_SHOWN else []
        also = f" (also in {', '.join(others[: _PLACES_SHOWN - 1] + more)})" if others else ""
        lines.append(f"{first} uses {what}, which the engine does not support{also}")
    return "\n".join(lines)


class _Walk:
    def __init__(self, program: torch.export.ExportedProgram, inputs: Sequence[Any], builder: Builder) -> None:
        self.builder = builder
        self.aliases = Aliases(program.graph)
        self.refusals: dict[fx.Node, tuple[str, str]] = {}
        """For each refused node, the module that holds it and what the engine lacks."""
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

    def attempt(self, node: fx.Node) -> None:
        """Lowers a node, or notes why not and goes on with a stand-in, so that later refusals are found too."""
        holders = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        self.builder.place = ".".join(filter(None, [self.builder.prefix, *holders[-1:]]))
        operands = [self.values[source] for source in node.all_input_nodes]
        try:
            if not any(isinstance(operand, _Unknown) for operand in operands):
                return self.lower(node, operands)
            known = {*_RULES, *complexes.RULES, *views.FILLS, *randomness.NORMAL, "getitem", "masked_fill"}
            require(name_of(node) in known or not hasattr(node.target, "_schema"), str(node.target))
        except RefusalError as what:
            self.refusals[node] = (self.builder.place, str(what))
        traced = node.meta.get("val")
        shape = tuple(traced.shape) if isinstance(traced, torch.Tensor) and not traced.is_complex() else None
        alike = (operand for operand in operands if isinstance(operand, Value) and operand.expanded == shape)
        self.values[node] = next(alike, _Unknown())

    def lower(self, node: fx.Node, operands: list[Any]) -> None:
        """Gives the node its value. A transform may give those of its whole spectral layer."""
        require(node.op == "call_function", "control flow, or a region with its own gradient mode or precision")
        name = name_of(node)
        varying = [operand for operand in operands if isinstance(operand, Value | Complex | Schedule | Scores)]
        if name in views.FILLS:
            self.values[node] = views.filled(node)
        elif name == "type_as" and isinstance(operands[0], torch.Tensor):
            self.values[node] = operands[0].to(node.meta["val"].dtype)
        elif not varying and not randomness.is_random(node.target):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
            self.values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        elif not (name in TRANSFORMS and isinstance(varying[0], Value) and self.lower_spectral(node, varying[0])):
            self.values[node] = _as_traced(
                self.as_noise(node) or self.as_norm(node) or self.by_rule(node, varying), node
            )
            if writes(node):
                assignment.write_back(self.builder, node, self.values, self.aliases)

    def as_noise(self, node: fx.Node) -> Value | None:
        if not randomness.is_random(node.target):
            return None
        require(name_of(node) in randomness.NORMAL, f"the random op {node.target}")
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
        earlier = [*(self.values[source] for source in node.all_input_nodes), *reversed(self.values.values())]
        values = (self.builder.spread(x, x.expanded) for x in earlier if isinstance(x, Value))
        return randomness.noise(self.builder, node.meta["val"].shape, arguments_of(node, args, kwargs), values)

    def as_norm(self, node: fx.Node) -> Value | None:
        source, norm = spelled_norm(node, self.aliases) or (None, None)
        x = self.values.get(source)
        if norm is None or not isinstance(x, Value):
            return None
        return norms.normalised(
            self.builder, subcells.on_finer_grid(self.builder, self.builder.spread(x, x.expanded)), norm
        )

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
        if any(isinstance(operand, Scores) for operand in varying) and name not in products.RULES:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
            require(hasattr(node.target, "_schema"), f"{name} of attention's scores")
            return attention.on_scores(Call(name, arguments_of(node, args, kwargs), node))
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

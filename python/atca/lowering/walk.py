"""Goes through a traced program: ops on constants are computed at once, and the others are lowered by their rules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from atca.lowering import cellwise, layers, norms, spectral, views
from atca.lowering.aliases import Aliases, writes
from atca.lowering.builder import Builder, Call, Schedule
from atca.lowering.layout import RefusalError, Value, require
from atca.lowering.spectral import Spectrum

_RULES = cellwise.RULES | layers.RULES | norms.RULES | spectral.RULES | views.RULES


class UnsupportedError(ValueError):
    """The module does something that the engine has no op for."""

    progress = 0
    """How many of its ops were lowered before that."""


def walk(program: torch.export.ExportedProgram, inputs: Sequence[Any], builder: Builder) -> Value:
    """The output of a program whose arguments are `inputs`."""
    stored = {**program.state_dict, **program.constants}
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    sources, aliases, values = iter(inputs), Aliases(program.graph), dict[fx.Node, Any]()
    try:
        for node in program.graph.nodes:
            holders = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
            builder.place = ".".join(filter(None, [builder.prefix, *holders[-1:]]))
            if node.op == "placeholder" and (target := targets.get(node.name)) is not None:
                values[node] = stored[target]
                builder.names[values[node]] = f"{builder.prefix}.{target}"
            elif node.op == "placeholder":
                values[node] = next(sources)
            elif node.op != "output":
                require(node.op == "call_function", "control flow, or a region with its own gradient mode or precision")
                with torch.no_grad():
                    values[node] = _call(builder, node, values, aliases)
        outputs = [values.get(node) for node in program.graph.output_node().args[0]]
        require(not any(isinstance(output, Spectrum) for output in outputs), spectral.STRAY)
        if len(outputs) != 1 or not isinstance(outputs[0], Value):
            raise UnsupportedError(f"{builder.prefix} must return one tensor that is computed from its inputs")
        return builder.spread(outputs[0], outputs[0].expanded)
    except RefusalError as what:
        error = UnsupportedError(f"{builder.place} uses {what}, which the engine does not support")
        error.progress = len(values)
        raise error from None


def _call(builder: Builder, node: fx.Node, values: dict[fx.Node, Any], aliases: Aliases) -> Any:
    target: Any = node.target
    name, operands = getattr(target, "_opname", ""), [values[source] for source in node.all_input_nodes]
    if name in spectral.INVERSES and (layer := spectral.recognise(builder, node, values, aliases)) is not None:
        return layer
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    computed = any(isinstance(operand, Value | Schedule) for operand in operands)
    if any(isinstance(operand, Spectrum) for operand in operands):
        require(not computed, spectral.STRAY)
        return Spectrum()
    if not computed:
        result = target(*args, **kwargs)
    else:
        if writes(node):
            require(not aliases.is_seen_elsewhere(node), f"{target} to change part of a tensor in place")
        rule = _RULES.get(name.removesuffix("_"))
        if rule is None:
            raise RefusalError(target)
        schema = target._schema.arguments
        named = {argument.name: argument.default_value for argument in schema}
        named |= dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        if not rule.broadcasts:
            named = {key: builder.spread(x, x.expanded) if isinstance(x, Value) else x for key, x in named.items()}
        result = rule.lower(builder, Call(name.removesuffix("_"), named, node))
    if isinstance(result, Value):
        traced: Tensor = node.meta["val"]
        require(traced.is_floating_point(), f"{target} to make {traced.dtype} values")
        return replace(result, expanded=tuple(traced.shape))
    return result

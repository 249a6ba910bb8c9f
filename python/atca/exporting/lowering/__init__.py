"""Lowers a module, through `torch.export`, to a graph of the engine's ops (docs/model-format.md)."""

import torch
from torch import Tensor, nn

from atca.exporting.lowering.builder import Builder, Graph, Schedule
from atca.exporting.lowering.layout import Value
from atca.exporting.lowering.walk import UnsupportedError, walk

__all__ = ["Graph", "UnsupportedError", "lower"]


def lower(module: nn.Module, example: dict[str, Tensor], prefix: str, weights: dict[str, Tensor]) -> Graph:
    """The graph of `module(**example)`, whose arguments are named as the engine's inputs and laid out like them.

    Its constants are added to `weights` under names that begin with `prefix`.
    """
    # Export would take one tensor passed twice for one input.
    program = torch.export.export(module, (), {name: value.clone() for name, value in example.items()})
    if len(outputs := program.graph.output_node().args[0]) != 1:
        raise UnsupportedError(f"{prefix} must return one tensor, and it returns {len(outputs)} values")
    builder = Builder(prefix)
    inputs = [
        Schedule(name) if name in ("mask", "step", "depth") else Value.field(builder.input(name), tensor.shape)
        for name, tensor in example.items()
    ]
    output = walk(program, inputs, builder)
    if not output.is_field:
        raise UnsupportedError(f"{prefix} must return a tensor of [sample, channel, *space]")
    return builder.finish(output.node, weights)

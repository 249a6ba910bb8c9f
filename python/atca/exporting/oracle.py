"""Runs the module on the engine's inputs, with the engine's noise, and gives its output in the engine's layout."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from atca.exporting.lowering.layout import Value
from atca.exporting.lowering.randomness import FIRST_STREAM, is_random, mean_and_deviation
from atca.exporting.signature import Signature
from atca.nn.noise import field_noise


def tensors_in(result: Any, name: str = "") -> list[tuple[str, Tensor]]:
    """The tensors that a module has returned, each with its key, its field's name or its position."""
    if isinstance(result, Tensor):
        return [(name, result)]
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(result, Mapping):
        items = result.items()
    elif isinstance(result, tuple | list):
        items = zip(getattr(result, "_fields", range(len(result))), result, strict=True)
    elif is_dataclass(result):
        items = vars(result).items()
    return [found for key, item in items for found in tensors_in(item, f"{name}.{key}" if name else str(key))]


@dataclass(frozen=True)
class Oracle:
    module: nn.Module
    example: list[Any]
    signature: Signature
    position: int
    """Which of the tensors that the module returns is the output."""
    output: Value
    noise: list[Value]

    def __call__(self, field: Tensor, values: Tensor, sides: Sequence[int]) -> Tensor:
        """The output, if the module gives one on a grid of these `sides`. Otherwise it is NaN."""
        if self.noise:
            results = []
            # The engine draws each sample's noise apart, even where the module shares it among a batch.
            for sample in range(len(field)):
                with _EnginesNoise(self._noise_of(sample, field.shape[2:])):
                    results.append(self._run(field[sample : sample + 1], values[sample : sample + 1], sides))
            return torch.cat(results)
        return self._run(field, values, sides)

    def _run(self, field: Tensor, values: Tensor, sides: Sequence[int]) -> Tensor:
        _, result = tensors_in(self.module(*self.signature.arguments(field, values, self.example)))[self.position]
        layout = self.output.on_grid(len(field), sides)
        # An axis that had one cell in the example has no known place in the module's output, so it may not grow.
        if result.squeeze().shape != tuple(length for length in layout.shape if length > 1) or layout.sides != sides:
            return torch.full((len(field), layout.channels, *sides), torch.nan)
        return layout.to_engine(result)

    def _noise_of(self, sample: int, grid: Sequence[int]) -> list[Tensor]:
        tensors = []
        for stream, layout in enumerate(self.noise, FIRST_STREAM):
            scaled = zip(layout.sides, grid, self.signature.grid, strict=True)
            sides = [1 if side == 1 else side * new // old for side, new, old in scaled]
            tensors.append(layout.to_module(field_noise([sample + 1, layout.channels, *sides], 0, 0, stream)[-1:]))
        return tensors


class _EnginesNoise(TorchDispatchMode):
    """Answers each draw of normal noise with the next of these tensors."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.tensors = iter(tensors)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_random(func):
            return func(*args, **kwargs or {})
        names = (argument.name for argument in func._schema.arguments)
        mean, deviation = mean_and_deviation(dict(zip(names, args, strict=False)) | (kwargs or {}))
        drawn = func(*args, **kwargs or {})
        standard = next(self.tensors, None)
        return drawn if standard is None else drawn.copy_(standard.reshape(drawn.shape).to(drawn) * deviation + mean)

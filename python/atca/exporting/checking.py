"""Compares the engine with the module: on the example, on random input, and on other grids."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from atca.engine import Engine
from atca.exporting.signature import Signature
from atca.lowering import UnsupportedError
from atca.lowering.layout import Value
from atca.pipeline import Parameter

TOLERANCE = 1e-4


class MismatchError(ValueError):
    """The engine's output is not the module's."""


def differences(found: Tensor, expected: Tensor) -> tuple[float, float]:
    """The relative L2 error, and the worst cell over the largest value. Both are NaN unless all is finite."""
    found, expected = found.double(), expected.double()
    if found.shape != expected.shape or not (found.isfinite().all() and expected.isfinite().all()):
        return torch.nan, torch.nan
    if torch.equal(found, expected):
        return 0.0, 0.0
    error = found - expected
    return float(error.norm() / expected.norm()), float(error.abs().max() / expected.abs().max())


class Comparison:
    def __init__(
        self,
        module: nn.Module,
        example: list[Any],
        signature: Signature,
        output: Value,
        parameters: list[Parameter],
        path: Path,
    ) -> None:
        self.module, self.example, self.signature, self.output = module, example, signature, output
        self.parameters, self.label, self.random = parameters, type(module).__name__, torch.Generator().manual_seed(0)
        self.field, self.values = signature.field(example), signature.values(example)
        try:
            self.engine = Engine(path, "cpu")
        except ValueError as cause:
            raise UnsupportedError(f"the engine cannot run {str(cause).removeprefix(f'{path}: ')}") from None

    def check(self) -> None:
        inputs = {"the example": (self.field, self.values), "a random input": self.draw(2, self.signature.grid)}
        for what, (field, values) in inputs.items():
            expected = self.expected(field, values)
            if not expected.isfinite().all():
                raise MismatchError(f"{self.label}'s own output on {what} is not finite, so nothing can be checked")
            norm, cell = differences(self.found(field, values), expected)
            if not (norm < TOLERANCE and cell < TOLERANCE):
                raise MismatchError(
                    f"on {what} the engine differs from {self.label} by {norm:.1e} in norm and {cell:.1e} in the worst "
                    f"cell, where {TOLERANCE:.0e} is allowed. The module may be random, keep state between calls, or "
                    "magnify rounding errors"
                )

    def safe_lengths(self) -> list[Any]:
        """The entries of a `check_grid`. A trace holds the numbers that the module worked out from one grid, and they
        may or may not suit another, so each axis is tried at a few lengths."""
        lengths: list[Any] = []
        for axis, side in enumerate(self.signature.grid):
            tried = {
                other: self.agrees_with(axis, other) for other in (max(side // 2, 1), side + 1, side + 2, 2 * side)
            }
            even = {agrees for other, agrees in tried.items() if other % 2 == 0} - {None}
            if set(tried.values()) - {None} == {True}:
                lengths.append("any")
            else:
                lengths.append("even" if side % 2 == 0 and even == {True} else {"exactly": side})
        return lengths

    def agrees_with(self, axis: int, side: int) -> bool | None:
        """Whether the two agree where an axis has this length, unless one of them refuses it."""
        field, values = self.draw(1, [side if i == axis else old for i, old in enumerate(self.signature.grid)])
        try:
            found, expected = self.found(field, values), self.expected(field, values)
        except Exception:  # a module may refuse a grid in any way
            return None
        return all(difference < TOLERANCE for difference in differences(found, expected))

    def draw(self, samples: int, grid: list[int]) -> tuple[Tensor, Tensor]:
        """Noise in the range of each of the example's channels, since a module may need them positive."""
        low, high = self.field.transpose(0, 1).flatten(1).aminmax(dim=1)
        widening = torch.where(low < high, 0, torch.where(low == 0, 1, low.abs() / 2))
        low, high = ((end + sign * widening).reshape(-1, *[1] * len(grid)) for end, sign in ((low, -1), (high, 1)))
        # White noise alone has too little in the few modes that a spectral layer keeps of a large grid.
        fine, coarse = (
            torch.rand(samples, len(low), *sides, generator=self.random) for sides in (grid, [4] * len(grid))
        )
        field = low + (high - low) * (fine + nn.functional.interpolate(coarse, grid)) / 2
        least, most = torch.tensor([[p.min, p.max] for p in self.parameters]).reshape(-1, 2).T
        return field, least + (most - least) * torch.rand(samples, len(least), generator=self.random)

    def expected(self, field: Tensor, values: Tensor) -> Tensor:
        result = self.module(*self.signature.arguments(field, values, self.example))
        # Tracing has shown that there is one tensor in it.
        return torch.utils._pytree.tree_leaves(result)[0]

    def found(self, field: Tensor, values: Tensor) -> Tensor:
        parameters = {p.name: column.numpy() for p, column in zip(self.parameters, values.T, strict=True)}
        try:
            prediction = self.engine.predict(field.numpy(), uniform=0, parameters=parameters).prediction
        except FloatingPointError:
            return torch.tensor(torch.nan)
        return self.output.to_module(torch.from_numpy(prediction))

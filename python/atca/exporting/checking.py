"""Compares the engine with the module: on the example, on rough and smooth input, and on other grids."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from atca.engine import Engine
from atca.exporting.grids import mode_test, safe_lengths
from atca.exporting.signature import Signature
from atca.lowering import UnsupportedError
from atca.lowering.layout import Value
from atca.pipeline import Parameter

TOLERANCE = 1e-4


class MismatchError(ValueError):
    """The engine's output is not the module's."""


def differences(found: Tensor, expected: Tensor, least: float = 0.0) -> tuple[float, float]:
    """The relative L2 error, and the worst cell over the largest value. Both are NaN unless all is finite.

    The expected values count as no smaller than `least`.
    """
    found, expected = found.double(), expected.double()
    if found.shape != expected.shape or not (found.isfinite().all() and expected.isfinite().all()):
        return torch.nan, torch.nan
    if torch.equal(found, expected):
        return 0.0, 0.0
    error = found - expected
    norm = error.norm() / expected.norm().clamp(min=least * expected.numel() ** 0.5)
    return float(norm), float(error.abs().max() / expected.abs().max().clamp(min=least))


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
        self.path = path
        self.rounding = 0.0
        try:
            self.engine = Engine(path, "cpu", regardless=True)
        except ValueError as cause:
            raise UnsupportedError(f"the engine cannot run {str(cause).removeprefix(f'{path}: ')}") from None

    def check(self) -> None:
        grid = self.signature.grid
        inputs = {
            "the example": (self.field, self.values),
            "a random input": self.draw(2, grid),
            "a smooth input": self.draw(1, grid, roughness=0),
        }
        size = 0.0
        for what, (field, values) in inputs.items():
            expected = self.expected(field, values)
            if not expected.isfinite().all():
                raise MismatchError(f"{self.label}'s own output on {what} is not finite, so nothing can be checked")
            # A module may all but cancel a smooth field, which leaves its rounding errors as large as on a rough one.
            norm, cell = differences(self.found(field, values), expected, size if what == "a smooth input" else 0.0)
            if not (norm < TOLERANCE and cell < TOLERANCE):
                raise MismatchError(
                    f"on {what} the engine differs from {self.label} by {norm:.1e} in norm and {cell:.1e} in the worst "
                    f"cell, where {TOLERANCE:.0e} is allowed. The module may be random, keep state between calls, or "
                    "magnify rounding errors"
                )
            size = float(expected.double().square().mean().sqrt())
            self.rounding = max(self.rounding, norm, cell)

    def safe_lengths(self) -> list[Any]:
        """The entries of a `check_grid`."""
        return safe_lengths(self.signature.grid, self.agrees_on, mode_test(self.path))

    def agrees_on(self, grid: list[int]) -> bool | None:
        """Whether the module gives the engine's output on a grid, or None if the engine refuses it anyway."""
        field, values = self.draw(1, grid)
        try:
            found = self.found(field, values)
        except (ValueError, MemoryError):
            return None
        try:
            expected = self.expected(field, values)
        except Exception:  # a module may refuse a grid in any way
            return False
        # A layer that is wrong here may have weights so faint that noise shows only a little of it.
        tolerance = min(TOLERANCE, max(TOLERANCE / 10, 10 * self.rounding))
        return all(difference < tolerance for difference in differences(found, expected))

    def draw(self, samples: int, grid: list[int], roughness: float = 0.5) -> tuple[Tensor, Tensor]:
        """Noise in the range of each of the example's channels, since a module may need them positive."""
        low, high = self.field.transpose(0, 1).flatten(1).aminmax(dim=1)
        widening = torch.where(low < high, 0, torch.where(low == 0, 1, low.abs() / 2))
        low, high = ((end + sign * widening).reshape(-1, *[1] * len(grid)) for end, sign in ((low, -1), (high, 1)))
        # White noise alone has too little in the few modes that a spectral layer keeps of a large grid.
        fine, coarse = (
            torch.rand(samples, len(low), *sides, generator=self.random) for sides in (grid, [4] * len(grid))
        )
        smooth = nn.functional.interpolate(coarse, grid, mode=("linear", "bilinear", "trilinear")[len(grid) - 1])
        field = low + (high - low) * smooth.lerp(fine, roughness)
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
        # An axis that had one cell in the example has no known place in the module's output, so it may not grow.
        if any(side == 1 < length for side, length in zip(self.output.sides, prediction.shape[2:], strict=True)):
            return torch.tensor(torch.nan)
        return self.output.to_module(torch.from_numpy(prediction))

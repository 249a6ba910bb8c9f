"""Compares the engine with the module: on the example, on rough and smooth input, and on other grids."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from atca.engine import Engine
from atca.exporting.grids import mode_test, safe_lengths
from atca.exporting.lowering import UnsupportedError
from atca.exporting.oracle import Oracle
from atca.nn.pipeline import Parameter

TOLERANCE = 1e-4
# An increment counts as at least this share of its channel, since the channel's own rounding is in it.
_LEAST_INCREMENT = 1e-2
# A channel may also differ by this many times what the last bit of the input does to it in the module itself.
_JITTERS = 16


class MismatchError(ValueError):
    """The engine's output is not the module's."""


def differences(found: Tensor, expected: Tensor, least: float = 0.0) -> tuple[float, float]:
    """The relative L2 error, and the worst cell over the largest value. Both are NaN unless all is finite.

    The expected values count as no smaller than `least`.
    """
    found = found.double()
    expected = expected.double()
    if found.shape != expected.shape or not (found.isfinite().all() and expected.isfinite().all()):
        return torch.nan, torch.nan
    if torch.equal(found, expected):
        return 0.0, 0.0
    error = found - expected
    norm = error.norm() / expected.norm().clamp(min=least * expected.numel() ** 0.5)
    return float(norm), float(error.abs().max() / expected.abs().max().clamp(min=least))


def _rows(field: Tensor) -> Tensor:
    return field.transpose(0, 1).flatten(1).double()


def _sizes(rows: Tensor) -> Tensor:
    """`[2, channel]`: each channel's root mean square, and its largest value."""
    return torch.stack([rows.square().mean(1).sqrt(), rows.abs().amax(1)])


def _scales(expected: Tensor, field: Tensor) -> Tensor:
    """The sizes of each channel, or those of its increment on the nearest channel of the input if that is smaller."""
    outputs = _rows(expected)
    sizes = _sizes(outputs)
    if expected.shape[2:] != field.shape[2:]:
        return sizes
    inputs = _rows(field)
    increments = _sizes(outputs - inputs[torch.cdist(outputs, inputs).argmin(1)])
    return increments.clamp(_LEAST_INCREMENT * sizes, sizes)


class Comparison:
    def __init__(self, oracle: Oracle, parameters: list[Parameter], path: Path) -> None:
        self.oracle = oracle
        self.parameters = parameters
        self.path = path
        self.label = type(oracle.module).__name__
        self.random = torch.Generator().manual_seed(0)
        self.field = oracle.signature.field(oracle.example)
        self.values = oracle.signature.values(oracle.example)
        self.rounding = 0.0
        try:
            self.engine = Engine(path, "cpu", regardless=True)
        except ValueError as cause:
            raise UnsupportedError(f"the engine cannot run {str(cause).removeprefix(f'{path}: ')}") from None

    def check(self) -> None:
        grid = self.oracle.signature.grid
        inputs = {
            "the example": (self.field, self.values),
            "a random input": self.draw(2, grid),
            "a smooth input": self.draw(1, grid, roughness=0),
        }
        rough = None
        for what, (field, values) in inputs.items():
            expected = self.oracle(field, values, self.oracle.output.sides)
            if not expected.isfinite().all():
                raise MismatchError(f"{self.label}'s own output on {what} is not finite, so nothing can be checked")
            # A module may all but cancel a smooth field, which leaves its rounding errors as large as on a rough one.
            least = rough if what == "a smooth input" else None
            found = self.found(field, values)
            norm, cell = differences(
                found, expected, 0.0 if least is None else float(least.double().square().mean().sqrt())
            )
            failure = None if norm < TOLERANCE and cell < TOLERANCE else ("", norm, cell)
            if failure := failure or self.wrong_channel(found, expected, field, values, least):
                raise MismatchError(
                    f"on {what} the engine differs from {self.label}{failure[0]} by {failure[1]:.1e} in norm and "
                    f"{failure[2]:.1e} in the worst cell, where {TOLERANCE:.0e} is allowed. {self.cause(field, values)}"
                )
            rough = expected
            self.rounding = max(self.rounding, norm, cell)

    def cause(self, field: Tensor, values: Tensor) -> str:
        first, second = (self.oracle(field, values, self.oracle.output.sides) for _ in range(2))
        if first.equal(second):
            return "The module may magnify rounding errors, or compute otherwise for another number of samples"
        return "The module gives another result each time, so it keeps state between calls or is random outside PyTorch"

    def wrong_channel(
        self, found: Tensor, expected: Tensor, field: Tensor, values: Tensor, rough: Tensor | None = None
    ) -> tuple[str, float, float] | None:
        """The first channel that differs by its own size or its increment's, with its errors in norm and worst cell."""
        errors = _sizes(_rows(found) - _rows(expected))
        scales = _scales(expected, field)
        if rough is not None:
            scales = scales.maximum(_LEAST_INCREMENT * _sizes(_rows(rough)))
        is_wrong = (errors > TOLERANCE * scales).any(0)
        if is_wrong.any():
            signs = torch.randint(2, field.shape, generator=self.random) - 0.5
            nudged = self.oracle(field.nextafter(signs * torch.inf), values, list(expected.shape[2:]))
            is_repeatable = self.oracle(field, values, list(expected.shape[2:])).equal(expected)
            jitter = _sizes(_rows(nudged) - _rows(expected)).nan_to_num(0, 0) * is_repeatable
            is_wrong = (errors > TOLERANCE * scales + _JITTERS * jitter).any(0)
        if not is_wrong.any():
            return None
        channel = int(is_wrong.nonzero()[0])
        norm, cell = (errors / scales)[:, channel].tolist()
        return f" in channel {channel}, or in that channel's increment,", norm, cell

    def safe_lengths(self) -> list[Any]:
        """The entries of a `check_grid`."""
        return safe_lengths(self.oracle.signature.grid, self.agrees_on, mode_test(self.path))

    def agrees_on(self, grid: list[int]) -> bool | None:
        """Whether the module gives the engine's output on a grid, or None if the engine refuses it anyway."""
        field, values = self.draw(1, grid)
        try:
            found = self.found(field, values)
        except (ValueError, MemoryError):
            return None
        try:
            expected = self.oracle(field, values, list(found.shape[2:]))
        except Exception:  # a module may refuse a grid in any way
            return False
        # A layer that is wrong here may have weights so faint that noise shows only a little of it.
        tolerance = min(TOLERANCE, max(TOLERANCE / 10, 10 * self.rounding))
        is_close = all(difference < tolerance for difference in differences(found, expected))
        return is_close and self.wrong_channel(found, expected, field, values) is None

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

    def found(self, field: Tensor, values: Tensor) -> Tensor:
        parameters = {p.name: column.numpy() for p, column in zip(self.parameters, values.T, strict=True)}
        try:
            return torch.from_numpy(self.engine.predict(field.numpy(), uniform=0, parameters=parameters).prediction)
        except FloatingPointError:
            return torch.tensor(torch.nan)

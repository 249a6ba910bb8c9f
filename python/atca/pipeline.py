"""A whole adaptive solver in PyTorch: what training optimises, and what the engine must reproduce."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from atca.descent import descend, with_ring
from atca.equations import Custom, Equation, WithResidual
from atca.nn import CoarseBase, Denoiser, FinerLevel, RecurrentRefiner, Refiner, ResidualGuided
from atca.nn.layers import on_windows
from atca.patches import PatchGrid

T = TypeVar("T")

Noise = Callable[[int], Tensor]
"""Gives a field of standard normal values for a refinement step."""


@dataclass(frozen=True)
class Parameter:
    """An equation parameter, and the range that training covered."""

    name: str
    default: float
    min: float
    max: float


@dataclass(frozen=True)
class Problem:
    """What a model solves."""

    grid: Sequence[int]
    periodic: Sequence[bool]
    channels: int = 1
    dt: float | None = None
    equation: Equation | None = None
    parameters: Sequence[Parameter] = ()
    history: int = 1
    """The frames that the input's `channels` hold, oldest first."""
    static: int = 0
    """The channels after those frames, which never change."""

    @property
    def frame_channels(self) -> int:
        return (self.channels - self.static) // self.history

    @property
    def newest(self) -> slice:
        """The input's channels that hold its newest frame."""
        return slice((self.history - 1) * self.frame_channels, self.history * self.frame_channels)

    def for_input(self, values: Sequence[T]) -> list[T]:
        """Expands a value for each channel of a frame and each static one to a value for each channel of the input."""
        return list(values[: self.frame_channels]) * self.history + list(values[self.frame_channels :])

    def pair_of(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """The input and its truth, from `[sample, history + 1, channel, *space]` with static channels in each frame."""
        moving, static = frames.split([self.frame_channels, self.static], 2)
        return torch.cat([moving[:, :-1].flatten(1, 2), static[:, 0]], 1), moving[:, -1]


@dataclass(frozen=True)
class Patching:
    """How a model refines. Patches are coupled unless a `halo` isolates them."""

    patch: Sequence[int]
    halo: int | None = None
    gamma: float = 1.0


class Refinement(nn.Module):
    """All that follows the base. `inputs` holds u0 and a, and r0, params and features where the model has them.

    A `finer` level is one more step, after the refiner's last.
    """

    def __init__(
        self,
        problem: Problem,
        patching: Patching,
        estimator: nn.Module,
        refiner: Refiner,
        finer: FinerLevel | None = None,
    ) -> None:
        super().__init__()
        if finer is not None and (not isinstance(refiner, RecurrentRefiner) or patching.halo is not None):
            raise ValueError("a finer level follows a recurrent refiner on coupled patches")
        if isinstance(refiner, Denoiser) and patching.halo is None:
            raise ValueError("a denoiser runs on isolated patches; give it a halo")
        if isinstance(refiner, ResidualGuided) and (
            not isinstance(problem.equation, WithResidual) or patching.halo is not None
        ):
            raise ValueError("a residual-guided refiner needs an equation with a residual, and coupled patches")
        self.problem, self.patching, self.estimator, self.refiner = problem, patching, estimator, refiner
        self.finer = finer
        self.max_depth = refiner.max_depth + (finer is not None)
        self.margin: float | None = None
        """Set if the estimator forecasts: the factor by which the true error seldom passes the forecast."""

    def patches(self, field: Tensor) -> PatchGrid:
        return PatchGrid(field.shape[2:], self.patching.patch, self.problem.periodic)

    def difficulty(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.estimator(**inputs)[:, 0]

    def refiner_inputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """A window holds only what has the field's own grid, so an isolated refiner does not see a base's features."""
        return {name: value for name, value in inputs.items() if name != "features" or self.patching.halo is None}

    def uniform(self, inputs: dict[str, Tensor], depth: int, noise: Noise | None = None) -> Tensor:
        """`depth` steps on the whole field."""
        depths = torch.full_like(inputs["u0"][:, :1], depth, dtype=torch.long)
        return inputs["u0"] + self._correction(self.refiner_inputs(inputs), depths, noise or _fresh_noise(inputs["u0"]))

    def forward(self, inputs: dict[str, Tensor], depths: Tensor, noise: Noise | None = None) -> Tensor:
        """The refined field, for `[sample, *patches]` depths."""
        u0, halo = inputs["u0"], self.patching.halo
        patches, draw = self.patches(u0), noise or _fresh_noise(u0)
        if halo is None:
            return u0 + self._correction(inputs, patches.spread(depths), draw)

        active = depths > 0
        if not active.any():
            return u0
        sample = active.nonzero()[:, 0]
        windows = {
            name: value[sample] if name == "params" else patches.gather(value, halo)[active]
            for name, value in self.refiner_inputs(inputs).items()
        }
        window = windows["u0"].shape[2:]
        window_depths = depths[active].reshape(-1, 1, *[1] * len(window)).expand(-1, 1, *window)
        with on_windows(self.refiner):
            corrections = self._correction(windows, window_depths, lambda j: patches.gather(draw(j), halo)[active])
        every_patch = corrections.new_zeros(*depths.shape, *corrections.shape[1:]).index_put((active,), corrections)
        return u0 + patches.blend(every_patch, halo)

    def _correction(self, inputs: dict[str, Tensor], depth: Tensor, noise: Noise) -> Tensor:
        """u - u0, for a depth in each cell."""
        if self.finer is None:
            return self._refiner_correction(inputs, depth, noise)
        correction = self._refiner_correction(inputs, depth.clamp(max=self.refiner.max_depth), noise)
        mask = (depth > self.refiner.max_depth).to(correction)
        if not mask.any():
            return correction
        return correction + mask * self.finer(inputs["u0"] + correction, inputs["a"], mask, inputs.get("params"))

    def _refiner_correction(self, inputs: dict[str, Tensor], depth: Tensor, noise: Noise) -> Tensor:
        steps = [torch.tensor(step, device=depth.device) for step in range(int(depth.max()))]
        if isinstance(self.refiner, Denoiser):
            u = inputs["u0"]
            for step, sigma in zip(steps, self.refiner.sigmas, strict=False):
                # A window, or a whole field, has one depth throughout.
                rows = depth.flatten(1)[:, 0] > step
                fixed = {name: value[rows] for name, value in inputs.items() if name != "u0"}
                u = u.index_put((rows,), self.refiner(u[rows], sigma * noise(int(step))[rows], step=step, **fixed))
            return u - inputs["u0"]
        if isinstance(self.refiner, ResidualGuided):
            return self._descended(inputs, depth) - inputs["u0"]
        c = self.refiner.encode(**inputs)
        z = torch.zeros_like(c)
        level = self.refiner.level
        latent_depth = depth[(slice(None),) * 2 + (slice(None, None, level),) * (depth.dim() - 2)]
        for step in steps:
            active = latent_depth > step
            z = self.refiner.step(z, c, None if active.all() else active.to(c), step)
        correction = self.refiner.decode(z, latent_depth)
        return correction if level == 1 else correction * (depth > 0)

    def _descended(self, inputs: dict[str, Tensor], depth: Tensor) -> Tensor:
        equation, u = self.problem.equation, inputs["u0"]
        assert isinstance(equation, WithResidual)
        residual = partial(equation.residual, inputs["a"], params=inputs["params"], dt=self.problem.dt)
        for step in range(int(depth.max())):
            active = (depth > step).to(u)
            near = with_ring(active, all(self.problem.periodic), equation.order // 2)
            u = descend(residual, u, active, near if equation.local else torch.ones_like(active))
        return u


def _fresh_noise(like: Tensor) -> Noise:
    return lambda _step: torch.randn_like(like)


class GivenBase(nn.Module):
    """Holds the place of a base whose predictions are handed over."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, a: Tensor, params: Tensor | None = None) -> Tensor:
        return a.new_zeros(len(a), self.channels, *a.shape[2:])


class Pipeline(nn.Module):
    """A base operator, and optionally what refines its prediction."""

    def __init__(self, problem: Problem, base: nn.Module, refinement: Refinement | None = None) -> None:
        super().__init__()
        self.problem, self.base, self.refinement = problem, base, refinement

    def base_inputs(self, a: Tensor, params: Tensor | None) -> dict[str, Tensor]:
        """Names the base's arguments. `params` is `[sample, parameter]`."""
        if params is None:
            return {"a": a}
        return {"a": a, "params": params.reshape(*params.shape, *[1] * len(self.problem.grid))}

    def forward(self, a: Tensor, params: Tensor | None = None, u0: Tensor | None = None) -> dict[str, Tensor]:
        """Runs the base, unless its prediction `u0` is given, and returns the inputs of the refinement."""
        inputs = self.base_inputs(a, params)
        if isinstance(self.base, CoarseBase):
            inputs["features"] = self.base.features(**inputs)
        inputs["u0"] = self.base(**inputs) if u0 is None else u0
        if isinstance(self.problem.equation, WithResidual):
            inputs["r0"] = self.problem.equation.residual(a, inputs["u0"], inputs["params"], self.problem.dt)
        elif isinstance(self.problem.equation, Custom):
            equation = self.problem.equation
            inputs["r0"] = equation.module(**equation.arguments(a, inputs["u0"], inputs.get("params")))
        return inputs

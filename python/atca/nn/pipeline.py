"""A whole adaptive solver in PyTorch: what training optimises, and what the engine must reproduce."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from atca.nn import CoarseBase, Denoiser, Network, RecurrentRefiner, Refiner, ResidualGuided
from atca.nn.descent import descend, with_ring
from atca.nn.equations import Custom, Equation, WithResidual
from atca.nn.layers import on_windows
from atca.nn.patches import PatchGrid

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
        # A forcing is among them, and that of the newest input frame drives the step.
        return torch.cat([moving[:, :-1].flatten(1, 2), static[:, -2]], 1), moving[:, -1]


@dataclass(frozen=True)
class Patching:
    """How a model refines. A `halo` isolates the patches of each stage that is not a `Network`.

    Without a `gamma`, steps are ranked by the error that the estimator forecasts them to remove, over their cost.
    """

    patch: Sequence[int]
    halo: int | None = None
    gamma: float | None = 1.0


class Refinement(nn.Module):
    """All that follows the base. `inputs` holds u0 and a, and r0, params and features where the model has them.

    A patch of depth k takes the first k steps of the `stages`.
    """

    def __init__(self, problem: Problem, patching: Patching, estimator: nn.Module, *stages: Refiner) -> None:
        super().__init__()
        if any(isinstance(stage, Denoiser) for stage in stages) and patching.halo is None:
            raise ValueError("a denoiser runs on isolated patches; give it a halo")
        if any(isinstance(stage, ResidualGuided) for stage in stages) and (
            not isinstance(problem.equation, WithResidual) or patching.halo is not None
        ):
            raise ValueError("a residual-guided refiner needs an equation with a residual, and coupled patches")
        self.problem = problem
        self.patching = patching
        self.estimator = estimator
        self.stages = cast(Sequence[Refiner], nn.ModuleList(stages))
        self.max_depth = sum(stage.max_depth for stage in stages)
        self.margin: float | None = None
        """Set if the estimator forecasts: the factor by which the true error seldom passes the forecast."""

    @property
    def step_costs(self) -> list[float]:
        return [cost_of(stage) for stage in self.stages for _ in range(stage.max_depth)]

    def halo_of(self, stage: Refiner) -> int | None:
        return None if isinstance(stage, Network) else self.patching.halo

    def patches(self, field: Tensor) -> PatchGrid:
        return PatchGrid(field.shape[2:], self.patching.patch, self.problem.periodic)

    def difficulty(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.estimator(**inputs)[:, 0]

    def stage_inputs(self, stage: Refiner, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """A window holds only what has the field's own grid, so an isolated refiner does not see a base's features."""
        return {name: value for name, value in inputs.items() if name != "features" or self.halo_of(stage) is None}

    def uniform(self, inputs: dict[str, Tensor], depth: int, noise: Noise | None = None) -> Tensor:
        """`depth` steps on the whole field."""
        u0 = inputs["u0"]
        depths = torch.full([len(u0), *self.patches(u0).counts], depth, device=u0.device)
        return self(inputs, depths, noise, isolate=False)

    def forward(
        self, inputs: dict[str, Tensor], depths: Tensor, noise: Noise | None = None, isolate: bool = True
    ) -> Tensor:
        """The refined field, for `[sample, *patches]` depths. The last stage takes any steps past the greatest."""
        field = inputs["u0"]
        patches = self.patches(field)
        noise = noise or _fresh_noise(field)
        # An exact stage that follows an exact one reads that one's result on every patch, active or not.
        dense: Tensor | None = None
        for stage in self.stages:
            own_depths = depths if stage is self.stages[-1] else depths.clamp(max=stage.max_depth)
            depths = depths - own_depths
            given = self.stage_inputs(stage, inputs) | {"u0": field}
            halo = self.halo_of(stage)
            if isinstance(stage, Network):
                active = patches.spread(own_depths) > 0
                exact = "mask" not in stage.reads
                before = dense if exact and dense is not None else field
                result = stage(given | {"u0": before, "mask": active.to(field)})
                field = torch.where(active, result, field)
                dense = result if exact else None
                continue
            if isolate and halo is not None:
                field = field + self._blended_correction(stage, given, own_depths, halo, noise)
            else:
                field = field + self._correction(stage, given, patches.spread(own_depths), noise)
            dense = None
        return field

    def _blended_correction(
        self, stage: Refiner, inputs: dict[str, Tensor], depths: Tensor, halo: int, noise: Noise
    ) -> Tensor:
        """u - u0, from a window round each active patch."""
        patches = self.patches(inputs["u0"])
        active = depths > 0
        if not active.any():
            return torch.zeros_like(inputs["u0"])
        sample = active.nonzero()[:, 0]
        windows = {
            name: value[sample] if name == "params" else patches.gather(value, halo)[active]
            for name, value in inputs.items()
        }
        window = windows["u0"].shape[2:]
        window_depths = depths[active].reshape(-1, 1, *[1] * len(window)).expand(-1, 1, *window)
        with on_windows(stage):
            corrections = self._correction(
                stage, windows, window_depths, lambda j: patches.gather(noise(j), halo)[active]
            )
        every_patch = corrections.new_zeros(*depths.shape, *corrections.shape[1:]).index_put((active,), corrections)
        return patches.blend(every_patch, halo)

    def _correction(self, stage: Refiner, inputs: dict[str, Tensor], depth: Tensor, noise: Noise) -> Tensor:
        """u - u0, for a depth in each cell."""
        steps = [torch.tensor(step, device=depth.device) for step in range(int(depth.max()))]
        if isinstance(stage, Denoiser):
            u = inputs["u0"]
            for step, sigma in zip(steps, stage.sigmas, strict=False):
                # A window, or a whole field, has one depth throughout.
                rows = depth.flatten(1)[:, 0] > step
                fixed = {name: value[rows] for name, value in inputs.items() if name != "u0"}
                u = u.index_put((rows,), stage(u[rows], sigma * noise(int(step))[rows], step=step, **fixed))
            return u - inputs["u0"]
        if isinstance(stage, ResidualGuided):
            return self._descended(inputs, depth) - inputs["u0"]
        assert isinstance(stage, RecurrentRefiner)
        c = stage.encode(**inputs)
        z = torch.zeros_like(c)
        latent_depth = depth[(slice(None),) * 2 + (slice(None, None, stage.level),) * (depth.dim() - 2)]
        for step in steps:
            active = latent_depth > step
            z = stage.step(z, c, None if active.all() else active.to(c), step)
        correction = stage.decode(z, latent_depth)
        return correction if stage.level == 1 else correction * (depth > 0)

    def _descended(self, inputs: dict[str, Tensor], depth: Tensor) -> Tensor:
        equation = self.problem.equation
        u = inputs["u0"]
        assert isinstance(equation, WithResidual)
        residual = partial(equation.residual, inputs["a"], params=inputs["params"], dt=self.problem.dt)
        for step in range(int(depth.max())):
            active = (depth > step).to(u)
            near = with_ring(active, all(self.problem.periodic), equation.order // 2)
            u = descend(residual, u, active, near if equation.local else torch.ones_like(active))
        return u


def cost_of(stage: Refiner) -> float:
    """The price of each of a stage's steps."""
    return stage.cost if isinstance(stage, Network) else 1.0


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
    """A base operator, and optionally what refines its prediction.

    The engine ends each prediction with `bounds`, a cell-wise module of `u0` and `params`. Training does not apply it.
    """

    def __init__(
        self, problem: Problem, base: nn.Module, refinement: Refinement | None = None, bounds: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.problem = problem
        self.base = base
        self.refinement = refinement
        self.bounds = bounds
        # As a submodule, a user's residual follows the networks to their device.
        self.residual = problem.equation.module if isinstance(problem.equation, Custom) else None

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

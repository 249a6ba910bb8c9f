"""Simulates one of two problems with py-pde, and writes the trajectories as a user might keep them.

`dam` is shallow water in a walled basin. `flame` is a reaction front, which has a source term. Cells have the size 1,
and in one frame a front crosses about three of them.
"""

import argparse
from pathlib import Path

import numpy as np
import pde
from numpy.typing import NDArray

Field = NDArray[np.floating]

# A wall mirrors the flow, so a quantity is even or odd across it.
EVEN = {"derivative": 0}
ODD = {"value": 0}


def discs(random: np.random.Generator, grid: int, radii: tuple[float, float], heights: tuple[float, float]) -> Field:
    """One to three discs, each with an edge that is one cell wide."""
    field = np.zeros((grid, grid))
    for _ in range(random.integers(1, 4)):
        distances = np.hypot(*(np.indices(field.shape) - random.uniform(0.1 * grid, 0.9 * grid, (2, 1, 1))))
        field = np.maximum(field, random.uniform(*heights) * np.clip(random.uniform(*radii) - distances, 0, 1))
    return field


class Dam:
    """Raised columns of water collapse, and their bores reflect from the walls. Gravity is 1."""

    channels = ("height", "x-momentum", "y-momentum")
    periodic = False
    frame_time = 2.0

    def start(self, random: np.random.Generator, grid: int) -> list[Field]:
        height = 1 + discs(random, grid, radii=(0.04 * grid, 0.09 * grid), heights=(0.5, 2.0))
        return [height, 0 * height, 0 * height]

    def equations(self) -> pde.PDE:
        fluxes = {"h": ("U", "V"), "U": ("U**2 / h + h**2 / 2", "U * V / h"), "V": ("U * V / h", "V**2 / h + h**2 / 2")}
        rates = {}
        walls: dict[str, object] = {}
        for name, normal_to in zip(fluxes, [None, "x", "y"], strict=True):
            rates[name] = f"0.3 * laplace({name}) - d_dx({fluxes[name][0]}) - d_dy({fluxes[name][1]})"
            walls[f"{name}:laplace"] = {axis: ODD if axis == normal_to else EVEN for axis in "xy"}
            walls |= {f"{name}:d_d{axis}": EVEN if axis == normal_to else ODD for axis in "xy"}
        return pde.PDE(rates, bc_ops=walls)


class Flame:
    """Hot spots ignite an uneven fuel in a periodic box, and the burnt gas cools."""

    channels = ("temperature", "fuel")
    periodic = True
    frame_time = 4.0

    def start(self, random: np.random.Generator, grid: int) -> list[Field]:
        periods = random.integers(-3, 4, (4, 2))
        waves = np.tensordot(periods, np.indices((grid, grid)) / grid, 1) + random.random((4, 1, 1))
        return [discs(random, grid, radii=(6, 16), heights=(0.8, 1.2)), 1 + 0.3 * np.sin(2 * np.pi * waves).mean(0)]

    def equations(self) -> pde.PDE:
        return pde.PDE({"T": "laplace(T) + Y * T**2 - 0.01 * T", "Y": "0.5 * laplace(Y) - Y * T**2"})


def simulate(problem: Dam | Flame, grid: int, frames: int, seeds: range) -> Field:
    """Returns `[sample, time, channel, x, y]`. The equations are compiled once."""
    box = pde.CartesianGrid([[0, grid]] * 2, grid, periodic=problem.periodic)
    state = pde.FieldCollection([pde.ScalarField(box, 1.0) for _ in problem.channels])
    solver = pde.EulerSolver(problem.equations(), adaptive=False)
    advance = solver.make_stepper(state, problem.frame_time / 20)
    solution = np.empty([len(seeds), frames + 1, *state.data.shape], np.float32)
    for seed, trajectory in zip(seeds, solution, strict=True):
        state.data = trajectory[0] = problem.start(np.random.default_rng(seed), grid)
        for frame in trajectory[1:]:
            advance(state, 0, problem.frame_time)
            frame[:] = state.data
    return solution


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=["dam", "flame"])
    parser.add_argument("output", type=Path, metavar="OUT.npz")
    parser.add_argument("--grid", type=int, default=512, help="the cells a side")
    parser.add_argument("--samples", type=int, default=20, help="the trajectories")
    parser.add_argument("--frames", type=int, default=50, help="the frames after the first")
    parser.add_argument("--seed", type=int, default=0, help="that of the first trajectory")
    args = parser.parse_args()
    problem = Dam() if args.problem == "dam" else Flame()
    seeds = range(args.seed, args.seed + args.samples)
    solution = simulate(problem, args.grid, args.frames, seeds)
    np.savez(args.output, solution=solution, channel=problem.channels, dt=problem.frame_time)


if __name__ == "__main__":
    main()

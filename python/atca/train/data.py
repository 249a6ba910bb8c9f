"""Pairs of consecutive frames, from the trajectories that `atca solve` writes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from atca.pipeline import Problem


@dataclass(frozen=True)
class Pairs:
    before: Tensor
    after: Tensor
    params: Tensor

    def __len__(self) -> int:
        return len(self.before)

    def __getitem__(self, rows: Tensor | slice) -> "Pairs":
        return Pairs(self.before[rows], self.after[rows], self.params[rows])

    def __add__(self, other: "Pairs") -> "Pairs":
        return Pairs(*(torch.cat(both) for both in zip(vars(self).values(), vars(other).values(), strict=True)))

    def draw(self, count: int) -> "Pairs":
        return self[torch.randint(len(self), (count,))]


def write_shorter_starts(trajectories: Path, count: int, problem: Problem, path: Path) -> None:
    """The first frames of some 1D trajectories, resampled on one point fewer, as an input for `atca solve`."""
    with np.load(trajectories) as file:
        starts, cells = file["solution"][:count, 0], problem.grid[0] - 1
        parameters = {parameter.name: file[parameter.name][:count] for parameter in problem.parameters}
    np.savez(path, input=np.fft.irfft(np.fft.rfft(starts, norm="forward"), cells, norm="forward"), **parameters)


def load(path: Path, problem: Problem, closed: bool = False) -> tuple[Pairs, Pairs]:
    """Training and validation pairs, split nine to one by trajectory. `closed` repeats each frame's first point."""
    with np.load(path) as file:
        solution = torch.from_numpy(file["solution"])
        solution = torch.cat([solution, solution[..., :1]], -1) if closed else solution
        params = torch.from_numpy(np.stack([file[parameter.name] for parameter in problem.parameters], 1)).float()
        found = [list(solution.shape[3:]), float(file["dt"])]
    if found != [list(problem.grid), problem.dt]:
        raise ValueError(f"{path} has the grid and dt {found}, but the recipe asks for {problem.grid}, {problem.dt}")

    def pairs(rows: slice) -> Pairs:
        before, after = solution[rows, :-1].flatten(0, 1), solution[rows, 1:].flatten(0, 1)
        return Pairs(before, after, params[rows].repeat_interleave(solution.shape[1] - 1, 0))

    held_out = max(1, len(solution) // 10)
    return pairs(slice(None, -held_out)), pairs(slice(-held_out, None))

"""Pairs of consecutive frames, from the trajectories that `atca solve` writes."""

import subprocess
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from atca import ranks
from atca.__main__ import COMMAND
from atca.train.pairs import Pairs
from atca.train.recipe import Recipe

# A recipe's own seed changes its weights and batches, but not its data.
_SEED = 1


class DataSet:
    """A recipe's trajectories, solved on first use and split nine to one by trajectory."""

    def __init__(self, recipe: Recipe, folder: Path) -> None:
        self.recipe, self.stem = recipe, folder / recipe.key("data")

    @cached_property
    def training(self) -> Pairs:
        return self.pairs(self._drawn(), slice(-self._held_out))

    @cached_property
    def held_out(self) -> Pairs:
        return self.pairs(self._drawn(), slice(-self._held_out, None))

    @cached_property
    def closed(self) -> Pairs | None:
        """1D trajectories that are solved on one point fewer, and then repeat their first point."""
        starts, count = self._path("starts"), self.recipe.data.closed_samples
        if not count:
            return None
        arrays = self._arrays(self._drawn(), slice(count))
        spectrum = np.fft.rfft(arrays.pop("solution")[:, 0], norm="forward")
        fields = np.fft.irfft(spectrum, self.recipe.problem.grid[0] - 1, norm="forward")
        ranks.on_first(lambda: np.savez(starts, input=fields, **arrays))
        pairs = self.pairs(self.solve("closed", starts))
        before, after = (torch.cat([field, field[..., :1]], -1) for field in (pairs.before, pairs.after))
        return Pairs(before, after, pairs.params)

    def validation(self) -> Path:
        """A file of the held-out trajectories."""
        path, dt = self._path("validation"), self.recipe.problem.dt
        arrays = self._arrays(self._drawn(), slice(-self._held_out, None))
        if dt is not None:
            arrays["dt"] = dt
        np.savez(path, **arrays)
        return path

    def solve(self, name: str, *arguments: str | Path) -> Path:
        """The file that `atca solve` makes with these arguments, and the recipe's time step and rollout."""
        path, data, dt = self._path(name), self.recipe.data, self.recipe.problem.dt
        if data.equation is None:
            raise ValueError(f"{self.recipe.name} names no equation to solve")
        steps = [] if dt is None else [f"--rollout={data.rollout}", f"--dt={dt}"]
        command = [*COMMAND, "solve", data.equation, *map(str, arguments), *steps, "-o", str(path)]
        ranks.on_first(lambda: path.exists() or subprocess.run(command, check=True))
        return path

    def pairs(self, path: Path, rows: slice = slice(None)) -> Pairs:
        solution, *parameters = map(torch.from_numpy, self._arrays(path, rows).values())
        params = torch.stack(parameters, 1) if parameters else solution.new_empty(len(solution), 0)
        before, after = solution[:, :-1].flatten(0, 1), solution[:, 1:].flatten(0, 1)
        return Pairs(before, after, params.float().repeat_interleave(solution.shape[1] - 1, 0))

    @cached_property
    def _held_out(self) -> int:
        data = self.recipe.data
        trajectories = data.samples if data.file is None else len(self._arrays(self._drawn(), slice(None))["solution"])
        if trajectories < 2:
            raise ValueError(f"{self._drawn()} has one trajectory, and validation needs another")
        return max(1, trajectories // 10)

    def _path(self, name: str) -> Path:
        return Path(f"{self.stem}-{name}.npz")

    def _drawn(self) -> Path:
        if self.recipe.data.file is not None:
            return Path(self.recipe.data.file)
        side = self.recipe.problem.grid[0]
        return self.solve("drawn", f"--samples={self.recipe.data.samples}", f"--grid={side}", f"--seed={_SEED}")

    def _arrays(self, path: Path, rows: slice) -> dict[str, Any]:
        problem = self.recipe.problem
        names = [parameter.name for parameter in problem.parameters]
        with np.load(path) as file:
            if missing := [name for name in ["solution", *names] if name not in file]:
                raise ValueError(f"{path} has no array `{missing[0]}`")
            solution = np.ascontiguousarray(file["solution"], np.float32)
            if solution.shape[2:-1] != (problem.channels, *problem.grid[:-1]) or solution.shape[1] < 2:
                raise ValueError(
                    f"`solution` in {path} has the shape {list(solution.shape)}; it needs two or more frames, "
                    f"as [sample, time, {problem.channels}, {', '.join(map(str, problem.grid))}]"
                )
            values = {name: np.broadcast_to(file[name], len(solution)).astype(np.float64) for name in names}
        return {name: array[rows] for name, array in ({"solution": solution} | values).items()}

"""A recipe's data: the trajectories that `atca solve` draws, or a user's file."""

import itertools
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from atca.__main__ import COMMAND
from atca._datafile import DataFile, as_flags
from atca.distributed import ranks
from atca.train import crop_bank, examples
from atca.train.clips import Clips
from atca.train.crop_bank import Crops, Cutter
from atca.train.pairs import Pairs
from atca.train.recipe import Recipe

# A recipe's own seed changes its weights and batches, but not its data.
_SEED = 1


class DataSet:
    """Solved on first use, and split nine to one by trajectory."""

    ghosts = None
    """A recipe's layers keep their own padding."""

    def __init__(self, recipe: Recipe, folder: Path) -> None:
        self.recipe = recipe
        self.stem = folder / recipe.key("data")

    @cached_property
    def training(self) -> Pairs:
        return examples.read(self._file, examples.split(self._file.samples)[0], self.recipe.problem.parameters)

    @cached_property
    def held_out(self) -> Pairs:
        return examples.read(self._file, examples.split(self._file.samples)[1], self.recipe.problem.parameters)

    @cached_property
    def closed(self) -> Pairs | None:
        """1D trajectories that are solved on one point fewer, and then repeat their first point."""
        starts = self._path("starts")
        samples = range(min(self.recipe.data.closed_samples, self._file.samples))
        if not samples:
            return None
        spectrum = np.fft.rfft(self._file.first_inputs(samples), norm="forward")
        fields = np.fft.irfft(spectrum, self.recipe.problem.grid[0] - 1, norm="forward")
        ranks.on_first(lambda: np.savez(starts, input=fields, **self._parameters(samples)))
        pairs = self.pairs(self.solve("closed", starts))
        before, after = (torch.cat([field, field[..., :1]], -1) for field in (pairs.before, pairs.after))
        return Pairs(before, after, pairs.params)

    @cached_property
    def crops(self) -> Crops:
        return crop_bank.bank(Path(f"{self.stem}-bank.pt"), self.cut)

    def cut(self) -> Crops:
        """Large trajectories would fill the disk, so each is solved when a core is free, and removed once it is cut."""
        if self.recipe.data.file is not None:
            samples = examples.split(self._file.samples)[0]
            return crop_bank.joined(self._crops_of(self._file, sample, seed=sample) for sample in samples)
        data = self.recipe.data
        flags = [[self._grid_flag] for _ in examples.split(data.samples)[0]]
        flags += [["--varied", f"--grid={data.varied_grid or self.recipe.problem.grid[0]}"]] * data.varied_samples
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return crop_bank.joined(pool.map(self._solved_crops, itertools.count(_SEED + 1), flags))

    @cached_property
    def held_out_pieces(self) -> list[Pairs]:
        if self.recipe.data.file is None:
            file = self._open(self.validation(), {})
            samples = range(file.samples)
        else:
            file = self._file
            samples = examples.split(file.samples)[1]
        return Clips(file, self.recipe.problem, samples, range(file.steps)).some_pairs()

    def _crops_of(self, file: DataFile, sample: int, seed: int) -> Crops:
        recipe = self.recipe
        assert recipe.crop_bank is not None
        cutter = Cutter(recipe.crop_bank, recipe.problem.periodic, recipe.scaling.error_sizes, recipe.problem.history)
        samples = range(sample, sample + 1)
        clips = Clips(file, recipe.problem, samples, range(file.steps), most_pairs=recipe.crop_bank.pairs)
        return cutter.bank(clips.spread(len(clips)), seed)

    def _solved_crops(self, seed: int, flags: list[str]) -> Crops:
        path = self._path(f"trajectory-{seed}")
        subprocess.run(self._solve_command(path, *flags, f"--seed={seed}", "--threads=1"), check=True)
        crops = self._crops_of(self._open(path, {}), 0, seed)
        path.unlink()
        return crops

    def validation(self) -> Path:
        """A file of the held-out samples, which `atca eval` reads without flags."""
        if self.recipe.crop_bank and self.recipe.data.file is None:
            held_out = examples.split(self.recipe.data.samples)[1]
            return self.solve("validation", f"--samples={len(held_out)}", self._grid_flag, f"--seed={_SEED}")
        file = self._file
        path = self._path("validation")
        dt = self.recipe.problem.dt
        samples = examples.split(file.samples)[1]
        arrays: dict[str, Any] = self._parameters(samples) | ({} if dt is None else {"dt": dt})
        if file.steady:
            arrays |= {"input": self.held_out.before, "target": self.held_out.after}
        else:
            arrays["solution"] = file.frames(samples, range(file.history + file.steps))
        np.savez(path, **arrays)
        return path

    def solve(self, name: str, *arguments: str | Path) -> Path:
        """The file that `atca solve` makes with these arguments, and the recipe's time step and rollout."""
        path = self._path(name)
        command = self._solve_command(path, *arguments)
        ranks.on_first(lambda: path.exists() or subprocess.run(command, check=True))
        return path

    @property
    def _grid_flag(self) -> str:
        return f"--grid={self.recipe.problem.grid[0]}"

    def _solve_command(self, path: Path, *arguments: str | Path) -> list[str]:
        data = self.recipe.data
        dt = self.recipe.problem.dt
        if data.equation is None:
            raise ValueError(f"{self.recipe.name} names no equation to solve")
        steps = [] if dt is None else [f"--rollout={data.rollout}", f"--dt={dt}"]
        values = [f"--param={name}={value}" for name, value in data.param.items()]
        return [*COMMAND, "solve", data.equation, *values, *map(str, arguments), *steps, "-o", str(path)]

    def pairs(self, path: Path) -> Pairs:
        """All those of a file that `solve` or `validation` has made."""
        file = self._open(path, {})
        return examples.read(file, range(file.samples), self.recipe.problem.parameters)

    @cached_property
    def _file(self) -> DataFile:
        data = self.recipe.data
        grid = list(self.recipe.problem.grid)
        if data.file is None:
            return self._open(self.solve("drawn", f"--samples={data.samples}", self._grid_flag, f"--seed={_SEED}"), {})
        file = self._open(Path(data.file), data.select)
        if file.grid != grid:
            raise ValueError(f"{data.file} has the grid {file.grid}, but the recipe's is {grid}")
        for warning in file.warnings:
            warnings.warn(warning, stacklevel=1)
        return file

    def _open(self, path: Path, select: dict[str, Any]) -> DataFile:
        problem = self.recipe.problem
        planned = {
            "name": self.recipe.name,
            "grid": problem.grid,
            "channels": problem.channels,
            "outputs": len(self.recipe.scaling.increment),
            "history": problem.history,
            "statics": problem.static,
            "dt": problem.dt,
            "length": None if problem.equation is None else problem.equation.length_on(problem.grid),
            "parameters": [(parameter.name, parameter.default) for parameter in problem.parameters],
        }
        return DataFile(path, as_flags(select), planned)

    def _parameters(self, samples: range) -> dict[str, Any]:
        return {name: values[samples] for name, values in self._file.parameters.items()}

    def _path(self, name: str) -> Path:
        return Path(f"{self.stem}-{name}.npz")

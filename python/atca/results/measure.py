"""Measurements by the engine. Errors are kept in the work folder, and times are always taken anew."""

import hashlib
import json
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch

from atca.exporting import modelfile
from atca.train.losses import relative_error
from atca.train.recipe import Recipe
from atca.train.run_directory import RunDirectory

Report = dict[str, Any]

_SOLVER_REFINEMENTS = (1, 2, 3, 4, 6, 8)


@dataclass(frozen=True)
class Bench:
    directory: RunDirectory
    engine: str
    """The binary that is measured."""

    def _call(self, *arguments: str | Path) -> Report:
        command = [self.engine, *arguments, "--device=cpu", "--json"]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    def kept(self, about: Sequence[str | Path], measure: Callable[[], Any]) -> Any:
        """Measures once for each content of the files, and each text, in `about`."""
        digest = hashlib.sha256(b"\0".join(x.read_bytes() if isinstance(x, Path) else x.encode() for x in about))
        path = self.directory.folder / f"measured-{digest.hexdigest()[:16]}.json"
        if not path.exists():
            draft = path.with_suffix(".draft")
            draft.write_text(json.dumps(measure()))
            draft.replace(path)
        return json.loads(path.read_text())

    def validation(self, recipe: Recipe) -> Path:
        return self.directory.data(recipe).validation()

    def test(self, recipe: Recipe, parameter: str | None = None) -> Path:
        drawn = ["--test-set", f"--grid={recipe.problem.grid[0]}"]
        if parameter is None:
            return self.directory.data(recipe).solve("test", *drawn)
        return self.directory.data(recipe).solve(f"test-{parameter}", *drawn, f"--param={parameter}")

    def evaluate(self, model: Recipe | Path, data: Path, *flags: str, against: Sequence[Recipe] = ()) -> Report:
        """The JSON of `atca eval`."""
        path = model if isinstance(model, Path) else self.directory.model(model)
        rivals = [self.directory.model(rival) for rival in against]
        named = [f"--against={rival}" for rival in rivals]
        return self.kept(
            [path, *rivals, data.name, *flags], lambda: self._call("eval", path, "--data", data, *flags, *named)
        )

    def with_gamma(self, recipe: Recipe, gamma: float) -> Path:
        """A copy of a model that allocates with another exponent."""
        source = self.directory.model(recipe)
        copy = self.directory.folder / f"{recipe.name}-gamma-{gamma}.safetensors"
        manifest = modelfile.manifest_of(source)
        manifest["refinement"]["gamma"] = gamma
        modelfile.write(manifest, safetensors.torch.load_file(source), copy)
        return copy

    def bench(self, recipe: Recipe, data: Path, *flags: str | Path) -> Report:
        """The JSON of `atca bench`."""
        return self._call("bench", self.directory.model(recipe), "--data", data, *flags)

    def step_errors(self, recipe: Recipe, data: Path, *flags: str) -> Report:
        """The same, where only the errors matter."""
        about: list[str | Path] = ["bench", self.directory.model(recipe), data.name, *flags]
        return self.kept(about, lambda: self.bench(recipe, data, *flags, "--batch=1", "--rounds=1"))

    def weights(self, recipe: Recipe) -> int:
        return self._call("inspect", self.directory.model(recipe))["weights"]

    def classical(self, recipe: Recipe, error: float) -> tuple[int, float, float] | None:
        """The least `--refine` at which the solver reaches `error` on the test pairs, its error, and its ms a pair."""
        data = self.directory.data(recipe)
        folder = self.directory.folder
        dt = recipe.problem.dt
        pairs = data.pairs(self.test(recipe))
        (starts, solved) = (folder / f"{name}.npz" for name in ("starts", "solved"))
        arrays: dict[str, Any] = {"input": pairs.before, recipe.problem.parameters[0].name: pairs.params[:, 0]}
        np.savez(starts, **arrays)
        for factor in _SOLVER_REFINEMENTS:
            flags = [f"--refine={factor}", *([] if dt is None else [f"--dt={dt}"])]
            seconds = min(
                self._call("solve", str(recipe.data.equation), starts, "-o", solved, *flags)["seconds"]
                for _ in range(3)
            )
            found = relative_error(data.pairs(solved).after - pairs.after, pairs.after).item() / 100
            if found <= error:
                return factor, found, 1e3 * seconds / len(pairs)
        return None

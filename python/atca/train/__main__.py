"""Trains the model that a recipe describes, and exports it. Run it again to resume after an interruption."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from atca import modelfile
from atca.train import data, stages
from atca.train.recipe import Recipe, load


def _claim(folder: Path, recipe: Recipe) -> None:
    """Keeps one recipe from resuming another's checkpoints."""
    folder.mkdir(parents=True, exist_ok=True)
    record = folder / "recipe.json"
    if record.exists() and json.loads(record.read_text()) != recipe.source:
        raise ValueError(f"{folder} holds the work of another recipe; remove it, or choose another with --work")
    record.write_text(json.dumps(recipe.source))


def _solve(recipe: Recipe, engine: str, path: Path, *source: str | Path) -> None:
    flags = [f"--seed={recipe.seed}", f"--rollout={recipe.data.rollout}", f"--dt={recipe.problem.dt}"]
    subprocess.run([engine, "solve", recipe.data.equation, *source, *flags, "-o", path], check=True)


def _pairs(recipe: Recipe, engine: str, folder: Path) -> tuple[data.Pairs, data.Pairs, data.Pairs]:
    """For training the base, for training the rest, and for validation."""
    plain, starts, closed = (folder / f"{name}.npz" for name in ("data", "starts", "closed"))
    if not plain.exists():
        _solve(recipe, engine, plain, f"--samples={recipe.data.samples}")
    training, validation = data.load(plain, recipe.problem)
    if not recipe.data.closed_samples:
        return training, training, validation
    if not closed.exists():
        data.write_shorter_starts(plain, recipe.data.closed_samples, recipe.problem, starts)
        _solve(recipe, engine, closed, starts)
    return training, training + data.load(closed, recipe.problem, closed=True)[0], validation


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m atca.train", description=__doc__)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--work", type=Path, help="the folder for data, checkpoints and the model (runs/NAME)")
    parser.add_argument("--engine", default="atca", help="the atca binary, which makes the data")
    args = parser.parse_args()
    try:
        recipe = load(args.recipe)
        folder = args.work or Path("runs") / recipe.name
        _claim(folder, recipe)
        base_pairs, refiner_pairs, validation = _pairs(recipe, args.engine, folder)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")

    pipeline = stages.train(recipe, base_pairs, refiner_pairs, folder)
    for name, error_percent in stages.validate(pipeline, validation, recipe.budgets).items():
        print(f"validation error, {name}: {error_percent:.3f}%")
    path = folder / f"{recipe.name}.safetensors"
    modelfile.save(pipeline, path, recipe.name, recipe.description, recipe.source)
    print(f"wrote {path}")


if __name__ == "__main__":
    main()

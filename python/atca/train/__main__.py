"""Trains the model that a recipe describes, and exports it. Run it again to resume after an interruption."""

import argparse
import subprocess
import sys
from pathlib import Path

from atca.__main__ import COMMAND
from atca.distributed import ranks
from atca.train.recipe import load, specialist
from atca.train.run_directory import RunDirectory


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m atca.train", description=__doc__)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--specialist", type=int, choices=range(1, 65), metavar="K", help="train for K uniform steps")
    parser.add_argument("--seed", type=int, metavar="N", help="train with this seed, as NAME-seed-N")
    parser.add_argument(
        "--work", type=Path, default=Path("runs"), help="the folder for data, checkpoints and the model"
    )
    args = parser.parse_args()
    try:
        recipe = load(args.recipe)
        directory = RunDirectory(args.work)
        recipe = specialist(recipe, args.specialist) if args.specialist else recipe
        if args.seed is not None:
            recipe = recipe.varied({"seed": args.seed, "name": f"{recipe.name}-seed-{args.seed}"})
        with ranks.joined():
            path = directory.model(recipe)
            reports = ranks.rank() == 0
        if reports:
            print(f"wrote {path}; on the validation data:", flush=True)
            subprocess.run([*COMMAND, "eval", path, "--data", directory.data(recipe).validation()], check=True)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

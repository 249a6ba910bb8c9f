"""Trains `adapt`'s default model and U-Nets of three widths on a file from `simulate.py`, for `atca eval --against`.

Each U-Net has the same crops, loss and optimiser as the adaptive model, and as many steps as all of its networks.
"""

import argparse
from pathlib import Path

import atca
from atca.exporting import modelfile
from atca.train import recipe
from atca.train.recipe import Recipe
from atca.train.run_directory import RunDirectory

WIDTHS = (8, 16, 24)


def unet(adaptive: Path, data: Path, width: int) -> Recipe:
    """A residual U-Net of two levels. It pads with zeros at a wall, where its last layer cannot conserve a sum."""
    own = recipe.parse(modelfile.manifest_of(adaptive)["recipe"])
    schedules = own.schedules
    assert schedules.base and schedules.refiner and schedules.forecast
    steps = schedules.base.steps + len(own.stages) * schedules.refiner.steps + schedules.forecast.steps
    return own.varied(
        {
            "name": f"{adaptive.stem}-unet{width}",
            "description": f"A U-Net with {width} channels at full resolution and {2 * width} at half",
            "data": {"file": str(data), "digest": False},
            "base": {"level": 1, "kernel": 3, "width": width, "blocks": 2, "inner_width": 2 * width},
            "stages": False,
            "conserved": own.conserved if all(own.problem.periodic) else False,
            "schedules": {"base": {"steps": steps}, "refiner": False, "forecast": False},
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the trajectories to train on")
    parser.add_argument("folder", type=Path, help="the folder for the checkpoints and the models")
    parser.add_argument("--periodic", action="store_true", help="the field has no walls")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    adaptive = args.folder / f"{args.data.stem}.safetensors"
    atca.adapt(None, args.data, adaptive, periodic=args.periodic, work=args.folder)
    for width in WIDTHS:
        print(f"wrote {RunDirectory(args.folder).model(unet(adaptive, args.data, width))}")


if __name__ == "__main__":
    main()

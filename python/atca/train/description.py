"""What a model from `atca.adapt` knows of its field (docs/model-format.md), from the data that it trained on."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from atca._datafile import DataFile
from atca.nn.pipeline import Parameter
from atca.train import sizes
from atca.train.ghosts import Rules, parsed
from atca.train.pairs import ranges
from atca.train.task import Task

Field = dict[str, Any]


def described(file: DataFile, parameters: Sequence[Parameter], frames: Sequence[Tensor]) -> Field:
    """The file's own description, with the numbers that it holds fixed and with each channel's size and range.

    `frames` are `[sample, channel, *space]`, with the channels in the description's order. The first give the sizes.
    """
    extremes = torch.tensor([ranges(part) for part in frames], dtype=torch.float64)
    found = zip(
        file.field["channels"],
        sizes.root_mean_squares(frames[0], of_zeros=0.0),
        extremes[..., 0].amin(0).tolist(),
        extremes[..., 1].amax(0).tolist(),
        strict=True,
    )
    read = {parameter.name for parameter in parameters}
    return {key: value for key, value in file.field.items() if key != "boundaries"} | {
        "channels": [channel | {"size": size, "range": [least, most]} for channel, size, least, most in found],
        "fixed": {name: value for name, value in file.fixed.items() if name not in read},
    }


def declared(field: Field, task: Task, names: Sequence[str]) -> Field:
    """Adds the user's bounds and sums. `names` are those of the predicted channels."""
    if unknown := {*task.bounds, *task.conserved} - {*names}:
        raise ValueError(f"no predicted channel is called `{min(unknown)}`; they are {', '.join(names)}")
    channels = list(field["channels"])
    for name, ends in task.bounds.items():
        finite = [float(end) if end is not None and math.isfinite(end) else None for end in ends]
        channels[names.index(name)] = channels[names.index(name)] | {"bounds": finite}
    sums = [{"name": name, "weights": [float(name == other) for other in names]} for name in task.conserved]
    return field | {"channels": channels, "sums": sums}


def boundary_rules(task: Task, file: DataFile) -> Rules:
    """The user's, or else the file's where they agree with `periodic`, or else walls."""
    if task.boundaries is not None:
        return parsed(task.boundaries, len(file.grid), len(file.channel_names))
    stated = file.field.get("boundaries") or [["wall", "wall"]] * len(file.grid)
    wraps = task.wraps(file.grid, periodic_axes(file) or False)
    return [
        ["periodic", "periodic"] if periodic else ["wall", "wall"] if "periodic" in sides else sides
        for sides, periodic in zip(stated, wraps, strict=True)
    ]


def knows_its_field(manifest: Mapping[str, Any]) -> bool:
    """Whether a user's model has a description, which then takes the place of the data's."""
    return bool(manifest.get("field") or manifest.get("equation"))


def periodic_axes(file: DataFile) -> list[bool] | None:
    """Whether each axis wraps, if the file says."""
    boundaries = file.field.get("boundaries")
    return None if boundaries is None else [low == "periodic" for low, _ in boundaries]

"""What a model from `atca.adapt` knows of its field (docs/model-format.md), from the data that it trained on."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from atca.datafile import DataFile
from atca.pipeline import Parameter
from atca.train import sizes
from atca.train.pairs import ranges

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


def knows_its_field(manifest: Mapping[str, Any]) -> bool:
    """Whether a user's model has a description, which then takes the place of the data's."""
    return bool(manifest.get("field") or manifest.get("equation"))


def periodic_axes(file: DataFile) -> list[bool] | None:
    """Whether each axis wraps, if the file says."""
    boundaries = file.field.get("boundaries")
    return None if boundaries is None else [low == "periodic" for low, _ in boundaries]

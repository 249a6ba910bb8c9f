"""A user's data file, read a slice at a time by the engine's own readers (docs/data.md)."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from atca import _native


def as_flags(select: Mapping[str, Any]) -> list[str]:
    """`{"time_stride": 2, "variable": ["u", "v"]}` is `--time-stride=2 --variable=u --variable=v`.

    True is a flag without a value, and False and None are no flag at all.
    """
    flags = []
    for name, given in select.items():
        flag = f"--{name.replace('_', '-')}"
        if given is True:
            flags.append(flag)
        elif given is not False and given is not None:
            flags += [f"{flag}={value}" for value in (given if isinstance(given, list | tuple) else [given])]
    return flags


class DataFile:
    """`reader` is the model that the file is checked against, and which settles axes that would be ambiguous."""

    def __init__(
        self,
        path: str | PathLike[str],
        flags: Sequence[str] = (),
        reader: str | PathLike[str] | dict[str, Any] | None = None,
    ) -> None:
        self.path, self._data = path, _native.DataSet(path, list(flags), reader)
        facts = self._data.facts
        self.samples: int = facts["samples"]
        self.grid: list[int] = facts["grid"]
        self.dt: float | None = facts["dt"]
        self.steady: bool = facts["steady"]
        self.history: int = facts["history"]
        self.static: int = facts["statics"]
        self.channel_names: list[str] = facts["channel_names"]
        """The names of the channels that are predicted."""
        self.steps: int = 1 if self.steady else facts["frames"] - self.history
        """The frames of a sample that can be predicted."""
        self.parameters = {name: np.array(values, np.float32) for name, values in facts["parameters"]}
        self.warnings: list[str] = facts["warnings"]

    def frames(self, samples: range, frames: range) -> NDArray[np.float32]:
        """`[sample, time, channel, *space]`, with the static channels last in each frame."""
        return self._data.read((samples.start, samples.stop), (frames.start, frames.stop))

    def first_inputs(self, samples: range) -> NDArray[np.float32]:
        """`[sample, channel, *space]`: the frames of the history, and then the static channels."""
        return self.inputs(self.frames(samples, range(self.history)))[:, 0]

    def inputs(self, frames: NDArray[np.float32]) -> NDArray[np.float32]:
        """`[sample, input, channel, *space]`: every input that a result of `frames` holds."""
        count = frames.shape[1] - self.history + 1
        moving = frames.shape[2] - self.static
        past = [frames[:, first : first + count, :moving] for first in range(self.history)]
        return np.concatenate([*past, frames[:, :count, moving:]], 2)

    def truths(self, samples: range, steps: range) -> NDArray[np.float32]:
        """`[sample, step, channel, *space]`: what these steps should predict."""
        if self.steady:
            return self._data.read_targets((samples.start, samples.stop))
        frames = self.frames(samples, range(steps.start + self.history, steps.stop + self.history))
        return np.ascontiguousarray(frames[:, :, : len(self.channel_names)])

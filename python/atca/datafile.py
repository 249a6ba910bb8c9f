"""A user's data file, read a slice at a time by the engine's own readers (docs/data.md)."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from atca import _native


def as_flags(select: Mapping[str, Any]) -> list[str]:
    """`{"time_stride": 2, "variable": ["u", "v"]}` is `--time-stride=2 --variable=u --variable=v`."""
    listed = {name: value if isinstance(value, list | tuple) else [value] for name, value in select.items()}
    return [f"--{name.replace('_', '-')}={value}" for name, values in listed.items() for value in values]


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
        self.steps: int = 1 if self.steady else facts["frames"] - self.history
        """The frames of a sample that can be predicted."""
        self.parameters = {name: np.array(values, np.float32) for name, values in facts["parameters"]}
        self.warnings: list[str] = facts["warnings"]

    def frames(self, samples: range, frames: range) -> NDArray[np.float32]:
        """`[sample, time, channel, *space]`."""
        return self._data.read((samples.start, samples.stop), (frames.start, frames.stop))

    def first_inputs(self, samples: range) -> NDArray[np.float32]:
        """`[sample, channel, *space]`, with the frames of a history as channels."""
        return self.frames(samples, range(self.history)).reshape(len(samples), -1, *self.grid)

    def truths(self, samples: range, steps: range) -> NDArray[np.float32]:
        """`[sample, step, channel, *space]`: what these steps should predict."""
        if self.steady:
            return self._data.read_targets((samples.start, samples.stop))
        return self.frames(samples, range(steps.start + self.history, steps.stop + self.history))

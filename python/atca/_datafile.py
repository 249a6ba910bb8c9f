"""A user's data file, read a slice at a time by the engine's own readers (docs/data.md)."""

import json
import re
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from atca import _labelled, _native

if TYPE_CHECKING:
    import xarray

# A number whose name has one of these words tells runs apart or counts something, and is no part of the physics.
_BOOKKEEPING = re.compile(
    r"seeds?|runs?|ids?|index|idx|samples?|members?|ensemble|realization|trajector(y|ies)|version|date|year|month|day"
    r"|time|t(start|end|max|final)|steps?|frames?|count|num|n[xyzt]|d[xyzt]|cpus?|procs?|threads?|ranks?"
)


def is_data_file(data: object) -> bool:
    """Whether `DataFile` takes it: a path or an xarray Dataset."""
    return isinstance(data, str | PathLike) or _labelled.is_dataset(data)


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
    """A file or an xarray Dataset.

    `reader` is the model that it is checked against, and which settles axes that would be ambiguous. Without one, cells
    that are missing from the first frame are filled, and a last static channel masks them. Unless it `needs_truths`, it
    may hold inputs alone.
    """

    def __init__(
        self,
        path: "str | PathLike[str] | xarray.Dataset",
        flags: Sequence[str] = (),
        reader: str | PathLike[str] | dict[str, Any] | None = None,
        needs_truths: bool = True,
    ) -> None:
        self.path = "the Dataset" if _labelled.is_dataset(path) else path
        source = _labelled.described(path) if _labelled.is_dataset(path) else path
        self._data = _native.DataSet(source, [*flags], reader, needs_truths)
        facts = self._data.facts
        self.samples: int = facts["samples"]
        self.grid: list[int] = facts["grid"]
        self.dt: float | None = facts["dt"]
        self.steady: bool = facts["steady"]
        self.history: int = facts["history"]
        self.static: int = facts["statics"]
        """The channels that are only read: the static ones, the forcings and a mask."""
        self.channel_names: list[str] = facts["channel_names"]
        """The names of the channels that are predicted."""
        self.steps: int = 1 if self.steady else facts["frames"] - self.history
        """The frames of a sample that can be predicted."""
        self.parameters = {name: np.array(values, np.float32) for name, values in facts["parameters"]}
        self.fixed = {
            name: float(str(values[0]))
            for name, values in self.parameters.items()
            if np.isfinite(values[0]) and (values == values[0]).all() and not _is_bookkeeping(name)
        }
        """The parameters that have one value throughout, less seeds, run numbers and the like."""
        self.field: dict[str, Any] = json.loads(facts["field"])
        """What the file says of a manifest's `field`. `dt` is in its `time_unit`."""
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
        # The forcing of the newest frame drives the step.
        return np.concatenate([*past, frames[:, self.history - 1 :, moving:]], 2)

    def truths(self, samples: range, steps: range) -> NDArray[np.float32]:
        """`[sample, step, channel, *space]`: what these steps should predict, with any diagnostics last."""
        return self._data.read_truth((samples.start, samples.stop), (steps.start, steps.stop))


def _is_bookkeeping(name: str) -> bool:
    """A name that starts with an underscore is the format's own."""
    words = re.findall(r"[a-z]+", name.lower())
    return name.startswith(("_", "n_")) or any(_BOOKKEEPING.fullmatch(word) for word in words)

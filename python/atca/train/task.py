"""What a call of `atca.adapt` asks for. Each None stands for a default that depends on the base or on the data."""

import hashlib
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike
from torch import Tensor

from atca._arguments import Boundaries
from atca._datafile import DataFile, as_flags, is_data_file
from atca.nn.equations import Custom
from atca.train import recipe
from atca.train.recipe import Recipe, Source

_MAX_DEPTH = 64
# Time steps that differ by less than this share are the same.
_SLACK = 1e-4


@dataclass(frozen=True)
class Task:
    data: Any
    """A file, an xarray Dataset, a pair of arrays, or one array of inputs."""
    path: Path
    select: Mapping[str, Any]
    parameters: Mapping[str, ArrayLike] | Sequence[str]
    periodic: bool | Sequence[bool] | None
    boundaries: Boundaries | None
    bounds: Mapping[str, tuple[float | None, float | None]]
    conserved: Sequence[str]
    patch: int | None
    max_depth: int | None
    width: int
    steps: int | None
    batch: int | None
    seed: int
    level: int | None
    equation: Custom | None
    history: int | None
    static: int | None
    dt: float | None
    specialist: int | None

    def __post_init__(self) -> None:
        if not self.path.parent.is_dir():
            raise FileNotFoundError(f"cannot write {self.path}: its folder does not exist")
        for name in ("patch", "max_depth", "width", "steps", "batch", "level", "history", "specialist"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise ValueError(f"`{name}` must be at least 1")
        for name in ("max_depth", "specialist"):
            if (getattr(self, name) or 0) > _MAX_DEPTH:
                raise ValueError(f"`{name}` must be at most {_MAX_DEPTH}")
        if self.boundaries is not None and self.periodic is not None:
            raise ValueError("`boundaries` says which axes wrap, so leave out `periodic`")
        for name, (least, most) in self.bounds.items():
            if least is not None and most is not None and not least <= most:
                raise ValueError(f"the `bounds` of `{name}` fall from {least} to {most}")
        if (self.static or 0) < 0:
            raise ValueError("`static` cannot be negative")
        if self.dt is not None and not 0 < self.dt < math.inf:
            raise ValueError(f"`dt` is {self.dt}; it must be positive")
        if self.parameters and is_data_file(self.data) == isinstance(self.parameters, Mapping):
            raise ValueError(
                "`parameters` is a list of names for a file, and has each name's values for arrays; "
                'to give a file a value, use select={"param": "NAME=VALUE"}'
            )
        if not is_data_file(self.data) and self.select:
            raise ValueError("`select` goes with a file; slice the arrays instead")

    def open(self, reader: Path | None = None, needs_truths: bool = True) -> DataFile:
        given = {"history": self.history, "static": self.static}
        flags = dict(self.select) | {name: value for name, value in given.items() if value is not None}
        file = DataFile(self.data, as_flags(flags), reader, needs_truths=needs_truths)
        if any(channel["role"] == "diagnostic" for channel in file.field["channels"]):
            raise ValueError("`adapt` does not train diagnostics; leave them out of `select`")
        for warning in file.warnings:
            warnings.warn(warning, stacklevel=4)
        if self.dt and file.dt and not math.isclose(self.dt, file.dt, rel_tol=_SLACK):
            raise ValueError(
                f"`dt` is {self.dt}, but the frames of {file.path} are {file.dt} apart; "
                'to take every Nth frame, give select={"time_stride": N}'
            )
        return file

    def agreeing_with(self, manifest: Mapping[str, Any], name: str) -> "Task":
        """Takes `dt`, `history` and `static` from the manifest of a model that steps in time."""
        if not manifest.get("dt"):
            return self
        known = {"dt": manifest["dt"], "history": manifest.get("history", 1), "static": manifest.get("static", 0)}
        for key, value in known.items():
            if getattr(self, key) not in (None, value):
                raise ValueError(f"`{key}` is {getattr(self, key)}, but {name} was exported with {value}")
        return replace(self, **known)

    def wraps(self, grid: Sequence[int], default: bool | Sequence[bool] = False) -> list[bool]:
        """Whether each axis is periodic."""
        periodic = default if self.periodic is None else self.periodic
        wraps = [periodic] * len(grid) if isinstance(periodic, bool) else list(periodic)
        if len(wraps) != len(grid):
            raise ValueError(f"`periodic` needs one entry for each axis of the grid {list(grid)}")
        return wraps

    def recipe(self, source: Source) -> Recipe:
        """The recipe of `source`, or of its specialist if one is wanted."""
        made = recipe.parse({"name": self.path.stem, "seed": self.seed} | source)
        if self.specialist is None:
            return made
        forecast = {"forecast": source["schedules"]["forecast"]}
        return recipe.specialist(made, self.specialist).varied({"name": self.path.stem, "schedules": forecast})


def digest(parts: Sequence[Tensor]) -> str:
    """Names the checkpoints, so that other data or another base never resumes from them."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part.contiguous().numpy().data)
    return hashed.hexdigest()[:16]

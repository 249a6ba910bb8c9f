"""What the caller of `export` says of the module's field, as a manifest's `field` (docs/model-format.md)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Field:
    """The arguments of `export` with these names."""

    channels: Sequence[str] | None
    outputs: Sequence[str] | None
    forcing: Sequence[str]
    diagnostics: Sequence[str]
    units: Mapping[str, str] | None
    ranges: Mapping[str, tuple[float, float]] | None
    vectors: Sequence[Sequence[str]]
    axes: Sequence[str] | None
    cell_size: float | Sequence[float] | None
    length_unit: str | None
    time_unit: str | None
    fixed: Mapping[str, float] | None

    def __post_init__(self) -> None:
        for argument in ("channels", "outputs", "forcing", "diagnostics"):
            if isinstance(names := getattr(self, argument), str):
                raise TypeError(f"`{argument}` must be a list of names, such as [{names!r}]")
        if self.channels is None and (self.forcing or self.diagnostics):
            raise ValueError("`forcing` and `diagnostics` need `channels`, which names the input's channels")

    def only_read(self, outputs: int, static: int) -> int:
        """Counts the input's channels that follow its frames. `static` need not be given where `channels` is."""
        if self.channels is None:
            return static
        frame = outputs - len(self.diagnostics)
        count = len(self.channels) - frame
        if count < 0 or static not in (0, count, count - len(self.forcing)):
            raise ValueError(
                f"`channels` has {len(self.channels)} names, but must name the {frame} channels of a frame, and then "
                "those that are only read"
            )
        return count

    def described(self, axes: int, inputs: int, outputs: int, only_read: int | None) -> dict[str, Any]:
        """The manifest's keys. `only_read` is None for a steady model."""
        sizes = [self.cell_size] * axes if isinstance(self.cell_size, float | int) else self.cell_size
        field = {
            "channels": self._channels(inputs, outputs, only_read),
            "axes": None if self.axes is None else list(self.axes),
            "cell_size": None if sizes is None else [float(size) for size in sizes],
            "length_unit": self.length_unit,
            "time_unit": self.time_unit,
            "fixed": {name: float(value) for name, value in (self.fixed or {}).items()},
        }
        given = {key: value for key, value in field.items() if value}
        return {"field": given} if given else {}

    def _channels(self, inputs: int, outputs: int, only_read: int | None) -> list[dict[str, Any]]:
        roles = self._steady_roles(inputs, outputs) if only_read is None else self._roles(only_read)
        channels = [{"role": role} | ({} if name is None else {"name": name}) for name, role in roles]
        by_name: dict[Any, dict[str, Any]] = {channel.get("name"): channel for channel in channels}
        components = {name: axis for vector in self.vectors for axis, name in enumerate(vector)}
        ranges = {name: [float(least), float(greatest)] for name, (least, greatest) in (self.ranges or {}).items()}
        facts: list[tuple[str, str, Mapping[str, Any]]] = [
            ("units", "unit", self.units or {}),
            ("ranges", "range", ranges),
            ("vectors", "axis", components),
        ]
        for argument, key, values in facts:
            for name, value in values.items():
                if name not in by_name:
                    raise ValueError(f"`{argument}` has {name!r}, which is none of the named channels")
                by_name[name][key] = value
        return channels

    def _roles(self, only_read: int) -> list[tuple[str | None, str]]:
        if self.outputs is not None:
            raise ValueError("`outputs` is for a steady model; with `dt`, give `channels` and `diagnostics`")
        names = list(self.channels or [])
        frame = names[: len(names) - only_read]
        rest = names[len(names) - only_read :]
        if misplaced := set(self.forcing) - set(rest):
            raise ValueError(f"`forcing` has {sorted(misplaced)}, but only {rest} follow the frames in `channels`")
        return [
            *((name, "predicted") for name in frame),
            *((name, "forcing" if name in self.forcing else "static") for name in rest),
            *((name, "diagnostic") for name in self.diagnostics),
        ]

    def _steady_roles(self, inputs: int, outputs: int) -> list[tuple[str | None, str]]:
        if self.forcing or self.diagnostics:
            raise ValueError("`forcing` and `diagnostics` describe a model that steps in time, so they need `dt`")
        if self.channels is None and self.outputs is None:
            return []
        roles: list[tuple[str | None, str]] = []
        for argument, count, role in (("outputs", outputs, "predicted"), ("channels", inputs, "static")):
            names = getattr(self, argument) or [None] * count
            if len(names) != count:
                raise ValueError(f"`{argument}` has {len(names)} names, and the module has {count} such channels")
            roles += [(name, role) for name in names]
        return roles

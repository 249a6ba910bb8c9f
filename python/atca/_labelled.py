"""An xarray Dataset as the engine's readers take it, and a rollout as one. Nothing here imports xarray unasked."""

import json
import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import xarray


def is_dataset(value: object) -> TypeGuard["xarray.Dataset"]:
    # Whoever has a Dataset has imported its package.
    package = sys.modules.get("xarray")
    return package is not None and isinstance(value, package.Dataset)


def described(dataset: "xarray.Dataset") -> dict[str, Any]:
    """Its arrays as a NetCDF file would list them, and a function that reads a block. A lazy array stays lazy."""
    import xarray

    dates = xarray.coders.CFDatetimeCoder()
    durations = xarray.coders.CFTimedeltaCoder()
    names = [str(name) for name in dataset.variables]
    variables = [durations.encode(dates.encode(variable)) for variable in dataset.variables.values()]

    def read(index: int, block: list[tuple[int, int]]) -> NDArray[np.float64]:
        return np.ravel(variables[index][tuple(slice(*ends) for ends in block)].values).astype(np.float64)

    arrays = [
        {
            "name": name,
            "dimensions": [(str(dimension), length) for dimension, length in variable.sizes.items()],
            "dtype": variable.dtype.name,
            "texts": None if variable.dtype.kind in "biuf" else _texts(variable),
            "attributes": _attributes(variable.attrs),
        }
        for name, variable in zip(names, variables, strict=True)
    ]
    return {"name": "the Dataset", "arrays": arrays, "attributes": _attributes(dataset.attrs), "read": read}


def _texts(variable: "xarray.Variable") -> list[str]:
    if variable.ndim != 1:
        return []
    return [text.decode(errors="replace") if isinstance(text, bytes) else str(text) for text in variable.values]


def _attributes(attributes: dict[Any, Any]) -> dict[str, str | list[float]]:
    """Those that are text or numbers."""
    kept: dict[str, str | list[float]] = {}
    for name, value in attributes.items():
        if isinstance(value, str):
            kept[str(name)] = value
        elif (array := np.asarray(value, object if isinstance(value, dict) else None)).dtype.kind in "biuf":
            kept[str(name)] = array.astype(float).ravel().tolist()
    return kept


class Labels:
    """What a NetCDF result would say of a rollout from `inputs` (src/data/result.rs)."""

    def __init__(self, text: str, inputs: NDArray[np.float32], mask: int | None) -> None:
        parsed = json.loads(text)
        self._labels: dict[str, Any] = parsed["labels"]
        self._names, self._static_names = parsed["names"]
        self._inputs = inputs
        self._is_missing = None if mask is None else inputs[:, mask] == 0
        self._space: list[str] = [axis["name"] for axis in self._labels["grid"]]
        self.first_step: int = (self._labels["times"] or {"first_step": 0})["first_step"]

    def as_array(self, forcing: Any) -> Any:
        """A DataArray with its axes in the engine's order. One that is not of the grid keeps its own order."""
        if not hasattr(forcing, "dims"):
            return forcing
        leading = sorted((name for name in forcing.dims if name not in self._space), key=lambda name: name == "time")
        return forcing.transpose(*leading, *self._space, missing_dims="ignore").values

    def restore_holes(self, field: NDArray[np.float32]) -> None:
        """Makes the masked cells of a prediction `[sample, channel, *space]` missing again."""
        for index, channel in enumerate(self._labels["outputs"]):
            if self._is_missing is not None and "fill" in channel:
                field[:, index][self._is_missing] = np.nan

    def dataset(self, result: Any, parameters: dict[str, NDArray[np.float32]], every: int) -> "xarray.Dataset":
        """`result` is the `Prediction` of a rollout that kept each `every`-th frame."""
        import xarray

        labels = self._labels
        field = result.prediction
        arrays: dict[str, Any] = {}
        for index, (name, channel) in enumerate(zip(self._names, labels["outputs"], strict=True)):
            arrays[name] = self._array(["sample", "time"], field[:, :, index], channel)
        for name, (index, channel) in zip(self._static_names, labels["statics"], strict=True):
            arrays[name] = self._array(["sample"], self._inputs[:, index], channel)
        patches = ["sample", "time", *(f"patch_{name}" for name in self._space)]
        arrays["steps"] = (patches, result.steps)
        if result.difficulty is not None:
            arrays["difficulty"] = (patches, result.difficulty)
        for name, values in parameters.items():
            arrays[name] = ("sample", np.broadcast_to(values, len(field)).copy())

        places = {
            axis["name"]: (axis["name"], axis["values"], _given(units=axis["unit"]))
            for axis, cells in zip(labels["grid"], field.shape[3:], strict=True)
            if axis["values"] is not None and axis["cells"] == cells
        }
        listed = _given(atca_fields=",".join(self._names), atca_static=",".join(self._static_names))
        dataset = xarray.Dataset(arrays, places, listed)
        if (times := labels["times"]) is None:
            dataset = dataset.isel(time=0)
        else:
            steps = every * np.arange(1, field.shape[1] + 1)
            clock = {"axis": "T"} | _given(units=times["clock"], calendar=times["calendar"])
            dataset.coords["time"] = ("time", times["starts"][0] + steps * times["dt"], clock)
            dataset.coords["frame"] = ("time", steps + self.first_step)
            dataset["dt"] = ((), times["dt"], _given(units=times["unit"]))
        decoded = xarray.decode_cf(dataset, decode_timedelta=False)
        return decoded.isel(sample=0) if len(field) == 1 else decoded

    def _array(self, leading: list[str], values: NDArray[np.float32], channel: dict[str, Any]) -> tuple[Any, ...]:
        if self._is_missing is not None and "fill" in channel:
            is_missing = self._is_missing[:, None] if "time" in leading else self._is_missing
            values = np.where(is_missing, np.float32("nan"), values)
        return [*leading, *self._space], values, _given(units=channel.get("unit"))


def _given(**attributes: str | None) -> dict[str, str]:
    return {name: text for name, text in attributes.items() if text}

"""The tuple that a module was exported with, as the engine's one field and its parameters."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from atca import _arguments

Described = Sequence[dict[str, Any]]
"""A manifest's `arguments` (docs/model-format.md)."""


def matches(x: object, described: Described) -> bool:
    """A tuple of single samples does not, since each of those lacks an axis."""
    if not isinstance(x, tuple) or not described or len(x) != len(described):
        return False
    fields = [(given, kind["field"]) for given, kind in zip(x, described, strict=True) if "field" in kind]
    return all(
        len(given.shape if hasattr(given, "shape") else np.shape(given)) == field["rank"] for given, field in fields
    )


def joined(
    arguments: tuple[Any, ...], described: Described, dimensions: int, parameter_names: Sequence[str]
) -> tuple[Any, dict[str, NDArray[np.float32]]]:
    """`[sample, channel, *space]`, and each parameter's values by name. Fields on a GPU stay there."""
    fields: list[Any] = []
    columns: list[NDArray[np.float32]] = []
    for index, (given, kind) in enumerate(zip(arguments, described, strict=True)):
        if "constant" in kind:
            if given != kind["constant"]["value"]:
                raise ValueError(f"`x[{index}]` is {given!r}, but the model has {kind['constant']['value']!r} built in")
            continue
        if "parameters" in kind:
            values = _arguments.real_array(f"x[{index}]", given)
            columns.extend(values.reshape(*values.shape[:1] or [1], -1).T)
            continue
        array = _arguments.as_field(f"x[{index}]", given)
        space = range(kind["field"]["first_space_axis"], kind["field"]["first_space_axis"] + dimensions)
        array = _arguments.library_of(array).moveaxis(array, tuple(space), tuple(range(-dimensions, 0)))
        fields.append(array.reshape(len(array), math.prod(array.shape[1:-dimensions]), *array.shape[-dimensions:]))
    if len({(len(field), *field.shape[2:]) for field in fields}) != 1:
        raise ValueError("the fields in `x` differ in their samples or their grid")
    if len({type(field) for field in fields}) != 1:
        raise ValueError("the fields in `x` must all be on the host, or all on the GPU")
    if len(columns) != len(parameter_names):
        raise ValueError(f"`x` holds {len(columns)} parameters, but the model takes {len(parameter_names)}")
    return _arguments.library_of(fields[0]).concatenate(fields, 1), dict(zip(parameter_names, columns, strict=True))

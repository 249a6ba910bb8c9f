"""A caller's arguments as the extension takes them. One of the wrong type is named as the caller wrote it."""

import math
import operator
import sys
from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

Rule = str | Mapping[str, Sequence[float]]
Boundaries = Rule | Sequence[Rule | Sequence[Rule]]


_DLPACK_CUDA = 2


class Options(TypedDict, total=False):
    """These have the meaning that they have for `Engine.predict`."""

    budget: float | None
    threshold: float | None
    uniform: int | None
    tolerance: float | None
    depths: ArrayLike | None
    policy: str
    pooled: bool
    parameters: Mapping[str, ArrayLike] | None
    seed: int
    position: tuple[int, int]


def on_cuda(array: Any) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] == _DLPACK_CUDA


def as_field(name: str, values: Any) -> Any:
    """A float32 array of NumPy or, for a CUDA tensor of any library, one of PyTorch."""
    if not on_cuda(values):
        return real_array(name, values)
    import torch

    return (values if isinstance(values, torch.Tensor) else torch.utils.dlpack.from_dlpack(values)).detach().float()


def library_of(array: Any) -> Any:
    """NumPy or PyTorch."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def check_type(name: str, value: object, kind: type | UnionType, wanted: str) -> None:
    if not isinstance(value, kind):
        raise _wrong_type(name, value, wanted)


def whole(name: str, value: Any, *, bits: int) -> int:
    """An integer from 0 up that has at most this many bits."""
    try:
        number = operator.index(value)
    except TypeError:
        raise _wrong_type(name, value, "an integer") from None
    if not 0 <= number < 2**bits:
        raise ValueError(f"`{name}` is {number}; it cannot be negative, or as large as 2**{bits}")
    return number


def real_array(name: str, values: ArrayLike) -> NDArray[np.float32]:
    """Converts to float32 in C order. A masked value becomes NaN, which the engine refuses by its index."""
    if on_cuda(values):
        values = as_field(name, values).cpu()
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        found = f"has the type {array.dtype}" if array.ndim else f"is of the type {type(values).__name__}"
        raise TypeError(f"`{name}` {found}; give real numbers (float, integer or bool)")
    # The engine names a value that float32 cannot hold.
    with np.errstate(over="ignore"):
        array = np.require(array, np.float32, ["C", "A"])
    # A list may hold masked arrays.
    if isinstance(values, list | tuple | np.ma.MaskedArray) and np.ma.is_masked(masked := np.ma.asarray(values)):
        return np.require(np.where(masked.mask, np.nan, array), np.float32, ["C", "A"])
    return array


def output_array(out: object, *inputs: NDArray[np.float32] | None) -> NDArray[np.float32]:
    """A view of `out`, which the engine can write in place."""
    # A PyTorch tensor shares its memory with the array that it gives.
    array = np.asarray(out) if hasattr(out, "__dlpack__") else None
    if array is None or array.dtype != np.float32 or not (array.flags.carray and array.flags.writeable):
        raise ValueError("`out` must be a writable float32 array in C order")
    if any(np.may_share_memory(array, other) for other in inputs if other is not None):
        raise ValueError("`out` overlaps an input")
    return array


def settings(
    budget: float | None = None,
    threshold: float | None = None,
    uniform: int | None = None,
    tolerance: float | None = None,
    depths: ArrayLike | None = None,
    policy: str = "learned",
    pooled: bool = False,
    parameters: Mapping[str, ArrayLike] | None = None,
    seed: int = 0,
    position: tuple[int, int] = (0, 0),
) -> dict[str, Any]:
    """All of a prediction's request but its fields."""
    if sum(effort is not None for effort in (budget, threshold, uniform, tolerance, depths)) > 1:
        raise ValueError("give only one of `budget`, `threshold`, `uniform`, `tolerance` and `depths`")
    check_type("policy", policy, str, "a string, such as 'learned'")
    check_type("pooled", pooled, bool | np.bool_, "True or False")
    if not isinstance(position, tuple | list) or len(position) != 2:
        raise _wrong_type("position", position, "a pair of the sample's and the frame's number")
    return {
        "budget": None if budget is None else _real("budget", budget),
        "threshold": None if threshold is None else _real("threshold", threshold),
        "uniform": None if uniform is None else whole("uniform", uniform, bits=32),
        "tolerance": None if tolerance is None else _real("tolerance", tolerance),
        "depths": None if depths is None else _depths(depths),
        "policy": policy,
        "pooled": pooled,
        "parameters": _parameters(parameters),
        "seed": whole("seed", seed, bits=64),
        "position": tuple(whole("position", number, bits=32) for number in position),
        "every": 1,
        "follows": False,
    }


def at_frame(settings: dict[str, Any], time: int, parameters: Mapping[str, ArrayLike]) -> dict[str, Any]:
    """The settings so many frames into a rollout, with some `parameters` given anew."""
    sample, first = settings["position"]
    return settings | {
        "position": (sample, whole("position", first + time, bits=32)),
        "parameters": settings["parameters"] + _parameters(parameters),
        "follows": time > 0,
    }


def boundary_rules(boundaries: Boundaries) -> str:
    """The rules as the command line takes them."""

    def text(given: Any, separators: str) -> str:
        if isinstance(given, str):
            return given
        if isinstance(given, Mapping) and list(given) == ["values"]:
            return ":".join(map(str, real_array("boundaries", given["values"]).ravel()))
        if separators and isinstance(given, list | tuple):
            return separators[0].join(text(part, separators[1:]) for part in given)
        raise _wrong_type("boundaries", given, "a rule such as 'wall', or a list with an entry for each axis")

    return text(boundaries, ",/")


def _depths(given: ArrayLike) -> tuple[tuple[int, ...], list[int]]:
    depths = real_array("depths", given)
    if not ((depths >= 0) & (depths < 2**24) & (depths == np.floor(depths))).all():
        raise ValueError("`depths` must be whole numbers from 0 up")
    return depths.shape, depths.astype(np.uint32).ravel().tolist()


def _parameters(given: Any) -> list[tuple[str, list[float]]]:
    if given is None or (isinstance(given, list | tuple) and not given):
        return []
    if not hasattr(given, "items"):
        raise _wrong_type("parameters", given, "a mapping from names to values")
    for name in given:
        check_type("parameters", name, str, "keyed by strings")
    return [(name, real_array(name, values).ravel().tolist()) for name, values in given.items()]


def _real(name: str, value: Any) -> float:
    try:
        # This converts as `float` does, but parses no string.
        return math.ldexp(value, 0)
    except TypeError:
        raise _wrong_type(name, value, "a real number") from None


def _wrong_type(name: str, value: object, wanted: str) -> TypeError:
    return TypeError(f"`{name}` must be {wanted}, not {type(value).__name__}")

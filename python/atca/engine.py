"""The engine, for NumPy arrays and for CUDA tensors. It needs no PyTorch."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from atca import _native

_DLPACK_CUDA = 2


@dataclass(frozen=True)
class Prediction:
    prediction: Any
    """`[sample, channel, *space]` in float32: a NumPy array or, for a CUDA input, `out` or a DLPack producer."""
    steps: NDArray[np.int32]
    """`[sample, *patches]`: the refinement steps that each patch took. A model without patches has one."""
    difficulty: NDArray[np.float32] | None
    """`[sample, *patches]`, if a policy ran. By default it is the estimated L2 error before refinement."""
    out_of_reach: list[int]
    """The samples that are not expected to meet the tolerance."""


class Engine:
    """A shipped model or a model file, on a device: `auto`, `cpu`, `cuda` or `cuda:N`.

    It computes without the GIL. Threads that share an engine take turns, so give each its own to run them at once.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        device: str = "auto",
        *,
        precision: str | None = None,
        threads: int | None = None,
    ) -> None:
        self._engine = _native.Engine(model, str(device), precision, threads)
        facts = self._engine.facts
        self.name: str = facts["name"]
        self.grid: tuple[int, ...] = tuple(facts["grid"])
        self.channels: int = facts["channels"]
        self.dt: float | None = facts["dt"]
        self.max_depth: int = facts["max_depth"]
        self.device: str = facts["device"]
        self.precision: str = facts["precision"]
        if facts["notice"]:
            warnings.warn(facts["notice"], stacklevel=2)

    def __repr__(self) -> str:
        return f"Engine({self.name!r}, device={self.device!r}, precision={self.precision!r})"

    def predict(
        self,
        x: Any,
        *,
        budget: float | None = None,
        uniform: int | None = None,
        tolerance: float | None = None,
        initial: Any = None,
        out: Any = None,
        parameters: Mapping[str, ArrayLike] | None = None,
        policy: str = "learned",
        pooled: bool = False,
        seed: int = 0,
        position: tuple[int, int] = (0, 0),
    ) -> Prediction:
        """Predicts one step from `x`, which is `[sample, channel, *space]`.

        Give at most one of `budget` (mean steps a patch; 1 by default), `uniform` (steps on the whole field; 0 is the
        base alone) and `tolerance` (a relative L2 error). `initial` is a prediction to refine in place of the base's.
        Each of the equation's `parameters` has one value, or one for each sample. `position` is the number of the first
        sample and of the frame within a larger job, so that noise does not depend on how the job is cut.

        A CUDA tensor of any DLPack library stays on its GPU. It must be contiguous float32, and is read after the work
        that its library has queued for it. The prediction goes to the CUDA tensor `out` if there is one, and is
        complete when this returns.
        """
        if sum(effort is not None for effort in (budget, uniform, tolerance)) > 1:
            raise ValueError("give only one of `budget`, `uniform` and `tolerance`")
        if uniform is not None and uniform < 0:
            raise ValueError(f"the depth {uniform} is impossible: it cannot be negative")
        settings = {
            "budget": budget,
            "uniform": uniform,
            "tolerance": tolerance,
            "policy": policy,
            "pooled": pooled,
            "parameters": [(name, _real(values).ravel().tolist()) for name, values in (parameters or {}).items()],
            "seed": seed,
            "position": position,
        }
        if any(_on_cuda(other) != _on_cuda(x) for other in (initial, out) if other is not None):
            raise ValueError("`initial` and `out` must be on the input's device")
        if _on_cuda(x):
            result = self._engine.predict_on_device(x, initial, out, settings)
        elif out is not None:
            raise ValueError("`out` is for CUDA tensors alone")
        else:
            result = self._engine.predict(_real(x), None if initial is None else _real(initial), settings)
        for warning in result.pop("warnings"):
            warnings.warn(warning, stacklevel=2)
        return Prediction(**result | {"steps": result["steps"].view(np.int32)})


def _on_cuda(array: Any) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] == _DLPACK_CUDA


def _real(values: ArrayLike) -> NDArray[np.float32]:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"the array has the type {array.dtype}; give real numbers (float, integer or bool)")
    # The engine names a value that float32 cannot hold.
    with np.errstate(over="ignore"):
        return np.require(array, np.float32, ["C", "A"])

"""The engine, for NumPy arrays and for CUDA tensors. It needs no PyTorch."""

import json
import os
import tempfile
import threading
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from atca import _arguments, _module_arguments, _native

_DLPACK_CUDA = 2


@dataclass(frozen=True)
class Prediction:
    """The result of `Engine.predict`. That of `Engine.rollout` has a time axis after the samples."""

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
    On the CPU it goes on working in a forked process. A pickled engine holds its model, and opens the same device.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        device: str = "auto",
        *,
        precision: str | None = None,
        threads: int | None = None,
    ) -> None:
        _arguments.check_type("model", model, str | PathLike, "a name or a path")
        _arguments.check_type("precision", precision, str | None, "a string, such as 'f32'")
        self._threads = None if threads is None else _arguments.whole("threads", threads, bits=32)
        self._engine = _native.Engine(model, str(device), precision, self._threads)
        # Threads wait here and not in the extension, where Ctrl-C could not reach them.
        self._lock = threading.Lock()
        self._process = os.getpid()
        facts = self._engine.facts
        self.name: str = facts["name"]
        self.grid: tuple[int, ...] = tuple(facts["grid"])
        self.channels: int = facts["channels"]
        self.history: int = facts["history"]
        self.static: int = facts["statics"]
        self.dt: float | None = facts["dt"]
        self.max_depth: int = facts["max_depth"]
        self.threshold: float | None = facts["threshold"]
        self.device: str = facts["device"]
        self.precision: str = facts["precision"]
        if facts["notice"]:
            warnings.warn(facts["notice"], stacklevel=2)

    def __repr__(self) -> str:
        return f"Engine({self.name!r}, device={self.device!r}, precision={self.precision!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        # The model travels whole, since its file may have changed, or be out of the other process's reach.
        with tempfile.TemporaryDirectory() as folder:
            self._engine.save_model(Path(folder, "model"))
            contents = Path(folder, "model").read_bytes()
        own = {name: value for name, value in vars(self).items() if name not in ("_engine", "_lock", "_process")}
        return _unpickled, (type(self), contents, self.device, self.precision, self._threads), own

    def predict(
        self,
        x: Any,
        *,
        budget: float | None = None,
        threshold: float | None = None,
        uniform: int | None = None,
        tolerance: float | None = None,
        depths: ArrayLike | None = None,
        initial: Any = None,
        out: Any = None,
        parameters: Mapping[str, ArrayLike] | None = None,
        policy: str = "learned",
        pooled: bool = False,
        seed: int = 0,
        position: tuple[int, int] = (0, 0),
    ) -> Prediction:
        """Predicts one frame from `x`, which is `[sample, channel, *space]` or a tuple like the one given to `export`.

        Give at most one of `budget` (mean steps a patch), `threshold` (the least priority of a step), `uniform` (steps
        on the whole field; 0 is the base alone), `tolerance` (a relative L2 error) and `depths` (`[sample, *patches]`).
        The default is the model's own threshold or budget, or else the budget 1.
        `initial` is a prediction to refine in place of the base's. Each of the equation's `parameters` has one value,
        or one for each sample. `position` is the number of the first sample and of the frame within a larger job, so
        that noise does not depend on how the job is cut.

        A float32 array in C order is read where it lies, and the prediction goes to `out` if that is given, so no other
        thread may use either until this returns.

        A CUDA tensor of any DLPack library stays on its GPU. It must be contiguous float32, and is read after the work
        that its library has queued for it. The prediction goes to the CUDA tensor `out` if there is one, and is
        complete when this returns.
        """
        x, parameters = self._unpacked(x, parameters)
        settings = _arguments.settings(
            budget, threshold, uniform, tolerance, depths, policy, pooled, parameters, seed, position
        )
        on_cuda = _on_cuda(x)
        if any(_on_cuda(other) != on_cuda for other in (initial, out) if other is not None):
            raise ValueError("`initial` and `out` must be on the input's device")
        if not on_cuda:
            x = _arguments.real_array("x", x)
            initial = None if initial is None else _arguments.real_array("initial", initial)
        self._warn_if_transposed(tuple(getattr(x, "shape", ())))
        with self._own_lock():
            if on_cuda:
                result = self._engine.predict_on_device(x, initial, out, settings)
            else:
                target = None if out is None else _arguments.output_array(out, x, initial)
                result = self._engine.predict(x, initial, target, settings)
        return _prediction(result if out is None else result | {"prediction": out})

    def rollout(
        self,
        x: Any,
        frames: int,
        *,
        budget: float | None = None,
        threshold: float | None = None,
        uniform: int | None = None,
        tolerance: float | None = None,
        depths: ArrayLike | None = None,
        parameters: Mapping[str, ArrayLike] | None = None,
        policy: str = "learned",
        pooled: bool = False,
        seed: int = 0,
        position: tuple[int, int] = (0, 0),
    ) -> Prediction:
        """Predicts `frames` frames, each from those before it, as `[sample, time, channel, *space]`.

        The arguments are those of `predict`, except that `x` must be on the host. It is copied to the device once. If
        the model takes past frames, each prediction replaces the oldest there, and static channels stay as they are.
        """
        x, parameters = self._unpacked(x, parameters)
        settings = _arguments.settings(
            budget, threshold, uniform, tolerance, depths, policy, pooled, parameters, seed, position
        )
        if _on_cuda(x):
            raise ValueError("`rollout` takes an array on the host; for CUDA tensors, call `predict` for each frame")
        x = _arguments.real_array("x", x)
        self._warn_if_transposed(x.shape)
        with self._own_lock():
            result = self._engine.rollout(x, _arguments.whole("frames", frames, bits=32), settings)
        return _prediction(result)

    def _unpacked(self, x: Any, parameters: Mapping[str, ArrayLike] | None) -> tuple[Any, Any]:
        """The field and the parameters, also if `x` is the tuple of a module's arguments."""
        described = json.loads(self._engine.facts["arguments"]) if isinstance(x, tuple) else []
        if not _module_arguments.matches(x, described):
            return x, parameters
        if any(map(_on_cuda, x)):
            raise ValueError("a tuple of arguments must be on the host; join CUDA tensors as [sample, channel, *space]")
        field, values = _module_arguments.joined(x, described, len(self.grid), self._engine.facts["parameters"])
        if values and parameters:
            raise ValueError("`x` holds the parameters already, so leave out `parameters`")
        return field, values or parameters

    def _own_lock(self) -> threading.Lock:
        """A thread that was predicting when the process forked never gives up the lock, or the engine."""
        if self._process != os.getpid():
            if self._lock.locked():
                self._engine = self._engine.replacement()
                self._lock = threading.Lock()
            self._process = os.getpid()
        return self._lock

    def _warn_if_transposed(self, shape: tuple[int, ...]) -> None:
        """An array looks transposed if it has the sides of the model's grid, but does not end in them."""
        space = shape[-len(self.grid) :]
        if space == self.grid or not Counter(self.grid) <= Counter(shape):
            return
        # An array with every axis in its place may be a batch as large as a side, on another grid.
        if shape[1 : -len(self.grid)] != (self.channels,) or sorted(space) == sorted(self.grid):
            warnings.warn(
                f"`x` has the shape {list(shape)}, which looks transposed: {self.name} was trained on the grid "
                f"{list(self.grid)}, and takes [sample, channel, *space]",
                stacklevel=3,
            )


def _prediction(result: dict[str, Any]) -> Prediction:
    for warning in result.pop("warnings"):
        warnings.warn(warning, stacklevel=3)
    return Prediction(**result | {"steps": result["steps"].view(np.int32)})


def _unpickled(kind: type[Engine], contents: bytes, device: str, precision: str, threads: int | None) -> Engine:
    engine = kind.__new__(kind)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model").write_bytes(contents)
        Engine.__init__(engine, Path(folder, "model"), device, precision=precision, threads=threads)
    return engine


def _on_cuda(array: Any) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] == _DLPACK_CUDA

"""The engine, for NumPy arrays and for CUDA tensors. It needs no PyTorch."""

import functools
import itertools
import json
import os
import sys
import tempfile
import threading
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from atca import _arguments, _labelled, _module_arguments, _native, _stepping

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _untraced(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Keeps `torch.compile` out of a method, which then runs between two graphs."""

    @functools.wraps(method)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if "torch._dynamo" in sys.modules:
            return sys.modules["torch"].compiler.disable(method)(*args, **kwargs)
        return method(*args, **kwargs)

    return call


def _warn(message: str) -> None:
    """The warning names the line that called the engine."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    own = itertools.takewhile(lambda module: module.startswith((__name__, "torch._dynamo")), modules)
    warnings.warn(message, stacklevel=1 + len(list(own)))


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

    An input that is far from what the model was trained on raises `ValueError`, or only warns if `regardless` is true.
    A prediction takes at most `memory` bytes on its device. A field that needs more runs in pieces.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        device: str = "auto",
        *,
        precision: str | None = None,
        threads: int | None = None,
        regardless: bool = False,
        memory: int | None = None,
    ) -> None:
        _arguments.check_type("model", model, str | PathLike, "a name or a path")
        _arguments.check_type("precision", precision, str | None, "a string, such as 'f32'")
        self._threads = None if threads is None else _arguments.whole("threads", threads, bits=32)
        self._regardless = bool(regardless)
        self._memory = None if memory is None else _arguments.whole("memory", memory, bits=63)
        self._engine = _native.Engine(model, str(device), precision, self._threads, self._regardless, self._memory)
        # The engine of the last other boundaries that a call has asked for.
        self._bounded: dict[str, _native.Engine] = {}
        # Threads wait here and not in the extension, where Ctrl-C could not reach them.
        self._lock = threading.Lock()
        self._process = os.getpid()
        facts = self._engine.facts
        self.name: str = facts["name"]
        self.grid: tuple[int, ...] = tuple(facts["grid"])
        self.channels: int = facts["channels"]
        self.field: dict[str, Any] = json.loads(facts["field"])
        """What the model knows of its field, such as the names and roles of its `channels`."""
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
        unshared = ("_engine", "_bounded", "_lock", "_process")
        own = {name: value for name, value in vars(self).items() if name not in unshared}
        options = (self.precision, self._threads, self._regardless, self._memory)
        return _unpickled, (type(self), contents, self.device, *options), own

    @_untraced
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
        boundaries: _arguments.Boundaries | None = None,
        policy: str = "learned",
        pooled: bool = False,
        seed: int = 0,
        position: tuple[int, int] = (0, 0),
    ) -> Prediction:
        """Predicts one frame from `x`: `[sample, channel, *space]`, an xarray Dataset, or a tuple as for `export`.

        Give at most one of `budget` (mean steps a patch), `threshold` (the least priority of a step), `uniform` (steps
        on the whole field; 0 is the base alone), `tolerance` (a relative L2 error) and `depths` (`[sample, *patches]`).
        The default is the model's own threshold or budget, or else the budget 1.
        `initial` is a prediction to refine in place of the base's. Each of the equation's `parameters` has one value,
        or one for each sample. `position` is the number of the first sample and of the frame within a larger job, so
        that noise does not depend on how the job is cut.

        `boundaries` replaces a local model's own. It is a rule, or for each axis a rule or a pair of the low and the
        high side's. A rule is "periodic", "wall", "open", or `{"values": [...]}` with one for each predicted channel.

        A float32 array in C order is read where it lies, and the prediction goes to `out` if that is given, so no other
        thread may use either until this returns.

        A CUDA tensor of any DLPack library stays on its GPU. It must be contiguous float32, and is read after the work
        that its library has queued for it. The prediction goes to the CUDA tensor `out` if there is one, and is
        complete when this returns.
        """
        labels = None
        if _labelled.is_dataset(x):
            x, parameters, _, labels = self._from_dataset(x, 1, parameters, {})
        x, parameters = self._unpacked(x, parameters)
        settings = _arguments.settings(
            budget, threshold, uniform, tolerance, depths, policy, pooled, parameters, seed, position
        )
        on_cuda = _arguments.on_cuda(x)
        if any(_arguments.on_cuda(other) != on_cuda for other in (initial, out) if other is not None):
            raise ValueError("`initial` and `out` must be on the input's device")
        if not on_cuda:
            x = _arguments.real_array("x", x)
            initial = None if initial is None else _arguments.real_array("initial", initial)
        self._warn_if_transposed(tuple(getattr(x, "shape", ())))
        with self._own_lock():
            engine = self._between(boundaries)
            if on_cuda:
                result = engine.predict_on_device(x, initial, out, settings)
            else:
                target = None if out is None else _arguments.output_array(out, x, initial)
                result = engine.predict(x, initial, target, settings)
        if labels is not None:
            labels.restore_holes(result["prediction"])
        return _prediction(result if out is None else result | {"prediction": out})

    @_untraced
    def rollout(
        self,
        x: Any,
        frames: int,
        *,
        every: int = 1,
        budget: float | None = None,
        threshold: float | None = None,
        uniform: int | None = None,
        tolerance: float | None = None,
        depths: ArrayLike | None = None,
        parameters: Mapping[str, ArrayLike] | None = None,
        forcing: Mapping[str, ArrayLike] | None = None,
        boundaries: _arguments.Boundaries | None = None,
        policy: str = "learned",
        pooled: bool = False,
        seed: int = 0,
        position: tuple[int, int] = (0, 0),
    ) -> Any:
        """Predicts `frames` frames, each from those before it, as `[sample, time, channel, *space]`.

        The arguments are those of `predict`. If the model takes past frames, each prediction replaces the oldest, and
        static channels stay as they are. Only each `every`-th frame is kept, so that must divide `frames`. A CUDA
        tensor stays on its GPU, and gives a tensor of PyTorch.

        `forcing` gives a forcing channel or a parameter anew for each frame, as `[time]` or `[sample, time]`, or for a
        channel as either of those and the grid. Its first frame takes the place of what `x` has.

        The result is a `Prediction`. From an xarray Dataset, which may hold the forcing too, it is a Dataset.
        """
        frames = _arguments.whole("frames", frames, bits=32)
        _arguments.check_type("forcing", forcing, Mapping | None, "a mapping from names to values")
        labels = None
        if _labelled.is_dataset(x):
            x, parameters, forcing, labels = self._from_dataset(x, frames, parameters, forcing or {})
            position = (0, labels.first_step) if position == (0, 0) else position
        x, parameters = self._unpacked(x, parameters)
        settings = _arguments.settings(
            budget, threshold, uniform, tolerance, depths, policy, pooled, parameters, seed, position
        )
        if _arguments.on_cuda(x):
            return _stacked(list(self._frames(x, frames, every, forcing, boundaries, settings)))
        settings["every"] = _arguments.whole("every", every, bits=32)
        forced = [(name, _arguments.real_array(name, values)) for name, values in (forcing or {}).items()]
        x = _arguments.real_array("x", x)
        self._warn_if_transposed(x.shape)
        with self._own_lock():
            result = self._between(boundaries).rollout(x, frames, forced, settings)
        prediction = _prediction(result)
        if labels is None:
            return prediction
        own = set(self._engine.facts["parameters"]) - set(forcing or {})
        fixed = {name: np.array(each, np.float32) for name, each in settings["parameters"] if name in own}
        return labels.dataset(prediction, fixed, every)

    def frames(
        self,
        x: Any,
        frames: int,
        *,
        every: int = 1,
        forcing: Mapping[str, Any] | None = None,
        boundaries: _arguments.Boundaries | None = None,
        **options: Unpack[_arguments.Options],
    ) -> Iterator[Prediction]:
        """Yields the frames of `rollout` one by one, each as `predict` gives it, so that memory does not grow.

        `x` is an array, a CUDA tensor or a tuple. The caller may keep or change a frame.
        """
        x, options["parameters"] = self._unpacked(x, options.get("parameters"))
        return self._frames(x, frames, every, forcing, boundaries, _arguments.settings(**options))

    def _frames(
        self,
        x: Any,
        frames: int,
        every: int,
        forcing: Mapping[str, Any] | None,
        boundaries: _arguments.Boundaries | None,
        settings: dict[str, Any],
    ) -> Iterator[Prediction]:
        kept = _stepping.kept_frames(frames, every)
        x = _arguments.as_field("x", x)
        library = _arguments.library_of(x)
        shape = self._engine.prediction_shape(x.shape)
        grid = x.shape[-len(self.grid) :]
        self._engine.check_rollout(frames, grid)
        # The reshape makes the copy contiguous.
        x = library.asarray(x.reshape(-1), copy=True).reshape(shape[0], self.channels, *grid)
        forced = _stepping.Forcing(self._engine, forcing, x.shape, frames)
        for time in range(frames):
            for channel, values in forced.channels(time, x).items():
                x[:, channel] = values
            now = _arguments.at_frame(settings, time, forced.parameters(time))
            out = library.empty(shape, dtype=x.dtype, device=x.device)
            try:
                with self._own_lock():
                    engine = self._between(boundaries)
                    result = (engine.predict if library is np else engine.predict_on_device)(x, None, out, now)
            except FloatingPointError as cause:
                raise FloatingPointError(f"at frame {time + 1}, {cause}") from None
            prediction = _prediction(result | {"prediction": out})
            if time + 1 < frames:
                x = _stepping.advanced(self._engine, x, out)
            if time in kept:
                yield prediction

    def _from_dataset(
        self, dataset: Any, frames: int, parameters: Mapping[str, ArrayLike] | None, forcing: Mapping[str, ArrayLike]
    ) -> tuple[NDArray[np.float32], dict[str, ArrayLike], dict[str, ArrayLike], _labelled.Labels]:
        """The input, the parameters, the forcing and the labels. What the caller gives replaces what `dataset` has."""
        read = [channel for channel in self.field["channels"] if channel["role"] not in ("predicted", "diagnostic")]
        channels = [
            channel["name"] for channel in read if channel["role"] == "forcing" and channel.get("name") in forcing
        ]
        numbers = {name: values for name, values in {**(parameters or {}), **forcing}.items() if name not in channels}
        flags = [f"--param={name}={_arguments.real_array(name, values).flat[0]}" for name, values in numbers.items()]
        source = _labelled.described(dataset.assign(dict.fromkeys(channels, 0.0)))
        data = _native.DataSet.start(source, flags + ["--regardless"] * self._regardless, self._engine)
        for warning in data.facts["warnings"]:
            _warn(warning)
        inputs, found, text = data.inputs()
        masks = [index - len(read) for index, channel in enumerate(read) if channel["role"] == "mask"]
        labels = _labelled.Labels(text, inputs, masks[0] if masks else None)
        given = {name: labels.as_array(values) for name, values in forcing.items()}
        return inputs, {**dict(found), **(parameters or {})}, {**dict(data.forcing(frames, channels)), **given}, labels

    def _unpacked(self, x: Any, parameters: Mapping[str, ArrayLike] | None) -> tuple[Any, Any]:
        """The field and the parameters, also if `x` is the tuple of a module's arguments."""
        described = json.loads(self._engine.facts["arguments"]) if isinstance(x, tuple) else []
        if not _module_arguments.matches(x, described):
            return x, parameters
        field, values = _module_arguments.joined(x, described, len(self.grid), self._engine.facts["parameters"])
        if values and parameters:
            raise ValueError("`x` holds the parameters already, so leave out `parameters`")
        return field, values or parameters

    def _between(self, boundaries: _arguments.Boundaries | None) -> _native.Engine:
        if boundaries is None:
            return self._engine
        rules = _arguments.boundary_rules(boundaries)
        if rules not in self._bounded:
            self._bounded = {rules: self._engine.with_boundaries(rules)}
        return self._bounded[rules]

    def _own_lock(self) -> threading.Lock:
        """A thread that was predicting when the process forked never gives up the lock, or the engine."""
        if self._process != os.getpid():
            if self._lock.locked():
                self._engine = self._engine.replacement()
                self._bounded = {rules: engine.replacement() for rules, engine in self._bounded.items()}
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
            _warn(
                f"`x` has the shape {list(shape)}, which looks transposed: {self.name} was trained on the grid "
                f"{list(self.grid)}, and takes [sample, channel, *space]"
            )


def _prediction(result: dict[str, Any]) -> Prediction:
    for warning in result.pop("warnings"):
        _warn(warning)
    return Prediction(**result | {"steps": result["steps"].view(np.int32)})


def _stacked(frames: list[Prediction]) -> Prediction:
    difficulties = [frame.difficulty for frame in frames if frame.difficulty is not None]
    return Prediction(
        _arguments.library_of(frames[0].prediction).stack([frame.prediction for frame in frames], 1),
        np.stack([frame.steps for frame in frames], 1),
        np.stack(difficulties, 1) if difficulties else None,
        sorted({sample for frame in frames for sample in frame.out_of_reach}),
    )


def _unpickled(
    kind: type[Engine],
    contents: bytes,
    device: str,
    precision: str,
    threads: int | None,
    regardless: bool = False,
    memory: int | None = None,
) -> Engine:
    engine = kind.__new__(kind)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model").write_bytes(contents)
        Engine.__init__(
            engine,
            Path(folder, "model"),
            device,
            precision=precision,
            threads=threads,
            regardless=regardless,
            memory=memory,
        )
    return engine

"""The engine as a PyTorch module, through a custom op that `torch.compile` keeps in its graph."""

import itertools
import warnings
import weakref
from collections.abc import Mapping
from os import PathLike
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from atca import _arguments, _native
from atca.engine import Engine

# An op takes only tensors and plain values, so it finds its module by a key.
_MODULES = weakref.WeakValueDictionary[str, "Module"]()
_NUMBERS = itertools.count()


def raw(tensor: Tensor) -> tuple[int, tuple[int, ...], tuple[int, ...] | None]:
    """A CUDA tensor as the extension takes it."""
    return tensor.data_ptr(), tuple(tensor.shape), None if tensor.is_contiguous() else tensor.stride()


class Module(nn.Module):
    """A shipped model or a model file, which takes a tensor of `[sample, channel, *space]` and gives the next frame.

    It runs on the device of its input. On a GPU it is queued on the current stream, and the host does not wait. A
    prediction that is not finite is then the error of a later call, or of `synchronize`. It has no gradient.

    `precision` is that of a GPU, and `threads` those of the CPU. The other arguments are those of `Engine.predict`.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        precision: str | None = None,
        threads: int | None = None,
        regardless: bool = False,
        boundaries: _arguments.Boundaries | None = None,
        **options: Unpack[_arguments.Options],
    ) -> None:
        super().__init__()
        self.engine = Engine(model, "cpu", threads=threads, regardless=regardless)
        """It tells of the model, and serves tensors on the CPU."""
        self._precision = precision
        self._boundaries = boundaries
        self._settings = _arguments.settings(**options)
        self._register()

    def _register(self) -> None:
        self._native = {torch.device("cpu"): self.engine._between(self._boundaries)}
        # Compiled graphs are cached between runs by this key, so it tells apart models whose outputs differ in shape.
        shape = self.engine._engine.prediction_shape([self.engine.channels, *self.engine.grid])
        self._key = f"{self.engine.name} {list(self.engine.grid)} {shape} {next(_NUMBERS)}"
        _MODULES[self._key] = self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_native"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    def extra_repr(self) -> str:
        return repr(self.engine.name)

    def forward(self, x: Tensor, parameters: Mapping[str, Tensor | float] | None = None, frame: int = 0) -> Tensor:
        """`parameters` replace the module's own, and are read on the host. `frame` numbers the noise."""
        given = parameters or {}
        values = [torch.as_tensor(value, dtype=torch.float32) for value in given.values()]
        return _predict(x.float(), values, "\n".join(given), frame, self._key)

    def synchronize(self) -> None:
        """Waits for every prediction on a GPU, and raises `FloatingPointError` if one was not finite."""
        for engine in self._native.values():
            engine.synchronize()

    def _on(self, device: torch.device) -> _native.Engine:
        if device not in self._native:
            if device.type != "cuda":
                raise ValueError(f"the tensor is on {device}, and the engine runs on the CPU or on CUDA")
            self._native[device] = self._native[torch.device("cpu")].on_gpu(device.index, self._precision)
        return self._native[device]


@torch.library.custom_op("atca::predict", mutates_args=())
def _predict(x: Tensor, values: list[Tensor], names: str, frame: int, key: str) -> Tensor:
    module = _MODULES[key]
    engine = module._on(x.device)
    parameters = dict(zip(names.splitlines(), (value.detach() for value in values), strict=True))
    settings = _arguments.at_frame(module._settings, frame, parameters) | {"follows": False}
    out = x.new_empty(engine.prediction_shape(x.shape))
    if x.is_cuda:
        found = engine.enqueue(raw(x), raw(out), torch.cuda.current_stream(x.device).cuda_stream, settings)
    else:
        found = engine.predict(x.detach().contiguous().numpy(), None, out.numpy(), settings)["warnings"]
    for warning in found:
        warnings.warn(warning, stacklevel=1)
    return out


@_predict.register_fake
def _predicted_shape(x: Tensor, values: list[Tensor], names: str, frame: int, key: str) -> Tensor:
    engine = _MODULES[key].engine
    _, channels, *sides = engine._engine.prediction_shape([engine.channels, *engine.grid])
    if tuple(sides) == engine.grid and x.dim() == 2 + len(sides):
        return x.new_empty(x.shape[0], channels, *x.shape[2:])
    # Each other shape then has a graph of its own.
    return x.new_empty(engine._engine.prediction_shape([int(length) for length in x.shape]))

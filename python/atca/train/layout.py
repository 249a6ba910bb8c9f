"""Keeps a network channels-last while it trains, which `F.pad` does not."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from atca.nn.layers import Conv, Upsample, wrap


class _Wrap(torch.autograd.Function):
    """Circular padding of both axes. Slices would each get a whole field of zeros in the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, cells: int) -> Tensor:
        context.cells = n = cells
        shape = [*x.shape[:2], x.shape[2] + 2 * n, x.shape[3] + 2 * n]
        padded = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
        padded[:, :, n:-n, n:-n] = x
        for view in (padded[:, :, n:-n], padded.mT):
            view[..., :n], view[..., -n:] = view[..., -2 * n : -n], view[..., n : 2 * n]
        return padded

    @staticmethod
    def backward(context: Any, padded: Tensor) -> tuple[Tensor, None]:
        n = context.cells
        padded = padded.clone()
        for view in (padded.mT, padded[:, :, n:-n]):
            view[..., -2 * n : -n] += view[..., :n]
            view[..., n : 2 * n] += view[..., -n:]
        return padded[:, :, n:-n, n:-n].contiguous(memory_format=torch.channels_last), None


def wrap_channels_last(x: Tensor, cells: int, periodic: Sequence[bool]) -> Tensor:
    if cells and tuple(periodic) == (True, True) and torch.is_grad_enabled():
        return _Wrap.apply(x, cells)
    return wrap(x, cells, periodic)


@contextmanager
def channels_last(module: nn.Module) -> Iterator[None]:
    """Afterwards the module is as the export expects it."""
    layers = [layer for layer in module.modules() if isinstance(layer, Conv | Upsample) and layer.weight.dim() == 4]

    def arrange(layout: torch.memory_format, padding: Callable[..., Tensor]) -> None:
        for layer in layers:
            layer.weight.data = layer.weight.data.contiguous(memory_format=layout)
            layer.wrap = padding

    arrange(torch.channels_last, wrap_channels_last)
    try:
        yield
    finally:
        arrange(torch.contiguous_format, wrap)

"""Prepares a network for f16. An accurate base's error is otherwise so small that rounding adds a visible share."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from atca.nn.coarse import ConservingConv, ConservingUpsample
from atca.nn.layers import Conv, Upsample


def _convolutions(module: nn.Module) -> list[Conv | Upsample]:
    return [layer for layer in module.modules() if isinstance(layer, Conv | Upsample)]


@contextmanager
def rounding_noise(module: nn.Module, size: float) -> Iterator[None]:
    """Changes each value that enters or leaves a convolution by a random share of up to `size`."""

    def disturb(x: Tensor) -> Tensor:
        return x * torch.empty_like(x).uniform_(1 - size, 1 + size)

    with ExitStack() as hooks:
        for layer in _convolutions(module) if size else []:
            hooks.enter_context(layer.register_forward_pre_hook(lambda _layer, args: disturb(args[0])))
            hooks.enter_context(layer.register_forward_hook(lambda _layer, _args, output: disturb(output)))
        yield


@torch.no_grad()
def round_weights(module: nn.Module) -> None:
    """Gives the convolutions weights that f16 holds exactly."""
    for layer in _convolutions(module):
        if isinstance(layer, ConservingConv | ConservingUpsample):
            _round_to_a_sum_of_zero(layer)
        layer.weight.copy_(layer.weight.half())


def _round_to_a_sum_of_zero(layer: ConservingConv | ConservingUpsample) -> None:
    """Rounding each tap alone would stir a gas at rest. Multiples of one quantum add up exactly."""
    weight = layer.weight - layer.means(layer.weight)
    # An f16 holds every multiple up to 2048, and the first tap takes up the others' rounding.
    quantum = 2.0 ** math.ceil(math.log2(float(weight.abs().max()) / 2000))
    multiples = (weight / quantum).round()
    first = layer.first_taps()
    taps = multiples.numel() // multiples[first].numel()
    # The excesses of one input and output differ by whole numbers, and ties must not set them apart.
    multiples[first] -= (taps * layer.means(multiples)[first] + 0.5).floor()
    layer.weight.copy_(multiples * quantum)

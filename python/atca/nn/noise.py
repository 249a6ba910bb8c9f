"""The engine's counter-based noise (Philox 4x32-10), so that PyTorch can reproduce a denoiser's run."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_WORD = 0xFFFF_FFFF


def field_noise(shape: Sequence[int], seed: int, time: int, step: int) -> Tensor:
    """Standard normal values for a `[sample, channel, *space]` field, in f64."""
    sample, channel, cell = np.indices((shape[0], shape[1], math.prod(shape[2:])), dtype=np.uint64)
    words = [cell, step << 16 | channel, np.full_like(cell, time), sample]
    key = [seed & _WORD, seed >> 32]
    for _ in range(10):
        first = 0xD251_1F53 * words[0]
        second = 0xCD9E_8D57 * words[2]
        words = [second >> 32 ^ words[1] ^ key[0], second & _WORD, first >> 32 ^ words[3] ^ key[1], first & _WORD]
        key = [(key[0] + 0x9E37_79B9) & _WORD, (key[1] + 0xBB67_AE85) & _WORD]
    radial, angular = (((word >> 9) + 0.5) / 2**23 for word in words[:2])
    return torch.from_numpy(np.sqrt(-2 * np.log(radial)) * np.cos(2 * np.pi * angular)).reshape(*shape)

"""Times exported convolutional networks beside eager PyTorch on the CPU, in both of PyTorch's memory formats.

The weights are random. It needs `the_well`, which defines all but the first network.
"""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from the_well.benchmark.models import DilatedResNet, UNetClassic, UNetConvNext
from torch import Tensor, nn

import atca

ROUNDS = 21
# Each contender's threads spin for a while after its turn, and would take a core from the next.
PAUSE_SECONDS = 0.05


class CoarseBase(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lift = nn.Conv2d(4, 24, 8, stride=4, padding=2)
        self.hidden = nn.ModuleList(nn.Conv2d(24, 24, 3, padding=1) for _ in range(2))
        self.head = nn.ConvTranspose2d(24, 4, 8, stride=4, padding=2)
        self.skip = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, field: Tensor) -> Tensor:
        features = self.lift(field)
        for layer in self.hidden:
            features = F.gelu(layer(features))
        return self.head(features) + self.skip(field)


NETWORKS: dict[str, tuple[Callable[[], nn.Module], list[int]]] = {
    "coarse base": (CoarseBase, [512, 512]),
    "U-Net with tanh": (lambda: UNetClassic(4, 4, 2, (128, 128), init_features=32), [128, 128]),
    "ConvNeXt U-Net": (lambda: UNetConvNext(4, 4, 2, (128, 128), init_features=32), [128, 128]),
    "dilated ResNet": (lambda: DilatedResNet(4, 4, 2, (128, 128)), [128, 128]),
    "3D U-Net": (lambda: UNetClassic(4, 4, 3, (32, 32, 32), init_features=16), [32, 32, 32]),
}


def median_milliseconds(calls: list[Callable[[], object]]) -> list[float]:
    """The calls take turns, and each turn begins with a call that is not timed."""
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, own in zip(calls, seconds, strict=True):
            time.sleep(PAUSE_SECONDS)
            call()
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return [1000 * statistics.median(own) for own in seconds]


def race(module: nn.Module, grid: list[int], path: Path) -> list[float]:
    field = torch.randn(1, 4, *grid)
    atca.export(module, (field,), path)
    predict = partial(atca.Engine(path, device="cpu").predict, field.numpy())
    layout = torch.channels_last if len(grid) == 2 else torch.channels_last_3d
    channels_last = copy.deepcopy(module).to(memory_format=layout)  # type: ignore[call-overload]
    with torch.inference_mode():
        expected = module(field).numpy()
        np.testing.assert_allclose(predict().prediction, expected, atol=1e-4 * abs(expected).max(), equal_nan=False)
        peers = [partial(module, field), partial(channels_last, field.contiguous(memory_format=layout))]
        return median_milliseconds([predict, *peers])


def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        for name, (make, grid) in NETWORKS.items():
            ours, eager, channels_last = race(make().eval(), grid, Path(folder) / "model.safetensors")
            print(f"{name}: {ours:.3g} ms, {eager / ours:.2f}x eager, {channels_last / ours:.2f}x channels-last")


if __name__ == "__main__":
    main()

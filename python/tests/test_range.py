"""16-bit precision is as accurate on a field of any size as on one of size 1."""

import numpy as np
import pytest
import torch
from torch import nn

import atca as package
from harness import CPU, CUDA_BF16, CUDA_F16, assert_agrees


def conv(inputs, outputs, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="circular", **options)


class Surrogate(nn.Module):
    """The change of a field of this `unit`, by one of the ways in which users' modules treat units."""

    def __init__(self, way, unit):
        super().__init__()
        channels = 24 if way == "wide weights" else 2
        self.way, self.unit, self.channels = way, unit, channels
        self.first, self.last = conv(channels, 8), conv(8, channels)
        self.norm = nn.GroupNorm(channels, channels, eps=1e-5 * unit**2)
        self.stencil = conv(channels, channels, groups=channels, bias=False)
        if way.endswith("weights"):
            self.first.weight.data /= unit
            self.last.weight.data *= unit
            self.last.bias.data *= unit

    def network(self, x):
        return self.last(nn.functional.gelu(self.first(x)))

    def forward(self, x):
        unit = self.unit
        match self.way:
            case "scales":
                return self.network((x - 3 * unit) / unit) * unit
            case "weights" | "wide weights":
                return self.network(x)
            case "norm":
                return self.network(self.norm(x)) * unit
            case "stencil":
                return self.network(self.stencil(x) / unit) * unit
            case "products":
                return self.network(nn.functional.avg_pool2d(x * x, 2) / unit**2) * unit
            case "two passes":
                middle = x + self.network(x / unit) * unit
                return middle + self.network(middle / unit) * unit - x
            case "exponential":
                return nn.functional.avg_pool2d((self.network(x / unit) + 14).exp(), 2).sqrt() * unit


@pytest.mark.parametrize("unit", [1e-7, 1e7])
@pytest.mark.parametrize(
    "way", ["scales", "weights", "wide weights", "norm", "stencil", "products", "two passes", "exponential"]
)
def test_an_exported_model_agrees_in_f16_in_any_unit(atca, way, unit):
    module = Surrogate(way, unit)
    x = (3 + torch.randn(2, module.channels, 8, 8)) * unit
    package.export(module, x, atca.folder / "m.safetensors")
    found = atca.run("m.safetensors", x, *CUDA_F16.flags)["prediction"]
    expected = module(x).detach().numpy()
    for channel in range(module.channels):
        assert_agrees(found.reshape(expected.shape)[:, channel], expected[:, channel], CUDA_F16.tolerance)


@pytest.mark.parametrize("backend", [CUDA_F16, CUDA_BF16], ids=str)
def test_the_estimator_takes_the_sharp_first_frames_of_a_blast(atca, backend):
    atca("solve", "euler", "-o", "gas.npz", "--grid=64", "--samples=4")
    first = atca.load("gas.npz")["solution"][:, 0]
    found, expected = (atca.run("euler", first, *device.flags)["difficulty"] for device in (backend, CPU))
    assert_agrees(np.log(found), np.log(expected), 4 * backend.tolerance)


@pytest.mark.full
@pytest.mark.parametrize("unit", [1e-7, 1, 1e7])
def test_an_adapted_model_keeps_its_correction_in_f16_in_any_unit(atca, unit):
    random = np.random.default_rng(0)
    distance = (np.arange(64) / 64 - random.random((8, 1, 1, 1)) - np.arange(5)[:, None, None] / 64) % 1 - 0.5
    pulses = (unit * (1 + np.tanh((0.15 - abs(distance)) * 60))).astype(np.float32)
    np.savez(atca.folder / "pulses.npz", solution=pulses, dt=0.1)
    package.adapt(None, atca.folder / "pulses.npz", atca.folder / "m.safetensors", steps=30, periodic=True, width=8)

    def correction(backend):
        base, refined = (atca.run("m.safetensors", pulses[:, 0], f"--uniform={k}", *backend.flags) for k in (0, 1))
        return refined["prediction"] - base["prediction"]

    assert_agrees(correction(CUDA_F16), correction(CPU), CUDA_F16.tolerance)

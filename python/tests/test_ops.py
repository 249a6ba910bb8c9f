"""Each op, exported from PyTorch's own layers, against PyTorch in f64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from atca.exporting import modelfile
from atca.exporting.lowering import UnsupportedError
from atca.nn import UNet
from atca.nn.layers import Conv, Upsample
from atca.nn.pipeline import Pipeline, Problem
from harness import assert_agrees


class Base(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, a):
        return self.function(a, *self.layers)


def layer(module):
    return Base(lambda a, only: only(a), module)


def norm(groups, channels):
    module = nn.GroupNorm(groups, channels)
    nn.init.normal_(module.weight), nn.init.normal_(module.bias)
    return layer(module)


def pointwise(a, conv):
    b = conv(a)
    return (F.gelu(b) * a.tanh() - (0.3 * b).exp() + 2).sin() / 3 - (a * a + 1).log()


# The input's channels and grid, and the module.
CASES = {
    "1x1": (19, [7, 9], lambda: layer(nn.Conv2d(19, 33, 1))),
    "3x3": (3, [13, 10], lambda: layer(nn.Conv2d(3, 70, 3, padding=1))),
    "3x3 without padding or bias": (9, [8, 11], lambda: layer(nn.Conv2d(9, 5, 3, bias=False))),
    "3x3 periodic": (17, [6, 11], lambda: layer(nn.Conv2d(17, 20, 3, padding=1, padding_mode="circular"))),
    "3x3 periodic on one axis": (4, [6, 7], lambda: layer(Conv(4, 6, 3, [False, True]))),
    "1x5": (4, [6, 9], lambda: layer(nn.Conv2d(4, 6, (1, 5), padding=(0, 2)))),
    "strided": (5, [13, 10], lambda: layer(nn.Conv2d(5, 12, 3, 2, 1))),
    "strided periodic": (5, [9, 10], lambda: layer(nn.Conv2d(5, 12, 3, 2, 1, padding_mode="circular"))),
    "transposed": (10, [5, 6], lambda: layer(nn.ConvTranspose2d(10, 7, 4, 2, 1))),
    "transposed 2x2": (10, [5, 6], lambda: layer(nn.ConvTranspose2d(10, 7, 2, 2))),
    "transposed by three": (3, [4, 5], lambda: layer(nn.ConvTranspose2d(3, 7, (5, 2), (3, 1), (2, 0)))),
    "transposed periodic": (6, [5, 6], lambda: layer(Upsample(6, [True, True]))),
    "1D": (2, [77], lambda: layer(nn.Conv1d(2, 40, 3, padding=1))),
    "1D strided periodic": (11, [50], lambda: layer(nn.Conv1d(11, 3, 5, 2, 2, padding_mode="circular"))),
    "1D transposed": (9, [21], lambda: layer(nn.ConvTranspose1d(9, 18, 4, 2, 1))),
    "3x3x3": (17, [4, 5, 6], lambda: layer(Conv(17, 18, 3, [True, False, True]))),
    "3D strided and dilated": (3, [7, 6, 9], lambda: layer(nn.Conv3d(3, 5, (3, 2, 3), (2, 1, 3), 1, (1, 2, 2)))),
    "3D transposed": (5, [2, 3, 4], lambda: layer(Upsample(5, [True, True, False], 3, factor=4))),
    "7x7x7 depthwise": (3, [4, 8, 5], lambda: layer(nn.Conv3d(3, 3, 7, padding=3, groups=3))),
    "3D pools": (2, [5, 7, 6], lambda: layer(nn.Sequential(nn.MaxPool3d((1, 2, 2)), nn.AvgPool3d(2, ceil_mode=True)))),
    "3D pad and resize": (
        2,
        [3, 4, 5],
        lambda: layer(nn.Sequential(nn.ReflectionPad3d(1), nn.Upsample(scale_factor=2, mode="trilinear"))),
    ),
    "GroupNorm": (18, [20, 17], lambda: norm(3, 18)),
    "GroupNorm 1D": (70, [31], lambda: norm(1, 70)),
    "mean pool": (5, [11, 13], lambda: layer(nn.AvgPool2d(4, ceil_mode=True))),
    "max pool": (20, [9, 8], lambda: layer(nn.MaxPool2d(2))),
    "mean pool 1D": (3, [50], lambda: layer(nn.AvgPool1d(8))),
    "concatenation": (3, [5, 6], lambda: Base(lambda a, c: torch.cat([a, c(a), a], 1), nn.Conv2d(3, 13, 1))),
    "pointwise": (10, [40], lambda: Base(pointwise, nn.Conv1d(10, 10, 1))),
    "U-Net": (2, [8, 12], lambda: layer(UNet(2, [8, 12], 1, [True, False]))),
    "U-Net 1D": (1, [40], lambda: layer(UNet(1, [8, 8, 20], 2, [True]))),
}


def export(module, channels, grid, path):
    modelfile.save(Pipeline(Problem(grid, [False] * len(grid), channels), module), path, "layer")
    return path


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    torch.manual_seed(0)
    channels, grid, make = CASES[request.param]
    module, fields = make(), torch.randn(3, channels, *grid)
    path = export(module, channels, grid, tmp_path_factory.mktemp("model") / "layer.safetensors")
    return path, fields, module.double()(fields.double()).detach()


def test_an_op_agrees_with_pytorch(atca, backend, case):
    path, fields, expected = case
    assert_agrees(atca.run(path, fields, *backend.flags)["prediction"][:, 0], expected, backend.tolerance)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Hardswish(), "base.layers.0 uses aten.hardswish"),
        (nn.ConvTranspose1d(2, 2, 3, dilation=2), "base.layers.0 uses a dilated transposed convolution"),
        (nn.AvgPool1d(3, 1), "overlapping"),
    ],
)
def test_an_unsupported_op_is_named_with_its_module(tmp_path, module, message):
    with pytest.raises(UnsupportedError, match=message):
        export(layer(module), 2, [16], tmp_path / "layer.safetensors")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.full
def test_the_selftest_passes_on_every_instruction_set(atca):
    checks = atca.json("selftest")["checks"]
    assert all(check["passed"] for check in checks)
    assert {check["variant"] for check in checks} > {"scalar"}

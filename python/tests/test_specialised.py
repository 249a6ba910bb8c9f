"""The GPU's kernels for narrow layers in f16: which layers take them, and that users' own models agree with PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn

import atca as package
from atca.nn.patches import allocate
from harness import CUDA_F16, MACHINE_CODE, assert_agrees, gas_at_rest, kernel_runs


class ResNet(nn.Module):
    """A field of this `unit` is scaled, passed through residual blocks at half its resolution, and added to."""

    def __init__(self, width, blocks, padding_mode, unit):
        super().__init__()

        def conv(inputs, stride=1):
            layer = nn.Conv2d(inputs, width, 3, stride, 1, padding_mode=padding_mode)
            norm = nn.BatchNorm2d(width)
            norm.running_var.uniform_(0.1, 0.4)
            return nn.Sequential(layer, norm)

        self.unit = unit
        self.stem = conv(3, stride=2)
        self.blocks = nn.ModuleList(nn.Sequential(conv(width), nn.ReLU(), conv(width)) for _ in range(blocks))
        self.head = nn.ConvTranspose2d(width, 3, 2, 2)

    def forward(self, field):
        hidden = self.stem(field / self.unit).relu()
        for block in self.blocks:
            hidden = (hidden + block(hidden)).relu()
        return field + self.unit * self.head(hidden)


def launches(log):
    return [run["name"] for run in kernel_runs(log)]


@pytest.mark.parametrize(
    ("width", "blocks", "padding_mode", "unit", "kernels"),
    [
        (14, 2, "zeros", 1.0, ["chain_16_stride_2"]),
        (30, 1, "circular", 1e-7, ["chain_32_stride_2"]),
        (8, 1, "zeros", 1e7, ["chain_8_stride_2"]),
        (30, 2, "circular", 1.0, 6 * ["conv_tabled"]),
        (8, 1, "replicate", 1.0, [*3 * ["conv_staged_f16"], "conv_tabled"]),
    ],
)
def test_an_exported_resnet_takes_the_best_kernels_that_fit(atca, width, blocks, padding_mode, unit, kernels):
    module = ResNet(width, blocks, padding_mode, unit).eval()
    field = unit * torch.randn(2, 3, 32, 64)
    package.export(module, field, atca.folder / "model.safetensors")
    command = ["run", "model.safetensors", atca.save("in.npy", field), "-o", "out.npz"]
    results = []
    # The number of multiprocessors decides how the field is cut into blocks.
    for multiprocessors in (108, 1):
        log, _ = atca.driver_log(*command, ATCA_STANDIN_SMS=multiprocessors, **MACHINE_CODE)
        assert launches(log) == kernels
        results.append(atca.load("out.npz")["prediction"][:, 0])
    assert np.array_equal(*results)
    with torch.no_grad():
        assert_agrees(results[0] - field.numpy(), module(field) - field, CUDA_F16.tolerance)


@pytest.mark.parametrize(("model", "chain"), [("32", "chain_32_stride_2"), ("fine", "chain_32_stride_1")])
def test_a_dense_rival_is_one_launch_before_its_bounds(atca, model, chain):
    field = atca.save("in.npy", gas_at_rest(64, 64))
    log, _ = atca.driver_log("run", f"euler-dense-{model}", field, "-o", "out.npz", ATCA_STANDIN_DRY=1)
    assert launches(log) == [chain, "bound"]


@pytest.mark.parametrize("patches", [1025, 16384])
@pytest.mark.parametrize("values", [3, 10**6], ids=["ties", "few ties"])
def test_one_launch_allocates_many_patches_exactly(atca, patches, values):
    # On so fine a grid, the residual of larger jumps would be far beyond any that the model was trained on.
    field = np.random.default_rng(0).integers(0, values, 8 * patches).astype(np.float32) / values * 2**-20
    command = ["run", "burgers", atca.save("in.npy", field), "-o", "out.npz", "--policy=gradient", "--budget=0.01"]
    log, _ = atca.driver_log(*command, "--initial=in.npy", **MACHINE_CODE)
    assert [name for name in launches(log) if name.startswith("schedule")] == ["schedule"]
    found = atca.load("out.npz")
    refinement = atca.json("inspect", "burgers")["refinement"]
    difficulty = torch.tensor(found["difficulty"][:, 0])
    expected = allocate(difficulty, round(0.01 * patches), refinement["max_depth"], refinement["gamma"])
    assert np.array_equal(found["steps"][:, 0], expected)
    on_cpu = atca.run("burgers", "in.npy", "--initial=in.npy", "--depths", atca.save("k.npy", expected))["prediction"]
    assert_agrees(found["prediction"] - field, on_cpu - field, CUDA_F16.tolerance)

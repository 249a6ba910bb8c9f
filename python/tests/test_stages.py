"""Exact stages give each patch its last stage's dense result, and a threshold makes the work follow the fronts."""

import numpy as np
import pytest
import torch
from torch import nn

import atca as package
from harness import CPU, CUDA_F16, CUDA_F32, REFERENCE, assert_agrees
from stage_models import CHANNELS, Lambda, conv, dense_results, disc, on_patches, random_model, write_model

# Patches divide none of these. The last has patches that its coarse levels do not divide, and so runs dense.
GRIDS = [([94], [4]), ([26, 36], [4, 8]), ([34, 18], [8, 4]), ([6, 10, 14], [2, 4, 4]), ([16, 14], [3, 5])]
SEEDS = [*range(len(GRIDS)), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(len(GRIDS), 15))]


def patch_counts(grid, patch):
    return [-(-cells // side) for cells, side in zip(grid, patch, strict=True)]


@pytest.mark.parametrize("seed", SEEDS)
def test_each_patch_equals_the_dense_result_of_its_last_stage(atca, seed):
    grid, patch = GRIDS[seed % len(GRIDS)]
    networks = random_model(atca.folder / "m.safetensors", seed, grid, patch)
    a = torch.randn(3, CHANNELS, *grid)
    shape = [3, *patch_counts(grid, patch)]
    # One sample is full of patches, and the others have a few.
    depths = torch.randint(1, 4, shape) * (torch.rand(shape).movedim(0, -1) < torch.tensor([0.7, 0.15, 0.05])).movedim(
        -1, 0
    )
    results = dense_results(networks, a)
    expected = on_patches(results, depths, patch)
    for backend in REFERENCE, CPU, CUDA_F32, CUDA_F16:
        found = atca.run("m.safetensors", a, "--depths", atca.save("depths.npy", depths), *backend.flags)["prediction"]
        for channel in range(CHANNELS):
            assert_agrees(found.reshape(a.shape)[:, channel], expected[:, channel], backend.tolerance)

    # One engine keeps its arena, in which the last map's values lie where this one's rings do.
    engine = package.Engine(atca.folder / "m.safetensors", "cpu")
    for own in depths, depths.flip(0), depths.roll(1, -1):
        assert_agrees(engine.predict(a, depths=own).prediction, on_patches(results, own, patch), CPU.tolerance)
    for depth, result in enumerate(results):
        assert_agrees(engine.predict(a, uniform=depth).prediction, result, CPU.tolerance)
    assert_agrees(engine.predict(a, threshold=0).prediction, results[-1], CPU.tolerance)


class FourLayers(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        layers = [conv(2, *pair, 3, padding=1, padding_mode="circular") for pair in [(2, 8), (8, 8), (8, 8), (8, 2)]]
        self.layers = nn.Sequential(layers[0], middle or nn.GELU(), layers[1], nn.GELU(), *layers[2:])

    def forward(self, a, u0):
        return a + 0.3 * self.layers(a)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    suggested = {"threshold": 1e-3, "budgets": [1], "batches": [1]}
    path = tmp_path_factory.mktemp("stages") / "m.safetensors"
    return write_model(path, [FourLayers(), FourLayers()], [32, 32], [8, 8], suggested=suggested)


def test_a_field_at_rest_takes_no_step_under_the_models_own_threshold(model):
    engine = package.Engine(model, "cpu")
    assert engine.threshold == 1e-3
    assert not engine.predict(np.ones([1, CHANNELS, 64, 64])).steps.any()
    assert 0 < engine.predict(disc(128, 10)).steps.sum() < engine.predict(disc(128, 40)).steps.sum()


def test_a_tiled_flow_takes_the_depths_of_each_tile(model):
    engine = package.Engine(model, "cpu")
    tile, tiled = (engine.predict(np.tile(disc(64, 20), times)) for times in [(1, 1), (2, 3)])
    assert set(np.unique(tile.steps)) == {0, 1, 2}
    assert np.array_equal(tiled.steps, np.tile(tile.steps, (2, 3)))
    assert_agrees(tiled.prediction, np.tile(tile.prediction, (2, 3)), CPU.tolerance)


@pytest.mark.parametrize("backend", [CPU, CUDA_F16], ids=str)
def test_a_rollout_that_outgrows_its_slots_has_the_bits_of_one_that_had_room(atca, model, backend):
    # The first frame refines one column of patches, and each later one stirs the next.
    x = np.zeros([1, CHANNELS, 96, 96], np.float32)
    x[..., 41:43] = 1
    flags = ["--threshold=1e-12", *backend.flags]
    grown = atca.run(model, x, "--rollout=8", *flags)
    refined = (grown["steps"][0] > 0).mean((1, 2))
    assert refined[0] < 0.1 and refined[-1] > 0.5
    inputs = np.concatenate([x, grown["prediction"][0, :-1]])
    # Given depths are counted beforehand, and a batch of them has room for its fullest sample.
    roomy = atca.run(model, inputs, "--depths", atca.save("depths.npy", grown["steps"][0]), *backend.flags)
    assert np.array_equal(roomy["prediction"][:, 0], grown["prediction"][0])


def test_the_profile_counts_each_cell_of_a_ring_once(atca, model):
    depths = np.zeros([1, 4, 4])
    depths[0, 1, 1:3] = 2
    profile = atca.json("profile", model, "--depths", atca.save("depths.npy", depths), "--rounds=1")
    cells = [(8 + 2 * reach) * (16 + 2 * reach) for reach in (3, 2, 1, 0)]
    flops = [2 * 9 * inputs * outputs for inputs, outputs in [(2, 8), (8, 8), (8, 8), (8, 2)]]
    # The first stage is not run under the second, which does not read it.
    assert profile["refinement"]["flops"] == np.dot(cells, flops)
    assert profile["refinement"]["useful_flops"] == 8 * 16 * sum(flops)


@pytest.mark.parametrize(
    ("middle", "name"),
    [(nn.GroupNorm(2, 8), "group_norm"), (Lambda(lambda x: x + nn.functional.avg_pool2d(x, 16)), "pool")],
)
def test_a_stage_that_sees_the_whole_field_is_refused_by_the_name_of_the_op(atca, middle, name):
    path = write_model(atca.folder / "m.safetensors", [FourLayers(middle)], [16, 16], [8, 8])
    assert f"`{name}` sees the whole field" in atca.refuses("inspect", path)

"""A field that runs in pieces gets the depths and the result that it would get whole."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import atca as package
from foreign import Lambda
from harness import CPU, CUDA_F32, assert_agrees, blast
from stage_models import conserving_model, disc, drift, random_model, rough, step_profile

FULL = pytest.mark.full


def in_pieces(atca, model, fields, *flags, least=3):
    """The arrays of a run whose memory has been lowered until it takes at least so many pieces."""
    name = fields if isinstance(fields, str) else atca.save("input.npy", fields)
    for step in range(40):
        room = int(2**23 * 0.7**step)
        done = atca("run", model, name, "-o", "pieces.npz", f"--memory={room}", "--json", *flags)
        if json.loads(done.stdout)["pieces"] >= least:
            return atca.load("pieces.npz")
    raise AssertionError("it was never cut")


def assert_same(found, whole):
    assert np.array_equal(found["steps"], whole["steps"])
    for channel in range(whole["prediction"].shape[2]):
        assert_agrees(found["prediction"][:, :, channel], whole["prediction"][:, :, channel], 1e-5)


@pytest.mark.parametrize(
    ("grid", "patch", "boundaries"),
    [
        ([3000], [4], "periodic"),
        ([2999], [8], "wall/open"),
        ([200, 136], [4, 8], "periodic"),
        ([131, 184], [8, 4], "wall,periodic"),
        pytest.param([150, 12, 20], [2, 4, 4], "periodic,wall,open", marks=FULL),
        pytest.param([70, 65, 8], [4, 4, 4], "wall,wall,periodic", marks=FULL),
    ],
    ids=str,
)
def test_pieces_give_the_whole_fields_depths_and_result(atca, grid, patch, boundaries):
    random_model(atca.folder / "m.safetensors", 1, [2 * side for side in patch], patch, 2)
    x = rough(*grid)
    # The forecasts are for one cell of a patch.
    for effort in "--threshold=0.002", "--budget=0.4", f"--tolerance={np.prod(patch) ** -0.5}":
        flags = [effort, f"--boundaries={boundaries}", "--rollout=2"]
        whole = atca.run("m.safetensors", x, *flags)
        assert len(np.unique(whole["steps"])) > 1, effort
        assert_same(in_pieces(atca, "m.safetensors", x, *flags), whole)


def test_a_tie_across_a_cut_goes_to_the_patch_that_it_would_go_to_whole(atca):
    random_model(atca.folder / "m.safetensors", 1, [16, 16], [8, 8], 2)
    x = np.tile(disc(32, 9), (8, 3))
    flags = ["--budget=0.27", "--boundaries=periodic"]
    whole = atca.run("m.safetensors", x, *flags)
    tiles = whole["steps"].reshape(8, 4, 3, 4).sum((1, 3))
    assert tiles.min() < tiles.max(), "the budget ends among equal priorities"
    assert_same(in_pieces(atca, "m.safetensors", x, *flags), whole)


@pytest.mark.parametrize("backend", [CPU, pytest.param(CUDA_F32, marks=FULL)], ids=str)
@pytest.mark.parametrize("boundaries", [[], ["--boundaries=wall"]], ids=str)
def test_a_shipped_model_rolls_out_in_pieces(atca, backend, boundaries):
    x = blast(512, 32)
    flags = ["--rollout=2", *boundaries]
    whole = atca.run("euler", x, *flags)
    assert_same(in_pieces(atca, "euler", x, *flags, *backend.flags, least=2), whole)


@pytest.mark.parametrize("backend", [CPU, pytest.param(CUDA_F32, marks=pytest.mark.full)], ids=str)
def test_conserved_sums_and_bounds_hold_for_the_whole_field(atca, backend):
    sums = [[1, 0], [2, 3]]
    model = conserving_model(atca, sums)
    x = np.tile(step_profile(), (4, 2))
    x[:, 0, 70:] = 0
    flags = ["--budget=0.2", "--rollout=3", "--boundaries=periodic", "--regardless"]
    found = in_pieces(atca, model, x, *flags, *backend.flags)
    assert_same(found, atca.run(model, x, *flags))
    assert max(drift(found["prediction"], x, weights) for weights in sums) < 1e-6


def test_coordinates_and_noise_follow_a_cells_place_in_the_whole_field(atca):
    def step(x, layer):
        rows = torch.linspace(0, 1, x.shape[2])[:, None].expand(len(x), 1, *x.shape[2:])
        return layer(torch.cat([x, rows], 1)) + torch.randn_like(x)

    package.export(Lambda(step, nn.Conv2d(2, 1, 3, padding=1)), torch.randn(1, 1, 8, 8), atca.folder / "m.safetensors")
    x = np.zeros([2, 1, 150, 170], np.float32)
    assert_same(in_pieces(atca, "m.safetensors", x, "--seed=3"), atca.run("m.safetensors", x, "--seed=3"))


@pytest.mark.parametrize("suffix", ["npz", "h5", "nc"])
def test_a_run_in_pieces_reads_and_writes_each_kind_of_file(atca, suffix):
    atca("run", "euler", atca.save("start.npy", blast(512, 32)), "-o", f"first.{suffix}")
    flags = [f"first.{suffix}", "-o", f"second.{suffix}", "--memory=4MB"]
    assert atca.json("run", "euler", *flags)["pieces"] > 1
    whole = atca.run("euler", "start.npy", "--rollout=3")["prediction"][:, 2:]
    assert_agrees(atca.run("euler", f"second.{suffix}")["prediction"], whole, 1e-5)


def test_python_cuts_a_field_that_does_not_fit_its_memory():
    x = blast(512, 64)
    whole, cut = (package.Engine("euler", "cpu", memory=room).predict(x) for room in (None, 4_000_000))
    assert np.array_equal(cut.steps, whole.steps)
    assert_agrees(cut.difficulty, whole.difficulty, 1e-5)
    assert_agrees(cut.prediction, whole.prediction, 1e-5)
    with pytest.raises(MemoryError, match="the smallest pieces"):
        package.Engine("euler", "cpu", memory=100_000).predict(x)


@FULL
def test_a_run_stays_within_its_memory(atca):
    peaks = []
    for side in 64, 2048:
        name = atca.save("in.npy", blast(side, side))
        peaks.append(atca.peak_kib("run", "euler", name, "-o", "out.npz", "--memory=48MiB"))
    # The larger field alone has 65,536 KiB.
    assert peaks[1] - peaks[0] < 48 * 1024


def test_a_model_that_cannot_be_cut_is_refused_by_the_name_of_its_op(atca):
    package.export(nn.GroupNorm(1, 2), torch.randn(1, 2, 8, 8), atca.folder / "m.safetensors")
    name = atca.save("in.npy", rough(256, 256))
    assert "`group_norm` needs the whole field" in atca.refuses(
        "run", "m.safetensors", name, "-o", "o.npz", "--memory=9kB"
    )

"""Rollouts: on the device, streamed to the file, and measured as a whole."""

import numpy as np
import pytest
import scipy.integrate
import scipy.io
import torch
from torch import nn

from atca.exporting import modelfile
from atca.nn.patches import allocate
from atca.nn.pipeline import Pipeline, Problem
from atca.results.rivals import scores
from harness import CPU, CUDA_F32, assert_agrees, waves

ON_BOTH = pytest.mark.parametrize("backend", [CPU, CUDA_F32], ids=str)


class Times(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, a):
        return a * self.factor


def multiplier(atca, factor, cells):
    path = atca.folder / "times.safetensors"
    modelfile.save(Pipeline(Problem([cells], [True], dt=1.0), Times(factor)), path, "times")
    return path


@ON_BOTH
@pytest.mark.parametrize("model", [["burgers"], ["kdv", "--tolerance=0.03"]], ids=lambda model: model[0])
def test_a_rollout_has_the_bits_of_its_frames_one_at_a_time(atca, backend, model):
    whole, frame = atca.run(model[0], waves(2), *model[1:], "--rollout=3", *backend.flags), waves(2)
    for time in range(3):
        single = atca.run(model[0], frame, *model[1:], *backend.flags)
        assert all(np.array_equal(whole[name][:, time], single[name][:, 0]) for name in single)
        frame = single["prediction"][:, 0]


def test_the_field_goes_to_the_gpu_once_and_each_frame_starts_before_the_last_is_waited_for(atca):
    log, _ = atca.driver_log("run", "burgers", atca.save("in.npy", waves(2)), "-o", "out.npz", "--rollout=4")
    after = log[log.index("cuGraphLaunch") :]
    assert [line for line in after if line.startswith("upload")] == ["upload 36"] * 3
    order = [line.split()[0] for line in after if line == "cuGraphLaunch" or line.startswith("kernel schedule")]
    assert order == ["cuGraphLaunch", *["cuGraphLaunch", "kernel"] * 3, "kernel"]


@ON_BOTH
def test_the_first_value_that_is_not_finite_ends_the_rollout_and_keeps_the_frames_before_it(atca, backend):
    # A batch is two of these fields, and the second batch overflows sooner than the first.
    fields = np.ones((5, 100_000), np.float32) * np.float32([[1], [1e10], [1], [1e20], [1]])
    command = ["run", multiplier(atca, 1e6, 100_000), atca.save("in.npy", fields), "-o", "out.npz", *backend.flags]
    message = atca.refuses(*command, "--rollout=9")
    assert "at frame 4, the prediction is not finite" in message and "out.npz holds the 3 frames before it" in message
    kept = atca.load("out.npz")
    np.testing.assert_allclose(kept["prediction"][:, :, 0], fields[:, None] * [[1e6], [1e12], [1e18]], rtol=1e-6)
    assert kept["steps"].shape == kept["difficulty"].shape == (5, 3, 1)


def test_a_failure_at_the_first_frame_leaves_the_earlier_file(atca):
    (atca.folder / "out.npz").write_text("earlier")
    command = ["run", multiplier(atca, 1e30, 8), atca.save("in.npy", np.full(8, 1e30)), "-o", "out.npz", "--rollout=3"]
    assert "at frame 1, the prediction is not finite" in atca.refuses(*command)
    assert (atca.folder / "out.npz").read_text() == "earlier"


def test_ten_thousand_frames_take_no_more_memory_than_a_hundred(atca):
    command = ["run", multiplier(atca, -1.0, 2048), atca.save("in.npy", waves(1, 2048)), "-o", "out.npz"]
    short, long = (atca.peak_kib(*command, f"--rollout={frames}") for frames in (100, 10_000))
    # The frames are 80,000 KiB.
    assert long < short + 1000
    assert np.array_equal(atca.load("out.npz")["prediction"][0, -1], waves(1, 2048))


@ON_BOTH
def test_a_frame_keeps_a_share_of_the_last_ones_difficulty(atca, backend):
    found = atca.run("burgers", waves(2), "--rollout=4", "--carry=0.25", *backend.flags)
    inputs = np.concatenate([waves(2)[:, None], found["prediction"][:, :-1, 0]], 1).reshape(8, 256)
    expected = atca.run("burgers", inputs, *backend.flags)["difficulty"].reshape(2, 4, 32)
    for time in range(1, 4):
        expected[:, time] = 0.75 * expected[:, time] + 0.25 * expected[:, time - 1]
    assert_agrees(found["difficulty"], expected, 1e-5)
    depths = allocate(torch.from_numpy(found["difficulty"]).flatten(0, 1), 32, 4, 1.0)
    assert np.array_equal(found["steps"].reshape(8, 32), depths)


@ON_BOTH
def test_one_budget_is_spent_exactly_and_goes_to_the_frames_with_a_shock(atca, backend):
    found = atca.run("burgers", waves(2), "--rollout=10", "--budget=0.5", "--over-rollout", *backend.flags)
    steps, weights = found["steps"].sum(2), found["difficulty"].astype(float).sum(2)
    assert (steps.sum(1) == 160).all() and (steps.max(1) > 16).all()
    for time in range(10):
        share = weights[:, time] / (weights[:, time] + (9 - time) * weights[:, : time + 1].mean(1))
        assert np.array_equal(steps[:, time], np.round((160 - steps[:, :time].sum(1)) * share))


def test_eval_gives_the_errors_and_horizons_of_the_rollouts_that_run_makes(atca):
    atca("solve", "ks", "-o", "data.npz", "--samples=3", "--rollout=70")
    truth = torch.from_numpy(atca.load("data.npz")["solution"][:, 1:])
    (row,) = atca.json("eval", "ks", "--data=data.npz", "--uniform=1")["rows"]
    expected = scores(
        torch.from_numpy(atca.run("ks", "data.npz", "--uniform=1", "--rollout=70")["prediction"]), truth, 1
    )
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-9)
    assert row["worst_horizon"] < row["mean_horizon"] < 70
    assert [horizon["threshold"] for horizon in row["horizons"]] == [n / 100 for n in range(70, 100)]
    assert "have 70 frames after their first" in atca.refuses("eval", "ks", "--data=data.npz", "--rollout=71")


def test_eval_compares_ways_of_spending_over_a_rollout(atca):
    flags = ["--rollout=5", "--samples=2", "--uniform=1", "--budget=1", "--carry=0.5", "--over-rollout"]
    rows = atca.json("eval", "burgers", *flags)["rows"]
    labels = ["base", "uniform K=1", "learned b=1", "learned b=1, carry 0.5", "learned b=1, over the rollout"]
    assert [(row["label"], row["budget"]) for row in rows] == list(zip(labels, [0, 1, 1, 1, 1], strict=True))
    assert len({row["mse"] for row in rows}) == 5


def test_eval_names_a_rollout_that_is_not_finite_and_gives_it_no_error(atca):
    report = atca.json("eval", multiplier(atca, 1e30, 8), "--data", atca.save("data.npy", np.ones((1, 4, 1, 8))))
    assert (report["rows"][0]["failed_at_frame"], report["rows"][0]["error"]) == (2, None)


def test_the_kdv_solver_reproduces_raissis_file(atca, public_data):
    frames = scipy.io.loadmat(public_data / "KdV.mat")["uu"].T
    flags = ["--dt=0.005", "--rollout=200", "--param=delta=0.0025", "--param=length=2"]
    atca("solve", "kdv", atca.save("start.npy", frames[0]), "-o", "out.npz", *flags)
    for found, expected in zip(atca.load("out.npz")["solution"][0, :, 0], frames, strict=True):
        assert_agrees(found, expected, 1e-6)


def test_the_ks_solver_agrees_with_a_general_stiff_one(atca):
    atca("solve", "ks", "-o", "out.npz", "--rollout=2", "--dt=10")
    frames, k = atca.load("out.npz")["solution"][0, :, 0].astype(float), 2 * np.pi / 64 * np.arange(129)

    def slope(_time, u):
        return np.fft.irfft((k**2 - k**4) * np.fft.rfft(u) - 0.5j * k * np.fft.rfft(u * u))

    solved = scipy.integrate.solve_ivp(slope, (0, 10), frames[1], "Radau", rtol=1e-8, atol=1e-9)
    assert_agrees(frames[2], solved.y[:, -1], 1e-5)

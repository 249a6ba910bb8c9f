"""`atca eval`, against the same figures worked out from `atca run`."""

import numpy as np
import pytest

from harness import mean_error
from layouts import noise, save_model


def ranks(values):
    return values.argsort().argsort()


def pdebench_metrics(prediction, truth):
    """From their definitions, for `[sample, time, channel, *space]`."""
    error, space = prediction.astype(float) - truth, tuple(range(3, truth.ndim))
    rms, grid = np.sqrt(np.mean(error**2, space)), truth.shape[3:]
    faces = np.concatenate([np.take(error, [0, -1], axis).reshape(*truth.shape[:3], -1) for axis in space], -1)
    power = np.abs(np.fft.fftn(error, axes=space, norm="forward")) ** 2
    if len(grid) == 1:
        shells = power[..., : grid[0] // 2 + 1]
    else:
        indices = np.indices(grid)
        positive = np.all([index < side // 2 for index, side in zip(indices, grid, strict=True)], 0)
        shell = np.floor(np.linalg.norm(indices, axis=0))
        shells = np.stack([power[..., positive & (shell == k)].sum(-1) for k in range(min(grid) // 2)], -1)
    bands = np.split(np.sqrt(shells.mean(0)), [4, 12], -1)
    return {
        "relative_l2": mean_error(
            *(array.reshape(-1, *truth.shape[2:]) for array in (prediction, truth.astype(float)))
        ),
        "rmse": rms.mean(),
        "nrmse": np.mean(rms / np.sqrt(np.mean(truth.astype(float) ** 2, space))),
        "crmse": np.sqrt(np.mean(error.mean(space) ** 2, 0)).mean(),
        "max_error": np.abs(error).max((0, *space)).mean(),
        "brmse": np.sqrt(np.mean(faces**2, -1)).mean(),
    } | {f"frmse_{name}": b.mean() if b.size else None for name, b in zip(["low", "mid", "high"], bands, strict=True)}


@pytest.mark.parametrize("grid", [(41,), (30, 27), (10, 12, 11)])
def test_pdebenchs_metrics_of_a_rollout_leave_out_its_input(atca, grid):
    u = noise(3, 4, 2, *grid) * (1 + noise(3, 4, 2, *[1] * len(grid), seed=1) ** 2)
    (row,) = atca.json("eval", save_model(atca, grid, 2), "--data", atca.save("in.npy", u))["rows"]
    expected = pdebench_metrics(u[:, [0, 0, 0]], u[:, 1:])
    for name, figure in expected.items():
        assert row["scores"][name] == (figure and pytest.approx(figure, rel=1e-9)), name


def test_a_channel_that_is_zero_has_no_normalised_error(atca):
    u = noise(2, 2, 2, 8) * np.float32([[1], [0]])
    command = ["eval", save_model(atca, [8], 2), "--data", atca.save("in.npy", u)]
    scores = atca.json(*command)["rows"][0]["scores"]
    assert scores["nrmse"] is None and f"{scores['rmse']:.2e}".replace("e-0", "e-") in atca(*command).stdout


def test_the_figures_are_those_of_the_predictions(atca):
    atca("solve", "burgers", "-o", "data.npz", "--samples=6", "--rollout=3", "--seed=5")
    file = atca.load("data.npz")
    before, after = (file["solution"][:, frames].reshape(-1, 1, 256) for frames in (slice(3), slice(1, 4)))
    arrays = {"input": before, "nu": file["nu"].repeat(3)}
    report = atca.json("eval", "burgers", "--data=data.npz", "--uniform=1,2", "--budget=0.5")
    rows = {row["label"]: row for row in report["rows"]}
    assert (report["test_samples"], report["trajectories"]) == (18, 6)

    efforts = {"base": ["--uniform=0"], "uniform K=2": ["--uniform=2"]}
    efforts |= {f"{policy} b=0.5": ["--budget=0.5", f"--policy={policy}"] for policy in ("learned", "residual")}
    runs = {label: atca.run("burgers", arrays, *flags) for label, flags in efforts.items()}
    for label, run in runs.items():
        low, high = rows[label]["error_interval"]
        assert low < rows[label]["error"] == pytest.approx(mean_error(run["prediction"], after), rel=1e-4)
        assert rows[label]["error"] < high
        expected = pdebench_metrics(run["prediction"], after[:, None])
        assert {name: rows[label]["scores"][name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert rows["oracle b=0.5"]["error"] < rows["random b=0.5"]["error"]

    errors = np.linalg.norm((runs["base"]["prediction"][:, 0] - after).reshape(18, 32, 8), axis=2)
    guessed = runs["learned b=0.5"]["difficulty"][:, 0]
    rho = np.mean([np.corrcoef(ranks(one), ranks(other))[0, 1] for one, other in zip(guessed, errors, strict=True)])
    assert report["spearman"][0] == {"policy": "learned", "rho": pytest.approx(rho, abs=1e-3)}
    squares = np.sort(errors**2)
    assert report["concentration"][1]["error"] == pytest.approx(np.mean(squares[:, -8:].sum(1) / squares.sum(1)), 1e-4)


@pytest.mark.full
def test_solve_draws_the_built_in_test_set(atca):
    atca("solve", "burgers", "-o", "test.npz", "--samples=2", "--rollout=20", "--test-set")
    built_in, drawn = (atca.json("eval", "burgers", flag)["rows"] for flag in ("--samples=40", "--data=test.npz"))
    assert built_in == drawn


def test_a_preset_has_no_errors_to_evaluate(atca):
    assert "seeded weights" in atca.refuses("eval", "synthetic-small")

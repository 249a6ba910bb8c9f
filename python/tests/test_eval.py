"""`atca eval`, against the same figures worked out from `atca run`."""

import numpy as np
import pytest

from atca.results.measure import TEST_SEED
from harness import mean_error


def ranks(values):
    return values.argsort().argsort()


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
    assert rows["oracle b=0.5"]["error"] < rows["random b=0.5"]["error"]

    errors = np.linalg.norm((runs["base"]["prediction"][:, 0] - after).reshape(18, 32, 8), axis=2)
    guessed = runs["learned b=0.5"]["difficulty"][:, 0]
    rho = np.mean([np.corrcoef(ranks(one), ranks(other))[0, 1] for one, other in zip(guessed, errors, strict=True)])
    assert report["spearman"][0] == {"policy": "learned", "rho": pytest.approx(rho, abs=1e-3)}
    squares = np.sort(errors**2)
    assert report["concentration"][1]["error"] == pytest.approx(np.mean(squares[:, -8:].sum(1) / squares.sum(1)), 1e-4)


def test_solve_draws_the_built_in_test_set_from_the_documented_seed(atca):
    atca("solve", "burgers", "-o", "test.npz", "--samples=2", "--rollout=20", f"--seed={TEST_SEED}")
    built_in, drawn = (atca.json("eval", "burgers", flag)["rows"] for flag in ("--samples=40", "--data=test.npz"))
    assert built_in == drawn


def test_a_preset_has_no_errors_to_evaluate(atca):
    assert "seeded weights" in atca.refuses("eval", "synthetic-small")

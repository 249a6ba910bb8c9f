"""`atca bench` reports what it says. Its times are never asserted."""

import pytest

from harness import mean_error


def test_the_default_table_has_uniform_depths_beside_budgets(atca):
    report = atca.json("bench", "--rounds=2", "--samples=40")
    modes = [("uniform", 1), ("uniform", 2), ("uniform", 4), ("adaptive", 0.5), ("adaptive", 1), ("adaptive", 2)]
    rows = report["rows"]
    assert [(row["mode"], row["budget"], row["batch"]) for row in rows] == [(*m, n) for n in (1, 16) for m in modes]
    assert all(0 < row["error"] < report["base_error"] for row in rows)
    assert all(0 < row["refine_flops"] < row["total_flops"] for row in rows)
    assert rows[4]["realised_share"] == pytest.approx(rows[2]["refine_ms"] / rows[4]["refine_ms"] / 4)
    assert "Realised share at batch 16: R = " in atca("bench", "--rounds=1", "--samples=1").stdout


def test_the_error_is_that_of_run_on_the_same_file(atca):
    atca("solve", "burgers", "-o", "data.npz", "--samples=3", "--rollout=4")
    data = atca.load("data.npz")
    before, after = (data["solution"][:, frames].reshape(-1, 256) for frames in (slice(-1), slice(1, None)))
    prediction = atca.run("burgers", {"input": before, "nu": data["nu"].repeat(4)}, "--budget=0.5")["prediction"]
    row = atca.json("bench", "--data=data.npz", "--budget=0.5", "--batch=1", "--rounds=1")["rows"][-1]
    assert row["error"] == pytest.approx(mean_error(prediction, after), rel=1e-4)


def test_frames_at_another_spacing_are_refused(atca):
    atca("solve", "burgers", "-o", "data.npz", "--dt=0.01")
    assert "0.01 apart, but burgers steps by 0.05" in atca.refuses("bench", "--data=data.npz")


@pytest.mark.parametrize(("flags", "window"), [([], 16), (["--isolated"], 24)])
def test_a_presets_flops_are_those_counted_by_hand(atca, flags, window):
    report = atca.json("bench", "synthetic-small", "--uniform=1", "--budget=0,1", "--rounds=1", *flags)
    uniform, idle, adaptive = (row["refine_flops"] for row in report["rows"])
    assert [row["error"] for row in report["rows"]] == [None] * 3
    step, encoder, decoder = 2 * 2 * 9 * 64 * 64, 2 * 9 * 2 * 64, 2 * 64
    assert uniform == 128 * 128 * (encoder + step + decoder)
    # With no steps only the estimator runs. Coupled patches also encode a ring, part of which they share.
    ring = adaptive - idle - window**2 * (64 * step + 16 * (encoder + decoder))
    assert ring == 0 if flags else 0 < ring <= 16 * (18**2 - 16**2) * encoder

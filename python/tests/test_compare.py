"""`atca compare`, on runs of the stand-in, whose clock counts work and can be slowed."""

import json

import pytest

FLAGS = ["--uniform=0,1", "--budget=1", "--batch=1", "--samples=1", "--rounds=3", "--device=cuda", "--json"]


def bench(atca, name, *flags, slowdown=0):
    (atca.folder / name).write_text(atca("bench", "burgers", *FLAGS, *flags, ATCA_STANDIN_SLOWDOWN=slowdown).stdout)
    return name


@pytest.mark.full
def test_two_runs_of_one_build_pass_and_a_slowdown_of_fifteen_per_cent_fails(atca):
    old, same, slow = bench(atca, "old.json"), bench(atca, "same.json"), bench(atca, "slow.json", slowdown=15)
    assert atca.json("compare", old, same)["verdict"] == "within_noise"
    assert atca.refuses("compare", old, slow) == "error: 3 of 3 rows are slower by more than 10%"
    rows = json.loads(atca.call("compare", old, slow, "--json").stdout)["rows"]
    assert [row["total_ratio"] for row in rows] == pytest.approx([1.15] * 3, rel=1e-3)
    assert atca.json("compare", slow, old)["verdict"] == "faster"
    assert atca.json("compare", old, slow, "--threshold=20")["verdict"] == "within_noise"


def test_a_change_inside_the_confidence_intervals_is_ambiguous(atca):
    report = json.loads((atca.folder / bench(atca, "old.json")).read_text())
    row = report["rows"][-1]
    row |= {"refine_ms": 1.3 * row["refine_ms"], "refine_interval_ms": [0.9 * row["refine_ms"], 2 * row["refine_ms"]]}
    # As Windows tools save it.
    (atca.folder / "new.json").write_text(json.dumps(report, indent=1), encoding="utf-8-sig", newline="\r\n")
    verdicts = [row["verdict"] for row in atca.json("compare", "old.json", "new.json")["rows"]]
    assert verdicts == ["within_noise", "within_noise", "ambiguous"]


def test_files_that_cannot_be_compared_are_refused(atca):
    warm, cold = bench(atca, "warm.json"), bench(atca, "cold.json", "--cold")
    assert "no row in common" in atca.refuses("compare", warm, cold)
    (atca.folder / "other.json").write_text('{"rows": [{}]}')
    assert "other.json is not the output of `atca bench --json`" in atca.refuses("compare", warm, "other.json")
    assert "missing.json" in atca.refuses("compare", "missing.json", warm)

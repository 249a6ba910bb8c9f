"""`atca bench` reports what it says. Its times are never asserted."""

import csv
import itertools
import json

import numpy as np
import pytest
import safetensors
import safetensors.torch

from atca.exporting import modelfile
from harness import ROOT, mean_error, waves

QUICK = ["--uniform=1", "--budget=1", "--batch=1", "--rounds=1", "--samples=1"]


@pytest.mark.full
def test_the_table_has_uniform_depths_beside_budgets(atca):
    report = atca.json("bench", "burgers", "--rounds=2", "--samples=40")
    modes = [("uniform", 1), ("uniform", 2), ("uniform", 4), ("adaptive", 0.5), ("adaptive", 1), ("adaptive", 2)]
    rows = report["rows"]
    assert [(row["mode"], row["budget"], row["batch"]) for row in rows] == [(*m, n) for n in (1, 16) for m in modes]
    assert all(0 < row["error"] < report["base_error"] for row in rows)
    assert all(0 < row["refine_flops"] < row["total_flops"] for row in rows)
    assert rows[4]["realised_share"] == pytest.approx(rows[2]["refine_ms"] / rows[4]["refine_ms"] / 4)
    assert "Realised share at batch 16: R = " in atca("bench", "burgers", "--rounds=1", "--samples=1").stdout


@pytest.mark.full
def test_the_default_is_navier_stokes_beside_its_specialists(atca):
    report = atca.json("bench", "--rounds=1", "--samples=16", "--batch=1,2")
    rows = [row for row in report["rows"] if row["batch"] == 2]
    rivals = [row for row in rows if row["rival"]]
    assert report["model"] == "navier-stokes"
    assert [(row["model"], row["budget"]) for row in rivals] == [(f"navier-stokes-k{k}", k) for k in (1, 2, 3, 4)]

    match = report["matches"][0]
    cheapest = next(row for row in rows if row["label"] == match["adaptive"])
    assert match["rival"] == rivals[0]["label"] and cheapest["pooled_error"] <= rivals[0]["pooled_error"]
    assert match["total_flops_ratio"] == pytest.approx(rivals[0]["total_flops"] / cheapest["total_flops"])
    assert match["speed_ups"][1]["total_ms_ratio"] == pytest.approx(rivals[0]["total_ms"] / cheapest["total_ms"])
    assert atca("bench", "--against=navier-stokes-k1", *QUICK).stdout.startswith("navier-stokes, ")
    assert "differs from burgers" in atca.refuses("bench", "burgers", "--against=navier-stokes-k1")


def test_the_error_is_that_of_run_on_the_same_file(atca):
    atca("solve", "burgers", "-o", "data.npz", "--samples=3", "--rollout=4")
    data = atca.load("data.npz")
    before, after = (data["solution"][:, frames].reshape(-1, 256) for frames in (slice(-1), slice(1, None)))
    prediction = atca.run("burgers", {"input": before, "nu": data["nu"].repeat(4)}, "--budget=0.5")["prediction"]
    row = atca.json("bench", "burgers", "--data=data.npz", "--budget=0.5", "--batch=1", "--rounds=1")["rows"][-1]
    assert row["error"] == pytest.approx(mean_error(prediction, after), rel=1e-4)


def test_frames_at_another_spacing_are_refused(atca):
    atca("solve", "burgers", "-o", "data.npz", "--dt=0.01")
    assert "0.01 apart, but burgers steps by 0.05" in atca.refuses("bench", "burgers", "--data=data.npz")


@pytest.mark.full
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


def test_a_sweep_has_a_row_for_each_combination(atca):
    lists = ["--grid=32,48", "--patch=4,16", "--coupled", "--halo=2", "--precision=f16,bf16"]
    rows = atca.json("bench", "synthetic-small", *QUICK, *lists, "--device=cuda", ATCA_STANDIN_DRY=1)["rows"]
    found = [(row["grid"][0], row["patch"][0], row["halo"], row["precision"], row["mode"]) for row in rows]
    assert found == list(itertools.product([32, 48], [4, 16], [None, 2], ["f16", "bf16"], ["uniform", "adaptive"]))
    machine = {"driver": "CUDA 13.0", "clock_mhz": 1410, "memory_clock_mhz": 1215}
    assert all(machine.items() <= row.items() and "stand-in" in row["hardware"] for row in rows)
    assert all(bool(row["commit"]) == (ROOT / ".git").exists() for row in rows)
    assert "only a preset can switch" in atca.refuses("bench", "burgers", "--patch=4")


def test_the_ablation_does_the_work_that_each_way_implies(atca):
    flags = ["--grid=64", "--uniform=8", "--budget=1", "--rounds=1", "--ablation", "--device=cuda"]
    uniform, *rows = atca.json("bench", "synthetic-small", *flags, ATCA_STANDIN_DRY=1)["rows"]
    ways = [("masked-dense", False), ("by-depth", False), ("packed", False), ("packed", True)]
    assert [(row["batching"], row["graph"]) for row in rows] == ways
    masked, *sparse = (row["refine_flops"] for row in rows)
    assert masked == pytest.approx(uniform["refine_flops"], rel=0.01)
    assert sparse == [pytest.approx(masked / 8, rel=0.01)] * 3


@pytest.mark.full
def test_the_depths_of_an_earlier_run_are_timed(atca):
    atca.run("burgers", waves(2), "--budget=0.5")
    row = atca.json("bench", "burgers", *QUICK, "--batch=4", "--depths=out.npz")["rows"][-1]
    assert (row["given_depths"], row["budget"], row["batch"]) == (True, 0.5, 4)
    assert "wrong.npy" in atca.refuses("bench", "burgers", "--depths", atca.save("wrong.npy", np.ones(31)))


@pytest.mark.full
def test_the_break_even_budget_lies_on_the_line_through_the_adaptive_rows(atca):
    # One sample fills only a block or two, whatever its budget.
    flags = ["--uniform=2", "--budget=1,3", "--batch=16", "--samples=1", "--rounds=1", "--device=cuda"]
    uniform, low, high = atca.json("bench", "burgers", *flags)["rows"]
    line = np.polyfit([low["refine_ms"], high["refine_ms"]], [1, 3], 1)
    assert 0 < uniform["break_even_budget"] == pytest.approx(np.polyval(line, uniform["refine_ms"]))


def test_a_models_name_stays_text_in_csv_and_markdown(atca):
    source = ROOT / "models/burgers.safetensors"
    with safetensors.safe_open(source, "pt") as file:
        manifest = json.loads(file.metadata()["atca.manifest"]) | {"name": '=a,"b"|<script>'}
    modelfile.write(manifest, safetensors.torch.load_file(source), atca.folder / "named.safetensors")
    rows = atca.json("bench", "named.safetensors", *QUICK, "--csv=rows.csv", "--markdown=rows.md")["rows"]

    with (atca.folder / "rows.csv").open(newline="") as file:
        records = list(csv.DictReader(file))
    assert [list(record) for record in records] == [list(row) for row in rows]
    assert [float(record["refine_ms"]) for record in records] == [row["refine_ms"] for row in rows]
    assert records[0]["model"] == '\'=a,"b"|<script>'
    markdown = (atca.folder / "rows.md").read_text()
    assert markdown.startswith('- =a,"b"\\|\\<script\\>, 256 cells')
    assert "\n| adaptive b=1 | 1 | " in markdown

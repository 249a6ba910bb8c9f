"""The studies behind docs/papers.md, at a tiny size."""

import re
import sys

import pytest

from atca.results import __main__ as results
from atca.results import pino
from atca.results.frontier import Frontier, Pair, is_specialist
from atca.results.study import load_studies
from harness import BINARY, ROOT

pytestmark = pytest.mark.full

TINY = f"""
extends = "{ROOT}/python/recipes/burgers-short.toml"
name = "tiny"
data = {{ samples = 10, rollout = 2, closed_samples = 0 }}
base = {{ widths = [8] }}
refiner = {{ width = 4, blocks = 1 }}
schedules = {{ base.steps = 2, estimator.steps = 2, refiner.steps = 2, forecast = {{ steps = 2 }} }}
"""


def test_the_best_saving_is_never_one_against_a_dominated_baseline():
    figures = {"K=1": (5, 10), "K=2": (4, 20), "K=4": (4.5, 40), "b=0.5": (4.4, 6), "b=1": (3.9, 10)}
    rows = {
        label: {"label": label, "mode": "against" if "K" in label else "adaptive", "budget": 1, "total_flops": flops}
        for label, (_, flops) in figures.items()
    }
    savings = [
        {"baseline": baseline, "adaptive": adaptive, "at_equal_cost": "b=1", "holds": False}
        | {"refine_flops_ratio": figures[baseline][1] / figures[adaptive][1]}
        for baseline, adaptive in {"K=1": "b=0.5", "K=2": "b=1", "K=4": "b=0.5"}.items()
    ]
    split = {"validation_errors": {label: error for label, (error, _) in figures.items()}}
    frontier = Frontier({"rows": rows.values(), "savings": savings, "split": split})
    assert frontier.at_matched_error(is_specialist) == Pair(rows["K=2"], rows["b=1"], holds=False)
    assert frontier.at_matched_cost(is_specialist) == Pair(rows["K=1"], rows["b=1"])


def test_one_command_fills_the_marked_tables_with_the_engines_errors(atca, monkeypatch):
    (atca.folder / "tiny.toml").write_text(TINY)
    denoiser = 'extends = "tiny.toml"\nname = "tiny-dr"\npatching.halo = 2\nschedules.forecast = false\n'
    refiner = 'refiner = { kind = "denoising", sigma = 1e-4, max_depth = 8, encoder_kernel = false }'
    (atca.folder / "tiny-dr.toml").write_text(denoiser + refiner)
    (atca.folder / "studies.toml").write_text(
        'tiny = { denoiser = "tiny-dr.toml", wider_base.widths = [16], brief_steps = 2 }'
    )
    page = atca.folder / "page.md"
    page.write_text("Before\n\n<!-- table: budget 1 -->\n| stale |\n\nAfter\n")
    monkeypatch.setattr(pino, "_TUNING_PAIRS", 1)
    monkeypatch.chdir(atca.folder)
    monkeypatch.setattr(sys, "argv", ["", "--studies=studies.toml", f"--page={page}", f"--engine={BINARY}"])
    results.main()

    before, table, after = page.read_text().split("\n\n")
    _, header, _, line = (text.strip("| ").split(" | ") for text in table.splitlines())
    (data,) = atca.folder.glob("runs/data-*-test.npz")
    report = atca.json("eval", "runs/tiny.safetensors", "--data", data, "--budget=1", "--policy=random")
    assert (before, after) == ("Before", "After\n")
    assert float(line[header.index("random")]) == float(f"{100 * report['rows'][-1]['error']:.3g}")


def test_the_page_has_every_table_of_every_study():
    page = (ROOT / "docs/papers.md").read_text()
    assert sorted(re.findall(r"<!-- table: (.+) -->", page)) == sorted(results.ALL_TABLES)
    for study in load_studies(ROOT / "python/recipes/studies.toml"):
        assert f"\n| {study.main.name} | " in page

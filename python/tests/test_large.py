"""Large fields: memory that follows the budget, and a schedule of many patches."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from atca.exporting import modelfile
from atca.nn import Estimator, RecurrentRefiner, Scaling
from atca.nn.patches import allocate
from atca.nn.pipeline import GivenBase, Patching, Pipeline, Problem, Refinement
from harness import CUDA_F16, kernel_runs

pytestmark = pytest.mark.full


def test_a_small_budget_adds_a_small_share_of_uniform_refinements_memory(atca):
    field = atca.save("in.npy", np.random.default_rng(0).standard_normal((1024, 1024), np.float32))
    command = ["run", "navier-stokes", field, "-o", "out.npz", "--param=re=500"]
    base, uniform, adaptive = (atca.peak_kib(*command, way) for way in ("--uniform=0", "--uniform=1", "--budget=0.125"))
    assert adaptive - base < 0.35 * (uniform - base)


def test_a_long_thin_flow_takes_the_memory_of_a_square_one(atca):
    def peak(*grid):
        field = atca.save("in.npy", np.random.default_rng(0).standard_normal(grid, np.float32))
        return atca.peak_kib("run", "navier-stokes", field, "-o", "out.npz", "--param=re=500", "--budget=0.1")

    assert peak(16, 16384) < 1.2 * peak(512, 512)
    long = atca.save("long.npy", np.zeros((16, 16384), np.float32))
    assert "at most 4096 cells a side" in atca.refuses("run", "navier-stokes", long, "-o", "out.npz", "--device=cuda")


MANY_GRIDS = """
import atca, json, numpy as np
engine, pages = atca.Engine("kdv", "cpu", threads=1), []
for index in range(400):
    engine.predict(np.zeros(256 + index * 7 % 400, np.float32), uniform=1)
    pages.append(int(open("/proc/self/statm").read().split()[1]))
print(json.dumps([max(pages[:200]), max(pages[200:])]))
"""


def test_the_memory_of_many_grids_reaches_a_plateau():
    earlier, later = json.loads(subprocess.check_output([sys.executable, "-c", MANY_GRIDS]))
    assert later < 1.1 * earlier


def test_many_blocks_allocate_a_million_patches_exactly(atca):
    patches, scaling = 2**20, Scaling([1.0], [1.0], [1.0])
    problem, patching = Problem([8], [True]), Patching([1])
    estimator, refiner = Estimator(scaling, [1], 1, [1], [True]), RecurrentRefiner(scaling, 1, 1, 2, [True])
    pipeline = Pipeline(problem, GivenBase(1), Refinement(problem, patching, estimator, refiner))
    modelfile.save(pipeline, atca.folder / "model.safetensors", "cells")
    # With few values, most steps tie, and the search goes on into the keys' last bytes.
    field = atca.save("in.npy", np.random.default_rng(0).integers(0, 300, patches).astype(np.float32))
    command = [
        "run",
        "model.safetensors",
        field,
        "-o",
        "out.npz",
        "--initial",
        field,
        "--policy=gradient",
        "--budget=0.001",
    ]
    log, _ = atca.driver_log(*command, CUDA_F16.flags[1])
    assert {run["blocks"] for run in kernel_runs(log) if run["name"].startswith("schedule")} == {128}
    found = atca.load("out.npz")
    expected = allocate(torch.tensor(found["difficulty"][:, 0]), round(0.001 * patches), 2, 1.0)
    assert np.array_equal(found["steps"][:, 0], expected)

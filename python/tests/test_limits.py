"""What is too large is refused at once with both sizes, or runs in pieces."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch

from atca import Engine
from atca.exporting import modelfile
from harness import FIXTURES, kernel_runs, waves

TINY = FIXTURES / "format-1/model.safetensors"
PIECES = """
import atca, numpy as np
x, nu = np.load("in.npy"), np.linspace(0.002, 0.004, 7)
engine = atca.Engine("burgers-dr", "cuda", precision="f32")
result = engine.predict(x, budget=0.25, parameters={"nu": nu}, seed=5, initial=0.9 * x)
np.savez("out.npz", prediction=result.prediction, steps=result.steps, difficulty=result.difficulty)
try:
    engine.predict(x, pooled=True)
except MemoryError as error:
    print(error)
"""


def test_a_batch_too_large_for_the_device_runs_in_pieces_with_the_same_depths_and_noise(atca):
    def predict(name, **env):
        env = atca.environment(ATCA_STANDIN_LOG=atca.folder / name, **env)
        printed = subprocess.check_output([sys.executable, "-c", PIECES], cwd=atca.folder, env=env, text=True)
        return atca.load("out.npz"), (atca.folder / name).read_text().splitlines().count("cuGraphLaunch"), printed

    atca.save("in.npy", waves(7))
    (whole, two, nothing), (pieces, more, refusal) = predict("whole"), predict("pieces", ATCA_STANDIN_MEMORY=700_000)
    assert (two, nothing) == (2, "") and more > 2
    assert all(np.array_equal(pieces[name], whole[name]) for name in whole)
    assert re.match(r"a batch of 7 needs [\d.]+ MiB on cuda:0, which allows [\d.]+ MiB", refusal)


def test_a_rollout_takes_batches_that_fit(atca):
    flags = ["--rollout=3", "--carry=0.5", "--policy=random", "--device=cuda", "--precision=f32"]
    whole = atca.run(TINY, waves(64, 32), *flags)
    log, _ = atca.driver_log(
        "run", TINY, "input.npz", "-o", "out.npz", *flags[:3], flags[4], ATCA_STANDIN_MEMORY=150_000
    )
    assert log.count("cuGraphLaunch") > 3
    found = atca.load("out.npz")
    assert all(np.array_equal(array, found[name]) for name, array in whole.items())


def test_a_plan_that_does_not_fit_is_refused_before_any_kernel(atca):
    log = atca.folder / "driver.log"
    command = ["run", "burgers", atca.save("in.npy", waves(1)), "-o", "out.npz", "--param=nu=0.003", "--device=cuda"]
    message = atca.refuses(*command, ATCA_STANDIN_MEMORY=50_000, ATCA_STANDIN_LOG=log)
    assert re.search(r"a batch of 1 needs 0\.\d+ MiB on cuda:0, which allows 0\.0\d+ MiB", message)
    assert kernel_runs(log.read_text().splitlines()) == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grid=16384"], r"\[16384, 16384\] must have from 1 to 67108864 cells"),
        (["--uniform=65"], "the depth 65 is impossible: .* to 64 steps"),
        (["--batch=4000"], r"a tensor of \d+ elements, over the limit of 2147483647"),
    ],
)
def test_a_limit_is_named_with_the_size_that_passed_it(atca, flags, message):
    assert re.search(message, atca.refuses("profile", "synthetic-small", *flags))


@pytest.mark.parametrize(("model", "grid", "cells"), [("navier-stokes", (60, 66), 8), ("synthetic-3d", (6, 8, 8), 4)])
def test_a_grid_that_a_model_cannot_take_is_told_its_multiple(atca, model, grid, cells):
    message = atca.refuses("run", model, atca.save("in.npy", np.zeros(grid, np.float32)), "-o", "out.npz")
    assert f"any whose sides are multiples of {cells} " in message


def test_a_batch_has_a_limit():
    with pytest.raises(ValueError, match="16777217 samples, over the limit of 16777216"):
        Engine(TINY, "cpu").predict(np.zeros((2**24 + 1, 1, 1), np.float32))


def lengthen(manifest):
    graph = manifest["base"]
    graph += [{"name": "", "op": {"unary": "tanh"}, "inputs": [index - 1]} for index in range(len(graph), 8193)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lengthen, "8193 nodes, over the limit of 8192"),
        (lambda manifest: manifest.update(description=" " * 2**24), r"has 167\d+ bytes, over the limit of 16777216"),
    ],
)
def test_a_model_file_has_limits(atca, change, message):
    manifest = modelfile.manifest_of(TINY)
    change(manifest)
    modelfile.write(manifest, safetensors.torch.load_file(TINY), atca.folder / "large.safetensors")
    assert re.search(message, atca.refuses("inspect", "large.safetensors"))


LONG_USE = """
import atca, json, numpy as np, sys
engine, x, pages = atca.Engine(sys.argv[1], "cpu", threads=1), np.sin(np.arange(32.0)), []
first = engine.predict(x).prediction
for index in range(100_001):
    last = engine.predict(x, budget=index % 3 / 2 + 0.5).prediction
    if index in (1000, 100_000):
        pages.append(int(open("/proc/self/statm").read().split()[1]))
print(json.dumps([pages[1] - pages[0], np.array_equal(first, last)]))
"""


@pytest.mark.full
def test_a_hundred_thousand_predictions_take_no_more_memory_than_a_thousand():
    grown, same = json.loads(subprocess.check_output([sys.executable, "-c", LONG_USE, TINY]))
    # One byte a prediction would be 24 pages.
    assert grown < 24 and same

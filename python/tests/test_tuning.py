"""Timed block shapes and their cache. The stand-in's clock counts work, which is enough to tell shapes apart."""

import json

import numpy as np
import pytest

from harness import kernel_runs, waves

FIELDS = waves(1)
# In 16 bits these narrow layers take the staged kernel, which has no shapes to choose from.
F32 = "--precision=f32"


def tune(atca):
    log, _ = atca.driver_log("run", "burgers", atca.save("in.npy", FIELDS), "-o", "out.npz", "--tune", F32)
    return len(kernel_runs(log)), atca.load("out.npz")["prediction"]


@pytest.mark.full
def test_shapes_are_timed_once_and_never_change_the_result(atca):
    untuned = atca.run("burgers", FIELDS, "--device=cuda", F32)["prediction"]
    assert not (atca.folder / "cache").exists()
    (first, tuned), (second, cached) = tune(atca), tune(atca)
    assert first > 5 * second
    assert np.array_equal(tuned, untuned)
    assert np.array_equal(cached, untuned)

    (path,) = (atca.folder / "cache").iterdir()
    # A shorter list's choice holds only within the launch that it was timed in, so the longest list's is forced first.
    path.write_text(json.dumps(dict.fromkeys(json.loads(path.read_text()), "128x16")))
    tune(atca)
    path.write_text(json.dumps(dict.fromkeys(json.loads(path.read_text()), "128x16")))
    kernels = atca.json("profile", "burgers", "--rounds=1", "--device=cuda", F32)["kernels"]
    assert {kernel["method"] for kernel in kernels if kernel["working_blocks"] is not None} == {"conv 128x16"}
    assert np.array_equal(tune(atca)[1], untuned)

    path.write_text('{"cut sh')
    launches, again = tune(atca)
    assert launches == first
    assert np.array_equal(again, untuned)


def test_a_list_is_timed_in_the_launch_that_then_runs_it(atca):
    fields = atca.save("in.npy", np.ones((4, 1, 128, 128), np.float32))
    command = ["run", "synthetic-small", fields, "-o", "out.npz", "--tune", F32]
    tuning, tuned = (kernel_runs(atca.driver_log(*command, ATCA_STANDIN_DRY=1)[0]) for _ in range(2))
    trials = [(run["name"], run["blocks"], run["shared"]) for run in tuning[: -len(tuned)]]
    schedule = [run["name"] for run in tuned].index("schedule")
    listed = {(run["name"], run["blocks"], run["shared"]) for run in tuned[schedule:] if run["name"].startswith("conv")}
    # Each of the 16 lengths up to 256 patches is timed six times for each shape.
    assert listed and all(trials.count(launch) >= 16 * 6 for launch in listed)

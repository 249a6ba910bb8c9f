"""Timed block shapes and their cache. The stand-in's clock counts work, which is enough to tell shapes apart."""

import json

import numpy as np

from harness import kernel_runs, waves

FIELDS = waves(1)


def tune(atca):
    log, _ = atca.driver_log("run", "burgers", atca.save("in.npy", FIELDS), "-o", "out.npz", "--tune")
    return len(kernel_runs(log)), atca.load("out.npz")["prediction"]


def test_shapes_are_timed_once_and_never_change_the_result(atca):
    untuned = atca.run("burgers", FIELDS, "--device=cuda")["prediction"]
    assert not (atca.folder / "cache").exists()
    (first, tuned), (second, cached) = tune(atca), tune(atca)
    assert first > 5 * second
    assert np.array_equal(tuned, untuned)
    assert np.array_equal(cached, untuned)

    (path,) = (atca.folder / "cache").iterdir()
    path.write_text(json.dumps(dict.fromkeys(json.loads(path.read_text()), "128x128")))
    kernels = atca.json("profile", "burgers", "--rounds=1", "--device=cuda")["kernels"]
    assert {kernel["method"] for kernel in kernels if kernel["working_blocks"] is not None} == {"conv 128x128"}
    assert np.array_equal(tune(atca)[1], untuned)

    path.write_text('{"cut sh')
    launches, again = tune(atca)
    assert launches == first
    assert np.array_equal(again, untuned)

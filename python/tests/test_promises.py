"""Files of every format version still load. The fixtures were written by that version, and must never be rewritten."""

import json

import h5py
import numpy as np
import pytest
import safetensors

from atca.exporting import modelfile
from harness import FIXTURES, assert_agrees

VERSIONS = sorted(FIXTURES.glob("format-*"))


def test_every_version_has_fixtures():
    def stored_format(folder):
        with safetensors.safe_open(folder / "model.safetensors", "np") as file:
            return json.loads(file.metadata()["atca.manifest"])["format"]

    # The newest format gets its fixtures when it is released.
    assert [stored_format(folder) for folder in VERSIONS][: modelfile.FORMAT - 1] == list(range(1, modelfile.FORMAT))


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def stored(request):
    return request.param


def test_a_stored_model_gives_its_stored_result(atca, stored, backend):
    expected = atca.load(stored / "result.npz")
    flags = ["--depths", stored / "result.npz", *backend.flags]
    assert_agrees(
        atca.run(stored / "model.safetensors", stored / "input.npy", *flags)["prediction"],
        expected["prediction"],
        backend.tolerance,
    )


def test_a_stored_model_chooses_its_stored_depths_also_after_it_is_saved_again(atca, stored):
    atca("inspect", stored / "model.safetensors", "--save", "copy.safetensors")
    found, expected = atca.run("copy.safetensors", stored / "input.npy"), atca.load(stored / "result.npz")
    assert found.keys() >= expected.keys() and np.array_equal(found["steps"], expected["steps"])
    assert_agrees(found["difficulty"], expected["difficulty"], 1e-5)


@pytest.mark.parametrize("name", ["result.npz", "result.h5"])
def test_a_stored_result_is_read_whole(atca, stored, name):
    given = atca.run(stored / "model.safetensors", stored / "input.npy", "--initial", stored / name, "--uniform=0")
    with h5py.File(stored / "result.h5") as file:
        assert np.array_equal(given["prediction"], file["prediction"])


def test_a_stored_benchmark_keeps_its_fields_and_can_be_compared(atca, stored):
    old = json.loads((stored / "bench.json").read_text())
    new = atca.json("bench", stored / "model.safetensors", "--uniform=1", "--budget=1", "--batch=1", "--rounds=5")
    assert new.keys() >= old.keys() and new["rows"][0].keys() >= old["rows"][0].keys()
    (atca.folder / "new.json").write_text(json.dumps(new))
    compared = atca("compare", stored / "bench.json", "new.json", "--threshold=1e9").stdout
    assert "uniform K=1" in compared and "adaptive b=1" in compared

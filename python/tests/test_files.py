"""Input as users save it gives one result, and bad input gives one message and loses nothing."""

import pickle
import zipfile

import numpy as np
import pytest
import torch

from atca.exporting import modelfile
from harness import waves
from layouts import noise, save_model

# Eighths are exact in every float type.
FIELDS = np.round(8 * waves(3)) / 8
NU = "--param=nu=0.004"


@pytest.mark.parametrize(
    "array",
    [
        FIELDS.astype("f8"),
        FIELDS.astype("f2"),
        FIELDS.astype(">f4"),
        np.asfortranarray(FIELDS),
        np.asfortranarray(FIELDS[:, None].astype(">f8")),
    ],
    ids=["f8", "f2", "big-endian", "fortran", "fortran with a channel axis"],
)
def test_type_and_order_do_not_matter(atca, array):
    found = atca.run("burgers", atca.save("in.npy", array))["prediction"]
    assert np.array_equal(found, atca.run("burgers", FIELDS)["prediction"])


def test_an_archive_may_be_compressed_and_hold_the_parameter(atca):
    np.savez_compressed(atca.folder / "a b.npz", u=FIELDS, nu=0.004)
    found = atca.run("burgers", "a b.npz")["prediction"]
    assert np.array_equal(found, atca.run("burgers", FIELDS, NU)["prediction"])
    assert not np.array_equal(found, atca.run("burgers", "a b.npz", "--param=nu=0.008")["prediction"])


def test_the_output_has_the_documented_layout(atca):
    found = atca.run("burgers", FIELDS[0], "--rollout=2")
    shapes = {name: array.shape for name, array in atca.load("out.npz").items()}
    labels = {"time": (2,), "frame": (2,), "dt": (), "x": (256,), "channel": (1,)}
    assert shapes == {"prediction": (1, 2, 1, 256), "steps": (1, 2, 32), "difficulty": (1, 2, 32)} | labels
    assert np.array_equal(atca.run("burgers", found["prediction"][:, 0])["prediction"], found["prediction"][:, 1:])


@pytest.mark.parametrize(
    ("array", "flags", "warning"),
    [
        (waves(1, 100), [NU], "the grid is [100], but burgers was trained on [256]"),
        (FIELDS, ["--param=nu=0.5"], "nu is outside 0.001 to 0.01"),
        (FIELDS, [], "nu was not given"),
    ],
)
def test_leaving_the_training_range_is_a_warning(atca, array, flags, warning):
    assert warning in atca("run", "burgers", atca.save("in.npy", array), "-o", "out.npz", *flags).stderr


def with_value(value):
    array = FIELDS.astype("f8")
    array[1, 7] = value
    return array


@pytest.mark.parametrize(
    ("array", "flags", "cause"),
    [
        (np.zeros((2, 3, 256)), [], "the shape [2, 3, 256] is not [sample, channel, x]"),
        (np.zeros((0, 256)), [], "holds no values"),
        (FIELDS.T, [], "--axes xs (a grid of [256])"),
        (waves(1, 255), [], "the input's grid is [255]"),
        (with_value(np.nan), [], "NaN at index [1, 7]"),
        (with_value(1e300), [], "must be finite in f32"),
        (FIELDS * 1e30, [], "far outside the -1.2 to 1.2"),
        (FIELDS * 1e30, ["--regardless"], "not finite"),
        (FIELDS * 1j, [], "save real numbers"),
        (FIELDS.astype(object), [], "in.npy"),
        (FIELDS, ["--budget=4.5"], "the budget 4.5 is impossible: burgers takes from 0 to 4"),
        (FIELDS, ["--budget=-1"], "the budget -1 is impossible"),
        (FIELDS, ["--budget=nan"], "the budget NaN is impossible"),
        (FIELDS, ["--uniform=65"], "the depth 65 is impossible"),
        (FIELDS, ["--param=re=5"], "no parameter `re`; it has nu"),
        (FIELDS, ["--param=nu=0"], "must be finite and positive"),
        (FIELDS, ["--depths=in.npy"], "[3, 32]"),
        (FIELDS, ["--isolated"], "as it was trained"),
        (FIELDS, ["--precision=f16"], "f16 needs a GPU"),
        (FIELDS, ["--threads=0"], "threads"),
    ],
)
def test_bad_input_gets_one_message_and_the_earlier_output_stays(atca, array, flags, cause):
    (atca.folder / "out.npz").write_text("earlier")
    assert cause in atca.refuses("run", "burgers", atca.save("in.npy", array), "-o", "out.npz", *flags)
    assert (atca.folder / "out.npz").read_text() == "earlier"
    assert sorted(path.name for path in atca.folder.iterdir()) == ["in.npy", "out.npz"]


@pytest.mark.parametrize("name", ["in.npy", "in.npz"])
@pytest.mark.parametrize("kept", [0, 7, 60, 1000, -1])
def test_a_truncated_file_is_named(atca, name, kept):
    path = atca.folder / name
    (np.save if name == "in.npy" else np.savez)(path, FIELDS)
    path.write_bytes(path.read_bytes()[:kept])
    assert name in atca.refuses("run", "burgers", name, "-o", "out.npz")


def test_an_empty_array_or_a_pickle_beside_the_field_is_no_choice(atca):
    found = atca.run("burgers", {"u": FIELDS, "none": np.zeros((0, 3)), "notes": {"by": "me"}})
    assert np.array_equal(found["prediction"], atca.run("burgers", FIELDS)["prediction"])


def test_a_pickle_or_a_zarr_store_is_named_with_the_way_to_convert_it(atca):
    atca.save("dict.npy", {"u": FIELDS})
    (atca.folder / "in.pkl").write_bytes(pickle.dumps(FIELDS))
    (atca.folder / "store").mkdir()
    (atca.folder / "store/zarr.json").write_text("{}")
    with zipfile.ZipFile(atca.folder / "store.zip", "w") as archive:
        archive.writestr(".zgroup", "{}")
    pickled, zarr = ("is a pickle", "numpy.savez"), ("is a Zarr store", "to_netcdf")
    for name, words in {"dict.npy": pickled, "in.pkl": pickled, "store": zarr, "store.zip": zarr}.items():
        inspected = atca.call("inspect", name)
        for text in (atca.refuses("run", "burgers", name, "-o", "out.npz"), inspected.stdout + inspected.stderr):
            assert all(word in text for word in words), text


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pytorch_file_given_as_the_model_is_called_a_pickle(atca, zipped):
    torch.save({"weight": torch.ones(3)}, atca.folder / "model.pt", _use_new_zipfile_serialization=zipped)
    message = atca.refuses("run", "model.pt", atca.save("in.npy", FIELDS), "-o", "out.npz")
    assert "pickle" in message and "atca.export" in message


def test_a_channels_offset_does_not_pass_for_correlation(atca):
    np.savez(atca.folder / "in.npz", solution=noise(4, 6, 2, 64) + np.array([[0], [1e5]]), dt=0.5)
    (row,) = atca.json("eval", save_model(atca, [64], 2), "--data=in.npz", "--rollout=5")["rows"]
    assert row["mean_horizon"] == 0.5


def test_python_does_not_replace_a_read_only_model(tmp_path):
    (tmp_path / "model").touch(0o444)
    with pytest.raises(PermissionError, match="is read-only"):
        modelfile.write({"format": 2}, {}, tmp_path / "model")


@pytest.mark.parametrize("name", ["out.npz", "page.html"])
def test_a_read_only_output_is_not_replaced(atca, name):
    (atca.folder / name).write_text("earlier")
    (atca.folder / name).chmod(0o444)
    message = atca.refuses("run", "burgers", atca.save("in.npy", FIELDS), "-o", "out.npz", "--report=page.html")
    assert f"{name} is read-only" in message
    assert (atca.folder / name).read_text() == "earlier"


def test_an_archive_of_several_fields_lists_them(atca):
    np.savez(atca.folder / "in.npz", v=FIELDS, w=FIELDS)
    assert '["v", "w"]' in atca.refuses("run", "burgers", "in.npz", "-o", "out.npz")
    assert [array["shape"] for array in atca.json("inspect", "in.npz")["arrays"]] == [[3, 256]] * 2


@pytest.mark.parametrize(
    ("output", "cause"), [("in.npz", "also an input"), ("absent/out.npz", "does not exist"), ("out.npy", ".npz")]
)
def test_a_bad_destination_is_refused(atca, output, cause):
    np.savez(atca.folder / "in.npz", FIELDS)
    assert cause in atca.refuses("run", "burgers", "in.npz", "-o", output)
    assert np.array_equal(atca.load("in.npz")["arr_0"], FIELDS)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--param=nu=-1"], "nu"), (["--dt=0"], "dt"), (["--param=re=1"], "`re`"), (["in.npy"], "--param nu=")],
)
def test_the_solver_refuses_bad_settings(atca, flags, cause):
    atca.save("in.npy", FIELDS)
    assert cause in atca.refuses("solve", "burgers", *flags, "-o", "out.npz")

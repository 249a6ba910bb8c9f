"""The same values give the same result from each format, type, byte order, memory order and compression."""

import struct

import h5py
import numpy as np
import pytest
import scipy.io

from harness import waves
from layouts import noise, save_model, write_hdf5, write_matlab_73

FLOATS = ["f2", "f4", "f8", "c8", "c16"]
TYPES = [*FLOATS, "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]
SHAPE = (3, 2, 6, 10)


def values_of(dtype):
    """As far as the type reaches, in steps that f32 holds exactly."""
    dtype, whole = np.dtype(dtype), np.random.default_rng(0).integers(-100, 100, SHAPE)
    scale = 256.0 ** (dtype.itemsize - 1)
    return {"f": whole / 8, "c": whole / 8, "i": whole * scale, "u": (whole + 150) * scale, "b": whole > 0}[dtype.kind]


def typed(types, orders):
    return {
        f"a{i}": values_of(t).astype(order + t) for i, (t, order) in enumerate((t, o) for t in types for o in orders)
    }


def in_fortran_order(arrays):
    return {name: np.asfortranarray(array) for name, array in arrays.items()}


def write_big_endian_matlab(path, arrays):
    """SciPy writes only this machine's byte order, and reads either."""

    def element(kind, data):
        return struct.pack(">II", kind, len(data)) + data + bytes(-len(data) % 8)

    def matrix(name, array):
        parts = [(6, struct.pack(">II", 6, 0)), (5, np.array(array.shape, ">i4").tobytes()), (1, name.encode())]
        return element(14, b"".join(element(*part) for part in [*parts, (9, array.astype(">f8").tobytes("F"))]))

    header = b"MATLAB 5.0 MAT-file".ljust(116) + bytes(8) + b"\x01\x00MI"
    path.write_bytes(header + b"".join(matrix(*item) for item in arrays.items()))
    assert all(np.array_equal(scipy.io.loadmat(path)[name], array) for name, array in arrays.items())


EVERY, NATIVE = typed(TYPES, "<>"), typed(TYPES[1:], "<")
WRITERS = {
    "stored.npz": (EVERY, lambda path, arrays: np.savez(path, **arrays)),
    "compressed.npz": (EVERY, lambda path, arrays: np.savez_compressed(path, **arrays)),
    "fortran.npz": (EVERY, lambda path, arrays: np.savez(path, **in_fortran_order(arrays))),
    "plain.h5": (EVERY, write_hdf5),
    "gzip.h5": (EVERY, lambda *file: write_hdf5(*file, chunks=(2, 1, 4, 4), compression="gzip", shuffle=True)),
    "lzf.hdf5": (EVERY, lambda *file: write_hdf5(*file, libver="latest", compression="lzf", shuffle=True)),
    "checksummed.h5": (EVERY, lambda *file: write_hdf5(*file, libver="latest", fletcher32=True)),
    "5.mat": (NATIVE, lambda path, arrays: scipy.io.savemat(path, arrays | {"note": "text", "more": {"a": 1}})),
    "7.mat": (NATIVE, lambda path, arrays: scipy.io.savemat(path, arrays, do_compression=True)),
    "big-endian.mat": (typed(["f8"], "<"), write_big_endian_matlab),
    "7.3.mat": (NATIVE, lambda *file: write_matlab_73(*file, compression="gzip")),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_type_and_order_is_read_exactly_and_so_is_a_slice(atca, name):
    (arrays, write), expected = WRITERS[name], np.concatenate([np.real(a) for a in WRITERS[name][0].values()], 1)
    write(atca.folder / name, arrays)
    model, names = save_model(atca, SHAPE[2:], expected.shape[1]), "--variable=" + ",".join(arrays)
    assert np.array_equal(atca.run(model, name, names)["prediction"][:, 0], expected)
    part = atca.run(model, name, names, "--samples=1:", "--space-stride=2")["prediction"][:, 0]
    assert np.array_equal(part, expected[1:, :, ::2, ::2])


ONE_ARRAY = {
    "in.npy": np.save,
    "in.h5": lambda path, u: write_hdf5(path, {"group/u": u}),
    "in.mat": lambda path, u: scipy.io.savemat(path, {"u": u}),
    "in73.mat": lambda path, u: write_matlab_73(path, {"u": u}),
}


@pytest.mark.parametrize("name", ONE_ARRAY)
def test_a_files_only_array_needs_no_flag_and_must_be_really_real(atca, name):
    ONE_ARRAY[name](atca.folder / name, waves(3) + 1e-9j)
    assert np.array_equal(atca.run("burgers", name)["prediction"], atca.run("burgers", waves(3))["prediction"])
    ONE_ARRAY[name](atca.folder / name, waves(3) + 0.01j)
    assert "imaginary part 0.01; save real numbers" in atca.refuses("run", "burgers", name, "-o", "out.npz")


def test_raissis_matlab_file_gives_the_result_of_its_numpy_copy(atca, public_data):
    mat, npy = (public_data / f"burgers_shock.{extension}" for extension in ("mat", "npy"))
    flags = [f"--param=nu={0.01 / np.pi}", "--budget=1"]
    found, expected = (atca.run("burgers", file, *flags, "--regardless") for file in (mat, npy))
    assert found["prediction"].shape == (100, 1, 1, 256)
    assert all(np.array_equal(found[name], expected[name]) for name in expected)
    assert "0.01 apart, but burgers steps by 0.05; use --time-stride 5" in atca.refuses(
        "eval", "burgers", "--data", mat
    )
    found, expected = (atca.json("eval", "burgers", "--data", file, "--time-stride=5", *flags) for file in (mat, npy))
    # Only the array's name differs.
    assert str(found["rows"]).replace("'usol'", "'array'") == str(expected["rows"]) and found["warnings"] == []
    reading = atca.json("inspect", public_data / "KdV.mat")["reading"]
    assert (reading["variables"], reading["frames"], reading["dt"]) == ([{"name": "uu", "axes": "xt"}], 201, 0.005)
    assert "never loads" in atca.refuses("inspect", public_data / "darcy_test_16.pt")


@pytest.mark.parametrize(
    "command",
    [["solve", "burgers", "--samples=3"], ["run", "burgers-recurrent", "in.npy", "--tolerance=0.1"]],
    ids=lambda command: command[0],
)
def test_hdf5_output_has_the_arrays_of_npz_output_and_is_read_back(atca, command):
    # The frames of a sample do not divide the runs in which they are written.
    atca.save("in.npy", waves(30))
    for output in ("made.npz", "made.h5"):
        atca(*command, "--rollout=5", "-o", output)
    expected = atca.load("made.npz")
    with h5py.File(atca.folder / "made.h5") as file:
        assert np.array_equal(file["channel"].asstr(), expected.pop("channel", ["u"]))
        for name, array in expected.items():
            assert file[name].dtype == array.dtype and np.array_equal(file[name][()], array)
    found, expected = (atca.run("burgers", file, "--frames=-1:")["prediction"] for file in ("made.h5", "made.npz"))
    assert np.array_equal(found, expected)


def test_depths_and_initial_predictions_may_come_from_hdf5(atca):
    fields = waves(2) + 0.01 * noise(2, 256)
    atca("run", "burgers", atca.save("in.npy", fields), "-o", "base.h5", "--uniform=0")
    atca("run", "burgers", "in.npy", "-o", "steps.h5", "--budget=0.5")
    found = atca.run("burgers", "in.npy", "--depths=steps.h5", "--initial=base.h5")
    assert np.array_equal(found["steps"], atca.run("burgers", fields, "--budget=0.5")["steps"])

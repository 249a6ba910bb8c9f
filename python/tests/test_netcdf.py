"""NetCDF as xarray and netCDF4 write it: dimensions decide the axes, and stored numbers are unpacked."""

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

from harness import Atca, waves
from layouts import centres, flat, noise, read, save_model, save_model_with_equation

FORMATS = {
    "4": {"engine": "netcdf4"},
    "4 by h5netcdf": {"engine": "h5netcdf"},
    "3 by scipy": {"engine": "scipy"},
    "3 classic": {"engine": "netcdf4", "format": "NETCDF3_CLASSIC"},
    "CDF-5": {"engine": "netcdf4", "format": "NETCDF3_64BIT_DATA"},
}
# Every axis has the same length, so only the names can tell them apart.
U = noise(4, 4, 1, 4, 4)
FIELD = xr.DataArray(U[:, :, 0], {"time": np.arange(4) / 2, "x": centres(4)}, ["sample", "time", "x", "y"], "u")


@pytest.fixture(params=FORMATS.values(), ids=FORMATS)
def write(atca, request):
    def write(arrays, **options):
        arrays.to_netcdf(atca.folder / "in.nc", **request.param, **options)
        return "in.nc"

    return write


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_model(Atca(tmp_path_factory.mktemp("plain")), [4, 4])


@pytest.fixture(scope="module")
def equation(tmp_path_factory):
    return save_model_with_equation(Atca(tmp_path_factory.mktemp("equation")), [4, 4])


def test_space_is_reordered_only_for_a_model_with_an_equation(atca, write, plain, equation):
    turned = FIELD.transpose("time", "y", "sample", "x").rename(time="Time", y="Y", sample="n_samples")
    file = write(turned, unlimited_dims=["Time"])
    assert np.array_equal(read(atca, equation, file), flat(U))
    assert np.array_equal(read(atca, plain, file), flat(U).swapaxes(2, 3))
    assert np.array_equal(read(atca, equation, file, "--axes=txsy"), flat(U).swapaxes(2, 3))
    (warning,) = atca.json("run", equation, file, "-o", "out.npz", "--frames=1")["warnings"]
    assert "is stored in another order than the output, whose grid has the axes x, y" in warning
    # The coordinate follows its dimension, and a dimension without one gives none.
    for model, names in ((equation, ["x", None]), (plain, [None, "x"])):
        reading = atca.json("inspect", file, "--model", model)["reading"]
        assert [one and one["name"] for one in reading["coordinates"]] == names
        assert (reading["dt"], reading["warnings"]) == (0.5, [])


def test_a_placeholder_is_no_array_and_unnamed_dimensions_are_a_plain_array(atca, write):
    expected = atca.run("burgers", waves(2))["prediction"]
    for array in (xr.DataArray(waves(2)[:, None]), xr.DataArray(waves(2), dims=["sample", "x"])):
        file = write(array)
        assert np.array_equal(atca.run("burgers", file)["prediction"], expected)
        assert atca.json("run", "burgers", file, "-o", "out.npz", "--param=nu=0.003")["warnings"] == []
        report = atca.json("inspect", file)
        assert report["format"].startswith("NetCDF")
        assert [one["dimensions"] for one in report["arrays"]] == [list(array.dims)]


@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "int16", "scale_factor": 1e-3, "add_offset": 2.0, "_FillValue": -32768},
        {"dtype": "int32", "scale_factor": 1e-8, "add_offset": -17.0, "_FillValue": 2**31 - 1},
        {"dtype": "int8", "_Unsigned": "true", "scale_factor": 0.03, "add_offset": -4.0, "_FillValue": -1},
        {"dtype": "float32", "_FillValue": -999.0},
        {"dtype": "float32", "missing_value": -999.9, "_FillValue": None},
    ],
    ids=str,
)
def test_packed_values_are_those_that_xarray_reads_and_a_hole_is_refused(atca, write, plain, encoding):
    holed = FIELD.astype("f8")
    holed[3, 1, 2, 0] = np.nan
    file = write(holed, encoding={"u": encoding})
    expected = xr.load_dataarray(atca.folder / file).values[:3, :, None].astype("f4")
    assert np.abs(expected - U[:3]).max() < 0.02
    assert np.array_equal(read(atca, plain, file, "--samples=3"), flat(expected))
    assert "a missing value at index [3, 1, 2, 0]" in atca.refuses("run", plain, file, "-o", "out.npz", "--frames=:")


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_what_netcdf4_never_wrote_is_missing(atca, kind, dtype):
    with netCDF4.Dataset(atca.folder / "in.nc", "w", format=kind) as file:
        file.createDimension("sample", 3)
        file.createDimension("x", 256)
        file.createVariable("u", dtype, ["sample", "x"])[:2] = 1
    assert "a missing value at index [2, 0]" in atca.refuses("run", "burgers", "in.nc", "-o", "out.npz")
    assert len(atca.run("burgers", "in.nc", "--samples=2")["prediction"]) == 2


def test_arrays_are_joined_by_their_dimensions(atca, write):
    mask = xr.DataArray(noise(4, 4, 4, seed=1), dims=["y", "x", "sample"])
    file = write(xr.Dataset({"u": FIELD, "mask": mask}))
    expected = np.concatenate([np.broadcast_to(mask.values.T[:, None, None], U.shape), U], 2)
    assert np.array_equal(read(atca, save_model(atca, [4, 4], 2), file, "--variable=mask,u"), flat(expected))


def test_a_coordinate_names_its_dimension_and_its_bounds_are_no_field(atca, equation):
    arrays = xr.Dataset({"u": (("j", "k", "case", "i"), U[:, :, 0].transpose(3, 1, 0, 2))})
    arrays = arrays.assign_coords(t=("k", np.arange(4) / 2), i=("i", centres(4), {"axis": "X", "bounds": "edges"}))
    arrays = arrays.assign_coords(y=("j", centres(4)), area=(("j", "i"), np.ones((4, 4))))
    arrays.assign(edges=(("i", "end"), np.ones((4, 2)))).to_netcdf(atca.folder / "in.nc", group="run/first")
    assert np.array_equal(read(atca, equation, "in.nc"), flat(U))


def test_a_parameter_may_be_a_dimension_and_may_vary_in_time_only_in_a_run(atca):
    u, nu = waves(4).reshape(2, 2, 256), [0.002, 0.008]
    xr.DataArray(u, {"nu": nu}, ["time", "nu", "x"]).to_netcdf(atca.folder / "in.nc")
    expected = atca.run("burgers", {"u": u[0], "nu": nu})["prediction"]
    assert np.array_equal(atca.run("burgers", "in.nc")["prediction"], expected)
    xr.DataArray(u, {"nu": ("time", nu)}, ["time", "sample", "x"]).to_netcdf(atca.folder / "in.nc")
    assert "`nu` varies along `time`" in atca.refuses("eval", "burgers", "--data=in.nc")
    expected = atca.run("burgers", u[1], "--param=nu=0.008")["prediction"]
    assert np.array_equal(atca.run("burgers", "in.nc", "--frames=1:")["prediction"], expected)


def test_dimensions_that_are_no_field_and_a_falling_coordinate_are_named(atca, plain, equation):
    FIELD.rename(time="member").to_netcdf(atca.folder / "in.nc")
    assert '["sample", "member", "x", "y"]' in atca.refuses("run", plain, "in.nc", "-o", "out.npz")
    FIELD.isel(x=slice(None, None, -1)).to_netcdf(atca.folder / "in.nc")
    assert "`x` in in.nc falls" in atca.refuses("run", equation, "in.nc", "-o", "out.npz")


def test_an_older_file_has_its_dimensions_in_its_scales_alone(atca, equation):
    def write(arrays):
        arrays.to_netcdf(atca.folder / "in.nc")
        with h5py.File(atca.folder / "in.nc", "r+") as file:
            for array in file.values():
                array.attrs.pop("_Netcdf4Coordinates", None)
        return "in.nc"

    turned = FIELD.transpose("y", "time", "x", "sample")
    assert np.array_equal(read(atca, equation, write(turned)), flat(U))
    file = write(xr.Dataset({"u": turned, "v": FIELD}))
    assert "give its axes with --axes" in atca.refuses("run", equation, file, "--variable=u", "-o", "out.npz")


def test_initial_predictions_in_another_order_are_refused(atca, plain, equation):
    first = FIELD.isel(time=0, drop=True)
    first.to_netcdf(atca.folder / "xy.nc")
    first.transpose("sample", "y", "x").to_netcdf(atca.folder / "yx.nc")
    assert np.array_equal(atca.run(equation, "yx.nc", "--initial=xy.nc")["prediction"], U[:, :1])
    assert np.array_equal(atca.run(plain, "yx.nc", "--initial=yx.nc")["prediction"], U[:, :1].swapaxes(3, 4))
    assert "in the order stcxy" in atca.refuses("run", equation, "yx.nc", "--initial=yx.nc", "-o", "out.npz")

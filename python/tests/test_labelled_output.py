"""A result says what it holds, so that xarray and VTK open it, and a run goes on from it."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from torch import nn

from atca import Engine, export
from harness import waves
from oceans import CELL, export_ocean, ocean, stacked

DATA = ocean()
FORMATS = ["npz", "h5", "nc"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("ocean") / "ocean.safetensors"
    export_ocean(path)
    return path


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_xarray_opens_a_result_with_its_coordinates_times_names_and_parameters(atca, model, engine):
    DATA.transpose("x", "time", "y", "sample").to_netcdf(atca.folder / "in.nc")
    expected = atca.run(model, "in.nc", "--rollout=3")["prediction"]
    for output in ("out.nc", "out.h5"):
        atca("run", model, "in.nc", "-o", output, "--rollout=3")
        result = xr.load_dataset(atca.folder / output, engine=engine)
        assert np.array_equal(result.time, pd.date_range("2020-01-01 12:00", periods=3, freq="6h"))
        assert np.array_equal(result.x, DATA.x) and np.array_equal(result.y, DATA.y) and result.x.units == "m"
        assert result.drag.values.tolist() == [0.75, 0.75]
        if output == "out.h5":
            assert result.prediction.dims == ("sample", "time", "channel", "y", "x")
            result = result.prediction.to_dataset("channel").assign(depth=result.static.sel(static_channel="depth"))
        else:
            assert (result.heat.dims, result.heat.units) == (("time", "sample", "y", "x"), "K")
        assert np.array_equal(stacked(result), expected) and np.array_equal(result.depth, DATA.depth)


@pytest.mark.parametrize("samples", [[0, 1], 0])
def test_a_rollout_of_a_dataset_is_the_netcdf_result(atca, model, samples):
    data = DATA.isel(sample=samples)
    data.to_netcdf(atca.folder / "in.nc")
    atca("run", model, "in.nc", "-o", "out.nc", "--rollout=3")
    expected = xr.load_dataset(atca.folder / "out.nc").assign(
        xr.load_dataset(atca.folder / "out.nc", group="refinement")[["steps"]]
    )
    with xr.open_dataset(atca.folder / "in.nc") as lazy:
        found = Engine(model, "cpu").rollout(lazy, 3)
    xr.testing.assert_identical(found.transpose(*expected.heat.dims, ...), expected.transpose(*expected.heat.dims, ...))


@pytest.mark.full
def test_vtk_opens_a_result_as_a_time_series_on_its_grid(atca, model):
    readers = pytest.importorskip("vtkmodules.vtkIONetCDF")
    from vtkmodules.util.numpy_support import vtk_to_numpy
    from vtkmodules.vtkCommonExecutionModel import vtkStreamingDemandDrivenPipeline

    def read(name, variable, frame):
        reader = readers.vtkNetCDFCFReader()
        reader.SetFileName(str(atca.folder / name))
        reader.UpdateInformation()
        times = reader.GetOutputInformation(0).Get(vtkStreamingDemandDrivenPipeline.TIME_STEPS())
        reader.UpdateTimeStep(times[frame])
        grid = reader.GetOutput()
        return times, grid.GetBounds(), vtk_to_numpy(grid.GetPointData().GetArray(variable))

    DATA.isel(sample=0).to_netcdf(atca.folder / "in.nc")
    atca("run", model, "in.nc", "-o", "out.nc", "--rollout=3")
    times, bounds, heat = read("out.nc", "heat", 2)
    assert (times, bounds) == ((12, 18, 24), (0, 7 * CELL, 0, 5 * CELL, 0, 0))
    assert np.array_equal(heat, atca.run(model, "in.nc", "--rollout=3")["prediction"][0, 2, 0].ravel())

    atca(
        "run",
        "navier-stokes",
        atca.save("flow.npy", solved(atca, "navier-stokes", "--refine=1")[0, 0]),
        "-o",
        "flow.nc",
    )
    assert read("flow.nc", "vorticity", 0)[1][1] == pytest.approx(2 * np.pi * 63.5 / 64)

    np.save(atca.folder / "gas.npy", solved(atca, "euler-3d", "--grid=16")[0, 0, :, :, :8, :4])
    atca("run", "euler-3d", "gas.npy", "-o", "gas.nc", "--rollout=2")
    times, bounds, energy = read("gas.nc", "energy", 1)
    assert (times, bounds) == ((2, 4), (0.5, 15.5, 0.5, 7.5, 0.5, 3.5))
    assert np.array_equal(energy, atca.run("euler-3d", "gas.npy", "--rollout=2")["prediction"][0, 1, 4].T.ravel())


def solved(atca, equation, *flags):
    atca("solve", equation, "-o", "solved.npz", *flags)
    return atca.load("solved.npz")["solution"]


class TwoFramesAndAMask(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(5, 2, 3, padding=1)

    def forward(self, x):
        return self.conv(x)


def noisy(atca):
    np.savez(atca.folder / "in.npz", u=waves(2), nu=[0.002, 0.008], x=np.arange(256) / 200)
    return "burgers-dr", "in.npz", 1


def rescaled_gas(atca):
    gas = solved(atca, "euler", "--grid=32", "--samples=2")[..., :16] * np.float32([[[1e-3]], [[0.3]], [[0.3]], [[90]]])
    places = {"x": np.arange(32) * 0.7, "y": np.arange(16) * 0.7, "time": [5, 5 + 1.4 / 300]}
    xr.DataArray(gas, places, ["sample", "time", "channel", "x", "y"], "gas").to_netcdf(atca.folder / "in.nc")
    return "euler", "in.nc", 1


def unnamed_history(atca):
    export(TwoFramesAndAMask(), torch.randn(1, 5, 6, 8), atca.folder / "own.safetensors", dt=6, history=2, static=1)
    DATA[["heat", "flow", "depth"]].to_dataarray().transpose(..., "y", "x").to_netcdf(atca.folder / "in.nc")
    return "own.safetensors", "in.nc", 2


@pytest.mark.parametrize("problem", [noisy, rescaled_gas, unnamed_history])
def test_a_rollout_in_two_halves_through_each_format_is_the_whole_bit_for_bit(atca, problem):
    model, file, history = problem(atca)
    atca("run", model, file, "-o", "whole.npz", "--rollout=6", "--seed=3")
    whole = atca.load("whole.npz")
    for extension in FORMATS:
        atca("run", model, file, "-o", f"half.{extension}", "--rollout=3", "--seed=3")
        atca("run", model, f"half.{extension}", "-o", "rest.npz", f"--frames=-{history}:", "--rollout=3", "--seed=3")
        rest = atca.load("rest.npz")
        assert np.array_equal(rest["prediction"], whole["prediction"][:, 3:]), extension
        assert rest["frame"].tolist() == [4, 5, 6] and rest["time"] == pytest.approx(whole["time"][3:]), extension


def test_a_forced_rollout_of_a_dataset_goes_on_from_its_result(model):
    engine = Engine(model, "cpu")
    whole, half = engine.rollout(DATA, 6), engine.rollout(DATA, 3)
    rest = engine.rollout(half.isel(time=[-2, -1]), 3, forcing={"wind": DATA.wind[:, 4:]})
    xr.testing.assert_equal(rest, whole.isel(time=slice(3, None)))


@pytest.mark.parametrize("problem", [["shallow-water"], ["darcy"], ["potential-flow", "--grid=64"]], ids=str)
def test_what_solve_writes_is_read_alike_from_each_format(atca, problem):
    results = []
    for extension in FORMATS:
        atca("solve", *problem, "-o", f"solved.{extension}", "--samples=2")
        results.append(atca.run(problem[0], f"solved.{extension}")["prediction"])
        assert atca.json("inspect", f"solved.{extension}", "--model", problem[0])["refusal"] is None
    assert np.array_equal(results[0], results[1]) and np.array_equal(results[0], results[2])
    assert xr.load_dataset(atca.folder / "solved.nc").sizes["sample"] == 2


def test_the_steps_of_a_netcdf_result_serve_as_depths(atca):
    atca("run", "burgers", atca.save("in.npy", waves(2)), "-o", "out.nc", "--budget=0.5")
    found = atca.run("burgers", "in.npy", "--depths=out.nc")["prediction"]
    assert np.array_equal(found[:, 0, 0], xr.load_dataset(atca.folder / "out.nc").u[0])


def test_inputs_of_different_times_keep_when_each_started(atca):
    times = pd.to_datetime("2021-05-01") + pd.to_timedelta(np.arange(3) * 50, "ms")
    xr.Dataset({"u": (("time", "x"), waves(3)), "nu": 0.003}, {"time": times}).to_netcdf(atca.folder / "in.nc")
    atca("run", "burgers", "in.nc", "-o", "out.nc", "--rollout=2", "--regardless")
    result = xr.load_dataset(atca.folder / "out.nc", decode_timedelta=False)
    assert np.array_equal(result.start_time, times) and result.time.values.tolist() == [0.05, 0.1]

"""Rollouts with forcings, diagnostics and missing cells, against a loop in PyTorch."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import xarray as xr
from torch import nn

import atca as package
from atca import Engine, export
from atca._datafile import DataFile
from atca.exporting import modelfile
from harness import CPU, CUDA_F32, assert_agrees, mean_error, waves
from oceans import GRID, by_hand, export_ocean, ocean, stacked

DATA = ocean()


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    path = tmp_path_factory.mktemp("ocean") / "ocean.safetensors"
    return path, export_ocean(path)


def inputs(data):
    frames = [data[name][:, frame] for frame in (0, 1) for name in ("heat", "flow")]
    return np.stack([*frames, data.depth, data.wind[:, 1]], 1)


@pytest.mark.parametrize("backend", [CPU, CUDA_F32], ids=str)
def test_a_rollout_takes_its_forcing_from_the_file(atca, made, backend):
    path, module = made
    DATA.to_netcdf(atca.folder / "in.nc")
    found = atca.run(path, "in.nc", "--rollout=7", *backend.flags)["prediction"]
    assert_agrees(found, by_hand(module, DATA, 7), backend.tolerance)
    later = atca.run(path, "in.nc", "--rollout=3", "--frames=2:4", *backend.flags)["prediction"]
    assert_agrees(later, by_hand(module, DATA.isel(time=slice(2, None)), 3), backend.tolerance)


def test_a_forcing_or_a_parameter_may_be_one_number_for_each_frame(atca, made):
    path, module = made
    wind, drag = np.linspace(-1, 1, 8), np.linspace(0.5, 1.5, 8)
    data = DATA.assign(wind=("time", wind), drag=("time", drag))
    data.to_netcdf(atca.folder / "in.nc")
    everywhere = np.broadcast_to(wind[1:, None, None], (2, 7, *GRID)).copy()
    expected = by_hand(module, DATA, 5, everywhere, drag[1:].tolist())
    assert_agrees(atca.run(path, "in.nc", "--rollout=5")["prediction"], expected, 1e-5)
    engine, forcing = Engine(path, "cpu"), {"wind": wind[1:], "drag": drag[1:]}
    assert_agrees(engine.rollout(inputs(DATA), 5, forcing=forcing).prediction, expected, 1e-5)
    assert_agrees(stacked(engine.rollout(data, 5)), expected, 1e-5)
    assert_agrees(stacked(engine.rollout(DATA.drop_vars("wind").isel(time=[0, 1]), 5, forcing=forcing)), expected, 1e-5)


def test_python_takes_a_forcing_field_as_an_array_or_with_its_axes_named(made):
    path, module = made
    engine, expected = Engine(path, "cpu"), by_hand(module, DATA, 4)
    wind = DATA.wind[:, 1:]
    found = engine.rollout(inputs(DATA), 4, forcing={"wind": wind}, parameters={"drag": 0.75})
    assert_agrees(found.prediction, expected, 1e-5)
    turned = wind.transpose("x", "time", "y", "sample")
    assert_agrees(stacked(engine.rollout(DATA.assign(wind=0 * DATA.wind), 4, forcing={"wind": turned})), expected, 1e-5)
    assert_agrees(engine.predict(DATA).prediction, expected[:, 0], 1e-5)


@pytest.mark.parametrize(
    ("forcing", "cause"),
    [
        (None, "needs the forcing `wind` for each frame"),
        ({"wind": np.zeros(2)}, "has 2 frame.s., and the rollout has 3"),
        ({"wind": np.zeros((3, 8, 6))}, "has the shape .3, 8, 6."),
        ({"wind": [0, np.nan, 0]}, "the forcing `wind` holds NaN"),
        ({"wind": [0, 0, 500]}, "`wind` runs from 0 to 500"),
        ({"depth": np.zeros(3)}, "no forcing or parameter `depth`"),
    ],
)
def test_a_forcing_that_is_missing_or_wrong_is_never_frozen(made, forcing, cause):
    with pytest.raises(ValueError, match=cause):
        Engine(made[0], "cpu").rollout(inputs(DATA), 3, forcing=forcing)


def test_a_file_with_too_little_forcing_is_refused(atca, made):
    command = ["run", made[0], "in.nc", "-o", "out.npz", "--rollout=8"]
    DATA.to_netcdf(atca.folder / "in.nc")
    assert "holds the forcing for 7 frames from its input on, and the rollout has 8" in atca.refuses(*command)
    DATA.drop_vars("wind").to_netcdf(atca.folder / "in.nc")
    assert '"wind"' in atca.refuses(*command)
    stacked_already = ["run", made[0], atca.save("in.npy", inputs(DATA)), "-o", "out.npz", "--rollout=2"]
    assert "needs the forcing `wind`" in atca.refuses(*stacked_already)


@pytest.mark.full
def test_an_evaluation_forces_its_rollouts_and_scores_the_diagnostics(atca, made):
    path, module = made
    found, truth = by_hand(module, DATA, 6), stacked(DATA)[:, 2:]
    (row,) = package.eval(path, data=DATA, rollout=6, device="cpu", report=atca.folder / "page.html")["rows"]
    assert row["error"] == pytest.approx(mean_error(found.reshape(12, -1), truth.reshape(12, -1)), rel=1e-5)
    assert [channel["name"] for channel in row["scores"]["channels"]] == ["heat", "flow", "rain"]
    DATA.to_netcdf(atca.folder / "in.nc")
    command = [sys.executable, "-m", "atca.evaluate", path, "--data=in.nc", "--rollout=6", "--device=cpu", "--json"]
    (shared,) = json.loads(subprocess.run(command, cwd=atca.folder, capture_output=True, check=True).stdout)["rows"]
    assert shared["scores"]["rmse"] == pytest.approx(row["scores"]["rmse"], rel=1e-6)
    atca("run", path, "in.nc", "-o", "out.npz", "--rollout=3", "--report=page.html")
    atca("bench", path, "--data=in.nc", "--rounds=1", "--batch=1", "--report=page.html")
    atca("bench", path, "--rounds=1", "--batch=1")


def test_what_is_carried_between_frames_is_the_same_where_the_input_passes_through_the_host(atca):
    flags = ["--rollout=4", "--over-rollout", "--carry=0.5", "--budget=0.5"]
    plain = atca.run("burgers", {"u": waves(2), "nu": 0.004}, *flags)
    frames = np.repeat(waves(2)[:, None], 4, 1)
    xr.Dataset({"u": (("sample", "time", "x"), frames), "nu": ("time", [0.004] * 4)}).to_netcdf(atca.folder / "in.nc")
    forced = atca.run("burgers", "in.nc", *flags)
    assert all(np.array_equal(forced[name], plain[name]) for name in plain)


def test_a_steady_model_takes_its_mask_from_the_holes_too(atca):
    given, solution = (DATA[name][:, 0].where(DATA.depth[0] < 1).values for name in ("heat", "flow"))
    np.savez(atca.folder / "in.npz", input=given, target=solution)
    file, path = DataFile(atca.folder / "in.npz", ["--axes=sxy"]), atca.folder / "steady.safetensors"
    assert [channel["role"] for channel in file.field["channels"]] == ["predicted", "static", "mask"]
    module = Coastal()
    export(module, torch.randn(1, 2, *GRID), path)
    modelfile.write(modelfile.manifest_of(path) | {"field": file.field}, modelfile.weights_of(path), path)
    expected = module(torch.from_numpy(file.first_inputs(range(2)))).detach().numpy()[:, 0]
    found = atca.run(path, "in.npz")["prediction"][:, 0, 0]
    assert np.array_equal(np.isnan(found), np.isnan(solution))
    assert_agrees(found[~np.isnan(found)], expected[~np.isnan(found)], 1e-5)


def test_a_file_for_training_gives_its_roles_and_pairs_each_step_with_its_forcing():
    flags = ["--variable=heat,flow,depth", "--static=1", "--forcing=wind", "--diagnostic=rain", "--history=2"]
    file = DataFile(DATA.assign(seed=3, run_id=7), flags)
    roles = {channel["name"]: channel["role"] for channel in file.field["channels"]}
    assert roles == {
        "heat": "predicted",
        "flow": "predicted",
        "depth": "static",
        "wind": "forcing",
        "rain": "diagnostic",
    }
    assert {key: value for key, value in file.field.items() if key != "channels"} == {
        "axes": ["y", "x"],
        "cell_size": [250, 250],
        "length_unit": "m",
        "time_unit": "hours",
    }
    assert (file.dt, file.static, file.fixed) == (6, 2, {"drag": 0.75, "gravity": 9.81})
    assert np.array_equal(file.first_inputs(range(2)), inputs(DATA))
    assert np.array_equal(file.truths(range(2), range(6)), stacked(DATA)[:, 2:])


class Coastal(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(2, 1, 3, padding=1)

    def forward(self, x):
        return self.conv(x)


def test_cells_that_are_missing_in_every_frame_become_a_mask_and_stay_missing(atca):
    land = xr.DataArray(np.random.default_rng(1).random(GRID) < 0.3, dims=["y", "x"])
    data = (DATA[["heat"]] + 10).where(~land)
    file = DataFile(data)
    heat, mask = file.field["channels"]
    assert mask["role"] == "mask" and heat["fill"] == pytest.approx(float(data.heat[0, 0].mean()))

    module, path = Coastal(), atca.folder / "coastal.safetensors"
    export(module, torch.randn(1, 2, *GRID), path, dt=6, static=1)
    modelfile.write(modelfile.manifest_of(path) | {"field": file.field}, modelfile.weights_of(path), path)
    is_land, frame, expected = torch.from_numpy(land.values), torch.from_numpy(data.heat.values[:, :1]), []
    with torch.no_grad():
        for _ in range(3):
            frame = module(
                torch.cat([frame.masked_fill(is_land, heat["fill"]), (~is_land).expand_as(frame).float()], 1)
            )
            expected.append(frame.masked_fill(is_land, torch.nan))
    expected = torch.stack(expected, 1).numpy()

    data.to_netcdf(atca.folder / "in.nc")
    from_python = stacked(Engine(path, "cpu").rollout(data.isel(time=[0]), 3), ["heat"])
    for found in (atca.run(path, "in.nc", "--rollout=3")["prediction"], from_python):
        assert np.array_equal(np.isnan(found), np.isnan(expected))
        assert_agrees(np.nan_to_num(found), np.nan_to_num(expected), 1e-5)
    assert np.array_equal(Engine(path, "cpu").predict(data.isel(time=0)).prediction, from_python[:, 0], equal_nan=True)
    atca("run", path, "in.nc", "-o", "half.nc", "--rollout=2")
    second_half = atca.run(path, "half.nc", "--frames=-1:")["prediction"]
    assert np.array_equal(second_half, from_python[:, 2:], equal_nan=True)

    data.heat[1, 5] = data.heat[1, 5].shift(x=1)
    with pytest.raises(ValueError, match="missing in one frame, and not in the next"):
        DataFile(data).frames(range(2), range(8))

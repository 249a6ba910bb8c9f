"""Data is held against what a model knows of its field. It gives the right result, or an error that names the cause."""

import random
from collections import Counter

import h5py
import numpy as np
import pytest
import scipy.io
import torch
import xarray as xr
from the_well.utils.dummy_data import write_dummy_data
from torch import nn

import layouts
from atca import Engine, export
from atca._datafile import DataFile
from harness import assert_agrees, waves
from oceans import Ocean, export_ocean, ocean

DATA = ocean(frames=4)
CONSERVED = ["density", "momentum_x", "momentum_y", "energy"]
OVERRIDE = "--regardless"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("ocean") / "ocean.safetensors"
    export_ocean(path)
    return path


@pytest.fixture
def gas(atca):
    """Two trajectories of three frames."""
    atca("solve", "euler", "-o", "gas.npz", "--grid=32", "--samples=2", "--rollout=2")
    return atca.load("gas.npz")["solution"]


# Each change gives a Dataset, and the words of the error if the result cannot be had.


def shuffled(data, draw):
    return data[draw.sample([*data.data_vars], len(data.data_vars))].transpose(*draw.sample([*data.dims], 4)), None


def stacked_as_channels(data, draw):
    names = draw.sample(["heat", "flow", "wind", "depth", "rain"], 5)
    state = data[names].to_dataarray("variable").drop_attrs(deep=False)
    return data.drop_vars(names).assign(state=state, variable_units=("variable", [data[n].units for n in names])), None


def respelt(data, draw):
    name = draw.choice(["heat", "flow", "wind", "depth"])
    data.flow.attrs["units"] = draw.choice(["m/s", "m s**-1", "metres/second"])
    return data.rename({name: name.upper()}), None


def other_dimension_names(data, draw):
    x, y = draw.choice([("lon", "lat"), ("west_east", "south_north"), ("X", "Y")])
    return data.rename(x=x, y=y, sample=draw.choice(["run", "member"])), None


def in_kilometres(data, draw):
    return data.assign_coords({axis: (axis, data[axis].values / 1e3 + 40, {"units": "km"}) for axis in "xy"}), None


def on_another_clock(data, draw):
    unit, step = draw.choice([("seconds", 21600), ("days", 0.25), ("minutes", 360)])
    times = draw.choice([0, 1.7e9]) / 21600 * step + step * np.arange(4.0)
    return data.assign_coords(time=("time", times, {"units": f"{unit} since 1970-01-01"})), None


def renamed(data, draw):
    name = draw.choice(["heat", "flow", "wind", "depth"])
    return data.rename({name: "salt"}), f'"{name}"'


def in_other_units(data, draw):
    return data.assign(heat=data.heat.assign_attrs(units="degC")), "is in degC, but ocean takes it in K"


def rescaled(data, draw):
    name = draw.choice(["heat", "flow", "wind", "depth"])
    return data.assign({name: data[name].copy(data=data[name].values * 100)}), f"`{name}` runs from"


def on_other_cells(data, draw):
    axis = draw.choice("xy")
    return data.assign_coords({axis: (axis, 2 * data[axis].values, {"units": "m"})}), "but ocean was trained on 250 m"


def stretched(data, draw):
    return data.assign_coords(x=("x", 1750 * np.linspace(0, 1, 8) ** 2, {"units": "m"})), "unevenly spaced"


def mirrored(data, draw):
    return data.isel({draw.choice("xy"): slice(None, None, -1)}), "sees a mirror image"


def retimed(data, draw):
    unit = draw.choice(["days", "seconds"])
    times = ("time", 6.0 * np.arange(4), {"units": f"{unit} since 2020-01-01"})
    return data.assign_coords(time=times), f"are 6 {unit} apart, but ocean steps by 6 hours"


def with_a_gap(data, draw):
    times = ("time", 1.7e9 + 21600.0 * np.array([0, 1, 2, 4]), {"units": "seconds since 1970-01-01"})
    return data.assign_coords(time=times), "unevenly spaced"


def on_another_planet(data, draw):
    return data.assign_attrs(gravity=3.71), "gravity is 3.71 in in.nc, but ocean was trained only at 9.81"


FAULTS = [
    renamed,
    in_other_units,
    rescaled,
    on_other_cells,
    stretched,
    mirrored,
    retimed,
    with_a_gap,
    on_another_planet,
]


@pytest.mark.full
def test_each_form_of_a_labelled_file_gives_the_clean_result_or_an_error_that_names_the_cause(atca, model):
    DATA.to_netcdf(atca.folder / "in.nc")
    clean, outcomes = atca.run(model, "in.nc", "--rollout=3")["prediction"], Counter()
    for case in range(120):
        draw, data, cause = random.Random(case), DATA.copy(deep=True), None
        fault = draw.choice(FAULTS) if case % 2 else None
        changes = [change for change in (in_kilometres, on_another_clock) if draw.random() < 0.5]
        if fault in (on_other_cells, stretched):
            changes = changes[-1:] if on_another_clock in changes else []
        changes += [fault] if fault else []
        changes += [draw.choice([respelt, stacked_as_channels])] if fault is not renamed else []
        changes += [shuffled] * (stacked_as_channels not in changes) + [other_dimension_names] * (draw.random() < 0.5)
        for change in changes:
            data, found = change(data, draw)
            cause = cause or found
        data.to_netcdf(atca.folder / "in.nc", engine=draw.choice(["netcdf4", "h5netcdf", "scipy"]))

        done = atca.call("run", model, "in.nc", "-o", "out.npz", "--rollout=3")
        about = f"case {case}, {[change.__name__ for change in changes]}: {done.stderr}"
        if cause is None:
            assert done.returncode == 0 and np.array_equal(atca.load("out.npz")["prediction"], clean), about
        else:
            assert done.returncode == 1 and cause.lower() in done.stderr.lower(), about
        outcomes[fault] += 1
    assert len(outcomes) == len(FAULTS) + 1


@pytest.mark.parametrize("fault", [in_other_units, rescaled, on_other_cells, retimed, on_another_planet])
def test_one_flag_turns_a_mismatch_into_a_warning(atca, model, fault):
    data, cause = fault(DATA, random.Random(0))
    data.to_netcdf(atca.folder / "in.nc")
    command = ["run", model, "in.nc", "-o", "out.nc", "--rollout=2"]
    assert OVERRIDE in atca.refuses(*command)
    assert cause in " ".join(atca.json(*command, OVERRIDE)["warnings"])
    assert cause in atca(OVERRIDE, *command).stderr
    data = xr.load_dataset(atca.folder / "in.nc", decode_times=False)
    with pytest.raises(ValueError, match="`regardless`"):
        Engine(model, "cpu").rollout(data, 2)
    with pytest.warns(UserWarning, match=cause.replace("in.nc", "the Dataset")):
        Engine(model, "cpu", regardless=True).rollout(data, 2)


def test_names_that_are_not_the_models_need_their_order_to_be_given(atca, gas):
    expected = atca.run("euler", gas[:, 0])["prediction"]
    state = xr.DataArray(gas[:, 0], {"variable": list("dcba")}, ["sample", "variable", "x", "y"], "state")
    state.to_netcdf(atca.folder / "in.nc")
    assert f"but euler takes {CONSERVED}".replace("'", '"') in atca.refuses("run", "euler", "in.nc", "-o", "out.npz")
    state.to_dataset("variable").to_netcdf(atca.folder / "in.nc")
    assert np.array_equal(atca.run("euler", "in.nc", "--variable=d,c,b,a")["prediction"], expected)
    pyro = {"density": gas[:, 0, 0], "energy": gas[:, 0, 3], "x-momentum": gas[:, 0, 1], "y-momentum": gas[:, 0, 2]}
    assert np.array_equal(atca.run("euler", pyro)["prediction"], expected)
    assert np.array_equal(atca.run("euler", pyro, "--variable", ",".join(pyro))["prediction"], expected)


@pytest.mark.parametrize(("length", "speed", "density"), [(32, 1, 1), (1, 340, 1.2e-3), (3e18, 1e6, 1e-24)])
def test_pdebenchs_primitive_variables_in_any_units_give_the_prediction_of_the_conserved_ones(
    atca, gas, length, speed, density
):
    rho, x, y, energy = np.moveaxis(gas.astype("f8"), 2, 0)
    pressure = 0.4 * (energy - (x**2 + y**2) / rho / 2)
    arrays = {"density": rho * density, "pressure": pressure * density * speed**2, "Vx": x / rho * speed}
    places = dict.fromkeys(["x-coordinate", "y-coordinate"], layouts.centres(32, 0, length))
    dt = 2 * length / 32 / speed
    layouts.write_hdf5(
        atca.folder / "in.h5", arrays | {"Vy": y / rho * speed, "t-coordinate": dt * np.arange(4)} | places
    )
    atca("run", "euler", "in.h5", "-o", "found.npz", "--rollout=2", "--uniform=1")
    found = atca.load("found.npz")
    units = density * np.array([1, speed, speed, speed**2])[:, None, None]
    # The density is rescaled by a power of two, so the networks see a gas that is up to 41% thinner or denser.
    seen = density * 2 ** np.round(np.log2(1.1 / density / rho[:, 0].mean((1, 2))))[:, None, None, None]
    expected = atca.run("euler", gas[:, 0] * seen, "--rollout=2", "--uniform=1")["prediction"] / seen[:, None]
    assert_agrees(found["prediction"] / units, expected, 1e-4)
    assert found["channel"].tolist() == CONSERVED and found["time"] == pytest.approx([dt, 2 * dt], rel=1e-5)


def test_a_gas_whose_waves_are_too_slow_or_whose_gamma_differs_is_refused(atca, gas):
    command = ["run", "euler", "in.npz", "-o", "out.npz"]
    np.savez(atca.folder / "in.npz", solution=gas, dt=0.2)
    assert "the cell size over the time step is 5, but the energy of this gas needs about 4.9" in atca.refuses(*command)
    np.savez(atca.folder / "in.npz", solution=gas, dt=2, gamma=5 / 3)
    assert "gamma is 1.6666666, but euler was trained only at 1.4" in atca.refuses(*command)
    np.savez(atca.folder / "in.npz", solution=gas, dt=2, x=np.arange(32), y=2 * np.arange(32))
    assert "those of euler are square" in atca.refuses(*command)


def test_a_thin_gas_has_the_mass_of_an_ordinary_one_and_each_sample_has_its_own_scale(gas):
    engine, scales = Engine("euler", "cpu"), np.float32([2**-10, 1])[:, None, None, None]
    assert np.array_equal(engine.predict(gas[:, 0] * scales).prediction, engine.predict(gas[:, 0]).prediction * scales)
    own, thin = (engine.rollout(gas[:, 0] * scale, 3).prediction[:, -1, 0].sum() / scale for scale in (1, 1e-3))
    assert thin == pytest.approx(own, rel=2e-3)


def test_a_body_of_any_size_in_any_place_has_the_same_pressure(atca):
    atca("solve", "potential-flow", "-o", "bodies.npz", "--samples=2", "--grid=512")
    clouds, truth = (atca.load("bodies.npz")[name] for name in ("input", "target"))
    engine = Engine("potential-flow", "cpu")
    own_error = np.linalg.norm(engine.predict(clouds).prediction - truth)
    for size, place in [(10, 0), (0.01, 0), (1, 25)]:
        moved = np.concatenate([size * clouds[:, :3] + place, clouds[:, 3:]], 1)
        assert np.linalg.norm(engine.predict(moved).prediction - truth) < 1.3 * own_error


def test_one_cell_far_outside_or_a_channel_far_too_small_or_an_unwritten_sample_is_refused(atca, gas):
    spiked = waves(300)
    spiked[123, 45] = 40
    with pytest.raises(ValueError, match=r"`u` runs from .* to 40 in the input, far outside the -1.2 to 1.2"):
        Engine("burgers", "cpu").predict(spiked)
    with pytest.raises(ValueError, match=r"`a` runs from 0.01 to 0.01 in the input, far outside the 3 to 12"):
        Engine("darcy", "cpu").predict(np.full((64, 64), 0.01))
    with h5py.File(atca.folder / "in.h5", "w") as file:
        file.create_dataset("solution", (2, 1, 4, 32, 32), "f4")[0] = gas[0, :1]
    assert "the density falls to 0 in sample 1" in atca.refuses("run", "euler", "in.h5", "-o", "out.npz", OVERRIDE)


def test_a_fourier_model_takes_any_grid_on_its_own_domain_and_no_other_domain(atca):
    def run(cells, length):
        np.savez(atca.folder / "in.npz", u=waves(1, cells), x=np.arange(cells) * length / cells)
        return atca.call("run", "kdv", "in.npz", "-o", "out.npz")

    assert run(512, 128).returncode == 0
    assert "`x` in in.npz spans 256, but kdv was trained on a domain of 128" in run(512, 256).stderr


@pytest.mark.parametrize("write", [np.savez, layouts.write_hdf5, scipy.io.savemat], ids=lambda write: write.__name__)
def test_times_far_from_zero_keep_their_step_and_show_their_gaps(tmp_path, write):
    def step(times):
        path, arrays = tmp_path / "in.npz", {"u": waves(9), "t": times}
        write(path, **arrays) if write is np.savez else write(str(path), arrays)
        return DataFile(path, ["--axes=tx"]).dt

    assert (step(1.7e9 + 60 * np.arange(9.0)), step(738000 + 0.01 * np.arange(9))) == (60, 0.01)
    assert step(1.7e9 + 60.0 * np.array([0, 1, 2, 3, 5, 6, 7, 9, 10])) is None


def test_the_wells_boundaries_and_vectors_are_part_of_its_description(atca, tmp_path):
    periodic = layouts.save_model(atca, [32, 32], 2, 1 / 9)
    write_dummy_data(tmp_path / "well.hdf5")
    field = DataFile(tmp_path / "well.hdf5").field
    assert field["boundaries"] == [["periodic"] * 2] * 2
    assert [(one["name"], one["axis"]) for one in field["channels"]] == [("field_x", 0), ("field_y", 1)]
    atca.run(periodic, tmp_path / "well.hdf5")
    with h5py.File(tmp_path / "well.hdf5", "r+") as file:
        conditions = file["boundary_conditions"]
        conditions.copy("y_periodic", "y_open")
        for name, kind, end in [("y_periodic", "WALL", 0), ("y_open", "OPEN", 31)]:
            conditions[name].attrs["bc_type"] = kind
            conditions[name]["mask"][:] = np.arange(32) == end
    assert DataFile(tmp_path / "well.hdf5").field["boundaries"] == [["periodic"] * 2, ["wall", "open"]]
    message = atca.refuses("run", periodic, tmp_path / "well.hdf5", "-o", "out.npz")
    assert "the sides of `y`" in message and "are [wall,open], but those of made are [periodic,periodic]" in message


def test_inspect_shows_the_description(atca, model):
    text = atca("inspect", model).stdout
    for fact in ["heat, predicted, in K", "wind, forcing", "rain, diagnostic", "250 by 250 m", "gravity", "6 hours"]:
        assert fact in text
    assert [channel["name"] for channel in atca.json("inspect", "euler")["field"]["channels"]] == CONSERVED


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"forcing": ["wind"]}, "need `channels`"),
        ({"channels": ["heat"], "diagnostics": ["rain"]}, "`channels` has 1 names"),
        ({"channels": list("abcd"), "diagnostics": ["e"], "forcing": ["a"]}, r"only \['c', 'd'\] follow the frames"),
        ({"channels": list("abcd"), "diagnostics": ["e"], "units": {"f": "K"}}, "none of the named channels"),
        ({"channels": list("abcc"), "diagnostics": ["e"]}, "two channels called `c`"),
    ],
)
def test_export_refuses_a_description_that_does_not_fit(tmp_path, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        export(
            Ocean(), (torch.randn(2, 6, 6, 8), torch.ones(2)), tmp_path / "m.safetensors", dt=6, history=2, **arguments
        )


def test_a_steady_model_finds_its_inputs_and_its_solution_by_name(atca):
    module = nn.Conv1d(2, 1, 1)
    export(module, torch.randn(1, 2, 8), atca.folder / "m.safetensors", channels=["k", "f"], outputs=["p"])
    k, f = layouts.noise(2, 3, 8)
    p = module(torch.from_numpy(np.stack([k, f], 1))).detach().numpy()
    np.savez(atca.folder / "in.npz", p=p[:, 0], f=f, k=k)
    assert_agrees(atca.run("m.safetensors", "in.npz")["prediction"][:, 0], p, 1e-6)
    assert atca.json("inspect", "in.npz", "--model=m.safetensors")["reading"]["targets"] == [
        {"name": "p", "axes": "sx"}
    ]

"""Published layouts are read as their publishers mean them. Any other is read one way, or the choice is asked for."""

import h5py
import numpy as np
import pytest
import scipy.io
import torch
from the_well.utils.dummy_data import write_dummy_data
from torch import nn

import layouts
from atca.nn.pipeline import Parameter
from harness import assert_agrees, mean_error, waves
from layouts import flat, noise, read, save_model, write_hdf5, write_matlab_73

QUICK = ["--uniform=1", "--budget=1", "--policy=learned"]


def fno(write):
    return lambda path, u: write(path, {"a": u[:, 0, 0], "u": np.moveaxis(u[:, :, 0], 1, -1), "t": [0.5, 1, 1.5, 2]})


# Samples and frames are equally many, so only the layout can tell them apart.
@pytest.mark.parametrize(
    ("write", "frame", "layout"),
    [
        (layouts.pdebench_burgers, (1, 4), "PDEBench 1D"),
        (layouts.pdebench_shallow_water, (1, 4, 6), "PDEBench groups"),
        (layouts.pdebench_incompressible, (2, 4, 6), "PDEBench incompressible flow"),
        (layouts.pdebench_compressible, (4, 4, 6), "PDEBench compressible flow"),
        (layouts.pdebench_compressible, (5, 4, 6, 8), "PDEBench compressible flow"),
        (fno(lambda path, arrays: scipy.io.savemat(path, arrays, appendmat=False)), (1, 4, 6), "FNO trajectories"),
        (fno(write_matlab_73), (1, 4, 6), "FNO trajectories"),
    ],
)
def test_a_published_layout_needs_no_flags_and_is_sliced_by_them(atca, write, frame, layout):
    u, model = noise(4, 4, *frame), save_model(atca, frame[1:], frame[0])
    write(atca.folder / "data", u)
    reading = atca.json("inspect", "data")["reading"]
    found = [reading[name] for name in ("layout", "samples", "frames", "channels", "grid", "dt")]
    assert found == [layout, 4, 4, frame[0], list(frame[1:]), 0.5]
    assert np.array_equal(read(atca, model, "data"), flat(u))
    assert np.array_equal(atca.run(model, "data")["prediction"], u[:, :1])
    flags = ["--samples=1:-1", "--frames=1:", "--time-stride=2", "--space-stride=2", "--regardless"]
    part = read(atca, model, "data", *flags)
    assert np.array_equal(part, flat(u[1:-1, 1::2, :, *[slice(None, None, 2)] * len(frame[1:])]))


def test_variables_join_as_channels_and_a_constant_one_is_repeated(atca):
    u = noise(2, 3, 2, 4, 6)
    file = layouts.pdebench_incompressible(atca.folder / "in.h5", u)
    expected = np.concatenate([2 * u[:, :, :1], np.repeat(3 * u[:, :1], 3, 1), u], 2)
    model = save_model(atca, [4, 6], 5)
    assert np.array_equal(read(atca, model, file, "--variable=particles,force,velocity"), flat(expected))
    assert "gives 2 channels, but made takes 5" in atca.refuses("run", model, file, "-o", "out.npz")


def test_the_wells_own_dummy_file(atca):
    write_dummy_data(atca.folder / "well.hdf5")
    with h5py.File(atca.folder / "well.hdf5") as file:
        field, constant = np.moveaxis(file["t1_fields/field"], -1, 2), file["t0_fields/constant_field"][()]
    reading = atca.json("inspect", "well.hdf5")["reading"]
    assert (reading["layout"], reading["samples"], reading["frames"], reading["channels"]) == ("The Well", 2, 10, 2)
    assert reading["dt"] == pytest.approx(1 / 9, rel=1e-5)
    assert {one["name"]: one["min"] for one in reading["parameters"]} == {"a": 0.25, "b": 0.75}
    model = save_model(atca, [32, 32], 3, 1 / 9, parameters=[Parameter("a", 1, 0.5, 2)])
    expected = np.concatenate([field, np.broadcast_to(constant[:, None, None], (2, 10, 1, 32, 32))], 2)
    assert np.array_equal(read(atca, model, "well.hdf5", "--variable=field,constant_field"), flat(expected))
    report = atca.json("eval", model, "--data=well.hdf5", "--variable=field,constant_field", "--rollout=1")
    assert report["rows"][0]["error"] == pytest.approx(mean_error(expected[:, 0], expected[:, 1]), rel=1e-5)
    assert report["warnings"] == ["a is outside 0.5 to 2, the range that made was trained on"]


def test_the_wells_tensors_are_flattened_and_its_constant_axes_filled(atca):
    write_dummy_data(atca.folder / "well.hdf5")
    stress = noise(10, 1, 32, 2, 2)
    with h5py.File(atca.folder / "well.hdf5", "r+") as file:
        file["t2_fields"].attrs["field_names"] = ["stress"]
        flags = {"sample_varying": False, "time_varying": True, "dim_varying": [False, True]}
        file.create_dataset("t2_fields/stress", data=stress).attrs.update(flags)
    expected = np.broadcast_to(np.moveaxis(stress.reshape(10, 1, 32, 4), -1, 1), (2, 10, 4, 32, 32))
    assert np.array_equal(read(atca, save_model(atca, [32, 32], 6, 1 / 9), "well.hdf5")[:, 2:], flat(expected))


def test_a_well_field_is_found_by_its_name_though_the_boundaries_have_arrays_of_that_name(atca):
    write_dummy_data(atca.folder / "well.hdf5")
    with h5py.File(atca.folder / "well.hdf5", "r+") as file:
        assert "mask" in file["boundary_conditions/x_periodic"]
        file.move("t0_fields/constant_field", "t0_fields/mask")
        file["t0_fields"].attrs["field_names"] = ["mask"]
        mask = file["t0_fields/mask"][()]
    found = read(atca, save_model(atca, [32, 32], 3, 1 / 9), "well.hdf5", "--variable=field,mask", "--frames=1")
    assert np.array_equal(found[:, 2], mask)


@pytest.mark.parametrize("frame", [(1, 8), (1, 4, 4)], ids=str)
def test_pdearenas_coordinates_for_each_trajectory_tell_samples_from_frames(atca, frame):
    u, model = noise(3, 3, *frame), save_model(atca, frame[1:])
    file = layouts.pdearena(atca.folder / "in.h5", u)
    assert np.array_equal(read(atca, model, file), flat(u))
    reading = atca.json("inspect", file, "--model", model)["reading"]
    assert (reading["dt"], reading["coordinates"][0]["name"], reading["warnings"]) == (0.5, "test/x", [])
    with h5py.File(file, "r+") as opened:
        del opened["test/t"]
    assert atca.json("inspect", file, "--model", model)["reading"]["dt"] == 0.5


def test_trajectories_that_differ_in_time_step_or_length_are_not_read_as_the_first(atca):
    u = waves(12).reshape(3, 4, 1, 256)
    file = layouts.pdearena(atca.folder / "in.h5", u, dt=[0.1, 0.05, 0.05], length=2)
    assert "different time steps, such as 0.1 and 0.05" in atca.refuses("eval", "burgers", "--data", file)
    assert "different time steps" in atca("run", "burgers", file, "-o", "out.npz", "--frames=2").stderr
    assert atca.json("inspect", file, "--model=burgers", "--samples=1:")["reading"]["dt"] == 0.05
    layouts.pdearena(file, u, dt=0.05, length=[2, 3, 3])
    assert "choose some that agree with --samples" in atca.refuses("run", "burgers", file, "-o", "out.npz")
    expected = atca.run("burgers", u[1:, 0], "--param=length=3")["prediction"]
    assert np.array_equal(atca.run("burgers", file, "--samples=1:")["prediction"], expected)


@pytest.fixture
def burgers(atca):
    atca("solve", "burgers", "-o", "own.npz", "--samples=2", "--rollout=10", "--dt=0.01", "--param=nu=0.004")
    return atca.load("own.npz")["solution"]


def test_pdebenchs_viscosity_is_its_attribute_over_pi(atca, burgers):
    file = layouts.pdebench_burgers(atca.folder / "in.h5", burgers, 0.01, 0.004 * np.pi)
    assert_agrees(*(atca.run("burgers", one, "--frames=1")["prediction"] for one in (file, "own.npz")), 1e-6)
    found, expected = (atca.json("eval", "burgers", "--data", f, "--time-stride=5", *QUICK) for f in (file, "own.npz"))
    assert found["rows"][-1]["error"] == pytest.approx(expected["rows"][-1]["error"], rel=1e-4)
    assert (found["test_samples"], found["warnings"]) == (4, [])


def test_a_file_that_differs_from_the_model_is_named(atca, burgers):
    file = layouts.pdebench_burgers(atca.folder / "in.h5", burgers, 0.01, 0.1, (0, 1))
    assert "0.01 apart, but burgers steps by 0.05; use --time-stride 5" in atca.refuses(
        "eval", "burgers", "--data", file
    )
    command = ["run", "burgers", file, "-o", "out.npz", "--frames=2"]
    assert "0.01 apart" in atca.refuses(*command)
    domain, step, viscosity = atca.json(*command, "--regardless")["warnings"]
    assert "give the domain the length 1, which was used" in domain
    assert "0.01 apart" in step and "nu is outside 0.001 to 0.01" in viscosity
    assert atca.json("eval", "burgers", "--data", file, "--time-stride=5", *QUICK)["warnings"] == [domain, viscosity]
    first, second = atca.json("inspect", file, "--model=burgers", "--time-stride=5")["reading"]["warnings"]
    assert first == domain and "nu is 0.0318" in second
    np.savez(atca.folder / "short.npz", u=burgers[:, :, 0], T=1.0, t=[0, 0.01, 0.02])
    assert "has 3 times for 11 frames" in atca("inspect", "short.npz", "--model=burgers").stderr
    np.savez(atca.folder / "uneven.npz", u=burgers[0, :4, 0], t=[0, 0.05, 0.1, 0.2])
    assert "unevenly spaced" in atca.refuses("eval", "burgers", "--data=uneven.npz")
    assert atca.json("eval", "burgers", "--data=uneven.npz", "--frames=3", *QUICK)["test_samples"] == 2


def test_a_steady_problem_is_read_from_each_layout_and_has_no_rollout(atca):
    atca("solve", "darcy", "-o", "own.npz", "--samples=2")
    u = atca.load("own.npz")["solution"]
    layouts.pdebench_darcy(atca.folder / "in.h5", u)
    scipy.io.savemat(atca.folder / "in.mat", {"coeff": u[:, 0, 0], "sol": u[:, 1, 0], "Kcoeff": u[:, 0, 0], "beta": 1})
    np.savez(atca.folder / "in.npz", k=u[:, 0], p=u[:, 1], beta=1)
    expected = atca.json("eval", "darcy", "--data=own.npz", *QUICK)
    for name, *flags in (["tensor", "--data=in.h5"], ["sol", "--data=in.mat"], ["p", "--data=in.npz", "--target=p"]):
        for row in expected["rows"]:
            row["scores"]["channels"][0]["name"] = name
        assert atca.json("eval", "darcy", *flags, *QUICK) == expected
    for command in (["run", "darcy", "in.h5", "-o", "out.npz"], ["eval", "darcy", "--data=in.h5"], ["eval", "darcy"]):
        assert "darcy is steady" in atca.refuses(*command, "--rollout=3")
    assert "holds a steady problem, but navier-stokes steps" in atca.refuses("eval", "navier-stokes", "--data=in.h5")
    assert "--target" in atca.refuses("eval", "darcy", "--data=in.npz", "--variable=k")


class Mixing(nn.Module):
    """One channel from several."""

    def __init__(self, *weights):
        super().__init__()
        self.conv = nn.Conv1d(len(weights), 1, 1, bias=False)
        self.conv.weight.data = torch.tensor(weights).view(1, -1, 1)

    def forward(self, a):
        return self.conv(a)


def test_a_target_may_have_other_channels_than_its_input(atca):
    a, b, u = noise(3, 5, 8)
    write_hdf5(atca.folder / "in.h5", {"a": a, "b": b, "u": u})
    model = save_model(atca, [8], 2, None, Mixing(1.0, -2.0))
    (row,) = atca.json("eval", model, "--data=in.h5", "--variable=a,b", "--target=u")["rows"]
    assert row["error"] == pytest.approx(mean_error(a - 2 * b, u), rel=1e-5)


def test_past_frames_are_inputs_and_never_count_as_predictions(atca):
    u, model = noise(3, 7, 1, 8), save_model(atca, [8], 3, module=Mixing(0.25, -0.5, 1.0))
    file, frames = layouts.pdebench_burgers(atca.folder / "in.h5", u), list(u.swapaxes(0, 1)[:3])
    for _ in range(4):
        frames.append(0.25 * frames[-3] - 0.5 * frames[-2] + frames[-1])
    expected = np.stack(frames[3:], 1)
    assert "add --history 3" in atca.refuses("eval", model, "--data", file)
    assert_agrees(atca.run(model, file, "--history=3", "--rollout=4")["prediction"], expected, 1e-6)
    assert_agrees(read(atca, model, file, "--history=3"), flat(0.25 * u[:, :5] - 0.5 * u[:, 1:6] + u[:, 2:]), 1e-6)
    report = atca.json("eval", model, "--data", file, "--history=3")
    assert report["frames"] == 4
    assert report["rows"][0]["error"] == pytest.approx(mean_error(flat(expected), flat(u[:, 3:])), rel=1e-5)


def test_axes_that_could_be_read_two_ways_are_asked_for(atca):
    u, model = noise(3, 5, 1, 8), save_model(atca, [8])
    scipy.io.savemat(atca.folder / "in.mat", {"u": u[:, :, 0].swapaxes(1, 2)})
    message = atca.refuses("eval", model, "--data=in.mat")
    assert "--axes stx (a grid of [5])" in message and "--axes sxt (a grid of [8])" in message
    assert np.array_equal(read(atca, model, "in.mat", "--axes=sxt"), flat(u))
    assert "--axes sxt" in atca.json("inspect", "in.mat")["refusal"]
    assert "u, with the axes sxt" in atca("inspect", "in.mat", "--axes=sxt").stdout
    scipy.io.savemat(atca.folder / "square.mat", {"u": noise(8, 8)})
    assert "--axes xs" in atca.refuses("run", model, "square.mat", "-o", "out.npz")
    np.savez(atca.folder / "timed.npz", u=u[:, :, 0].T, t=np.arange(5) / 2, x=np.arange(8))
    assert np.array_equal(read(atca, model, "timed.npz"), flat(u))


@pytest.mark.parametrize(
    ("shape", "coordinates", "choices"),
    [
        ((8, 8), {"x": 8, "t": 8}, ["tx", "xt"]),
        ((6, 6), {"x": 6, "t": 6}, ["tx", "xt"]),
        ((6, 6), {"x": 6}, ["sx", "xs"]),
        ((3, 3, 8), {"t": 3}, ["stx", "tsx"]),
    ],
)
def test_coordinates_that_fit_two_axes_make_every_command_ask(atca, shape, coordinates, choices):
    np.savez(atca.folder / "in.npz", u=noise(*shape), **{name: np.arange(n) / 2 for name, n in coordinates.items()})
    commands = [
        ["run", save_model(atca, [8]), "in.npz", "-o", "out.npz"],
        ["solve", "burgers", "in.npz", "-o", "out.npz"],
    ]
    commands += [[command, commands[0][1], "--data=in.npz"] for command in ("eval", "bench") if "t" in coordinates]
    for message in (atca.refuses(*command) for command in commands):
        assert all(f"--axes {choice} " in message for choice in choices), message


def test_a_mask_has_the_samples_or_the_frames_of_its_field_or_the_choice_is_asked_for(atca):
    model, flags = save_model(atca, [8, 6], 2), ["--variable=mask,u", "--frames=:"]
    u = noise(4, 3, 1, 8, 6)
    for mask in (noise(4, 1, 1, 8, 6), noise(1, 3, 1, 8, 6), noise(1, 1, 1, 8, 6)):
        write_hdf5(atca.folder / "in.h5", {"u": u[:, :, 0], "mask": mask.squeeze()})
        expected = np.concatenate([np.broadcast_to(mask, u.shape), u], 2)
        assert np.array_equal(read(atca, model, "in.h5", *flags), flat(expected))
    write_hdf5(atca.folder / "in.h5", {"u": u[:3, :, 0], "mask": u[:3, 0, 0]})
    message = atca.refuses("run", model, "in.h5", "-o", "out.npz", *flags)
    assert "`mask`" in message and "--axes sxy " in message and "--axes txy " in message
    assert np.array_equal(read(atca, model, "in.h5", *flags, "--axes=sxy,stxy")[:, 0], u[:3, 0, 0].repeat(3, 0))


def test_a_model_without_an_equation_gets_the_stored_order_that_it_was_trained_on(atca):
    u = noise(3, 1, 4, 6)
    np.savez(atca.folder / "in.npz", u=u, x=layouts.centres(6), y=layouts.centres(4))
    assert np.array_equal(atca.run(save_model(atca, [4, 6]), "in.npz")["prediction"][:, 0], u)
    for model in (save_model(atca, [6, 4]).rename(atca.folder / "xy"), layouts.save_model_with_equation(atca, [4, 6])):
        assert np.array_equal(atca.run(model, "in.npz")["prediction"][:, 0], u.swapaxes(2, 3))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--variable=w"], 'no one array is called `w`; it holds ["u", "v"]'),
        (["--variable=u,v"], "`u` has 3 samples, but `v` has 2"),
        (["--variable=u", "--axes=stx"], "the axes stx do not fit `u`"),
        (["--variable=u", "--axes=sx,sx"], "2 words for 1 array"),
        (["--variable=u", "--axes=xy"], "but burgers is 1D"),
        (["--variable=u", "--samples=3:"], "--samples chooses none of its 3 samples"),
        (["--variable=u", "--history=2"], "no --history of 2"),
    ],
)
def test_a_selection_that_does_not_fit_is_refused(atca, flags, cause):
    write_hdf5(atca.folder / "in.h5", {"u": waves(3), "v": waves(2)})
    assert cause in atca.refuses("run", "burgers", "in.h5", "-o", "out.npz", *flags)


def test_of_several_arrays_the_one_with_the_name_of_the_models_channel_is_read(atca):
    expected = atca.run("burgers", waves(3))["prediction"]
    assert np.array_equal(atca.run("burgers", {"u": waves(3), "v": waves(2)})["prediction"], expected)


def test_flags_for_a_file_are_refused_without_one(atca):
    assert "--data" in atca.refuses("eval", "burgers", "--frames=3")
    assert "need such a file" in atca.refuses("inspect", "burgers", "--samples=3")


def test_a_name_in_a_file_cannot_command_the_terminal(atca):
    write_hdf5(atca.folder / "in.h5", {"a\x1b[2J\nb": waves(3)})
    text = atca("inspect", "in.h5").stdout
    assert "\x1b" not in text and r"a\u{1b}[2J\nb  float32  [3, 256]" in text

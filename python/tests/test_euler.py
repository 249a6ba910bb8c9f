"""The shipped Euler models against their dense rivals, and the figures that compare them."""

import statistics
import subprocess
import sys

import numpy as np
import pytest
import torch
import xarray

from atca.exporting import modelfile
from atca.exporting.lowering import lower
from atca.nn import GasFloors
from harness import CPU, CUDA_F16, CUDA_F32, REFERENCE, ROOT, assert_agrees


def solved(atca, *flags, equation="euler"):
    atca("solve", equation, "-o", "data.npz", *flags)
    return atca.load("data.npz")["solution"].astype(np.float64)


def increment_error(found, truth, before, solution):
    sizes = solution.std((0, 1, 3, 4))[:, None, None]
    error, change = (np.sqrt((((field - truth) / sizes) ** 2).sum((-3, -2, -1))) for field in (found, before))
    return np.mean(error / change)


@pytest.mark.full
def test_the_increment_error_is_that_of_the_predictions_in_bench_and_eval(atca):
    solution = solved(atca, "--grid=64", "--samples=2", "--rollout=3")
    before, truth = (part.reshape(6, 4, 64, 64) for part in (solution[:, :-1], solution[:, 1:]))
    found = atca.run("euler", before.astype(np.float32), "--budget=0.5")["prediction"][:, 0]
    expected = pytest.approx(increment_error(found, truth, before, solution), rel=1e-4)
    flags = ["euler", "--data=data.npz", "--budget=0.5", "--policy=learned", "--against"]
    assert atca.json("eval", *flags)["rows"][-1]["increment_error"] == expected
    assert atca.json("bench", *flags, "--rounds=1")["rows"][-1]["increment_error"] == expected


def test_a_rollouts_increment_error_and_health_are_those_of_its_frames(atca):
    solution = solved(atca, "--grid=64", "--samples=2", "--rollout=4")
    found = atca.run("euler", "data.npz", "--budget=0.5", "--rollout=4")["prediction"].astype(np.float64)
    row = atca.json("eval", "euler", "--data=data.npz", "--budget=0.5", "--rollout=4", "--against")["rows"][-1]
    expected = increment_error(found, solution[:, 1:], solution[:, :-1], solution)
    assert row["increment_error"] == pytest.approx(expected, rel=1e-4)
    density, x, y, energy = np.moveaxis(found, 2, 0)
    drift = np.abs(found.sum((3, 4)) / solution[:, 1:].sum((3, 4)) - 1).max((0, 1))
    pressure = 0.4 * (energy - (x**2 + y**2) / density / 2)
    health = {"min_density": density.min(), "min_pressure": pressure.min(), "mass_drift": drift[0]}
    assert row["gas"] == pytest.approx(health | {"energy_drift": drift[3]}, rel=1e-4)


@pytest.mark.full
def test_bench_interpolates_the_frontier_caches_its_pairs_and_ends_in_plain_words(atca):
    command = ["bench", "euler", "--grid=256", "--pairs=2", "--rounds=1", "--classical"]
    report = atca.json(*command)
    rows = {row["label"]: row for row in report["rows"]}
    (frontier,) = report["frontiers"]
    assert len(frontier["flops_hull"]) >= 2 and report["warnings"] == []
    matched = [saving for saving in frontier["savings"] if saving["flops"]["ratio"]]
    for saving in matched:
        dearer, cheaper = (rows[label] for label in reversed(saving["flops"]["between"]))
        errors, flops = (np.log([dearer[key], cheaper[key]]) for key in ("pooled_error", "total_flops"))
        cost = np.exp(np.interp(np.log(saving["error"]), errors, flops))
        assert saving["flops"]["ratio"] == pytest.approx(cost / rows[saving["adaptive"]]["total_flops"])
    assert max(saving["flops"]["ratio"] for saving in matched) > 1
    same_grid, finer = report["classical"]
    assert finer["increment_error"] < 0.3 * same_grid["increment_error"]

    # The two pairs lie a quarter and three quarters of the way through the first two trajectories.
    (cached,) = (atca.folder / "cache/test-sets").iterdir()
    solution = solved(atca, "--grid=256", "--samples=2", "--rollout=19", "--test-set")
    assert np.array_equal(atca.load(cached)["solution"], [solution[0, 6:8], solution[1, 18:20]])
    written = cached.stat().st_mtime_ns
    assert "the best dense network of the same pooled error" in atca(*command).stdout.splitlines()[-1]
    assert cached.stat().st_mtime_ns == written
    cached.write_bytes(cached.read_bytes()[:1000])
    assert atca.json(*command)["base_error"] == report["base_error"]


@pytest.mark.full
@pytest.mark.parametrize(("name", "grid", "budgets"), [("euler", 256, "0.08,0.16,0.24"), ("euler-3d", 48, "0.16")])
def test_the_estimator_is_cheap_and_spends_better_than_the_gradient_and_chance(atca, name, grid, budgets):
    flags = [f"--grid={grid}", f"--budget=0,{budgets}", "--pairs=4", "--policy=learned,gradient,random", "--against"]
    rows = {row["label"]: row for row in atca.json("eval", name, *flags)["rows"]}
    errors = [
        statistics.geometric_mean(rows[f"{policy} b={budget}"]["increment_error"] for budget in budgets.split(","))
        for policy in ("learned", "gradient", "random")
    ]
    assert errors == sorted(errors)
    assert 0 < rows["learned b=0"]["refine_flops"] < 0.1 * rows["base"]["total_flops"]


@pytest.mark.full
@pytest.mark.parametrize(("name", "grid"), [("euler", 48), ("euler-3d", 16)])
def test_f16_on_cuda_predicts_the_cpus_increment(atca, name, grid):
    before = solved(atca, f"--grid={grid}", equation=name)[:, 1].astype(np.float32)
    expected = atca.run(name, before, "--budget=0.5")
    found = atca.run(name, before, "--depths", atca.save("k.npy", expected["steps"]), *CUDA_F16.flags)
    assert_agrees(found["prediction"][:, 0] - before, expected["prediction"][:, 0] - before, CUDA_F16.tolerance)


def test_a_prediction_takes_the_models_own_threshold_on_any_grid_without_a_warning(atca):
    field = solved(atca, "--grid=160")[0, 0, :, :, :120].astype(np.float32)
    assert atca("run", "euler", atca.save("in.npy", field), "-o", "out.npz").stderr == ""
    steps = atca.load("out.npz")["steps"]
    threshold = modelfile.manifest_of("euler")["suggested"]["threshold"]
    assert 0 < steps.mean() < 1
    assert np.array_equal(steps, atca.run("euler", field, f"--threshold={threshold}")["steps"])
    assert "only a preset or a local model" in atca.refuses("eval", "navier-stokes", "--grid=128")


def test_an_input_in_other_units_is_refused(atca):
    field = solved(atca, "--grid=32")[0, 0].astype(np.float32)
    field[1] *= 1000
    assert "`momentum_x` runs from" in atca.refuses(
        "run", "euler-dense-16", atca.save("in.npy", field), "-o", "out.npz"
    )


def test_a_gas_stored_as_y_by_x_is_turned_and_cells_of_another_size_change_the_time_step(atca):
    field = solved(atca, "--grid=32")[0, 0, :, :, :16].astype(np.float32)
    places = {"x": np.arange(32) / 32, "y": np.arange(16) / 32}
    stored = xarray.DataArray(field, dims=["channel", "x", "y"], coords=places, name="gas")
    stored.transpose("channel", "y", "x").to_netcdf(atca.folder / "gas.nc")
    assert np.array_equal(atca.run("euler", field)["prediction"], atca.run("euler", "gas.nc")["prediction"])
    assert atca.load("out.npz")["dt"] == 2 / 32


def test_without_its_balls_a_problem_is_its_smooth_background(atca):
    blast, smooth = (
        solved(atca, "--grid=32", *flags, equation="euler-3d")[0, 0] for flags in ([], ["--param=balls=0"])
    )
    assert smooth[4].max() < 2.7 and blast[4].max() > 4
    assert np.mean(np.isclose(blast, smooth, atol=1e-3)) > 0.9


@pytest.mark.parametrize(("equation", "grid"), [("euler", 32), ("euler-3d", 12)])
def test_the_varied_family_is_a_physical_gas_of_many_densities_that_keeps_its_mass(atca, equation, grid):
    flags = [f"--grid={grid}", "--samples=16", "--rollout=2"]
    blasts = solved(atca, *flags, equation=equation)
    varied = solved(atca, *flags, "--varied", equation=equation)
    density, *momenta, energy = np.moveaxis(varied, 2, 0)
    assert (density > 0).all() and (energy > np.square(momenta).sum(0) / density / 2).all()
    masses = density.reshape(16, 3, -1).mean(-1)
    np.testing.assert_allclose(masses[:, -1], masses[:, 0], rtol=1e-5)
    assert density.min() < blasts[:, :, 0].min() / 2
    assert "only euler and euler-3d" in atca.refuses("solve", "burgers", "--varied", "-o", "no.npz")


@pytest.mark.parametrize("equation", ["euler", "euler-3d"])
def test_the_solver_keeps_its_buffers_off_the_stack_where_many_threads_would_nest_them(atca, equation):
    atca("solve", equation, "-o", "data.npz", "--grid=16", "--samples=1", "--threads=2", RUST_MIN_STACK=80 * 1024)
    assert np.isfinite(atca.load("data.npz")["solution"]).all()


def test_the_four_quadrants_are_solved_symmetrically(atca):
    subprocess.run(
        [sys.executable, ROOT / "python/examples/quadrants.py", atca.folder / "in.npy", "--grid=48"], check=True
    )
    first, *_, last = solved(atca, "in.npy", "--rollout=4")[0]
    assert_agrees(last[0], last[0].T, 1e-2)
    assert np.abs(last[0] - first[0]).max() > 0.2


def euler_with(atca, bounds):
    """The shipped model, with these bounds in place of its own."""
    manifest, weights = modelfile.manifest_of("euler"), modelfile.weights_of("euler")
    example = {"u0": torch.ones(2, 4, 8, 8), "params": torch.full((2, 1, 1, 1), 1.4)}
    manifest["bounds"] = bounds and lower(bounds, example, "given", weights)
    modelfile.write(manifest, weights, atca.folder / "changed.safetensors")
    return atca.folder / "changed.safetensors"


@pytest.mark.parametrize("backend", [REFERENCE, CPU, CUDA_F16], ids=str)
@pytest.mark.parametrize("effort", ["--uniform=0", "--budget=0.5"])
def test_floors_raise_the_density_and_the_pressure_that_are_too_low_and_nothing_else(atca, backend, effort):
    fields = solved(atca, "--grid=40", "--samples=2", "--rollout=2")[:, -1].astype(np.float32)

    def predicted(floors):
        return atca.run(euler_with(atca, floors and GasFloors(**floors)), fields, effort, *backend.flags)["prediction"][
            :, 0
        ]

    free = predicted(None).astype(np.float64)
    density, x, y, energy = free.swapaxes(0, 1)
    floors = {"density": float(np.median(density)), "pressure": float(np.median(0.4 * energy))}
    density = np.maximum(density, floors["density"])
    energy = np.maximum(energy, (x**2 + y**2) / density / 2 + floors["pressure"] / 0.4)
    expected = np.stack([density, x, y, energy], 1)
    assert 0.3 < np.mean(expected[:, [0, 3]] > free[:, [0, 3]]) < 0.7
    assert_agrees(predicted(floors), expected, 1e-6)


def test_floors_must_be_positive():
    with pytest.raises(ValueError, match="a positive `density` and `pressure`"):
        GasFloors(0, 0.1)


@pytest.mark.full
def test_each_command_reports_the_grid_of_the_data_that_it_ran_on(atca):
    solved(atca, "--grid=32", "--samples=1", "--rollout=2")
    flags = ["euler", "--data=data.npz", "--budget=0.5"]
    assert {tuple(row["grid"]) for row in atca.json("bench", *flags, "--rounds=1")["rows"]} == {(32, 32)}
    for command, *more in (["eval", "--against"], ["eval", "--rollout=2", "--against"], ["profile", "--rounds=1"]):
        assert atca(command, *flags, *more).stdout.startswith("euler, 32x32 cells")


def test_given_depths_are_those_of_the_datas_grid_and_not_of_the_models(atca):
    solved(atca, "--grid=32", "--rollout=1")
    flags = ["euler", "--data=data.npz", "--rounds=1", "--depths", atca.save("k.npy", np.eye(4, dtype=int)[None])]
    assert atca.json("profile", *flags)["depth_histogram"][:2] == [12, 4]
    assert atca.json("bench", *flags, "--against")["rows"][-1]["budget"] == 0.25


class Shuffled(torch.nn.Module):
    """Random cell-wise ops, whose results share values and read the channels that others overwrite."""

    def __init__(self, seed):
        super().__init__()
        random = np.random.default_rng(seed)
        self.steps = [(random.integers(6), *random.integers(count, size=2)) for count in range(4, 11)]
        self.results = random.integers(11, size=4)

    def forward(self, u0, params):
        values = list(u0.split(1, 1))
        ops = [torch.add, torch.sub, torch.mul, torch.maximum, lambda x, _: x.tanh(), lambda x, _: params - x]
        for op, left, right in self.steps:
            values.append(ops[op](values[left], values[right]))
        return torch.cat([values[result] for result in self.results], 1)


@pytest.mark.parametrize("seed", range(6))
def test_bounds_of_random_ops_give_what_pytorch_does(atca, seed):
    fields = solved(atca, "--grid=16")[:, -1].astype(np.float32)
    for backend in (CPU, CUDA_F32):
        flags = [fields, "--uniform=0", *backend.flags]
        free = torch.from_numpy(atca.run(euler_with(atca, None), *flags)["prediction"][:, 0])
        found = atca.run(euler_with(atca, Shuffled(seed)), *flags)["prediction"][:, 0]
        np.testing.assert_allclose(found, Shuffled(seed)(free, torch.tensor(1.4)), rtol=1e-5, atol=1e-6)

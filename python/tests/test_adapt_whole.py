"""`atca.adapt` on a user's trajectories: from no base at all, with past frames, and with channels in any units."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xarray

from atca import Engine, adapt, export
from atca._datafile import DataFile
from atca.exporting import modelfile
from atca.nn import CoarseBase, Scaling
from atca.nn.pipeline import Pipeline, Problem
from atca.train.ghosts import Ghosts, parsed
from harness import CUDA_F16, assert_agrees
from surrogates import DT, NAMES, TwoFrames, drifting_discs, pulses, scaled, write_well

pytestmark = pytest.mark.full

QUICK = {"steps": 150, "width": 16, "periodic": True}


def test_a_whole_model_learns_from_a_file_that_is_read_in_slices(atca, monkeypatch, capsys):
    fields, mask = drifting_discs(10, 12, (64, 48))
    well, path = write_well(atca.folder / "gas.hdf5", fields, mask), atca.folder / "mine.safetensors"
    reads, frames = [], DataFile.frames
    monkeypatch.setattr(DataFile, "frames", lambda file, *ranges: reads.append(ranges) or frames(file, *ranges))
    summary = adapt(None, well, path, history=2, static=1, **QUICK)
    assert max(len(samples) * len(times) for samples, times in reads) == 6
    assert list(summary.after) == NAMES and "velocity_y" in capsys.readouterr().out
    assert all(summary.after[name] < 0.8 * summary.before[name] for name in NAMES) and summary.concentration > 0.3

    base, refined = atca.json("eval", path, "--data", well, "--uniform=0", "--budget=0.8", "--policy=learned")["rows"]
    assert refined["increment_error"] < min(0.8 * base["increment_error"], 0.5)
    assert atca.json("bench", path, "--data", well, "--pairs=2", "--rounds=1")["warnings"] == []
    flags = ["--samples=1", "--uniform=2", "--rollout=2"]
    on_cpu, on_gpu = (atca.run(path, well, *flags, *more)["prediction"] for more in ([], CUDA_F16.flags))
    assert_agrees(scaled(on_gpu), scaled(on_cpu), CUDA_F16.tolerance)


def adapted(folder, solution, base=None, steps=200, **options):
    """The summary of a model for these trajectories, and the model."""
    np.savez(folder / "data.npz", solution=solution, dt=0.1, **options.pop("numbers", {}))
    summary = adapt(base, folder / "data.npz", folder / "model.safetensors", **QUICK | {"steps": steps} | options)
    return summary, Engine(folder / "model.safetensors", "cpu")


def test_the_work_follows_the_fronts_and_a_tolerance_holds(tmp_path):
    _, engine = adapted(tmp_path, 1e5 * pulses(40, 9, 256), steps=500, batch=8, max_depth=1)
    before, truth = 1e5 * pulses(40, 2, 256, seed=1).swapaxes(0, 1)
    assert 0 < (engine.predict(before).steps > 0).mean() < 0.3
    assert not engine.predict(np.zeros_like(before)).steps.any()

    def errors(**effort):
        return np.linalg.norm(engine.predict(before, **effort).prediction - truth, axis=(1, 2)) / norms

    norms = np.linalg.norm(truth, axis=(1, 2))
    assert errors(budget=0.3, policy="gain").mean() < 0.5 * errors(budget=0.3, policy="random").mean()
    tolerance = np.sqrt(errors(uniform=0).mean() * errors(uniform=1).mean())
    assert (errors(tolerance=tolerance) <= tolerance).mean() >= 0.85
    assert (
        engine.predict(before, tolerance=tolerance).steps.mean() < engine.predict(before, threshold=0).steps.mean() / 4
    )


@pytest.mark.parametrize("base", [None, lambda a: (a + a.roll(1, 2)) / 2], ids=["whole", "round a base"])
def test_a_faint_trajectory_does_not_raise_the_error(tmp_path, base):
    def error(first):
        solution = pulses(21, 5)
        solution[0] = first(solution[0])
        return adapted(tmp_path, solution, base, max_depth=1, batch=16)[0].after["solution"]

    noise = np.random.default_rng(0).standard_normal((5, 1, 64))
    assert error(lambda _: 1e-4 * noise) < 1.25 * error(lambda usual: usual)


def comes_to_rest():
    solution = pulses(6, 6)
    solution[2, 2:] = 0
    return solution


@pytest.mark.parametrize("base", [None, lambda a: 0.9 * a], ids=["whole", "round a base"])
@pytest.mark.parametrize(
    "solution", [comes_to_rest(), pulses(6, 6, 101), pulses(1, 60)], ids=["rest", "odd grid", "one trajectory"]
)
def test_ordinary_data_trains(tmp_path, solution, base):
    summary, _ = adapted(tmp_path, solution, base, steps=200, max_depth=1, batch=8)
    assert all(after < 0.9 * summary.before[name] for name, after in summary.after.items())


@pytest.mark.parametrize("base", [None, lambda a: 0.9 * a], ids=["whole", "round a base"])
def test_a_channel_of_zeros_stays_zero(tmp_path, base):
    solution = np.concatenate([1e-3 * pulses(6, 6), 0 * pulses(6, 6)], 2)
    summary, engine = adapted(tmp_path, solution, base, steps=4, width=8)
    initial = None if base is None else base(solution[:, 0])
    assert not engine.predict(solution[:, 0], initial=initial, uniform=2).prediction[:, 1].any()
    assert np.isfinite(list(summary.after.values())).all()


@pytest.mark.parametrize("base", [None, lambda a: 0.9 * a], ids=["whole", "round a base"])
def test_a_model_takes_its_description_from_the_data(tmp_path, base):
    height = pulses(4, 3)[:, :, 0]
    variables = {"h": (("run", "time", "x"), height, {"units": "m"})}
    data = xarray.Dataset(variables, {"time": [0.0, 2, 4], "x": np.arange(64) / 4}, {"nu": 0.01, "seed": 7})
    adapt(base, data, tmp_path / "model.safetensors", steps=2, width=8)
    field = modelfile.manifest_of(tmp_path / "model.safetensors")["field"]
    (channel,) = field["channels"]
    assert (channel["name"], channel["unit"], field["cell_size"], field["fixed"]) == ("h", "m", [0.25], {"nu": 0.01})
    assert channel["range"] == pytest.approx([0, height[:3].max()], abs=1e-2)


def test_a_model_between_walls_keeps_its_sum_and_its_bounds_and_leaves_a_still_field_alone(tmp_path, capsys):
    # Diffusion between insulated walls, from a step at a random place.
    random = np.random.default_rng(0)
    frames = [(np.arange(64) < random.integers(1, 64, (20, 1, 1))).astype(np.float32)]
    for _ in range(8):
        padded = np.pad(frames[-1], [(0, 0), (0, 0), (1, 1)], "symmetric")
        frames.append((padded[..., :-2] + 2 * padded[..., 1:-1] + padded[..., 2:]) / 4)
    options = {"periodic": None, "max_depth": 1, "batch": 8}
    adapted(tmp_path, np.stack(frames, 1), steps=1, **options)
    assert "conserved=['solution']" in capsys.readouterr().out
    _, engine = adapted(tmp_path, np.stack(frames, 1), conserved=["solution"], bounds={"solution": (0, 1)}, **options)
    found = engine.rollout(frames[0], 8, uniform=1).prediction
    assert found.min() >= 0 and found.max() <= 1
    assert found[:, -1].sum(2) == pytest.approx(frames[0].sum(2), rel=1e-5)
    assert np.linalg.norm(found[:, -1] - frames[-1]) < 0.5 * np.linalg.norm(frames[0] - frames[-1])
    assert np.abs(engine.rollout(np.full((1, 1, 51), 0.5), 8, uniform=1).prediction - 0.5).max() < 1e-5


def test_training_sees_the_ghost_cells_that_the_engine_makes(tmp_path):
    problem = Problem([12, 8], [False, False], channels=5, dt=1.0, history=2, static=1)
    rules = parsed([("wall", {"values": [2, 3]}), ("open", "wall")], 2, 2)
    network = CoarseBase(Scaling([1.0] * 5, [1.0] * 2, history=2), 6, 1, problem.periodic, level=1)
    field = {"channels": [{"axis": 0}, {"axis": 1}, {"role": "static"}], "boundaries": rules}
    modelfile.save(Pipeline(problem, network), tmp_path / "model.safetensors", "sides", local=True, field=field)
    x = torch.randn(2, 5, 12, 8)
    expected = network(Ghosts(rules, problem, [0, 1, None]).around_input(x, 4))[..., 4:-4, 4:-4].detach()
    assert_agrees(Engine(tmp_path / "model.safetensors", "cpu").predict(x).prediction, expected, 1e-5)


def test_a_number_is_an_input_only_if_it_is_named_and_may_have_any_sign(tmp_path):
    speeds = np.tile([-1, 1], 10)
    solution = np.stack([run[::speed] for run, speed in zip(pulses(20, 5), speeds, strict=True)])
    numbers = {"speed": speeds.astype(float), "seed": np.arange(1.0, 21)}
    with pytest.warns(UserWarning, match=r'`seed` varies.*parameters=\["seed"\]'):
        _, engine = adapted(tmp_path, solution, numbers=numbers, parameters=["speed"], specialist=1, steps=400, batch=8)
    assert [entry["name"] for entry in modelfile.manifest_of(tmp_path / "model.safetensors")["parameters"]] == ["speed"]
    found = engine.predict(solution[:, 0], parameters={"speed": speeds}).prediction
    assert np.linalg.norm(found - solution[:, 1]) < 0.3 * np.linalg.norm(solution[:, 0] - solution[:, 1])
    with pytest.raises(ValueError, match="no parameter `sped`; it has"):
        adapted(tmp_path, solution, numbers=numbers, parameters=["sped"])


@pytest.mark.parametrize("grid", [(64,), (16, 16, 16)])
def test_a_whole_model_trains_on_arrays_in_one_and_three_dimensions(tmp_path, grid):
    fields, _ = drifting_discs(20, 2, grid)
    summary = adapt(None, (fields[:, 0], fields[:, 1]), tmp_path / "mine.safetensors", dt=DT, **QUICK | {"batch": 4})
    assert all(after < 0.95 * summary.before[name] for name, after in summary.after.items())
    assert Engine(tmp_path / "mine.safetensors", "cpu").rollout(fields[:2, 0], 3).prediction.shape == (2, 3, 4, *grid)


def blurred(x):
    return F.avg_pool2d(F.pad(x.roll((1, 1), (2, 3)), [1] * 4, "circular"), 3, 1)


@pytest.mark.parametrize("base", [None, blurred], ids=["whole", "round a base"])
def test_each_channels_error_does_not_depend_on_any_channels_unit(tmp_path, base):
    def errors(units):
        fields = scaled(drifting_discs(30, 2, (16, 16))[0]) * np.reshape(units, (4, 1, 1))
        options = QUICK | {"steps": 300, "batch": 4, "max_depth": 2, "dt": DT}
        # A stage's crops are drawn by the base's errors, so there a mere rounding acts as another seed.
        options |= {} if base else {"specialist": 1}
        summary = adapt(base, (fields[:, 0], fields[:, 1]), tmp_path / "model.safetensors", **options)
        assert all(after < 0.95 * summary.before[name] for name, after in summary.after.items())
        return list(summary.after.values())

    assert errors([1, 1e5, 1, 1e-5]) == pytest.approx(errors([1, 1, 1, 1]), rel=0.05)


@pytest.mark.parametrize("has_base", [False, True])
def test_a_specialist_with_past_frames_is_a_rival_of_the_adaptive_model(atca, has_base):
    fields, mask = drifting_discs(4, 5, (16, 16))
    well, base = write_well(atca.folder / "gas.hdf5", fields, mask), atca.folder / "theirs.safetensors"
    export(TwoFrames(), (torch.from_numpy(fields[:, :2]), torch.from_numpy(mask)), base, dt=DT, history=2, static=1)
    given, options = (base, {}) if has_base else (None, {"history": 2, "static": 1})
    adapt(given, well, atca.folder / "adaptive.safetensors", steps=2, width=8, **options)
    assert adapt(given, well, atca.folder / "k2.safetensors", steps=2, width=8, specialist=2, **options).budget == 2
    assert modelfile.manifest_of(atca.folder / "k2.safetensors")["recipe"]["specialist"]
    record = atca.json("eval", "adaptive.safetensors", "--against=k2.safetensors", "--data", well, "--rollout=3")
    assert [answer["baseline"] for answer in record["answers"]] == ["k2, uniform K=2"]


def test_an_error_that_is_spread_out_is_pointed_out_before_training(tmp_path, capsys):
    x = np.random.default_rng(0).standard_normal((10, 1, 32, 32))
    adapt(lambda a: 0.9 * a, (x, x), tmp_path / "model.safetensors", steps=2, width=8)
    first, *_ = capsys.readouterr().out.splitlines()
    assert first.endswith("adaptivity will not pay.")


@pytest.mark.parametrize(("width", "level"), [(16, 1), (32, 2)])
def test_the_estimator_costs_a_small_part_of_a_step(atca, width, level):
    fields, _ = drifting_discs(4, 2)
    adapt(blurred, (fields[:, 0], fields[:, 1]), atca.folder / "model.safetensors", steps=2, width=width, level=level)
    manifest, weights = (
        read(atca.folder / "model.safetensors") for read in (modelfile.manifest_of, modelfile.weights_of)
    )
    sizes = manifest["recipe"]["estimator"]
    products = {name: tensor.numel() for name, tensor in weights.items() if tensor.dim() == 4}
    estimator = sum(
        count / (sizes["stem_stride"] if "stem" in name else sizes["coarsening"]) ** 2
        for name, count in products.items()
        if name.startswith("estimator")
    )
    assert 0 < estimator < 0.25 * sum(count for name, count in products.items() if name.startswith("step")) / level**2


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("give `dt`", {}),
        ("a rule is periodic, wall", {"dt": DT, "boundaries": "wal"}),
        ("or neither is", {"dt": DT, "boundaries": "wall/periodic"}),
        ("no predicted channel is called `mass`", {"dt": DT, "conserved": ["mass"]}),
        ("give `history` and `static`", {"dt": DT, "history": 2}),
        ("smaller than a patch", {"dt": DT, "patch": 32}),
        ("`residual` needs a base", {"dt": DT, "residual": torch.nn.Identity()}),
        ("`specialist` must be at least 1", {"dt": DT, "specialist": 0}),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, message, options):
    fields, _ = drifting_discs(4, 2, (16, 16))
    with pytest.raises(ValueError, match=message):
        adapt(None, (fields[:, 0], fields[:, 1]), tmp_path / "model.safetensors", **options)
    assert not list(tmp_path.iterdir())

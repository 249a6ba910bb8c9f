"""`atca.adapt` on a user's trajectories: from no base at all, with past frames, and with channels in any units."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from atca import Engine, adapt, export, modelfile
from atca.datafile import DataFile
from harness import CUDA_F16, assert_agrees
from surrogates import DT, NAMES, TwoFrames, drifting_discs, scaled, write_well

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

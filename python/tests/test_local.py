"""Local models: training on crops, and the engine's agreement with PyTorch on any grid."""

import re

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from atca.nn import CoarseBase, Scaling
from atca.train import optimiser, recipe, sizes
from atca.train.batches import Batches, Symmetries
from atca.train.calibration import Measured
from atca.train.clips import Clip
from atca.train.crop_bank import Cutter
from atca.train.recipe import CropBankRecipe
from atca.train.rounding import round_weights
from atca.train.run_directory import RunDirectory
from atca.train.soap import Soap
from harness import CPU, CUDA_F16, CUDA_F32, ROOT, assert_agrees

TINY = {
    "name": "tiny",
    "data": {"samples": 3, "rollout": 4},
    "problem": {"grid": [48, 48]},
    "crop_bank": {"side": 24, "margin": 4, "per_clip": 16},
    "stages": [{"level": 2, "width": 16, "blocks": 1, "kernel": 4}, {"width": 8, "blocks": 1}],
    "base": {"width": 8},
    "schedules": {key: {"steps": 150, "batch": 4} for key in ["base", "refiner", "forecast"]} | {"stability": False},
    "rollouts": 1,
}


def tiny(**changes):
    return recipe.load(ROOT / "python/recipes/euler.toml").varied(TINY).varied(changes)


def cut(frames, periodic, count, scales):
    cutter = Cutter(CropBankRecipe(side=12, margin=2, per_clip=count), periodic, scales)
    return cutter.cut(Clip(frames, torch.zeros(0)), torch.Generator().manual_seed(0))


def test_the_crops_areas_give_the_squared_error_of_the_whole_field():
    frames = 0.05 * torch.randn(2, 2, 40, 30)
    frames[1, :, 10:13] += 1
    crops = cut(frames, [True, True], 3000, [1.0, 3.0])
    # The first frame stands for an error that is even over the field, while most crops lie on the front.
    squares = (crops.frames[:, 0] * crops.inside).square().sum((1, 2, 3))
    assert (crops.areas * squares).mean().item() == pytest.approx(frames[0].square().sum().item(), rel=0.05)
    assert (crops.frames[:, 1].amax((1, 2, 3)) > 0.5).float().mean() > 0.65


@pytest.mark.parametrize(("axes", "level"), [(1, 4), (2, 1), (2, 2), (3, 2)])
def test_a_conserving_network_keeps_those_sums_and_leaves_a_uniform_state_alone(axes, level):
    network = CoarseBase(Scaling([1.0] * 3, [1.0] * 3), 6, 1, [True] * axes, level, conserved=[0, 2]).double()
    a = torch.randn(2, 3, *[8] * axes, dtype=torch.double)
    drifts = (network(a) - a).flatten(2).sum(2).abs()
    assert drifts[:, [0, 2]].max() < 1e-12 and drifts[:, 1].min() > 1e-3
    uniform = torch.ones_like(a)
    assert (network(uniform) - uniform)[:, [0, 2]].abs().max() < 1e-12


@pytest.mark.parametrize(("axes", "level", "conserved"), [(1, 4, []), (2, 4, [0]), (3, 2, [])])
def test_a_balanced_network_keeps_a_uniform_field_uniform_even_with_weights_in_f16(axes, level, conserved):
    scaling = Scaling([1.0] * 3, [1.0] * 3)
    network = CoarseBase(scaling, 6, 1, [True] * axes, level, conserved=conserved, balanced=True)
    round_weights(network)
    assert torch.equal(network.head.weight.half().float(), network.head.weight)
    assert not network.head.means(network.head.weight).any()
    change = (network.double()(torch.ones(1, 3, *[8] * axes, dtype=torch.double)) - 1)[0].flatten(1)
    assert change.std(1).max() < 1e-12 and change[1:].abs().min() > 1e-4


def test_a_channel_counts_as_conserved_only_if_a_source_would_have_shown():
    waves = torch.randn(8, 1, 64)
    centred = waves - waves.mean(2, keepdim=True)
    before = torch.cat([waves, waves, centred, 1e5 + centred, 1e5 + waves, 0 * waves], 1)
    moved, damped = waves.roll(1, 2), 0.9 * centred
    after = torch.cat([moved, 0.9 * moved, damped, 1e5 + damped, 1e5 + moved, 0 * waves], 1)
    assert sizes.conserved(before, after) == [0, 4]


def test_the_threshold_takes_the_steps_that_matter_and_the_margin_covers_a_low_forecast():
    # The first patch gains 99 from the cheap step, the second 8 from both together, and the third next to nothing.
    squares = torch.tensor([[[100, 9, 0.02], [1, 9, 0.01], [1, 1, 0.01]]], dtype=torch.double)
    measured = Measured(squares, squares, 4 * squares, change=1000.0, costs=[1.0, 3.0], cells=24)
    threshold = measured.suggested()["threshold"]
    assert 2 / 1.5 < threshold <= 2 and measured.depths(threshold).flatten().tolist() == [1, 2, 0]
    assert measured.margin() == 2


def test_a_recipe_that_a_model_file_records_with_a_refiner_and_a_finer_level_has_two_stages():
    older = {
        "stages": False,
        "refiner": {"kind": "recurrent", "level": 2, "width": 32, "blocks": 1, "max_depth": 1, "encoder_kernel": 4},
        "finer": {"width": 16},
    }
    joint = {"joint": {"steps": 10000, "batch": 8, "learning_rate": 0.004, "optimiser": "soap"}}
    source = {key: value for key, value in (tiny().source | older).items() if value is not False}
    recorded = recipe.parse(source | {"schedules": joint})
    assert [(stage["width"], stage.get("level", 1)) for stage in recorded.stages] == [(32, 2), (16, 1)]
    assert recorded.schedules.base == recorded.schedules.refiner and recorded.schedules.base.steps == 10000
    assert [stage["width"] for stage in tiny(finer={"width": 4}).stages] == [16, 4]
    assert [len(tiny(**{key: False}).stages) for key in ("refiner", "finer")] == [0, 1]


def test_no_crop_crosses_a_wall_and_the_cells_against_it_are_scored():
    rows = torch.arange(30.0).reshape(30, 1).expand(30, 20)
    crops = cut(torch.stack([rows, rows + 1]).unsqueeze(1), [False, True], 200, [1.0])
    first = crops.frames[:, 0]
    assert (first.diff(dim=2) == 1).all()
    assert set(first[crops.inside].tolist()) == set(range(30))


@pytest.mark.parametrize("axes", [2, 3])
def test_a_turned_crop_keeps_its_vector_pointing_up_the_slope(axes):
    slopes = [1.0, 2.0, 4.0][:axes]
    places = torch.meshgrid(*[torch.arange(12.0)] * axes, indexing="ij")
    height = sum(slope * place for slope, place in zip(slopes, places, strict=True))
    frame = torch.stack([height, *(torch.full_like(height, slope) for slope in slopes)])
    crops = cut(torch.stack([frame, 2 * frame]), [False] * axes, 1, [1.0] * (1 + axes))
    seen = set()
    symmetries = Symmetries(crops, range(1, 1 + axes))
    for number in range(len(symmetries)):
        height, *vector = symmetries.applied(crops, torch.tensor([number])).frames[0, 0]
        assert all((height.diff(dim=axis) == vector[axis].flatten()[0]).all() for axis in range(axes))
        seen.add(tuple(part.flatten()[0].item() for part in vector))
    assert len(seen) == {2: 8, 3: 48}[axes]


@pytest.mark.parametrize("shape", [(4, 3, 9), (4, 50, 9)])
def test_soap_fits_an_ill_conditioned_layer_far_better_than_adam(shape):
    size = shape[1] * shape[2]
    inputs = torch.randn(2 * size, *shape[1:]).cumsum(1).cumsum(2).flatten(1)
    targets = inputs @ torch.randn(size, shape[0]) / size**0.5

    def final_loss(kind):
        weight = torch.nn.Parameter(torch.zeros(shape))
        chosen = kind([weight], 0.01)
        for step in range(200):
            chosen.param_groups[0]["lr"] = 0.01 * (1 - step / 200)
            chosen.zero_grad()
            loss = (inputs @ weight.flatten(1).T - targets).square().mean()
            loss.backward()
            chosen.step()
            if kind is Soap and step % 20 == 19:
                chosen.update_bases()
        return loss.item()

    assert final_loss(Soap) < 0.2 * final_loss(torch.optim.Adam)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"crop_bank": {"side": 20}}, "multiple of 8"),
        ({"crop_bank": {"margin": 12}}, "over twice their `margin`"),
        ({"crop_bank": {"vector": [1]}}, "one channel for each axis"),
        ({"crop_bank": False}, "train on a `crop_bank`"),
        ({"conserved": [4]}, "go from 0 to 3"),
        ({"stages": [{"widht": 8}]}, "no key `widht`"),
        ({"stages": [{"width": 8, "blocks": 1}, {"width": 4, "blocks": 1, "corrects": False}]}, "must cost more"),
        ({"rollouts": 4}, "fewer than the batch"),
        ({"schedules": {"forecast": False}}, "also `refiner` and `forecast`"),
        ({"schedules": {"base": {"optimiser": "sgd"}}}, "choose muon or soap"),
    ],
)
def test_a_recipe_that_cannot_train_on_crops_says_why(changes, message):
    with pytest.raises(ValueError, match=message):
        tiny(**changes)


@pytest.mark.full
def test_a_recipe_trains_on_crops_and_the_engine_runs_it_on_another_grid_as_pytorch_does(atca):
    # Only the engine restores sums.
    directory, made = RunDirectory(atca.folder), tiny(sums=False)
    path = directory.model(made)
    pipeline = directory.training(made).run()
    atca("solve", "euler", "--grid=40", "--seed=99", "--rollout=2", "-o", "data.npz")
    _, before, truth = atca.load("data.npz")["solution"].swapaxes(0, 1)
    assert atca("run", path, atca.save("in.npy", before), "-o", "out.npz", "--budget=0.5").stderr == ""
    depths = atca.load("out.npz")["steps"]
    assert set(depths.flat) == {0, 1, 2}
    with torch.no_grad():
        inputs = pipeline(torch.from_numpy(before))
        expected = pipeline.refinement(inputs, torch.from_numpy(depths[:, 0].astype(np.int64)))
        expected = pipeline.bounds(expected, torch.tensor(1.4)).numpy()
    for backend in (CPU, CUDA_F32, CUDA_F16):
        found = atca.run(path, before, "--depths", atca.save("k.npy", depths), *backend.flags)["prediction"][:, 0]
        assert_agrees(found - before, expected - before, backend.tolerance)
    errors = [np.linalg.norm(field - truth) for field in (expected, inputs["u0"].numpy(), before)]
    assert errors == sorted(errors)


@pytest.mark.full
def test_interrupted_training_on_crops_resumes_to_the_same_weights(tmp_path, monkeypatch):
    made = tiny(schedules={key: {"steps": 20} for key in ["base", "refiner", "forecast"]})
    directory = RunDirectory(tmp_path)
    whole = directory.training(made).run().state_dict()
    for checkpoint in tmp_path.glob("[!d]*.pt"):
        checkpoint.unlink()
    save = optimiser._save

    def save_and_stop(state, path):
        save(state, path)
        raise KeyboardInterrupt

    # Each of the four networks stops part of the way, and at its end.
    for _ in range(8):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(optimiser, "_CHECKPOINT_EVERY", 12)
            patch.setattr(optimiser, "_save", save_and_stop)
            directory.training(made).run()
    resumed = directory.training(made).run().state_dict()
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)


@pytest.mark.parametrize(("axes", "level"), [(2, 1), (2, 4), (3, 1), (3, 2)])
def test_a_conserving_layer_still_sums_to_zero_with_weights_in_f16(axes, level):
    network = CoarseBase(Scaling([1.0] * 3, [1.0] * 3), 6, 1, [True] * axes, level, conserved=[0, 2])
    a = torch.randn(2, 3, *[8] * axes)
    expected = network(a) - a
    round_weights(network)
    weight = network.head.weight
    assert torch.equal(weight.half().float(), weight) and not network.head.means(weight).any()
    assert_agrees((network(a) - a).detach(), expected.detach(), 1e-2)


def test_a_rollout_keeps_its_crop_and_symmetry_and_walks_through_its_pairs():
    bank = cut(torch.randn(5, 1, 20, 20), [True, True], 50, [1.0])
    chances = (torch.arange(50) % 2).float()
    batches = Batches(bank, chances, recipe.Schedule(8, 6, 0.1), history=1, rollouts=2)
    rows, times, turns = map(torch.stack, zip(*(batches.at(step) for step in torch.arange(8)), strict=True))
    assert (rows % 2 == 1).all() and set(times[:, 2:].flatten().tolist()) == {0, 1, 2, 3}
    assert times[:, :2].T.tolist() == [[0, 1, 2, 3] * 2] * 2
    assert [len(turns[:, crop].unique()) for crop in range(6)] == [2, 2, 8, 8, 8, 8]
    assert torch.equal(rows[:4, :2], rows[:1, :2].expand(4, 2))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        plain = tree_map_only(torch.Tensor, lambda tensor: tensor.shape, (args, kwargs))
        self.calls.append(f"{function}{plain}" if "profiler" not in str(function) else "")
        return function(*args, **(kwargs or {}))


@pytest.mark.full
def test_every_step_on_crops_makes_the_same_calls_and_none_that_a_cuda_graph_cannot_hold(tmp_path, monkeypatch):
    descend, steps = optimiser._Descent.__call__, []

    def recorded(descent):
        with Recorder() as recorder:
            descend(descent)
        steps.append(recorder.calls)

    monkeypatch.setattr(optimiser._Descent, "__call__", recorded)
    RunDirectory(tmp_path).training(
        tiny(schedules={key: {"steps": 6} for key in ["base", "refiner", "forecast"]})
    ).run()
    assert len(steps) == 24
    for first in range(0, 24, 6):
        assert steps[first + 2 : first + 6] == [steps[first + 2]] * 4
        assert not [call for call in steps[first + 2] if re.search("_local_scalar|nonzero|lift_fresh|rand", call)]

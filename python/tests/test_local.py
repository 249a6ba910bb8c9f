"""Local models: training on crops, and the engine's agreement with PyTorch on any grid."""

import numpy as np
import pytest
import torch

from atca.train import optimiser, recipe
from atca.train.clips import Clip
from atca.train.crop_bank import Cutter, joined
from atca.train.local import LocalTraining
from atca.train.recipe import CropBankRecipe
from atca.train.run_directory import RunDirectory
from atca.train.soap import Soap
from harness import CPU, CUDA_F16, CUDA_F32, ROOT, assert_agrees

TINY = {
    "name": "tiny",
    "data": {"samples": 3, "rollout": 4},
    "problem": {"grid": [48, 48]},
    "crop_bank": {"side": 24, "margin": 4, "per_clip": 16},
    "refiner": {"width": 16},
    "schedules": {"joint": {"steps": 150, "batch": 4}},
    "rollouts": 1,
}


def tiny(**changes):
    return recipe.load(ROOT / "python/recipes/euler.toml").varied(TINY).varied(changes)


def cut(frames, periodic, count, sizes):
    cutter = Cutter(CropBankRecipe(side=12, margin=2, per_clip=count), periodic, sizes)
    return joined(cutter.cut(Clip(frames, torch.zeros(0)), torch.Generator().manual_seed(0)))


def test_the_weighted_error_on_crops_is_the_increment_error_of_the_whole_field():
    frames = 0.05 * torch.randn(2, 2, 40, 30)
    frames[1, :, 10:13] += 1
    sizes = torch.tensor([1.0, 3.0]).reshape(2, 1, 1)
    crops = cut(frames, [True, True], 3000, sizes.flatten().tolist())
    # The first frame stands for an error that is even over the field, while most crops lie on the front.
    expected = 100 * (frames[0] / sizes).norm() / (frames.diff(dim=0) / sizes).norm()
    assert crops.increment_error(crops.frames[:, 0] / sizes * crops.inside).item() == pytest.approx(
        expected.item(), rel=0.05
    )
    assert (crops.frames[:, 1].amax((1, 2, 3)) > 0.5).float().mean() > 0.7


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
    for _ in range(60):
        height, *vector = crops.turned(range(1, 1 + axes)).frames[0, 0]
        assert all((height.diff(dim=axis) == vector[axis].flatten()[0]).all() for axis in range(axes))
        seen.add(tuple(part.flatten()[0].item() for part in vector))
    assert len(seen) >= 8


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
        return loss.item()

    assert final_loss(Soap) < 0.2 * final_loss(torch.optim.Adam)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"crop_bank": {"side": 20}}, "multiple of 8"),
        ({"crop_bank": {"margin": 12}}, "over twice their `margin`"),
        ({"crop_bank": {"vector": [1]}}, "one channel for each axis"),
        ({"crop_bank": False}, "needs a schedule"),
        ({"rollouts": 4}, "fewer than the batch"),
        ({"schedules": {"base": {"steps": 1, "batch": 1, "learning_rate": 1}}}, "one schedule"),
        ({"schedules": {"joint": {"optimiser": "sgd"}}}, "choose muon or soap"),
    ],
)
def test_a_recipe_that_cannot_train_on_crops_says_why(changes, message):
    with pytest.raises(ValueError, match=message):
        tiny(**changes)


@pytest.mark.full
def test_a_recipe_trains_on_crops_and_the_engine_runs_it_on_another_grid_as_pytorch_does(atca):
    directory, made = RunDirectory(atca.folder), tiny()
    path = directory.model(made)
    pipeline = LocalTraining(made, directory.data(made).crops, atca.folder).run()
    atca("solve", "euler", "--grid=40", "--seed=99", "--rollout=2", "-o", "data.npz")
    _, before, truth = atca.load("data.npz")["solution"].swapaxes(0, 1)
    assert atca("run", path, atca.save("in.npy", before), "-o", "out.npz", "--budget=0.5").stderr == ""
    depths = atca.load("out.npz")["steps"]
    # Some patches rest, some take the refiner's step, and some the finer level too.
    assert set(depths.flat) == {0, 1, 2}
    with torch.no_grad():
        inputs = pipeline(torch.from_numpy(before))
        expected = pipeline.refinement(inputs, torch.from_numpy(depths[:, 0].astype(np.int64))).numpy()
    for backend in (CPU, CUDA_F32, CUDA_F16):
        found = atca.run(path, before, "--depths", atca.save("k.npy", depths), *backend.flags)["prediction"][:, 0]
        assert_agrees(found - before, expected - before, backend.tolerance)
    errors = [np.linalg.norm(field - truth) for field in (expected, inputs["u0"].numpy(), before)]
    assert errors == sorted(errors)


@pytest.mark.full
def test_interrupted_training_on_crops_resumes_to_the_same_weights(tmp_path, monkeypatch):
    made = tiny(schedules={"joint": {"steps": 44}})
    crops = RunDirectory(tmp_path).data(made).crops
    whole = LocalTraining(made, crops, tmp_path).run().state_dict()
    (tmp_path / "cut").mkdir()
    save = optimiser._save

    def save_and_stop(state, path):
        save(state, path)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(optimiser, "_CHECKPOINT_EVERY", 12)
        patch.setattr(optimiser, "_save", save_and_stop)
        LocalTraining(made, crops, tmp_path / "cut").run()
    resumed = LocalTraining(made, crops, tmp_path / "cut").run().state_dict()
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)

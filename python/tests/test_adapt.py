"""`atca.adapt`, round bases whose errors are known to lie at the fields' jumps."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from atca import Engine, adapt
from harness import ROOT, assert_agrees, mean_error

pytestmark = pytest.mark.full

QUICK = {"steps": 150, "width": 8, "batch": 8, "max_depth": 2}


def discs(samples, seed=0):
    """A steady problem with two channels in and one out, on a grid that its patches do not divide."""
    random, cells = np.random.default_rng(seed), np.indices((18, 14))
    centres = random.uniform(3, 11, (samples, 2, 1, 1))
    disc = (np.square(cells - centres).sum(1) < 8).astype(np.float32)
    return np.stack([disc, np.ones_like(disc)], 1), 5 + disc[:, None]


class Blurring(nn.Module):
    """It has an op that the engine lacks, and one that differs in training."""

    def __init__(self):
        super().__init__()
        self.dropout, self.offset = nn.Dropout(0.5), nn.Parameter(torch.tensor(5.0))

    def forward(self, x):
        return self.offset + F.avg_pool2d(self.dropout(x.sort(1).values[:, :1]), 3, 1, 1)


def test_the_engine_refines_a_base_that_stays_in_pytorch(atca):
    base, path, state = Blurring(), atca.folder / "refiner.safetensors", torch.get_rng_state()
    adapt(base, discs(40), path, **QUICK)
    assert base.training and base.offset.item() == 5 and torch.equal(state, torch.get_rng_state())

    x, truth = discs(8, seed=1)
    guess = base.eval()(torch.from_numpy(x)).detach()
    result = Engine(path, "cpu").predict(x, initial=guess, budget=1)
    assert mean_error(result.prediction, truth) < 0.6 * mean_error(guess.numpy(), truth)
    flags = ["--initial", atca.save("guess.npy", guess), "--budget=1"]
    assert np.array_equal(atca.run(path, x, *flags)["prediction"][:, 0], result.prediction)
    on_gpu = atca.run(path, x[:1], "--initial", atca.save("guess.npy", guess[:1]), "--uniform=2", "--device=cuda")
    assert_agrees(
        on_gpu["prediction"][:, 0], Engine(path, "cpu").predict(x[:1], initial=guess[:1], uniform=2).prediction, 5e-3
    )
    assert "--initial FILE" in atca.refuses("run", path, "input.npz", "-o", "out.npz")
    assert atca.json("inspect", path)["grid"] == [18, 14]


class Sharpness(nn.Module):
    def forward(self, a, u0, spacing):
        return (u0 - 5 - a) / spacing[:, :1]


def test_a_3d_field_is_refined_at_a_coarse_level_by_its_own_residual(atca):
    def base(x):
        return 5 + F.avg_pool3d(x, 3, 1, 1)

    random, cells = np.random.default_rng(0), np.indices((8, 8, 8)) // 2
    x = (np.square(cells - random.uniform(0, 3, (48, 3, 1, 1, 1))).sum(1, keepdims=True) < 2).astype(np.float32)
    path = atca.folder / "refiner.safetensors"
    adapt(base, (x[:40], 5 + x[:40]), path, level=2, residual=Sharpness(), **QUICK)
    guess = base(torch.from_numpy(x[40:]))
    result = Engine(path, "cpu").predict(x[40:], initial=guess, budget=1)
    assert result.steps.shape == (8, 2, 2, 2)
    assert mean_error(result.prediction, 5 + x[40:]) < 0.6 * mean_error(guess.numpy(), 5 + x[40:])


def test_the_training_datas_scaling_is_in_the_model_file(tmp_path):
    def corrections(unit, x):
        def base(x):
            return unit * Blurring().eval()(x / unit)

        path, x = tmp_path / "model.safetensors", torch.from_numpy(unit * x)
        adapt(base, [unit * array for array in discs(10)], path, **QUICK | {"steps": 4})
        guess = base(x).detach()
        return (Engine(path, "cpu").predict(x, initial=guess, uniform=2).prediction - guess.numpy()) / unit

    # Neither the unit of the training data nor the statistics of the new data may change a sample's result.
    x = discs(2, seed=1)[0]
    assert_agrees(corrections(1000, np.concatenate([x, 9 + 5 * x]))[:2], corrections(1, x), 1e-2)


def test_a_model_files_base_keeps_its_bits_and_its_parameters(atca):
    atca("solve", "burgers", "-o", "data.h5", "--samples=6", "--rollout=4")
    path, select = atca.folder / "again.safetensors", {"samples": "1:", "frames": 3}
    adapt(ROOT / "models/burgers.safetensors", atca.folder / "data.h5", path, select=select, steps=2, width=8)
    old, new = (atca.run(model, "data.h5", "--uniform=0")["prediction"] for model in ("burgers", path))
    assert np.array_equal(old, new)
    assert atca.run(path, "data.h5", "--tolerance=0.01", "--rollout=2")["steps"].shape == (6, 2, 16)


@pytest.mark.parametrize(
    ("message", "base", "data", "options"),
    [
        (r"the base's predictions have the shape \[3, 2, 18, 14\]", lambda x: x, discs(4), {}),
        ("not finite", lambda x: x[:, :1] / 0, discs(4), {}),
        ("validation needs another", Blurring(), discs(1), {}),
        ("same samples and grid", Blurring(), (discs(4)[0], discs(3)[1]), {}),
        ("zero everywhere", Blurring(), (discs(4)[0], 0 * discs(4)[1]), {}),
        ("level 4 must divide the grid", Blurring(), discs(4), {"level": 4}),
        ("choose from 1, 2, 4 and 8", Blurring(), discs(4), {"level": 3}),
        ("`residual` must give finite values", Blurring(), discs(4), {"residual": lambda a, u0, spacing: a}),
        ("must be at least 1", Blurring(), discs(4), {"steps": 0}),
        ("`max_depth` must be", Blurring(), discs(4), {"max_depth": 65}),
        ("one entry for each", Blurring(), discs(4), {"periodic": [True]}),
        ("no parameter `nu`", Blurring(), discs(4), {"parameters": {"nu": 1}}),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, message, base, data, options):
    with pytest.raises(ValueError, match=message):
        adapt(base, data, tmp_path / "model.safetensors", **options)
    assert not list(tmp_path.iterdir())

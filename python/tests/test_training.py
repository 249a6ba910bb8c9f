"""Training, at a tiny size."""

import subprocess
import sys
import tomllib

import pytest
import torch
from torch import nn

from atca.train import optimiser, recipe
from harness import BINARY, ROOT, mean_error

RECIPE = ROOT / "python/recipes/burgers.toml"
TINY = """
name = "tiny"
description = "A test"
seed = 3
budgets = [1.0]
uniform_share = 0.25
data = { equation = "burgers", samples = 10, rollout = 4, closed_samples = 2 }
problem = { grid = [256], periodic = [true], dt = 0.05 }
parameters = [{ name = "nu", default = 0.003, min = 0.001, max = 0.01 }]
scaling = { field = [0.5], increment = [0.1], correction = [0.02], residual = [0.1] }
base = { widths = [8], blocks = 1 }
estimator = { coarsening = 4, widths = [8] }
patching = { patch = [16], HALO gamma = 1.0 }
refiner = { width = 8, blocks = 1, max_depth = 2, KIND }
[schedules]
base = { steps = 30, batch = 8, learning_rate = 1e-2 }
estimator = { steps = 30, batch = 8, learning_rate = 1e-2 }
refiner = { steps = 200, batch = 8, learning_rate = 1e-2 }
"""


@pytest.mark.parametrize(("kind", "halo"), [('"recurrent"', ""), ('"denoising", sigma = 1e-3', "halo = 4,")])
def test_a_recipe_ends_in_a_model_whose_refiner_helps(atca, kind, halo):
    (atca.folder / "tiny.toml").write_text(TINY.replace("KIND", f"kind = {kind}").replace("HALO", halo))
    command = [sys.executable, "-m", "atca.train", "tiny.toml", "--work=.", f"--engine={BINARY}"]
    subprocess.run(command, cwd=atca.folder, check=True)
    truth = atca.load("data.npz")["solution"][:, 1]
    base, refined = (atca.run("tiny.safetensors", "data.npz", f"--budget={b}")["prediction"] for b in (0, 1))
    assert mean_error(refined, truth) < 0.7 * mean_error(base, truth)


def test_an_interrupted_stage_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(optimiser, "_CHECKPOINT_EVERY", 4)

    def fit(name, losses):
        torch.manual_seed(0)
        module, allowed = nn.Conv1d(8, 8, 3), iter(range(losses))

        def loss():
            next(allowed)
            return module(torch.randn(2, 8, 5)).square().mean()

        optimiser.fit(module, loss, recipe.Schedule(10, 2, 0.1), tmp_path / name)
        return module.weight

    with pytest.raises(StopIteration):
        fit("resumed.pt", 6)
    assert torch.equal(fit("resumed.pt", 6), fit("whole.pt", 10))


def test_a_misspelt_key_is_named(tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE.read_text().replace("gamma", "gama"))
    with pytest.raises(ValueError, match="gama"):
        recipe.load(tmp_path / "recipe.toml")


def test_the_shipped_model_was_made_by_the_committed_recipe(atca):
    assert atca.json("inspect", "burgers")["recipe"] == tomllib.loads(RECIPE.read_text())

"""Training, at a tiny size."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from atca.distributed import ranks
from atca.nn.equations import Custom
from atca.nn.layers import wrap
from atca.nn.patches import PatchGrid
from atca.nn.pipeline import Pipeline, Problem
from atca.train import losses, optimiser, recipe
from atca.train.layout import wrap_channels_last
from atca.train.predicted import Crop
from atca.train.run_directory import RunDirectory
from harness import ROOT, mean_error

pytestmark = pytest.mark.full

RECIPES = ROOT / "python/recipes"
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
    command = [sys.executable, "-m", "atca.train", "tiny.toml", "--work=."]
    subprocess.run(command, cwd=atca.folder, check=True)
    (data,) = atca.folder.glob("data-*-drawn.npz")
    truth = atca.load(data)["solution"][:, 1]
    base, refined = (atca.run("tiny.safetensors", data, f"--budget={b}")["prediction"] for b in (0, 1))
    assert mean_error(refined, truth) < 0.7 * mean_error(base, truth)


def test_an_fno_can_be_the_base_of_an_adaptive_model(atca, tmp_path):
    (tmp_path / "tiny.toml").write_text(TINY.replace("KIND", 'kind = "recurrent"').replace("HALO", ""))
    fno = {"kind": "fno", "width": 8, "modes": 8, "projection": 8, "widths": False}
    tiny, directory = recipe.load(tmp_path / "tiny.toml").varied({"base": fno}), RunDirectory(tmp_path)
    flags = ["--data", directory.data(tiny).validation(), "--uniform=0", "--budget=1", "--policy=learned"]
    base, adaptive = atca.json("eval", directory.model(tiny), *flags)["rows"]
    assert adaptive["error"] < 0.7 * base["error"]


def test_a_3d_recipe_trains_a_coarse_refiner_on_crops_and_its_report_shows_a_plane(atca, monkeypatch):
    monkeypatch.chdir(atca.folder)
    fields = np.random.default_rng(0).standard_normal((12, 1, 1, 6, 6, 6), np.float32)
    fields = fields.repeat(2, 3).repeat(2, 4).repeat(2, 5)
    np.savez("own.npz", solution=np.concatenate([fields, 0.5 * fields], 1), dt=0.05)
    (atca.folder / "tiny.toml").write_text(TINY.replace("KIND", 'kind = "recurrent", level = 2').replace("HALO", ""))
    few = {"steps": 2, "batch": 2}
    changes = {
        "data": {"file": "own.npz", "equation": False, "samples": False, "rollout": False, "closed_samples": False},
        "problem": {"grid": [12, 12, 12], "periodic": [True, True, False]},
        "parameters": False,
        "scaling": {"increment": [0.5], "correction": [0.5], "residual": False},
        "patching": {"patch": [4, 4, 4]},
        "estimator": {"coarsening": 2},
        "crop": 3,
        "schedules": {"base": few, "estimator": few, "refiner": {"steps": 120, "batch": 2}},
    }
    model = RunDirectory(atca.folder).model(recipe.load(atca.folder / "tiny.toml").varied(changes))
    base, refined = (atca.run(model, fields[:, 0], f"--budget={b}", "--report=page.html") for b in (0, 2))
    assert mean_error(refined["prediction"], 0.5 * fields) < 0.8 * mean_error(base["prediction"], 0.5 * fields)
    assert refined["steps"].shape == (12, 1, 3, 3, 3) and "the middle plane" in (atca.folder / "page.html").read_text()


OWN_DATA = """
name = "own"
description = "A test"
seed = 1
data = {{ file = "own.npz" }}
problem = {{ grid = {grid}, periodic = {periodic}, dt = 1.0 }}
scaling = {{ field = [1.0], increment = [0.5] }}
base = {{ {sizes}, blocks = 3, recurrence = {{ depth = 3, max_depth = 6, merge = "{merge}" }} }}
schedules.base = {{ steps = 120, batch = 8, learning_rate = 2e-2 }}
"""
FNO = 'kind = "fno", width = 6, modes = 3, projection = 8'
VIT = 'kind = "vit", width = 16, heads = 2, hidden = 16, patch = 2'


@pytest.mark.parametrize(
    ("grid", "sizes", "merge"),
    [([4], FNO, "concatenated"), ([4, 4], FNO, "weighted"), ([4, 3, 4], FNO, "weighted"), ([2, 2], VIT, "weighted")],
)
def test_a_recurrence_learns_to_shift_a_users_fields(atca, monkeypatch, grid, sizes, merge):
    start = np.random.default_rng(0).normal(size=(200, 1, 1, *grid))
    np.savez(atca.folder / "own.npz", solution=np.concatenate([start, np.roll(start, 1, -1)], 1))
    text = OWN_DATA.format(grid=grid, periodic=json.dumps([True] * len(grid)), sizes=sizes, merge=merge)
    (atca.folder / "own.toml").write_text(text)
    monkeypatch.chdir(atca.folder)
    own, directory = recipe.load(atca.folder / "own.toml"), RunDirectory(atca.folder)
    (row,) = atca.json("eval", directory.model(own), "--data", directory.data(own).validation(), "--uniform=3")["rows"]
    # Leaving the field as it is has an error of 1.4.
    assert row["error"] < 0.4

    np.savez(atca.folder / "own.npz", solution=start[:, 0])
    with pytest.raises(ValueError, match="read as one sample or trajectory"):
        directory.model(own)


def test_an_interrupted_stage_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(optimiser, "_CHECKPOINT_EVERY", 4)

    def fit(name, losses):
        torch.manual_seed(0)
        module, allowed = nn.Conv1d(8, 8, 3), iter(range(losses))

        def loss(_step):
            next(allowed)
            return module(torch.randn(2, 8, 5)).square().mean()

        optimiser.fit(module, lambda: loss, recipe.Schedule(10, 2, 0.1), tmp_path / name)
        return module.weight

    with pytest.raises(StopIteration):
        fit("resumed.pt", 6)
    assert torch.equal(fit("resumed.pt", 6), fit("whole.pt", 10))


def test_a_resumed_phase_takes_up_the_generator_of_its_gpu(monkeypatch):
    gpu, states = torch.device("cuda", 1), {}
    monkeypatch.setattr(ranks, "device", lambda: gpu)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: states[device])
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: states.update({device: state}))
    states[gpu] = "at the checkpoint"
    saved = optimiser._generators()
    states[gpu] = "in a new process"
    optimiser._set_generators(saved)
    with ranks.forked_random():
        states[gpu] = "within a fork"
    assert states == {gpu: "at the checkpoint"}


def test_a_residuals_buffers_follow_the_pipeline_to_its_device():
    residual = nn.Module()
    residual.register_buffer("stencil", torch.ones(3))
    Pipeline(Problem([8], [True], equation=Custom(1.0, residual)), nn.Identity()).to("meta")
    assert residual.stencil.is_meta


def test_a_specialist_shares_the_base_and_fine_tuning_moves_every_network(tmp_path):
    (tmp_path / "tiny.toml").write_text(TINY.replace("KIND", 'kind = "recurrent"').replace("HALO", ""))
    tiny = recipe.load(tmp_path / "tiny.toml").varied({"schedules": {"refiner": {"steps": 5}}})
    joint = tiny.varied({"schedules": {"joint": {"steps": 5, "batch": 4, "learning_rate": 0.1}}})
    directory = RunDirectory(tmp_path)
    plain, special, tuned = (directory.training(one).run() for one in (tiny, recipe.specialist(tiny, 1), joint))

    def same(one, other):
        return all(map(torch.equal, one.parameters(), other.parameters()))

    assert same(plain.base, special.base) and len(list(tmp_path.glob("base-*.pt"))) == 1
    assert special.refinement.max_depth == 1
    for name in ("base", "refinement.estimator", "refinement.stages"):
        assert not same(plain.get_submodule(name), tuned.get_submodule(name))


def test_the_straight_through_gradient_moves_steps_to_the_patch_that_needs_them():
    refinement = recipe.load(RECIPES / "burgers.toml").pipeline().refinement
    inputs = {name: torch.randn(1, 1, 256) for name in ("u0", "a", "r0")} | {"params": torch.full((1, 1, 1), 0.003)}
    depths, difficulty = torch.ones(1, 32, dtype=torch.long), torch.ones(1, 32, requires_grad=True)
    refined = losses.straight_through(refinement, inputs, difficulty, depths)
    assert torch.equal(refined, refinement(inputs, depths))
    wanted = refinement(inputs, depths + (torch.arange(32) == 5)).detach()
    (refined - wanted).square().sum().backward()
    assert difficulty.grad.argmin() == 5 and difficulty.grad[0, 5] < 0


@pytest.mark.parametrize("periodic", [True, False])
def test_a_crop_holds_the_chosen_patch_and_each_cells_own_depth(periodic):
    patches, numbers = PatchGrid([24, 20], [4, 4], [periodic] * 2), torch.arange(30).reshape(1, 6, 5).repeat(30, 1, 1)
    crop = Crop(patches, 3, torch.eye(30).reshape(30, 6, 5), 2)
    depths = crop.depths(numbers)
    assert torch.equal(crop.field(patches.spread(numbers))[:, 0], torch.kron(depths, torch.ones(4, 4, dtype=int)))
    chosen = crop.field(patches.spread(numbers)) == torch.arange(30).reshape(30, 1, 1, 1)
    assert ((chosen & crop.inside).sum((1, 2, 3)) == 16).all()


def test_the_fast_circular_padding_has_the_plain_ones_values_and_gradient():
    x, weights = torch.randn(2, 3, 5, 6, dtype=torch.double, requires_grad=True), torch.randn(2, 3, 9, 10)
    fast, plain = (pad(x, 2, [True, True]) for pad in (wrap_channels_last, wrap))
    assert torch.equal(fast, plain)
    torch.testing.assert_close(*(torch.autograd.grad((padded * weights).sum(), x) for padded in (fast, plain)))


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*-paper.toml")), ids=lambda path: path.stem)
def test_a_paper_size_recipe_builds_a_model_that_fits_its_data(path):
    with torch.device("meta"):
        paper = recipe.load(path)
        pipeline, problem = paper.pipeline(), paper.problem
        inputs = pipeline.base_inputs(torch.empty(1, problem.channels, *problem.grid), torch.ones(1, 1))
        assert pipeline.base(**inputs).shape == inputs["a"].shape


@pytest.mark.parametrize(
    "key",
    ["gamma", "seed", "rollout", "periodic", "widths", "coarsening", "kind", "learning_rate", "field", "schedules"],
)
def test_a_misspelt_key_is_named(tmp_path, key):
    text = (RECIPES / "burgers.toml").read_text()
    (tmp_path / "recipe.toml").write_text(re.sub(rf"\b{key}\b", f"{key}x", text))
    with pytest.raises(ValueError, match=f"`{key}x`"):
        recipe.load(tmp_path / "recipe.toml")


def test_a_recipe_saved_on_windows_is_the_same_recipe(tmp_path):
    text = (RECIPES / "burgers.toml").read_text().replace('description = "', 'description = """\nTwo\nlines"""  # ')
    (tmp_path / "unix.toml").write_text(text)
    (tmp_path / "windows.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert recipe.load(tmp_path / "windows.toml") == recipe.load(tmp_path / "unix.toml")


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "models").rglob("*.safetensors")))
def test_a_shipped_model_was_made_by_the_committed_recipe(atca, name):
    stem, _, depth = name.partition("-k")
    committed = recipe.load(next(RECIPES.rglob(f"{stem}.toml")))
    expected = recipe.specialist(committed, int(depth)) if depth else committed
    assert recipe.parse(atca.json("inspect", name)["recipe"]).source == expected.source

"""Point clouds: the panel solver, and RecurrUPT in the engine."""

import re
import runpy

import numpy as np
import pytest
import torch

from atca.exporting import modelfile
from atca.nn import Recurrence, Scaling
from atca.nn.pipeline import Pipeline, Problem
from atca.nn.recurrsim import repeating_the_middle
from atca.nn.upt import upt
from atca.train.recipe import load
from atca.train.run_directory import RunDirectory
from harness import CPU, CUDA_F16, CUDA_F32, REFERENCE, ROOT, assert_agrees, mean_error

ellipsoid = runpy.run_path(ROOT / "python/examples/ellipsoids.py")["ellipsoid"]


def spiral(count):
    height = 1 - (2 * np.arange(count) + 1) / count
    angle = np.pi * (3 - np.sqrt(5)) * np.arange(count)
    return np.stack([np.sqrt(1 - height**2) * np.cos(angle), np.sqrt(1 - height**2) * np.sin(angle), height])


def solved(atca, cloud):
    atca("solve", "potential-flow", atca.save("cloud.npy", cloud[None]), "-o", "flow.npz")
    return atca.load("flow.npz")["target"][0]


@pytest.mark.full
def test_the_panel_solver_gives_a_spheres_pressure(atca):
    points = spiral(4096).astype(np.float32)
    assert_agrees(solved(atca, np.concatenate([points, points])), 1 - 9 / 4 * (1 - points[:1] ** 2), 0.01)


@pytest.mark.full
def test_the_panel_solver_converges_to_the_pressure_on_a_blunt_ellipsoid(atca):
    errors = []
    for count in (256, 1024, 4096):
        cloud, exact = ellipsoid(np.array([0.6, 1.4, 1.0]), spiral(count))
        errors.append(mean_error(solved(atca, cloud), exact))
    assert errors[0] > 2 * errors[1] > 4 * errors[2] and errors[2] < 0.02


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda cloud: cloud * [[1], [1], [1], [-1], [-1], [-1]], "the normals point into the body"),
        (lambda cloud: 2 * cloud, "it must be 1"),
        (lambda cloud: cloud[:, :200], "do not cover a closed surface"),
        (lambda cloud: np.concatenate([cloud, cloud[:, :1]], 1), "are the same"),
        (lambda cloud: cloud[:, ::16], "takes from 64"),
    ],
)
def test_a_cloud_that_is_no_body_is_refused(atca, change, message):
    cloud = change(np.concatenate([spiral(400)] * 2))
    assert message in atca.refuses("solve", "potential-flow", atca.save("cloud.npy", cloud[None]), "-o", "flow.npz")


@pytest.fixture(scope="module", params=[0, 3], ids=["own points", "other queries"])
def tiny(request, tmp_path_factory):
    torch.manual_seed(0)
    channels = 6 + request.param
    scaling = Scaling(field=[1.0] * channels, increment=[1.0, 2.0], steady=True)
    parts = upt(scaling, [40], 16, 2, 24, 1, supernodes=13, tokens=7, query_channels=request.param)
    model = repeating_the_middle(parts, 1, Recurrence(3, 12))
    path = tmp_path_factory.mktemp("upt") / "upt.safetensors"
    modelfile.save(Pipeline(Problem([40], [False], channels), model), path, "tiny", local=True)
    return path, channels, model.double().eval().requires_grad_(False)


@pytest.mark.parametrize("backend", [REFERENCE, CPU, CUDA_F32, CUDA_F16], ids=str)
@pytest.mark.parametrize("points", [5, 67, 201])
def test_a_recurrent_upt_agrees_with_pytorch_on_any_number_of_points(atca, tiny, backend, points):
    path, channels, model = tiny
    clouds = 2 * torch.rand(2, channels, points, generator=torch.Generator().manual_seed(points)) - 1
    found = atca.run(path, clouds, "--uniform=5", *backend.flags)["prediction"][:, 0]
    assert_agrees(found, model(clouds.double(), depth=5), backend.tolerance)


@pytest.mark.parametrize("backend", [CPU, CUDA_F16], ids=str)
@pytest.mark.full
def test_reordering_the_points_only_reorders_the_result(atca, backend):
    atca("solve", "potential-flow", "-o", "body.npz", "--grid=333")
    cloud, order = atca.load("body.npz")["input"], np.random.default_rng(0).permutation(333)
    found = atca.run("potential-flow", np.concatenate([cloud, cloud[..., order]]), *backend.flags)["prediction"]
    assert_agrees(found[1], found[0][..., order], backend.tolerance)
    assert_agrees(found[0], atca.run("potential-flow", cloud, *REFERENCE.flags)["prediction"][0], backend.tolerance)


@pytest.mark.full
def test_the_shipped_model_is_accurate_and_its_error_falls_with_depth_and_holds(atca):
    twice = 2 * atca.json("inspect", "potential-flow")["recurrence"]["max_depth"]
    flags = [f"--uniform=1,2,6,{twice}", "--samples=32", "--batch=1", "--rounds=1"]
    errors = [row["error"] for row in atca.json("bench", "potential-flow", *flags)["rows"]]
    assert errors[0] > errors[1] > errors[2] and errors[2] < 0.08 and errors[3] < 1.01 * errors[2]

    random = np.random.default_rng(1)
    bodies = [ellipsoid(random.uniform(0.6, 1.4, 3), random.standard_normal((3, 1000))) for _ in range(16)]
    clouds, exact = map(np.stack, zip(*bodies, strict=True))
    assert mean_error(atca.run("potential-flow", clouds)["prediction"], exact) < 0.08


@pytest.mark.full
def test_each_body_stops_when_its_latent_settles(atca):
    atca("solve", "potential-flow", "-o", "bodies.npz", "--samples=3", "--grid=200")
    stopped = atca.run("potential-flow", "bodies.npz", "--tolerance=0.02")
    depth = int(stopped["steps"].flat[0])
    assert 1 < depth < 16 and not stopped["out_of_reach"].any()
    fixed = atca.run("potential-flow", "bodies.npz", f"--uniform={depth}")
    assert_agrees(stopped["prediction"][0], fixed["prediction"][0], 1e-5)


@pytest.mark.full
def test_the_manuals_recipe_trains_on_a_users_clouds(atca, monkeypatch):
    (recipe,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)
    recipe = recipe.replace("potential-flow.toml", f"{ROOT}/python/recipes/potential-flow.toml")
    (atca.folder / "mine.toml").write_text(recipe.replace("points = 250", "points = 250, steps = 40, batch = 2"))
    clouds = np.random.default_rng(0).uniform(-2, 2, (12, 3, 500)).astype(np.float32)
    np.savez(atca.folder / "clouds.npz", input=clouds[:10], target=clouds[:10, :1] / 2)
    monkeypatch.chdir(atca.folder)
    model = RunDirectory(atca.folder / "runs").model(load(atca.folder / "mine.toml"))
    unseen = clouds[10:, :, :321]
    assert mean_error(atca.run(model, unseen)["prediction"], unseen[:, :1] / 2) < 0.5

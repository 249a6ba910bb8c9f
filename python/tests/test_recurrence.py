"""Depth at test time: any K, early stopping and deadlines."""

import numpy as np
import pytest
import torch

from atca.exporting import modelfile
from atca.nn import Recurrence, Scaling
from atca.nn.fourier import fno
from atca.nn.pipeline import Parameter, Pipeline, Problem
from atca.nn.recurrsim import repeating_the_middle
from atca.nn.transformer import vit
from harness import CPU, CUDA_F32, REFERENCE, assert_agrees, kernel_runs, waves

SCALING = Scaling(field=[1.0], increment=[1.0], parameters=[(0.1, 1.0)], steady=True)
PARAMS = torch.full((5, 1), 0.3)
CASES = {
    "FNO 1D": ([45], "weighted", lambda: fno(SCALING, 1, 10, 6, 3, 12)),
    "FNO 2D": ([10, 9], "concatenated", lambda: fno(SCALING, 2, 10, 3, 3, 12)),
    "FNO 3D": ([4, 6, 5], "weighted", lambda: fno(SCALING, 3, 8, 2, 3, 12)),
    "ViT": ([12, 8], "weighted", lambda: vit(SCALING, [12, 8], 16, 2, 16, 2, 3)),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    torch.manual_seed(0)
    grid, merge, parts = CASES[request.param]
    model = repeating_the_middle(parts(), len(grid), Recurrence(3, 12, merge))
    pipeline = Pipeline(Problem(grid, [True] * len(grid), parameters=[Parameter("nu", 0.3, 0.1, 1.0)]), model)
    path, fields = tmp_path_factory.mktemp("model") / "model.safetensors", torch.randn(5, 1, *grid)
    modelfile.save(pipeline, path, "tiny")
    fields *= torch.logspace(-1, 2, 5).reshape(5, *[1] * (1 + len(grid)))
    return (
        path,
        fields,
        model.double().eval().requires_grad_(False),
        pipeline.base_inputs(fields.double(), PARAMS.double()),
    )


def test_any_depth_agrees_with_pytorch(atca, backend, case):
    path, fields, model, inputs = case
    for flags, depth in (([], 3), (["--uniform=1"], 1), (["--uniform=70"], 70)):
        found = atca.run(path, fields, *flags, *backend.flags)
        assert_agrees(found["prediction"][:, 0], model(**inputs, depth=depth), backend.tolerance)
        assert (found["steps"] == depth).all()


@pytest.mark.parametrize("backend", [REFERENCE, CPU, CUDA_F32], ids=str)
def test_each_sample_stops_when_its_own_latent_settles(atca, backend, case):
    path, fields, model, inputs = case
    c = model.encode(**inputs)
    latents = [torch.zeros_like(c)]
    for _ in range(12):
        latents.append(model.step(latents[-1], c))
    changes = torch.stack(latents).diff(dim=0).flatten(2).norm(dim=2) / torch.stack(latents[1:]).flatten(2).norm(dim=2)
    tolerance = changes[2].sort().values[1:3].mean().item()
    depths = (changes > tolerance).cumprod(0).sum(0) + 1
    assert len(set(depths.tolist())) > 1

    found = atca.run(path, fields, f"--tolerance={tolerance}", *backend.flags)
    assert found["steps"].flatten().tolist() == depths.tolist() and not found["out_of_reach"].any()
    assert_agrees(found["difficulty"].flatten(), changes[depths - 1, range(5)], 1e-3)
    stopped = torch.stack(latents)[depths, range(5)]
    assert_agrees(found["prediction"][:, 0], model.decode(stopped, inputs["a"]), backend.tolerance)


def test_a_sample_that_never_settles_stops_at_the_deepest_trained_step_and_is_named(atca):
    done = atca("run", "kdv", atca.save("in.npy", waves(2)), "-o", "out.npz", "--tolerance=1e-12", "--param=delta=1")
    assert "did not settle within the tolerance in 2 of 2" in done.stderr
    assert (atca.load("out.npz")["steps"] == 24).all() and atca.load("out.npz")["out_of_reach"].all()


def test_a_gpu_replays_one_graph_for_every_step_and_stops_launching_once_all_have_settled(atca):
    command = ["run", "kdv", atca.save("in.npy", waves(2)), "-o", "out.npz"]
    log, _ = atca.driver_log(*command, "--uniform=100", ATCA_STANDIN_DRY=1)
    assert (log.count("cuGraphInstantiateWithFlags"), log.count("cuGraphLaunch")) == (3, 102)
    log, report = atca.driver_log(*command, "--tolerance=0.5")
    assert report["mean_steps"] < 4
    assert sum(run["name"] == "settle" for run in kernel_runs(log)) == 1 + 4


def test_flops_follow_the_steps_that_were_taken(atca):
    flags = ["--uniform=2,7", "--tolerance=0.02", "--batch=8", "--samples=8", "--rounds=1"]
    two, seven, stopped = atca.json("bench", "burgers-recurrent", *flags)["rows"]
    step = atca.json("inspect", "burgers-recurrent")["recurrence"]["step_flops"]
    # Two transforms of 88 modes, the mixing, and the bypass, at 16 channels on 256 cells.
    assert step == 2 * (2 * 176 * 256 * 16 + 88 * 4 * 16 * 16 + 256 * 16 * 16)
    for row in (seven, stopped):
        assert row["total_flops"] - two["total_flops"] == (row["budget"] - 2) * 8 * step


@pytest.mark.parametrize("name", ["burgers-recurrent", "kdv", "ks"])
@pytest.mark.full
def test_error_falls_with_depth_and_then_holds_to_twice_the_deepest_in_training(atca, name):
    twice = 2 * atca.json("inspect", name)["recurrence"]["max_depth"]
    flags = [f"--uniform=1,2,4,8,16,{twice}", "--samples=200", "--batch=1", "--rounds=1"]
    errors = [row["error"] for row in atca.json("bench", name, *flags)["rows"]]
    assert errors[0] > errors[1] > errors[2] > errors[3]
    assert max(errors[4:]) < 1.01 * errors[3]


@pytest.mark.parametrize(("flag", "greatest"), [("--uniform", 12), ("--budget", 4)])
@pytest.mark.full
def test_a_deadline_takes_the_most_that_fits(atca, flag, greatest):
    tiny = repeating_the_middle(fno(Scaling([1.0], [1.0]), 1, 4, 2, 1, 4), 1, Recurrence(3, 12))
    modelfile.save(Pipeline(Problem([256], [True]), tiny), atca.folder / "tiny.safetensors", "tiny")
    # The stand-in's clock counts work, so it gives the same time each time. It rises with a budget only if the patches
    # fill many blocks.
    model, samples = ("burgers", 8) if flag == "--budget" else ("tiny.safetensors", 1)
    command = ["run", model, atca.save("in.npy", waves(samples)), "-o", "out.npz", "--device=cuda"]
    most = atca.json(*command, "--deadline=1e9")
    assert most["mean_steps"] == greatest
    tight = atca.json(*command, f"--deadline={0.8 * most['measured_ms']}")
    assert 0 < tight["mean_steps"] < most["mean_steps"] and tight["measured_ms"] <= 0.8 * most["measured_ms"]
    chosen = atca.load("out.npz")["prediction"]
    assert atca.json(*command, f"--deadline={1.0001 * tight['measured_ms']}")["mean_steps"] == tight["mean_steps"]
    atca(*command, f"{flag}={tight['mean_steps']:g}")
    assert np.array_equal(atca.load("out.npz")["prediction"], chosen)
    assert "over the deadline" in atca.refuses(*command, "--deadline=1e-9")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--uniform=0", "goes from 1 to 65536 steps"),
        ("--budget=1", "has no patches"),
        ("--initial=in.npy", "has no patches"),
        ("--carry=0.5", "has no patches"),
        ("--deadline=-1", "must be positive"),
        ("--tolerance=nan", "must be positive"),
    ],
)
def test_an_effort_that_a_recurrence_cannot_make_is_refused(atca, flag, message):
    assert message in atca.refuses("run", "kdv", atca.save("in.npy", waves(1)), "-o", "out.npz", flag)


def test_training_draws_poisson_log_normal_depths_and_tracks_the_last_four_steps():
    drawn = np.array([Recurrence(8, 1000).draw() for _ in range(20_000)])
    assert abs(drawn.mean() - 9) < 0.15 and abs(drawn.var() - (8 + 64 * np.expm1(0.25))) < 1.5

    model, tracked = repeating_the_middle(fno(SCALING, 1, 4, 2, 3, 4), 1, Recurrence(8, 24)), []
    model.step.register_forward_hook(lambda _step, _inputs, output: tracked.append(output.requires_grad))
    model(torch.randn(1, 1, 8), torch.ones(1, 1, 1), depth=7)
    assert tracked == [False] * 3 + [True] * 4

"""Whole pipelines, coupled and isolated, against PyTorch in f64 at the same depths."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn

from atca.exporting import modelfile
from atca.nn import (
    CoarseBase,
    Corrector,
    Denoiser,
    Estimator,
    FeatureEstimator,
    Network,
    RecurrentRefiner,
    Scaling,
    UNetBase,
)
from atca.nn.equations import Burgers
from atca.nn.layers import Conv
from atca.nn.noise import field_noise
from atca.nn.patches import allocate
from atca.nn.pipeline import Parameter, Patching, Pipeline, Problem, Refinement
from harness import CPU, assert_agrees

SAMPLES, MAX_DEPTH, SEED = 3, 4, 2**40 + 5
LINE = Problem([52], [True], 1, 0.05, Burgers(), [Parameter("nu", 0.003, 0.001, 0.01)])
PLANE = Problem([14, 10], [True, False], 2, 0.1)
BOX = Problem([6, 4, 6], [True, False, True], 1, 0.1)
WIDE = Problem([20, 12], [False, True], 1, 0.1)

# No patch divides its grid.
CASES = {
    "coupled 1D": (LINE, Patching([8]), "recurrent"),
    "coupled 2D": (PLANE, Patching([4, 4], gamma=0.5), "recurrent"),
    "isolated 1D": (LINE, Patching([8], halo=3), "recurrent"),
    "isolated 2D": (PLANE, Patching([4, 4], halo=2), "recurrent"),
    "denoiser 1D": (LINE, Patching([8], halo=4), "denoising"),
    "denoiser 2D": (PLANE, Patching([6, 4], halo=1), "denoising"),
    "coupled 3D": (BOX, Patching([4, 2, 4]), "recurrent"),
    "isolated 3D": (BOX, Patching([4, 2, 4], halo=1), "recurrent"),
    "level 2, 3D": (BOX, Patching([4, 2, 4]), "recurrent", 2),
    "level 2, isolated": (PLANE, Patching([4, 4], halo=2), "recurrent", 2),
    "level 4": (WIDE, Patching([8, 8]), "recurrent", 4),
    "level 4, with features": (WIDE, Patching([8, 8]), "featured", 4),
    "level 2, then finer": (PLANE, Patching([4, 4]), "finer", 2),
    "exact stages": (WIDE, Patching([8, 4]), "exact"),
}


class Finer(nn.Module):
    """A network at full resolution whose second layer reads zeros on the patches that do not take it."""

    def __init__(self, problem):
        super().__init__()
        self.lift = Conv(2 * problem.channels, 6, 3, problem.periodic)
        self.head = Conv(6, problem.channels, 3, problem.periodic)

    def forward(self, u0, a, mask):
        return u0 + self.head(mask * self.lift(torch.cat([u0, a], 1)).tanh())


def build(problem, patching, kind, level=1):
    ones, ranges = [1.0] * problem.channels, [(p.min, p.max) for p in problem.parameters]
    scaling = Scaling(ones, ones, ones, ones if problem.equation else (), ranges)
    if kind in ("featured", "finer", "exact"):
        # A smaller increment would leave the depths the same from frame to frame.
        scaling = replace(scaling, increment=[10.0] * problem.channels)
    if kind == "featured":
        refiner = RecurrentRefiner(scaling, 10, 1, MAX_DEPTH, problem.periodic, level=level, features=6)
        refinement = Refinement(problem, patching, FeatureEstimator(scaling, patching.patch, 6, level), refiner)
        return Pipeline(problem, CoarseBase(scaling, 6, 1, problem.periodic, level), refinement).requires_grad_(False)
    if kind == "finer":
        refiner = RecurrentRefiner(scaling, 10, 1, 2, problem.periodic, level=level)
        stages = [refiner, Network(Finer(problem), ["u0", "a", "mask"])]
    elif kind == "exact":
        stages = [
            Network(CoarseBase(scaling, 6, 1, problem.periodic, level=4, kernel=6, conserved=[0]), ["a"]),
            Network(Corrector(scaling, 6, 1, problem.periodic, level=2, kernel=4), ["u0", "a"]),
            Network(Corrector(scaling, 6, 1, problem.periodic, conserved=[0]), ["u0", "a"]),
        ]
    elif kind == "recurrent":
        blocks = 3 if len(problem.grid) < 3 else 1
        stages = [RecurrentRefiner(scaling, 10, blocks, MAX_DEPTH, problem.periodic, level=level)]
    else:
        stages = [Denoiser(scaling, 10, 1, MAX_DEPTH, problem.periodic, sigma=0.5)]
    estimator = Estimator(scaling, patching.patch, 2, [6, 6], problem.periodic, stem=4)
    base = UNetBase(scaling, [8, 8], 1, problem.periodic)
    return Pipeline(problem, base, Refinement(problem, patching, estimator, *stages)).requires_grad_(False)


@dataclass
class Case:
    path: str
    pipeline: Pipeline
    fields: torch.Tensor
    params: torch.Tensor | None

    @property
    def arrays(self):
        return {"input": self.fields} | ({} if self.params is None else {"nu": self.params[:, 0]})

    def inputs(self, fields=None, u0=None):
        return self.pipeline(self.fields if fields is None else fields, self.params, u0)

    def noise(self, time=0):
        return lambda step: field_noise(self.fields.shape, SEED, time, step)


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    torch.manual_seed(0)
    pipeline, path = build(*CASES[request.param]), tmp_path_factory.mktemp("model") / "model.safetensors"
    modelfile.save(pipeline, path, "pipeline")
    problem = pipeline.problem
    params = torch.empty(SAMPLES, 1).uniform_(0.001, 0.01).double() if problem.parameters else None
    return Case(path, pipeline.double(), torch.randn(SAMPLES, problem.channels, *problem.grid).double(), params)


def test_the_correction_agrees_at_mixed_depths(atca, backend, case):
    u0 = case.inputs()["u0"].float().double()
    refinement, inputs = case.pipeline.refinement, case.inputs(u0=u0)
    depths = torch.randint(-2, refinement.max_depth + 1, refinement.difficulty(inputs).shape).clamp(min=0)
    given = ["--depths", atca.save("depths.npy", depths), "--initial", atca.save("u0.npy", u0), f"--seed={SEED}"]
    found = atca.run(case.path, case.arrays, *given, *backend.flags)
    assert np.array_equal(found["steps"][:, 0], depths)
    expected = refinement(inputs, depths, case.noise())
    assert_agrees(found["prediction"][:, 0] - u0.numpy(), expected - u0, backend.tolerance)


def test_uniform_refinement_agrees(atca, backend, case):
    found = atca.run(case.path, case.arrays, "--uniform=3", f"--seed={SEED}", *backend.flags)
    assert (found["steps"] == 3).all()
    expected = case.pipeline.refinement.uniform(case.inputs(), 3, case.noise())
    assert_agrees(found["prediction"][:, 0], expected, backend.tolerance)


def test_each_frame_of_a_rollout_agrees_although_its_depths_change_on_one_arena(atca, backend, case):
    found = atca.run(case.path, case.arrays, "--budget=0.7", "--rollout=3", f"--seed={SEED}", *backend.flags)
    assert not np.array_equal(found["steps"][:, 0], found["steps"][:, 2])
    refinement, before = case.pipeline.refinement, case.fields
    for time in range(3):
        after, depths, difficulty = (torch.tensor(found[name][:, time]) for name in found)
        inputs, steps = case.inputs(before), round(0.7 * depths[0].numel())
        assert_agrees(difficulty, refinement.difficulty(inputs), backend.tolerance)
        assert torch.equal(depths.long(), allocate(difficulty, steps, refinement.max_depth, refinement.patching.gamma))
        assert_agrees(after, refinement(inputs, depths.long(), case.noise(time)), backend.tolerance)
        before = after.double()


def test_the_threads_do_not_change_the_bits(atca):
    fields = torch.randn(2, 128, 128)
    one, three = (atca.run("synthetic-small", fields, f"--threads={n}", *CPU.flags)["prediction"] for n in (1, 3))
    assert np.array_equal(one, three)


@pytest.mark.parametrize("kind", ["recurrent", "denoising"])
def test_networks_may_ignore_the_residual_and_the_parameters(atca, kind):
    scaling, sizes = Scaling([1.0], [1.0], [1.0]), (6, 1, MAX_DEPTH, LINE.periodic)
    refiner = RecurrentRefiner(scaling, *sizes) if kind == "recurrent" else Denoiser(scaling, *sizes, sigma=0)
    refinement = Refinement(LINE, Patching([8], halo=2), Estimator(scaling, [8], 2, [6], LINE.periodic), refiner)
    pipeline = Pipeline(LINE, UNetBase(scaling, [8], 1, LINE.periodic), refinement).requires_grad_(False)
    modelfile.save(pipeline, atca.folder / "model.safetensors", "ignoring")
    fields = torch.randn(SAMPLES, 1, 52)
    found, inputs = atca.run("model.safetensors", fields), pipeline(fields, torch.full((SAMPLES, 1), 0.003))
    assert_agrees(found["prediction"][:, 0], refinement(inputs, torch.tensor(found["steps"][:, 0]).long()), 1e-5)


def test_a_depth_past_training_runs_with_a_warning(atca):
    command = ["run", "burgers", atca.save("in.npy", np.sin(np.arange(256) / 40)), "-o", "out.npz", "--param=nu=0.003"]
    assert atca.json(*command, "--uniform=4")["warnings"] == []
    (warning,) = atca.json(*command, "--uniform=6")["warnings"]
    assert "trained for at most 4 steps" in warning and (atca.load("out.npz")["steps"] == 6).all()

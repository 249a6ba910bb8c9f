"""How a budget or a tolerance finds its patches, on every backend."""

import numpy as np
import pytest
import torch

from atca.exporting import modelfile
from atca.nn import Estimator, RecurrentRefiner, Scaling, UNetBase
from atca.nn.patches import allocate, allocate_by_gain
from atca.nn.pipeline import Patching, Pipeline, Problem, Refinement
from harness import CPU, CUDA_F32, REFERENCE, assert_agrees

SAMPLES, PATCHES, MAX_DEPTH, MARGIN = 3, 12, 3, 1.25
# A forecast is rounded in f16, which may move a step.
BACKENDS = pytest.mark.parametrize("backend", [REFERENCE, CPU, CUDA_F32], ids=str)


class Case:
    """A model that knows no equation, and so has no residual."""

    def __init__(self, path):
        problem, scaling = Problem([14, 10], [True, False], 2, 0.1), Scaling(*[[1.0, 1.0]] * 3)
        estimator = Estimator(scaling, [4, 4], 2, [6], problem.periodic, forecast_depth=MAX_DEPTH)
        estimator.head.bias.data = -0.3 * torch.arange(MAX_DEPTH + 1.0)
        refiner = RecurrentRefiner(scaling, 8, 1, MAX_DEPTH, problem.periodic)
        self.refinement, self.path = Refinement(problem, Patching([4, 4]), estimator, refiner), path
        self.refinement.margin = MARGIN
        pipeline = Pipeline(problem, UNetBase(scaling, [8], 1, problem.periodic), self.refinement).requires_grad_(False)
        modelfile.save(pipeline, path, "unknown")
        self.fields = torch.randn(SAMPLES, 2, 14, 10)
        self.inputs = pipeline.double()(self.fields.double())
        self.forecast = estimator(**self.inputs)

    def run(self, atca, *flags):
        return {name: torch.tensor(array[:, 0]) for name, array in atca.run(self.path, self.fields, *flags).items()}

    def promised(self, depths):
        """Each sample's forecast relative error, with the margin."""
        left = self.forecast.gather(1, depths.long().unsqueeze(1))
        return MARGIN * left.flatten(1).norm(dim=1) / self.inputs["u0"].flatten(1).norm(dim=1)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    torch.manual_seed(0)
    return Case(tmp_path_factory.mktemp("model") / "model.safetensors")


@BACKENDS
def test_gain_spends_on_the_largest_forecast_fall(atca, backend, case):
    found = case.run(atca, "--policy=gain", "--budget=1", *backend.flags)
    assert torch.equal(found["steps"].long(), allocate_by_gain(case.forecast, PATCHES))
    assert_agrees(found["difficulty"], case.forecast[:, 0], 1e-5)
    assert_agrees(found["prediction"], case.refinement(case.inputs, found["steps"].long()), 1e-5)


@BACKENDS
def test_gradient_spends_on_the_steepest_patches(atca, backend, case):
    found, u0 = case.run(atca, "--policy=gradient", "--budget=1", *backend.flags), case.inputs["u0"]
    walled = torch.cat([u0[..., :1], u0, u0[..., -1:]], 3)
    slopes = torch.cat([u0.roll(-1, 2) - u0.roll(1, 2), walled[..., 2:] - walled[..., :-2]], 1) / 2
    assert_agrees(found["difficulty"], case.refinement.patches(u0).norms(slopes), 1e-5)
    assert torch.equal(found["steps"].long(), allocate(found["difficulty"], PATCHES, MAX_DEPTH, 1.0))


def test_random_depths_follow_the_seed_and_not_the_backend(atca, case):
    runs = [(CPU, 1), (CUDA_F32, 1), (REFERENCE, 1), (CPU, 2)]
    first, *same, other = (case.run(atca, "--policy=random", f"--seed={n}", *on.flags)["steps"] for on, n in runs)
    assert all(torch.equal(first, steps) for steps in same)
    assert not torch.equal(first, other) and not torch.equal(first[0], first[1])
    assert (first.sum((1, 2)) == PATCHES).all()


@BACKENDS
def test_a_pooled_budget_treats_the_batch_as_one_field(atca, backend, case):
    found = case.run(atca, "--pooled", "--budget=0.5", *backend.flags)
    expected = allocate(found["difficulty"][None], SAMPLES * PATCHES // 2, MAX_DEPTH, 1.0)[0]
    assert torch.equal(found["steps"].long(), expected)
    assert len(set(expected.sum((1, 2)).tolist())) > 1


@BACKENDS
def test_a_tolerance_takes_the_fewest_steps_that_the_forecast_allows(atca, backend, case):
    tolerance = case.promised(allocate_by_gain(case.forecast, PATCHES)).max().item() * 1.001
    found = case.run(atca, f"--tolerance={tolerance}", *backend.flags)
    assert not found["out_of_reach"].any() and (case.promised(found["steps"]) <= tolerance).all()
    # Steps of equal priority go together, and a patch has at most MAX_DEPTH of them.
    assert (case.promised(allocate_by_gain(case.forecast, found["steps"].sum((1, 2)) - MAX_DEPTH)) > tolerance).all()
    assert not case.run(atca, "--tolerance=100", *backend.flags)["steps"].any()


@BACKENDS
def test_a_tolerance_out_of_reach_is_reported(atca, backend, case):
    assert case.run(atca, "--tolerance=1e-6", *backend.flags)["out_of_reach"].all()
    report = atca.json("run", case.path, "input.npz", "-o", "out.npz", "--tolerance=1e-6", *backend.flags)
    assert report["out_of_reach"] == SAMPLES and "not expected to meet the tolerance" in report["warnings"][0]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--policy=residual", "no equation that has a residual"),
        ("--policy=oracle", "needs the truth"),
        ("--tolerance=-1", "positive"),
    ],
)
def test_what_a_model_cannot_do_is_refused(atca, case, flag, cause):
    assert cause in atca.refuses("run", case.path, atca.save("a.npy", np.asarray(case.fields)), "-o", "out.npz", flag)

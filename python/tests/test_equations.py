"""Each equation's residual, and the refiner that descends it, against PyTorch's automatic differentiation in f64."""

import numpy as np
import pytest
import torch
from torch import nn

from atca.exporting import modelfile
from atca.nn import Estimator, ResidualGuided, Scaling
from atca.nn.equations import EQUATIONS, at_order
from atca.nn.pipeline import Parameter, Patching, Pipeline, Problem, Refinement
from harness import CPU, CUDA_F32, REFERENCE, assert_agrees, mean_error

SAMPLES, MAX_DEPTH = 2, 3
# No patch divides its grid, and no grid is square.
PROBLEMS = {
    "burgers": ([53], True, 1, 0.05, Parameter("nu", 0.003, 0.001, 0.01)),
    "darcy": ([14, 11], False, 1, None, Parameter("beta", 1, 0.5, 2)),
    "navier-stokes": ([13, 18], True, 1, 0.5, Parameter("re", 50, 10, 100)),
    "shallow-water": ([11, 14], False, 4, 0.2, Parameter("g", 1, 0.5, 2)),
}
# Fields and residuals are f32 in every precision.
BACKENDS = pytest.mark.parametrize("backend", [REFERENCE, CPU, CUDA_F32], ids=str)


class Half(nn.Module):
    def forward(self, a, params):
        return a * 0.5


class Case:
    def __init__(self, name, order, path):
        grid, periodic, channels, dt, parameter = PROBLEMS[name]
        problem = Problem(grid, [periodic] * len(grid), channels, dt, at_order(EQUATIONS[name], order), [parameter])
        patching, ones = Patching([4] * len(grid)), [1.0] * channels
        estimator = Estimator(Scaling(ones, ones, ones, ones), patching.patch, 2, [4], problem.periodic)
        self.refinement = Refinement(problem, patching, estimator, ResidualGuided(MAX_DEPTH))
        self.pipeline, self.path = Pipeline(problem, Half(), self.refinement).requires_grad_(False), path
        modelfile.save(self.pipeline, path, name)
        self.pipeline.double()
        self.a, self.u0 = (0.5 + torch.rand(2, SAMPLES, channels, *grid)).double()
        self.params = torch.empty(SAMPLES, 1).uniform_(parameter.min, parameter.max).double()
        self.arrays = {"input": self.a, parameter.name: self.params[:, 0]}

    def inputs(self, u):
        return self.pipeline(self.a, self.params, u)

    def run(self, atca, *flags):
        return atca.run(self.path, self.arrays, "--initial", atca.save("u0.npy", self.u0), *flags)


@pytest.fixture(scope="module", params=[*((name, 2) for name in PROBLEMS), ("burgers", 8)], ids=str)
def case(request, tmp_path_factory):
    torch.manual_seed(0)
    return Case(*request.param, tmp_path_factory.mktemp("model") / "model.safetensors")


def test_the_residual_agrees_on_each_patch(atca, backend, case):
    found = case.run(atca, "--policy=residual", *backend.flags)["difficulty"][:, 0]
    assert_agrees(found, case.refinement.patches(case.a).norms(case.inputs(case.u0)["r0"]), 1e-5)


@BACKENDS
def test_descent_agrees_at_mixed_depths(atca, backend, case):
    depths = torch.randint(-2, MAX_DEPTH + 1, (SAMPLES, *case.refinement.patches(case.a).counts)).clamp(min=0)
    found = case.run(atca, "--depths", atca.save("depths.npy", depths), *backend.flags)["prediction"][:, 0]
    assert_agrees(found - case.u0.numpy(), case.refinement(case.inputs(case.u0), depths) - case.u0, 1e-5)


@BACKENDS
def test_each_step_lowers_the_residual(atca, backend, case):
    depths = torch.randint(0, MAX_DEPTH + 1, (SAMPLES, *case.refinement.patches(case.a).counts))
    mixed = [["--depths", atca.save(f"{k}.npy", depths.clamp(max=k))] for k in range(MAX_DEPTH + 1)]
    for efforts in (mixed, [[f"--uniform={k}"] for k in range(MAX_DEPTH + 1)]):
        fields = (torch.tensor(case.run(atca, *one, *backend.flags)["prediction"][:, 0]).double() for one in efforts)
        norms = [case.inputs(field)["r0"].flatten(1).norm(dim=1).numpy() for field in fields]
        assert (np.diff(norms, axis=0) < 0).all()


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_short_step_of_the_solver_nearly_zeroes_the_residual(atca, name):
    """The solvers share no stencil with the residuals, so this shows that the two mean the same equation."""
    *_, steady, parameter = PROBLEMS[name]
    dt, later = (None, []) if steady is None else (0.01, ["--dt=0.01", "--rollout=3"])
    atca("solve", name, "-o", "out.npz", "--samples=2", "--grid=128", *later)
    file = atca.load("out.npz")
    before, after = torch.tensor(file["solution"][:, -2:]).double().unbind(1)
    params = torch.tensor(file[parameter.name]).reshape(-1, *[1] * (before.dim() - 1))
    wrong = torch.zeros_like(after) if dt is None else before
    right_norm, wrong_norm = (EQUATIONS[name].residual(before, u, params, dt).norm() for u in (after, wrong))
    # A bore is too sharp for central differences.
    assert right_norm < (0.5 if name == "shallow-water" else 0.05) * wrong_norm


@pytest.mark.parametrize(("nu", "helps"), [(0.01, True), (0.001, False)])
def test_descent_helps_only_where_the_grid_resolves_the_shocks_and_eval_gives_the_ratio(atca, nu, helps):
    atca("solve", "burgers", "-o", "data.npz", "--samples=4", "--rollout=80", "--dt=0.01", f"--param=nu={nu}")
    frames = torch.tensor(atca.load("data.npz")["solution"][:, 70:]).double()
    before, after = frames[:, :-1].flatten(0, 1), frames[:, 1:].flatten(0, 1)
    # The truth with a little noise stands in for a base's prediction.
    u0, equation = after + 1e-4 * torch.randn_like(after), at_order(EQUATIONS["burgers"], 8)
    problem = Problem([256], [True], 1, 0.01, equation, [Parameter("nu", nu, nu, nu)])
    estimator = Estimator(Scaling([1.0], [1.0], [1.0], [1.0]), [8], 2, [4], problem.periodic)
    pipeline = Pipeline(problem, Half(), Refinement(problem, Patching([8]), estimator, ResidualGuided(8)))
    modelfile.save(pipeline, atca.folder / "model.safetensors", "guided")
    found = atca.run("model.safetensors", before, "--initial", atca.save("u0.npy", u0), "--uniform=8")["prediction"]
    assert (mean_error(found, after.numpy()) < 0.9 * mean_error(u0.numpy(), after.numpy())) == helps

    command = ["eval", "model.safetensors", "--data=data.npz", "--frames=70:81", "--uniform=1", "--budget=1"]
    at_truth, at_base = (equation.residual(before, u, nu, 0.01).norm(dim=2).sum() for u in (after, before / 2))
    assert atca.json(*command)["residual_ratio"] == pytest.approx(float(at_truth / at_base), rel=0.01)
    assert "so descent can help" in atca(*command).stdout


def test_eval_says_that_descent_cannot_help_over_a_long_step(atca):
    assert "descent cannot be expected to help" in atca("eval", "burgers", "--pairs=40", "--policy=learned").stdout


def test_the_wide_residual_is_of_the_eighth_order():
    errors = []
    for cells in (16, 32):
        x = torch.pi * torch.arange(cells).double().reshape(1, 1, -1) * 2 / cells
        exact = torch.pi * x.sin() * x.cos() + 0.1 * torch.pi**2 * x.sin()
        errors.append((at_order(EQUATIONS["burgers"], 8).residual(x.sin(), x.sin(), 0.1, 1.0) - exact).abs().max())
    assert torch.log2(errors[0] / errors[1]) == pytest.approx(8, abs=0.3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ks", "--param=nu=1e-4"], "the finest waves of this grid grow"),
        (["darcy", "--rollout=2"], "darcy is steady"),
        (["euler-3d", "--param=balls=2"], "can only be 0"),
        (["kdv", "--param=balls=0"], "has no parameter `balls`"),
        (["navier-stokes", "--param=re=1e12"], "lower re"),
        (["navier-stokes", "--param=nu=1"], "it has re and length"),
        (["shallow-water", "--grid=3"], "at least 4 cells"),
        (["darcy", "negative.npy"], "must be positive"),
        (["navier-stokes", "negative.npy"], "add --param re="),
    ],
)
def test_an_impossible_problem_is_refused(atca, arguments, cause):
    atca.save("negative.npy", -np.ones((8, 8)))
    assert cause in atca.refuses("solve", *arguments, "-o", "out.npz")

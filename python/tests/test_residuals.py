"""Residuals that users write in PyTorch, and the size of a cell."""

import h5py
import numpy as np
import pytest
import torch
from torch import nn

from atca import Engine
from atca.exporting import modelfile
from atca.nn import Estimator, RecurrentRefiner, Scaling, UNetBase
from atca.nn.equations import Custom
from atca.nn.pipeline import Parameter, Patching, Pipeline, Problem, Refinement
from harness import CPU, CUDA_F32, assert_agrees, mean_error


class AllenCahn(nn.Module):
    def forward(self, a, u0, spacing, params):
        u = (a + u0) / 2
        curvatures = [(u.roll(1, 2 + i) - 2 * u + u.roll(-1, 2 + i)) / spacing[:, i : i + 1] ** 2 for i in range(3)]
        return u0 - a - 0.1 * (params * sum(curvatures) + u - u**3)


def allen_cahn(residual, length):
    torch.manual_seed(0)
    problem = Problem([4, 6, 8], [True] * 3, 2, 0.1, Custom(length, residual), [Parameter("mobility", 0.05, 0.01, 0.1)])
    scaling, patching = Scaling([1.0] * 2, [1.0] * 2, [1.0] * 2, [10.0] * 2), Patching([2, 4, 4])
    estimator = Estimator(scaling, patching.patch, 2, [4], problem.periodic)
    refinement = Refinement(problem, patching, estimator, RecurrentRefiner(scaling, 6, 1, 2, problem.periodic))
    return Pipeline(problem, UNetBase(scaling, [4], 1, problem.periodic), refinement).requires_grad_(False)


@pytest.mark.parametrize("length", [None, 0.7])
def test_an_exported_residual_agrees_and_stays_in_f32(atca, backend, length):
    modelfile.save(allen_cahn(AllenCahn(), 2.0), atca.folder / "model.safetensors", "allen-cahn")
    pipeline = allen_cahn(AllenCahn(), length or 2.0).double()
    a, u0 = torch.randn(2, 2, 2, 4, 6, 8).double()
    inputs = pipeline(a, torch.full((2, 1), 0.05).double(), u0)
    flags = ["--initial", atca.save("u0.npy", u0), *backend.flags, *([f"--param=length={length}"] if length else [])]
    found = atca.run("model.safetensors", a, "--policy=residual", "--budget=0.5", *flags)
    assert_agrees(found["difficulty"][:, 0], pipeline.refinement.patches(a).norms(inputs["r0"]), 1e-5)
    expected = pipeline.refinement(inputs, torch.tensor(found["steps"][:, 0]).long())
    assert_agrees(found["prediction"][:, 0] - u0.numpy(), expected - u0, backend.tolerance)


def test_a_residual_with_a_layer_is_refused(atca):
    class Layered(nn.Conv3d):
        def forward(self, a, u0, spacing, params):
            return super().forward(u0 - a)

    modelfile.save(allen_cahn(Layered(2, 2, 3, padding=1), 1.0), atca.folder / "model.safetensors", "layered")
    assert "a residual holds no layers" in atca.refuses("inspect", "model.safetensors")


@pytest.mark.filterwarnings("ignore:the grid is")
def test_a_tiled_flow_has_the_error_of_the_untiled_one(atca):
    atca("solve", "navier-stokes", "-o", "flow.npz", "--samples=1", "--rollout=1", "--param=re=500", "--refine=2")
    flow = atca.load("flow.npz")["solution"]
    tiled, length = np.tile(flow, (2, 2)), 4 * np.pi
    engine = Engine("navier-stokes", "cpu")
    own = engine.predict(flow[:, 0], uniform=2, parameters={"re": 500}).prediction
    found = engine.predict(tiled[:, 0], uniform=2, parameters={"re": 500, "length": length}).prediction
    assert mean_error(found, tiled[:, 1]) == pytest.approx(mean_error(own, flow[:, 1]), rel=1e-3)
    unaware = engine.predict(tiled[:, 0], uniform=2, parameters={"re": 500}).prediction
    assert np.abs(unaware - found).max() > 1e-3 * np.abs(found).max()

    with h5py.File(atca.folder / "tiled.h5", "w") as file:
        file["input"] = tiled[:, 0]
        file["x"] = file["y"] = np.linspace(0, length, 128, endpoint=False)
    assert_agrees(
        atca.run("navier-stokes", "tiled.h5", "--uniform=2", "--param=re=500")["prediction"][:, 0], found, 1e-5
    )


@pytest.mark.parametrize("backend", [CPU, CUDA_F32], ids=str)
@pytest.mark.parametrize("copies", [(2, 1), (1, 2)])
def test_a_flow_that_is_tiled_along_one_axis_has_the_residual_of_the_untiled_one(atca, backend, copies):
    atca("solve", "navier-stokes", "-o", "flow.npz", "--samples=1", "--param=re=500", "--refine=1")
    flow = atca.load("flow.npz")["solution"]
    flags = ["--policy=residual", "--budget=0.05", "--param=re=500", *backend.flags]
    own = atca.run("navier-stokes", flow[:, 0], "--initial", atca.save("u0.npy", flow[:, 1]), *flags)["difficulty"]
    tiled = np.tile(flow, copies)
    places = {axis: np.arange(cells) * np.pi / 32 for axis, cells in zip("xy", tiled.shape[-2:], strict=True)}
    found = atca.run(
        "navier-stokes", {"input": tiled[:, 0]} | places, "--initial", atca.save("u0.npy", tiled[:, 1]), *flags
    )
    assert_agrees(found["difficulty"], np.tile(own, copies), 1e-3)


def test_coordinates_that_give_neither_a_square_domain_nor_the_models_cells_are_refused(atca):
    field = np.random.default_rng(0).standard_normal((1, 1, 64, 64), np.float32)
    np.savez(atca.folder / "oblong.npz", input=field, x=np.arange(64) / 64, y=np.arange(64) / 32, re=500)
    message = atca.refuses("run", "navier-stokes", "oblong.npz", "-o", "out.npz")
    assert "has the sides [1.0, 2.0], but navier-stokes takes a square one, or cells of the size 0.0981748" in message


@pytest.mark.parametrize(("length", "message"), [(0, "finite and positive"), ([1, 2], "must have one `length`")])
def test_a_length_that_cannot_be_is_refused(length, message):
    with pytest.raises(ValueError, match=message):
        Engine("burgers", "cpu").predict(np.zeros((2, 256), np.float32), parameters={"length": length})

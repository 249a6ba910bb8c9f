"""The shipped Burgers model and the classical solver, on Raissi's public shock and on our own family."""

import numpy as np
import pytest

from harness import CUDA_F16, CUDA_F32, assert_agrees, mean_error

NU = f"--param=nu={0.01 / np.pi}"
STRIDE = 5  # of the file's frames, in one step of the model


@pytest.fixture
def shock(public_data):
    return public_data / "burgers_shock.npy"


def test_one_step_at_budget_one_beats_the_base_and_uniform_refinement(atca, shock):
    truth = np.load(shock)[STRIDE:]
    efforts = ["--budget=1", "--uniform=0", "--uniform=1"]
    adaptive, *others = (mean_error(atca.run("burgers", shock, e, NU)["prediction"][:-STRIDE], truth) for e in efforts)
    assert adaptive < 0.0025
    assert adaptive < min(others)


def test_the_steps_go_to_the_shock(atca, shock):
    steps = atca.run("burgers", shock, "--budget=1", NU)["steps"][:, 0]
    assert (steps.sum(1) == 32).all()
    # From t = 0.4 on, the shock stands between patches 15 and 16.
    shock, others = steps[40:, 15:17], np.delete(steps[40:], [15, 16], axis=1)
    assert (shock.min(1) > others.max(1)).all()


def test_a_rollout_of_nineteen_steps_stays_close(atca, shock):
    frames = np.load(shock)
    last = atca.run("burgers", frames[0], "--budget=1", "--rollout=19", NU)["prediction"][:, -1]
    assert mean_error(last, frames[19 * STRIDE][None]) < 0.03


def test_the_solver_reproduces_every_frame(atca, shock):
    frames = np.load(shock)[:, :-1]
    atca("solve", "burgers", atca.save("start.npy", frames[0]), "-o", "out.npz", "--dt=0.01", "--rollout=99", NU)
    for found, expected in zip(atca.load("out.npz")["solution"][0, :, 0], frames, strict=True):
        assert_agrees(found, expected, 1e-4)


@pytest.fixture
def family(atca):
    """Inputs from trajectories that training never saw, and their next frames."""
    atca("solve", "burgers", "-o", "family.npz", "--samples=6", "--rollout=20", "--seed=77")
    file = atca.load("family.npz")
    before, after = (file["solution"][:, first::4][:, :5].reshape(-1, 1, 256) for first in (1, 2))
    return {"input": before, "nu": file["nu"].repeat(5)}, after


def test_f32_on_cuda_agrees_with_the_cpu(atca, family):
    expected = atca.run("burgers", family[0])
    found = atca.run("burgers", family[0], "--depths", atca.save("k.npy", expected["steps"]), *CUDA_F32.flags)
    assert_agrees(found["prediction"], expected["prediction"], 1e-5)


def test_the_correction_in_f16_agrees_to_two_per_cent(atca, family):
    u0 = atca.run("burgers", family[0], "--uniform=0")["prediction"]
    expected = atca.run("burgers", family[0], "--initial", atca.save("u0.npy", u0))
    given = ["--initial=u0.npy", "--depths", atca.save("depths.npy", expected["steps"])]
    found = atca.run("burgers", family[0], *given, *CUDA_F16.flags)
    assert_agrees(found["prediction"] - u0, expected["prediction"] - u0, 0.02)


@pytest.mark.full
def test_the_error_in_f16_is_within_five_per_cent_of_that_in_f32(atca):
    flags = ["--uniform=0", "--budget=1", "--batch=1", "--rounds=1", "--samples=160"]
    half, single = (
        atca.json("bench", "burgers", *flags, *device)["rows"][-1]["error"] for device in (CUDA_F16.flags, [])
    )
    assert abs(half / single - 1) < 0.05

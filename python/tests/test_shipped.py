"""The trained models, on their built-in test sets or a part of them."""

import pytest

from harness import CUDA_F16, ROOT, assert_agrees

pytestmark = pytest.mark.full


def errors(atca, name, *flags):
    report = atca.json("eval", name, "--uniform=1", "--budget=1", "--against", *flags)
    return {row["label"]: row["error"] for row in report["rows"]}


@pytest.mark.parametrize("name", ["burgers", "darcy", "navier-stokes", "shallow-water"])
def test_the_estimator_spends_better_than_chance(atca, name):
    found = errors(atca, name, "--policy=learned,random", "--samples=32")
    assert found["learned b=1"] < found["random b=1"] < found["base"]


@pytest.mark.parametrize(("name", "samples"), [("burgers-dr", 1280), ("navier-stokes-dr", 32)])
def test_a_denoiser_beats_its_base_and_uniform_windows(atca, name, samples):
    found = errors(atca, name, "--policy=learned", f"--samples={samples}")
    assert found["learned b=1"] < min(found["windows K=1"], found["base"])


@pytest.mark.parametrize("name", ["darcy", "navier-stokes", "shallow-water"])
def test_f16_on_cuda_agrees_with_the_cpu(atca, name):
    atca("solve", name, "-o", "data.npz")
    expected = atca.run(name, "data.npz")
    found = atca.run(name, "data.npz", "--depths", atca.save("k.npy", expected["steps"]), *CUDA_F16.flags)
    assert_agrees(found["prediction"], expected["prediction"], CUDA_F16.tolerance)


@pytest.mark.parametrize("name", ["burgers-recurrent", "kdv", "ks"])
def test_a_recurrent_fno_in_f16_predicts_the_cpus_increment(atca, name):
    atca("solve", name.removesuffix("-recurrent"), "-o", "data.npz", "--samples=2", "--rollout=20")
    fields = atca.load("data.npz")["solution"][:, -1]
    found, expected = (atca.run(name, fields, *flags)["prediction"][:, 0] for flags in (CUDA_F16.flags, []))
    assert_agrees(found - fields, expected - fields, CUDA_F16.tolerance)


def test_the_weights_are_small():
    sizes = [path.stat().st_size for path in (ROOT / "models").rglob("*.safetensors")]
    assert max(sizes) < 2e6 and sum(sizes) < 10e6

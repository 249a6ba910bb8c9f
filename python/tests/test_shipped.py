"""The trained models, on their built-in test sets or a part of them."""

import functools

import pytest

from harness import CUDA_BF16, CUDA_F16, MACHINE_CODE, ROOT, Atca, assert_agrees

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


# Each family's steps, and the side of a grid that the machine code gets through quickly. A steady family has no steps.
FAMILIES = {
    "burgers": (20, None),
    "darcy": (0, None),
    "euler-3d": (3, 16),
    "euler": (6, 64),
    "kdv": (60, None),
    "ks": (150, None),
    "navier-stokes": (16, None),
    "potential-flow": (0, 256),
    "shallow-water": (5, None),
}


@pytest.fixture(scope="module")
def frames_of(tmp_path_factory):
    """Gives the first, middle and last frames of a trajectory of a family, or three problems of a steady one."""
    atca = Atca(tmp_path_factory.mktemp("families"))

    @functools.cache
    def solve(family):
        steps, side = FAMILIES[family]
        flags = [f"--rollout={steps}", "--samples=1"] if steps else ["--samples=3"]
        atca("solve", family, "-o", "solved.npz", *flags, *([f"--grid={side}"] if side else []))
        solved = atca.load("solved.npz")
        if steps:
            return solved["solution"][0, [0, steps // 2, steps]]
        return solved["input"] if "input" in solved else solved["solution"][:, 0]

    return solve


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "models").rglob("*.safetensors")))
def test_16_bits_on_the_machine_code_agree_with_the_cpu_on_a_familys_own_frames(atca, frames_of, name):
    family = next(family for family in FAMILIES if name.startswith(family))
    frames = frames_of(family)
    # The frame itself would hide a wrong increment.
    start = frames[:, None] if FAMILIES[family][0] else 0
    for backend in (CUDA_F16, CUDA_BF16):
        found = atca.run(name, frames, *backend.flags, **MACHINE_CODE)
        # Rounding may reorder patches that are nearly as hard, so the CPU is given the GPU's depths.
        is_adaptive = atca.json("inspect", name)["refinement"] is not None
        depths = ["--depths", atca.save("depths.npy", found["steps"][:, 0])] if is_adaptive else []
        expected = atca.run(name, frames, *depths)["prediction"]
        for field, wanted in zip(found["prediction"], expected, strict=True):
            assert_agrees(field, wanted, backend.tolerance)
        assert_agrees(found["prediction"] - start, expected - start, backend.tolerance)


def test_the_weights_are_small():
    sizes = [path.stat().st_size for path in (ROOT / "models").rglob("*.safetensors")]
    assert max(sizes) < 2e6 and sum(sizes) < 10e6

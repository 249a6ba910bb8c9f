"""What a GPU's speed depends on and can be counted without one: launches, blocks, bank conflicts and sectors."""

from collections import Counter

import pytest

from harness import cuobjdump, kernel_runs

SMALL = ["synthetic-small", "--grid=64"]


def totals(runs):
    return sum((Counter({name: count for name, count in run.items() if name != "name"}) for run in runs), Counter())


def counted(atca, *args):
    return kernel_runs(atca.driver_log(*args, ATCA_STANDIN_TRAFFIC=1)[0])


def pipelined(runs):
    """A staged convolution's copies end before its main loop, so only its `matrix_conflicts` lie in that loop."""
    return [run for run in runs if not run["name"].startswith(("conv_staged", "conv_tabled"))]


def plan(atca, *args):
    """A profile for which no kernel runs. Its times mean nothing, but its counts are the real ones."""
    return atca.json("profile", *args, "--rounds=1", "--device=cuda", ATCA_STANDIN_DRY=1)


@pytest.mark.full
@pytest.mark.parametrize("case", ["conv 3x3, periodic", "conv 1D, stride 2"])
def test_no_block_shape_has_a_bank_conflict_in_its_main_loop(atca, case):
    runs = [run for run in pipelined(counted(atca, "selftest", "--only", case)) if run["name"].startswith("conv")]
    assert len(runs) >= 32
    assert totals(runs)["loop_conflicts"] == 0


@pytest.mark.parametrize(("case", "kernel"), [("spectral 2D", "product_f16"), ("attention, wide", "attention_f16")])
def test_spectral_layers_and_attention_have_no_bank_conflicts(atca, case, kernel):
    runs = [run for run in counted(atca, "selftest", "--only", case, "--precision=f16") if run["name"] == kernel]
    assert runs and totals(runs)["loop_conflicts"] == 0


@pytest.mark.parametrize("flags", [[], ["--isolated"]])
@pytest.mark.full
def test_a_prediction_moves_few_spare_sectors_and_follows_its_plan(atca, flags):
    runs, planned = counted(atca, "profile", *SMALL, *flags, "--once"), plan(atca, *SMALL, *flags)
    convolutions = [run for run in runs if run["name"].startswith("conv")]
    for part in (runs, convolutions, runs[-planned["refinement"]["launches"] :]):
        assert 0 < totals(part)["sectors"] <= 1.1 * totals(part)["ideal_sectors"]
    assert totals(pipelined(runs))["loop_conflicts"] == 0
    steps = convolutions[-16:]
    assert {(run["name"], run["matrix_conflicts"]) for run in steps} == {
        ("conv_staged_f16" if flags else "conv_tabled", 0)
    }
    assert max(run["shared"] for run in steps) <= 34 * 1024

    assert len(runs) == sum(kernel["launches"] for kernel in planned["kernels"])
    blocks = [kernel["working_blocks"] for kernel in planned["kernels"] if kernel["working_blocks"] is not None]
    assert [run["working"] for run in steps] == blocks[-16:]


@pytest.mark.parametrize(
    "model", [["burgers"], ["synthetic-small"], ["synthetic-small", "--isolated"], ["synthetic-small", "--batch=16"]]
)
def test_a_refinement_makes_one_launch_a_convolution_and_at_most_twelve_more(atca, model):
    refinement = plan(atca, *model)["refinement"]
    assert 0 < refinement["launches"] <= refinement["convolutions"] + 12


@pytest.mark.full
def test_the_papers_model_fills_an_a100_from_four_patches_up(atca):
    profile = plan(atca, "synthetic-paper")
    assert profile["refinement"]["launches"] <= profile["refinement"]["convolutions"] + 12
    crowded = [f"step {step}" for step in range(1, 9) if sum(profile["depth_histogram"][step:]) >= 4]
    convolutions = [kernel for kernel in profile["kernels"] if kernel["stage"] in crowded]
    assert len(convolutions) == 6 * 6
    assert min(kernel["working_blocks"] for kernel in convolutions) >= 108
    middle = [kernel for kernel in profile["kernels"] if "middle" in kernel["name"] and kernel["convolutions"]]
    assert [("split" in kernel["method"], kernel["working_blocks"] >= 108) for kernel in middle] == [(True, True)] * 4


@pytest.mark.parametrize("model", ["synthetic-small", "navier-stokes"])
def test_no_persistent_block_waits_for_a_place_on_an_a100(atca, fatbin, model):
    registers = atca.folder / "registers"
    registers.write_text(cuobjdump("-res-usage", "-arch", "sm_80", fatbin))
    command = ["profile", model, "--batch=16", "--once"]
    runs = kernel_runs(atca.driver_log(*command, ATCA_STANDIN_DRY=1, ATCA_STANDIN_REGISTERS=registers)[0])
    names = [run["name"] for run in runs]
    listed = [run for run in runs[names.index("schedule") :] if run["name"].startswith("conv")]
    norms = [run for run in runs if run["name"] == "normalise"]
    assert listed and all(run["blocks"] <= run["slots"] for run in listed + norms)
    assert min(run["slots"] for run in listed) >= 3 * 108


@pytest.mark.full
@pytest.mark.parametrize(("model", "launches"), [("navier-stokes", 63), ("euler", 23)])
def test_a_shipped_model_keeps_to_its_launches(atca, model, launches):
    assert 0 < sum(kernel["launches"] for kernel in plan(atca, model)["kernels"]) <= launches

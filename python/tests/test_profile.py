"""`atca profile`. The stand-in's clock counts work, so its times can be checked where a real clock's cannot."""

import itertools
import json

import numpy as np
import pytest


def test_the_kernels_times_add_up_to_the_total(atca):
    profile = atca.json("profile", "burgers", "--batch=2", "--rounds=1", "--device=cuda")
    assert profile["kernel_ms"] == pytest.approx(profile["total_ms"], rel=0.1)
    for lines in (profile["kernels"], profile["stages"]):
        assert sum(line["ms"] for line in lines) == pytest.approx(profile["kernel_ms"])
    steps = [f"step {step}" for step in range(1, 5)]
    stages = ["base", "residual", "estimator", "schedule", "encode", *steps, "decode"]
    assert [line["stage"] for line in profile["stages"]] == stages
    assert np.dot(profile["depth_histogram"], range(len(profile["depth_histogram"]))) == 2 * 32


def test_useful_and_executed_work_are_those_counted_by_hand(atca):
    profile = atca.json("profile", "synthetic-small", "--halo=3", "--rounds=1")
    assert profile["depth_histogram"] == [48, 2, 3, 3, 2, 2, 1, 1, 2]
    kernel = next(kernel for kernel in profile["kernels"] if kernel["stage"] == "step 8")
    pair = 2 * 64 * 64
    assert kernel["useful_flops"] == 2 * 16**2 * 9 * pair
    assert kernel["flops"] == 2 * 22**2 * 9 * pair
    # A window of 22 cells takes six of Winograd's squares a side, each with 36 products and its level's.
    assert (kernel["method"], kernel["executed_flops"]) == ("Winograd", 2 * 6**2 * 37 * pair)
    assert kernel["bytes"] == 4 * (2 * 2 * 22**2 * 64 + 9 * 64 * 64)
    seconds = kernel["ms"] / 1e3
    assert kernel["share_of_peak_flops"] == pytest.approx(kernel["executed_flops"] / seconds / profile["peak_flops"])
    assert kernel["share_of_peak_bytes"] == pytest.approx(kernel["bytes"] / seconds / profile["peak_bytes"])


def test_the_trace_lays_the_kernels_end_to_end(atca):
    kernels = atca.json("profile", "burgers", "--uniform=2", "--rounds=1", "--trace=trace.json")["kernels"]
    events = json.loads((atca.folder / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X" and event["tid"] == 2]
    assert [event["name"] for event in slices] == [kernel["name"] for kernel in kernels]
    assert [event["dur"] for event in slices] == pytest.approx([1e3 * kernel["ms"] for kernel in kernels], abs=0.002)
    assert all(first["ts"] + first["dur"] <= second["ts"] for first, second in itertools.pairwise(slices))


def test_the_text_has_both_tables_and_the_histogram(atca):
    text = atca("profile", "burgers", "--uniform=1", "--rounds=1").stdout
    assert "step.blocks.0.conv1" in text
    assert "\nrefinement " in text
    assert "Patches by depth: 0: 0, 1: 32" in text


@pytest.mark.full
def test_kernels_have_shapes_distinct_names_and_shares(atca):
    kernels = atca.json("profile", "navier-stokes", "--rounds=1")["kernels"]
    assert len({(kernel["stage"], kernel["name"]) for kernel in kernels}) == len(kernels)
    assert sum(kernel["share_of_time"] for kernel in kernels) == pytest.approx(1)
    first = atca.json("profile", "euler", "--grid=64", "--rounds=1")["kernels"][0]
    assert first["shape"] == "6x6, 4 to 16 on 16x16"


@pytest.mark.full
@pytest.mark.parametrize(("order", "field"), [("time", "ms"), ("flops", "executed_flops"), ("bytes", "bytes")])
def test_kernels_can_be_sorted(atca, order, field):
    sizes = [kernel[field] for kernel in atca.json("profile", "burgers", "--rounds=1", f"--sort={order}")["kernels"]]
    assert sizes == sorted(sizes, reverse=True)


def test_a_file_and_a_policy_give_the_depths_of_a_run(atca):
    atca("solve", "burgers", "-o", "data.npz", "--samples=3", "--rollout=1")
    atca("run", "burgers", "data.npz", "-o", "out.npz", "--policy=gradient", "--samples=2")
    profile = atca.json("profile", "burgers", "--data=data.npz", "--policy=gradient", "--batch=2", "--rounds=1")
    assert profile["depth_histogram"] == np.bincount(np.load(atca.folder / "out.npz")["steps"].ravel()).tolist()
    assert (profile["label"], profile["input"]) == ("gradient b=1", "the first 2 of the 3 inputs in data.npz")
    assert "on random fields" in atca("profile", "synthetic-small", "--grid=32", "--once").stdout


def test_lists_are_for_bench_alone(atca):
    assert "only `bench` sweeps" in atca.refuses("profile", "synthetic-small", "--halo=2,4")
    assert "only `bench` sweeps" in atca.refuses("profile", "burgers", "--precision=f16,f32", "--device=cuda")

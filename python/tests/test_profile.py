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
    # A window of 22 cells takes six of Winograd's squares a side, each with 36 products.
    assert (kernel["method"], kernel["executed_flops"]) == ("Winograd", 2 * 6**2 * 36 * pair)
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


def test_lists_are_for_bench_alone(atca):
    assert "only `bench` sweeps" in atca.refuses("profile", "synthetic-small", "--halo=2,4")
    assert "only `bench` sweeps" in atca.refuses("profile", "burgers", "--precision=f16,f32", "--device=cuda")

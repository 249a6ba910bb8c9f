"""The CUDA backend, through the stand-in driver."""

import json
import re

import numpy as np
import pytest

from harness import ROOT, STANDIN, kernel_runs, waves


@pytest.mark.full
def test_the_selftest_passes_and_reaches_every_kernel_shape_and_split(atca, kernel_names):
    log, report = atca.driver_log("selftest")
    assert {run["name"] for run in kernel_runs(log)} == {name for name in kernel_names if not name.startswith("peak")}
    shapes = re.findall(r"Block<kFormat, (\d+), (\d+)", (ROOT / "kernels/conv.cu").read_text())
    compiled = {"f16": shapes, "bf16": shapes, "f32": shapes[2:]}
    forced = {f"{p}, {m}x{n} blocks{k}" for p in compiled for m, n in compiled[p] for k in ("", ", split K")}
    assert len(forced) == 32
    assert forced <= {check["variant"] for check in report["checks"]}


def test_the_brief_selftest_reaches_every_kernel_and_block_shape_too(atca, kernel_names):
    log, report = atca.driver_log("selftest", "--brief")
    assert {run["name"] for run in kernel_runs(log)} == {name for name in kernel_names if not name.startswith("peak")}
    assert len({check["variant"] for check in report["checks"] if "blocks" in check["variant"]}) == 32


@pytest.mark.parametrize(
    ("case", "kernel", "layer"),
    [
        ("conv and GroupNorm", "normalise", "base: node 3"),
        ("coupled, irregular", "layer_norm", "encode: node 11"),
        ("isolated, 1D", "gather", "gather: gather"),
    ],
)
def test_a_failed_check_names_the_kernel_the_shape_and_the_first_wrong_cell(atca, case, kernel, layer):
    done = atca.call(
        "selftest", "--only", case, "--precision=f16", "--device=cuda", "--json", ATCA_STANDIN_WRONG=kernel
    )
    culprit = json.loads(done.stdout)["checks"][0]["culprit"]
    assert kernel in culprit["kernel"] and culprit["layer"].startswith(layer)
    # This is the value that the stand-in plants, as an f16 or as an f32.
    assert culprit["found"] in (512, np.uint32(0x60006000).view(np.float32)) and abs(culprit["expected"]) < 10
    assert done.returncode == 1 and f"at {culprit['cell']} of the shape {culprit['shape']}" in done.stderr


def test_a_fault_names_its_kernel_and_ends_the_selftest(atca):
    done = atca.call("selftest", "--only", "conv 1D", "--device=cuda", ATCA_STANDIN_FAILED_LAUNCH=1)
    assert done.returncode == 1 and "the kernel conv_staged_f16_wide (base: node 1) failed in " in done.stderr
    assert re.search(r"\n0 passed, 1 failed, \d+ not run", done.stdout)


def test_a_warm_prediction_is_one_graph_launch_between_two_copies(atca):
    # These budgets are four predictions by one program, and the last that the command makes.
    log, _ = atca.driver_log("eval", "burgers", "--samples=2", "--uniform=0", "--policy=learned", "--budget=1,2,3,4")
    calls = [line for line in log if not line.startswith(("kernel ", "upload ", "cuEventSynchronize"))]
    launches = [index for index, call in enumerate(calls) if call == "cuGraphLaunch"][-4:]
    prediction = ["cuMemcpyHtoDAsync_v2", "cuGraphLaunch", "cuMemcpyDtoHAsync_v2", "cuStreamSynchronize"]
    assert calls[launches[0] + 3 : launches[-1] + 3] == 3 * prediction


def test_every_budget_replays_one_graph(atca):
    flags = ["bench", "burgers", "--uniform=0", "--batch=1", "--samples=1", "--rounds=1"]
    one, three = (atca.driver_log(*flags, f"--budget={budgets}")[0] for budgets in ("1", "0.5,1,2"))
    assert one.count("cuGraphInstantiateWithFlags") == three.count("cuGraphInstantiateWithFlags") > 0


def test_the_next_batch_is_sent_before_this_one_is_waited_for(atca):
    # A batch is 1024 of these fields. No kernel needs to run to see the order of the calls.
    command = ["run", "burgers", atca.save("in.npy", waves(3072)), "-o", "out.npz"]
    log, _ = atca.driver_log(*command, ATCA_STANDIN_DRY=1)
    order = [line.split()[0] for line in log if line == "cuGraphLaunch" or line.startswith("kernel scatter")]
    assert order == ["cuGraphLaunch", "cuGraphLaunch", "kernel", "cuGraphLaunch", "kernel", "kernel"]


def test_a_single_shot_without_a_graph_names_each_launch_for_nsight(atca):
    injected = {"NVTX_INJECTION64_PATH": STANDIN / "libcuda.so"}
    log, _ = atca.driver_log("profile", "burgers", "--once", "--no-graph", **injected)
    profile = atca.json("profile", "burgers", "--rounds=1", "--device=cuda")["kernels"]
    expected = [
        line
        for kernel in profile
        for line in [
            f"range {kernel['stage']}: {kernel['name']}",
            *["cuLaunchKernel"] * kernel["launches"],
            "end of range",
        ]
    ]
    assert [line for line in log if "range" in line or "Launch" in line] == expected
    assert "range step 2: step.blocks.1.conv1" in expected


def test_auto_takes_the_gpu_in_f16(atca):
    report = atca.json("run", "burgers", atca.save("in.npy", waves(1)), "-o", "out.npz", "--device=auto")
    assert (report["device"], report["precision"]) == ("cuda:0", "f16")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"ATCA_STANDIN_VERSION": 12020}, "the driver supports CUDA 12.2, but the kernels were compiled with CUDA 13"),
        ({"ATCA_STANDIN_CAPABILITY": 75}, "has compute capability 7.5"),
    ],
)
def test_an_unusable_gpu_stops_cuda_and_is_named_by_auto(atca, setting, cause):
    command = ["run", "burgers", atca.save("in.npy", waves(1)), "-o", "out.npz"]
    assert cause in atca.refuses(*command, "--device=cuda", **setting)
    assert not (atca.folder / "out.npz").exists()
    done = atca(*command, "--device=auto", **setting)
    assert "running on the CPU" in done.stderr
    assert cause in done.stderr
    assert "on cpu" in done.stdout


def test_a_missing_gpu_is_an_error(atca):
    command = ["run", "burgers", atca.save("in.npy", waves(1)), "-o", "out.npz"]
    assert "there is no GPU 1" in atca.refuses(*command, "--device=cuda:1")


def test_results_have_the_same_bits_alone_and_in_a_batch(atca):
    together = atca.run("burgers", waves(3), "--device=cuda")["prediction"]
    assert np.array_equal(atca.run("burgers", waves(3)[2:], "--device=cuda")["prediction"], together[2:])


def test_inline_ptx_is_all_in_the_header_that_the_stand_in_replaces():
    holders = [path.name for path in (ROOT / "kernels").iterdir() if re.search(r"\basm\b", path.read_text())]
    assert holders == ["device.cuh"]

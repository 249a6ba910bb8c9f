"""The CUDA backend, through the stand-in driver."""

import re

import numpy as np
import pytest

from harness import ROOT, waves


def driver_log(atca, *args):
    log = atca.folder / "driver.log"
    log.unlink(missing_ok=True)
    atca(*args, "--device=cuda", ATCA_STANDIN_LOG=log)
    return [line for line in log.read_text().splitlines() if line != "cuCtxGetCurrent"]


def test_the_selftest_passes_and_reaches_every_kernel(atca, kernel_names):
    ran = {line.split()[1] for line in driver_log(atca, "selftest") if line.startswith("kernel ")}
    assert ran == {name for name in kernel_names if not name.startswith("peak")}


def test_a_warm_prediction_is_one_graph_launch_between_two_copies(atca):
    log = driver_log(atca, "run", "burgers", atca.save("in.npy", waves(2)), "-o", "out.npz", "--rollout=4")
    calls = [line for line in log if not line.startswith("kernel ") and line != "cuEventSynchronize"]
    launches = [index for index, call in enumerate(calls) if call == "cuGraphLaunch"]
    assert len(launches) == 4
    prediction = ["cuMemcpyHtoDAsync_v2", "cuGraphLaunch", "cuMemcpyDtoHAsync_v2", "cuStreamSynchronize"]
    assert calls[launches[0] - 1 : launches[-1] + 3] == 4 * prediction
    assert sum(line.startswith("kernel allocate") for line in log) == 4


def test_every_budget_replays_one_graph(atca):
    flags = ["bench", "--uniform=0", "--batch=1", "--samples=1", "--rounds=1"]
    one, three = (driver_log(atca, *flags, f"--budget={budgets}") for budgets in ("1", "0.5,1,2"))
    assert one.count("cuGraphInstantiateWithFlags") == three.count("cuGraphInstantiateWithFlags") > 0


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


def test_a_missing_or_full_gpu_is_an_error(atca):
    command = ["run", "burgers", atca.save("in.npy", waves(64)), "-o", "out.npz", "--param=nu=0.003"]
    assert "there is no GPU 1" in atca.refuses(*command, "--device=cuda:1")
    assert "out of memory" in atca.refuses(*command, "--device=cuda", ATCA_STANDIN_MEMORY=100_000)


def test_results_have_the_same_bits_alone_and_in_a_batch(atca):
    together = atca.run("burgers", waves(3), "--device=cuda")["prediction"]
    assert np.array_equal(atca.run("burgers", waves(3)[2:], "--device=cuda")["prediction"], together[2:])


def test_inline_ptx_is_all_in_the_header_that_the_stand_in_replaces():
    holders = [path.name for path in (ROOT / "kernels").iterdir() if re.search(r"\basm\b", path.read_text())]
    assert holders == ["device.cuh"]

"""The stand-in executes what nvcc made of the kernels, inline PTX included."""

import shutil
import subprocess

import pytest

from harness import CUDA_TOOLS, MACHINE_CODE, ROOT, kernel_runs


def missed_products(log):
    """For each kernel that ran, its tensor instructions that never did."""
    return {run["name"]: run["missed_products"] for run in kernel_runs(log)}


@pytest.mark.parametrize("capability", [80, pytest.param(90, marks=pytest.mark.full)])
def test_the_brief_selftest_passes_and_reaches_every_kernel(atca, kernel_names, capability):
    log, report = atca.driver_log("selftest", "--brief", ATCA_STANDIN_CAPABILITY=capability, **MACHINE_CODE)
    assert report["failed"] == 0
    assert set(missed_products(log)) == {name for name in kernel_names if not name.startswith("peak")}


@pytest.mark.full
def test_the_selftest_passes_and_runs_every_tensor_instruction(atca):
    """Each block shape in each kernel has instructions of its own, so this shows that none is left out."""
    log, report = atca.driver_log("selftest", **MACHINE_CODE)
    assert report["failed"] == 0
    assert {name: missed for name, missed in missed_products(log).items() if missed} == {}


@pytest.mark.full
def test_the_brief_selftest_passes_in_reverse_order_with_rough_arithmetic_on_few_multiprocessors(atca):
    settings = {"ATCA_STANDIN_REVERSED": 1, "ATCA_STANDIN_ROUGH": 1, "ATCA_STANDIN_SMS": 2}
    assert atca.json("selftest", "--brief", "--device=cuda", **settings, **MACHINE_CODE)["failed"] == 0


@pytest.mark.full
@pytest.mark.parametrize(
    ("sound", "faulty"),
    [
        ("{%4, %5, %6, %7}", "{%4, %5, %6, %7}"),
        ("{%4, %5, %6, %7}", "{%4, %6, %5, %7}"),
        ('"n"(kPending)', '"n"(kPending + 1)'),
    ],
    ids=["no fault", "two of mma's registers swapped", "a wait that is one too lax"],
)
def test_a_fault_in_the_inline_ptx_fails_the_selftest(atca, tmp_path, sound, faulty):
    kernels = shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    header = (kernels / "device.cuh").read_text()
    assert sound in header
    (kernels / "device.cuh").write_text(header.replace(sound, faulty))
    # Attention uses both instructions, and is quick to compile.
    fatbin = tmp_path / "attention.fatbin"
    flags = ["-std=c++17", "-fatbin", "-gencode", "arch=compute_80,code=sm_80"]
    subprocess.run([CUDA_TOOLS / "nvcc", *flags, kernels / "attention.cu", "-o", fatbin], check=True)
    command = ["selftest", "--only", "attention, ragged", "--precision=f16", "--device=cuda"]
    done = atca.call(*command, ATCA_STANDIN_REPLACEMENTS=fatbin, **MACHINE_CODE)
    assert (done.returncode, "attention_f16" in done.stderr) == ((0, False) if faulty == sound else (1, True))

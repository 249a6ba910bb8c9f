"""The stand-in driver catches the mistakes that tests/standin/faults.cu can make, and keeps the driver's rules."""

import ctypes
import shutil
from ctypes import byref, c_size_t, c_void_p

import numpy as np
import pytest

from harness import STANDIN, kernel_runs

BLOCKS, THREADS = 3, 64
INVALID_VALUE, LAUNCH_FAILED, CAPTURE_UNSUPPORTED = 1, 719, 900


class Arguments(ctypes.Structure):
    _fields_ = (("source", c_void_p), ("target", c_void_p), ("mistake", ctypes.c_int))


class Gpu:
    """A fault is final, so each test loads its own copy of the library."""

    def __init__(self, folder):
        self.cuda = ctypes.CDLL(shutil.copy(STANDIN / "libcuda.so", folder))
        self.cuda.cuCtxSetCurrent(self.make("cuDevicePrimaryCtxRetain", 0))
        self.stream = self.make("cuStreamCreate", 0)
        self.kernel = self.make("cuModuleGetFunction", None, b"reverse")
        self.values = np.arange(BLOCKS * THREADS * 4, dtype=np.float32)
        self.size = c_size_t(self.values.nbytes)
        self.source, self.target = (self.make("cuMemAllocAsync", self.size, self.stream) for _ in range(2))
        self.cuda.cuMemcpyHtoDAsync_v2(self.source, self.values.ctypes, self.size, self.stream)

    def make(self, call, *args):
        handle = c_void_p()
        assert getattr(self.cuda, call)(byref(handle), *args) == 0
        return handle

    def launch(self, mistake=0, threads=THREADS, shared_bytes=THREADS * 16):
        arguments = Arguments(self.source, self.target, mistake)
        pointers = (c_void_p * 1)(ctypes.addressof(arguments))
        return self.cuda.cuLaunchKernel(
            self.kernel, BLOCKS, 1, 1, threads, 1, 1, shared_bytes, self.stream, pointers, None
        )

    def result(self):
        found = np.zeros_like(self.values)
        assert self.cuda.cuMemcpyDtoHAsync_v2(found.ctypes, self.target, self.size, self.stream) == 0
        return found


@pytest.fixture
def gpu(tmp_path):
    return Gpu(tmp_path)


def test_a_sound_kernel_replaces_the_nan_of_new_memory_with_its_result(gpu):
    assert np.isnan(gpu.result()).all()
    assert gpu.launch() == 0
    assert np.array_equal(gpu.result(), gpu.values.reshape(BLOCKS, THREADS, 4)[:, ::-1].ravel())


@pytest.mark.parametrize(
    ("mistake", "report"),
    [
        (1, "block 2: thread 63 writes out of bounds in global memory"),
        (2, "thread 0 reads out of bounds in shared memory"),
        (3, "with no barrier between"),
        (4, "reads the target of an asynchronous copy before its wait"),
        (5, "reads a misaligned address"),
        (6, "writes what another block of the same launch wrote"),
        (7, "only part of a warp"),
    ],
)
def test_a_planted_mistake_is_reported_and_is_final(gpu, capfd, mistake, report):
    assert gpu.launch(mistake) == 0
    assert gpu.cuda.cuStreamSynchronize(gpu.stream) == LAUNCH_FAILED
    assert report in capfd.readouterr().err
    assert gpu.launch() == LAUNCH_FAILED


@pytest.mark.parametrize(("mistake", "conflicts", "sectors"), [(0, 0, 192), (8, 48, 384)])
def test_scattered_accesses_cost_bank_conflicts_and_sectors(tmp_path, monkeypatch, mistake, conflicts, sectors):
    monkeypatch.setenv("ATCA_STANDIN_TRAFFIC", "1")
    monkeypatch.setenv("ATCA_STANDIN_LOG", str(tmp_path / "log"))
    gpu = Gpu(tmp_path)
    assert gpu.launch(mistake) == 0
    assert gpu.cuda.cuStreamSynchronize(gpu.stream) == 0
    # Six warps each make two requests of 512 bytes in each memory. Only the copy is in the pipelined part.
    counts = {"conflicts": conflicts, "loop_conflicts": conflicts // 2, "sectors": sectors, "ideal_sectors": 192}
    (run,) = kernel_runs((tmp_path / "log").read_text().splitlines())
    assert run == {"name": "reverse", "blocks": BLOCKS, "working": BLOCKS} | counts


def test_a_stream_sees_anothers_work_only_after_waiting_for_it(gpu):
    event, other = gpu.make("cuEventCreate", 0), gpu.make("cuStreamCreate", 0)
    assert gpu.launch() == 0
    assert gpu.cuda.cuEventRecord(event, gpu.stream) == 0
    gpu.stream = other
    assert np.isnan(gpu.result()).all()
    assert gpu.cuda.cuStreamWaitEvent(other, event, 0) == 0
    assert not np.isnan(gpu.result()).any()


def test_launch_limits_hold(gpu):
    assert gpu.launch(threads=2 * THREADS) == INVALID_VALUE
    assert gpu.launch(shared_bytes=49 * 1024) == INVALID_VALUE
    assert gpu.cuda.cuFuncSetAttribute(gpu.kernel, 8, 164 * 1024) == INVALID_VALUE
    assert gpu.cuda.cuFuncSetAttribute(gpu.kernel, 8, 49 * 1024) == 0
    assert gpu.launch(shared_bytes=49 * 1024) == 0


def test_a_capture_runs_nothing_and_refuses_to_allocate_or_wait(gpu):
    assert gpu.cuda.cuStreamBeginCapture_v2(gpu.stream, 1) == 0
    assert gpu.launch() == 0
    assert gpu.cuda.cuMemAllocAsync(byref(c_void_p()), gpu.size, gpu.stream) == CAPTURE_UNSUPPORTED
    assert gpu.cuda.cuStreamSynchronize(gpu.stream) == CAPTURE_UNSUPPORTED
    assert gpu.cuda.cuStreamEndCapture(gpu.stream, byref(c_void_p())) == 0
    assert np.isnan(gpu.result()).all()

"""The stand-in driver catches the mistakes that tests/standin/faults.cu can make, and keeps the driver's rules."""

import ctypes
import shutil
import signal
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest

from harness import STANDIN, kernel_runs

BLOCKS, THREADS = 3, 64
INVALID_VALUE = 1
INVALID_CONTEXT = 201
INVALID_HANDLE = 400
LAUNCH_FAILED = 719
CAPTURE_UNSUPPORTED = 900
CAPTURE_INVALIDATED = 901


class Arguments(ctypes.Structure):
    _fields_ = (("source", c_void_p), ("target", c_void_p), ("mistake", ctypes.c_int))


class Gpu:
    """A fault is final, so each test loads its own copy of the library."""

    def __init__(self, folder):
        self.cuda = ctypes.CDLL(shutil.copy(STANDIN / "libcuda.so", folder))
        self.context = self.make("cuDevicePrimaryCtxRetain", 0)
        self.cuda.cuCtxSetCurrent(self.context)
        self.stream = self.make("cuStreamCreate", 0)
        self.kernel = self.function("reverse")
        self.values = np.arange(BLOCKS * THREADS * 4, dtype=np.float32)
        self.size = c_size_t(self.values.nbytes)
        self.source, self.target = (self.make("cuMemAllocAsync", self.size, self.stream) for _ in range(2))
        self.cuda.cuMemcpyHtoDAsync_v2(self.source, self.values.ctypes, self.size, self.stream)

    def make(self, call, *args):
        handle = c_void_p()
        assert getattr(self.cuda, call)(byref(handle), *args) == 0
        return handle

    def function(self, name):
        """In the current context. The image is a fatbin's magic number."""
        return self.make("cuModuleGetFunction", self.make("cuModuleLoadData", b"\x50\xed\x55\xba"), name.encode())

    def resident_blocks(self, shared_bytes):
        assert self.cuda.cuFuncSetAttribute(self.kernel, 8, shared_bytes) == 0
        occupancy = "cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags"
        return self.make(occupancy, self.kernel, 128, c_size_t(shared_bytes), 0).value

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
def gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("ATCA_STANDIN_DEVICES", "2")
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
    assert run.items() >= ({"name": "reverse", "blocks": BLOCKS, "working": BLOCKS} | counts).items()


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


@pytest.mark.parametrize("mode", ["global", "thread-local", "relaxed"])
def test_another_threads_synchronise_breaks_a_capture(gpu, mode):
    def synchronise(context):
        gpu.cuda.cuCtxSetCurrent(context)
        return gpu.cuda.cuCtxSynchronize()

    assert gpu.cuda.cuStreamBeginCapture_v2(gpu.stream, ["global", "thread-local", "relaxed"].index(mode)) == 0
    with ThreadPoolExecutor(1) as other:
        assert other.submit(synchronise, gpu.make("cuDevicePrimaryCtxRetain", 1)).result() == 0
        assert gpu.launch() == 0
        assert other.submit(synchronise, gpu.context).result() == CAPTURE_UNSUPPORTED
    assert gpu.launch() == CAPTURE_INVALIDATED
    assert gpu.cuda.cuStreamEndCapture(gpu.stream, byref(c_void_p())) == CAPTURE_INVALIDATED
    assert gpu.launch() == 0


def test_a_graph_with_a_missing_edge_is_refused(gpu):
    arguments = Arguments(gpu.source, gpu.target, 0)
    pointers = (c_void_p * 1)(ctypes.addressof(arguments))
    node = struct.pack(
        "P7IP3P", gpu.kernel.value, BLOCKS, 1, 1, THREADS, 1, 1, 1024, ctypes.addressof(pointers), 0, 0, 0
    )
    graph = gpu.make("cuGraphCreate", 0)
    first = gpu.make("cuGraphAddKernelNode_v2", graph, None, c_size_t(0), node)
    assert gpu.cuda.cuGraphAddKernelNode_v2(byref(c_void_p()), graph, None, c_size_t(0), node) == INVALID_VALUE
    assert gpu.make("cuGraphAddKernelNode_v2", graph, byref(first), c_size_t(1), node)


def test_each_thread_has_a_stack_of_contexts(gpu):
    second = gpu.make("cuDevicePrimaryCtxRetain", 1)
    assert gpu.cuda.cuCtxPushCurrent_v2(second) == 0
    assert gpu.make("cuCtxGetDevice").value == 1
    with ThreadPoolExecutor(1) as other:
        assert other.submit(gpu.launch).result() == INVALID_CONTEXT
    assert gpu.make("cuCtxPopCurrent_v2").value == second.value
    assert gpu.make("cuCtxGetCurrent").value == gpu.context.value


def test_one_devices_kernel_stream_event_and_memory_do_not_work_on_another(gpu, capfd):
    event = gpu.make("cuEventCreate", 0)
    first_stream = gpu.stream
    gpu.cuda.cuCtxSetCurrent(gpu.make("cuDevicePrimaryCtxRetain", 1))
    second_stream = gpu.stream = gpu.make("cuStreamCreate", 0)
    assert gpu.launch() == INVALID_HANDLE
    assert gpu.cuda.cuEventRecord(event, second_stream) == INVALID_HANDLE
    gpu.kernel = gpu.function("reverse")
    gpu.stream = first_stream
    assert gpu.launch() == INVALID_HANDLE
    gpu.stream = second_stream
    assert gpu.launch() == 0
    assert gpu.cuda.cuStreamSynchronize(second_stream) == LAUNCH_FAILED
    assert "reads another device's memory" in capfd.readouterr().err


def test_memory_that_another_stream_frees_too_early_is_missed(gpu, capfd):
    assert gpu.cuda.cuMemFreeAsync(gpu.source, gpu.make("cuStreamCreate", 0)) == 0
    assert gpu.cuda.cuStreamSynchronize(gpu.stream) == LAUNCH_FAILED
    assert "freed before its stream reached it" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("create", "destroy", "use"),
    [
        ("cuStreamCreate", "cuStreamDestroy_v2", "cuEventRecord(event, handle)"),
        ("cuEventCreate", "cuEventDestroy_v2", "cuStreamWaitEvent(gpu.stream, handle, 0)"),
        ("cuGraphCreate", "cuGraphDestroy", "cuGraphDestroy(handle)"),
        ("cuMemPoolCreate", "cuMemPoolDestroy", "cuMemAllocFromPoolAsync(None, gpu.size, handle, gpu.stream)"),
    ],
)
def test_the_use_of_a_destroyed_handle_ends_the_process(tmp_path, create, destroy, use):
    """An error code could be ignored, and a real driver need not return one."""
    script = f"""
from test_standin import Gpu
gpu = Gpu({str(tmp_path)!r})
event = gpu.make("cuEventCreate", 0)
handle = gpu.make("{create}", None)
assert gpu.cuda.{destroy}(handle) == 0
gpu.cuda.{use}"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == -signal.SIGABRT
    assert f"{use.partition('(')[0]} was given a handle that has been destroyed" in done.stderr


def test_the_shared_memory_that_is_reserved_for_each_block_limits_occupancy(gpu):
    # Three blocks of either size would fit in the 163 KiB that one block may have.
    assert [gpu.resident_blocks(size) for size in (54_912, 55_072)] == [3, 2]


def test_registers_limit_occupancy(tmp_path, monkeypatch):
    (tmp_path / "usage").write_text(" Function reverse:\n  REG:169 STACK:0")
    monkeypatch.setenv("ATCA_STANDIN_REGISTERS", str(tmp_path / "usage"))
    assert Gpu(tmp_path).resident_blocks(1024) == 2


def test_tensor_cores_round_toward_zero(gpu):
    gpu.kernel = gpu.function("nudge")
    assert gpu.launch() == 0
    assert np.float32(1) + np.float32(0.75 * 2**-23) > 1
    assert (gpu.result()[: BLOCKS * THREADS] == 1).all()

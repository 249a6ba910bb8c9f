"""Faults of the device and of the machine. Each ends in one message or the right result, and earlier output stays."""

import os
import resource
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from atca import Engine
from harness import BINARY, FIXTURES, waves

TINY = FIXTURES / "format-1/model.safetensors"


@pytest.fixture
def job(atca):
    """A command whose output exists already, and must be unchanged or whole after the test."""
    (atca.folder / "out.npz").write_text("earlier")
    yield ["run", TINY, atca.save("in.npy", waves(4, 32)), "-o", "out.npz", "--rollout=2"]
    assert [path.name for path in atca.folder.glob(".*")] == []


def is_intact(atca):
    return (atca.folder / "out.npz").read_bytes() == b"earlier"


def test_any_allocation_may_fail(atca, job):
    expected, refused = atca.run(TINY, "in.npy", "--rollout=2", "--device=cuda", "--precision=f32"), 0
    allocations = atca.driver_log(*job, "--precision=f32")[0].count("cuMemAllocAsync")
    for number in range(1, allocations + 1):
        (atca.folder / "out.npz").write_text("earlier")
        done = atca.call(*job, "--device=cuda", "--precision=f32", ATCA_STANDIN_FAILED_ALLOCATION=number)
        if done.returncode == 0:
            assert np.array_equal(atca.load("out.npz")["prediction"], expected["prediction"])
        else:
            (message,) = done.stderr.splitlines()
            assert done.returncode == 1 and "out of memory" in message and is_intact(atca)
            refused += 1
    assert refused > 10


@pytest.mark.parametrize("flags", [[], ["--no-graph"], ["--tune"]], ids=str)
@pytest.mark.parametrize("number", [1, 20])
def test_a_failed_launch_is_named(atca, job, number, flags):
    message = atca.refuses(*job, *flags, "--device=cuda", ATCA_STANDIN_FAILED_LAUNCH=number)
    assert "CUDA_ERROR_LAUNCH_FAILED" in message and is_intact(atca)


def test_f16_overflow_is_named_and_its_remedy_works(atca, job):
    atca.save("in.npy", 1e6 * waves(1, 32))
    assert "f16 may have overflowed" in atca.refuses(*job, "--uniform=1", "--device=cuda") and is_intact(atca)
    atca(*job[:-1], "--uniform=1", "--device=cuda", "--precision=bf16")


@pytest.mark.parametrize("name", ["out.npz", "out.h5"])
@pytest.mark.parametrize("room", [0, 600, 1500])
def test_a_disk_without_room_is_named(atca, job, name, room):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    (atca.folder / name).write_text("earlier")
    command = [BINARY, *job[:4], name, job[5], "--device=cpu"]
    done = subprocess.run(command, cwd=atca.folder, preexec_fn=limit, capture_output=True, text=True)
    (message,) = done.stderr.splitlines()
    assert done.returncode == 1 and message.startswith("error: ") and name in message and "too large" in message
    assert (atca.folder / name).read_text() == "earlier"


def test_a_full_stdout_is_an_error_and_a_closed_pipe_is_not():
    with open("/dev/full", "w") as full:
        done = subprocess.run([BINARY, "inspect"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "error: stdout: No space left on device (os error 28)\n")
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([BINARY, "inspect"], stdout=writer, stderr=writer).returncode == 0
    assert subprocess.run([BINARY, "inspect", "nothing"], stdout=writer, stderr=writer).returncode == 1
    os.close(writer)


def stopped_in_its_write(atca, job):
    """The command, frozen while its draft exists and has some bytes."""
    atca.save("in.npy", np.tile(waves(64, 32), (64, 1)))
    command = [BINARY, *job[:-1], "--rollout=10", "--uniform=0", "--device=cpu"]
    for _ in range(20):
        process = subprocess.Popen(
            command, cwd=atca.folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )
        while process.poll() is None:
            process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            if any(0 < draft.stat().st_size < 1 << 22 for draft in atca.folder.glob(".atca-*")):
                return process
            process.send_signal(signal.SIGCONT)
            time.sleep(0.001)
        (atca.folder / "out.npz").write_text("earlier")
    pytest.fail("the write was never seen")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=lambda stop: stop.name)
@pytest.mark.full
def test_an_interrupted_write_leaves_nothing_behind(atca, job, stop):
    process = stopped_in_its_write(atca, job)
    process.send_signal(stop)
    process.send_signal(signal.SIGCONT)
    assert process.communicate()[1] == "error: interrupted; no file is left half written\n"
    assert process.returncode == -stop and is_intact(atca)


@pytest.mark.full
def test_a_kill_during_a_write_leaves_the_earlier_output(atca, job):
    process = stopped_in_its_write(atca, job)
    process.kill()
    process.communicate()
    assert is_intact(atca)
    (draft,) = atca.folder.glob(".atca-*")
    draft.unlink()


def test_several_engines_run_on_several_threads():
    def predictions(threads):
        engines = [Engine(model, "cpu", threads=threads) for model in ("burgers", "burgers-dr", "kdv")]
        return np.stack([engine.predict(waves(8)).prediction for _ in range(3) for engine in engines])

    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(found, predictions(1)) for found in pool.map(predictions, [1, 2, 3, 8]))

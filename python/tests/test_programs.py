"""An engine in a program that forks, spawns, pickles or is interrupted."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from atca import Engine
from harness import ROOT, waves


def program(atca, *args):
    """What one of `programs.py` prints. If it hangs, it is ended with its workers."""
    command = [sys.executable, Path(__file__).with_name("programs.py"), *args]
    with subprocess.Popen(command, env=atca.environment(), stdout=subprocess.PIPE, text=True, process_group=0) as child:
        try:
            printed, _ = child.communicate(timeout=300)
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            raise
    assert child.returncode == 0
    return printed


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.full
def test_a_data_loaders_workers_give_the_parents_bits(atca, method):
    program(atca, "loader", method)


def test_an_engine_that_another_thread_is_using_works_in_a_fork(atca):
    program(atca, "busy_fork")


def test_a_fork_opens_a_preset_after_its_parent_has(atca):
    assert program(atca, "preset_fork") == "synthetic-small\n"


def test_a_fork_is_told_why_it_cannot_use_cuda(atca):
    predicting, opening = program(atca, "cuda_fork").splitlines()
    assert all("was forked" in line and "`spawn`" in line for line in (predicting, opening))


@pytest.mark.parametrize("where", ["computing", "waiting"])
def test_ctrl_c_ends_a_prediction_and_the_engine_goes_on(atca, where):
    assert program(atca, "interrupted", where) == "interrupted\n"


def test_a_pickled_engine_needs_no_file(tmp_path):
    path = Path(shutil.copy(ROOT / "models/burgers.safetensors", tmp_path))
    engine = Engine(path, "cpu", threads=1)
    path.unlink()
    copy = pickle.loads(pickle.dumps(engine))
    assert repr(copy) == repr(engine)
    assert np.array_equal(copy.predict(waves(2)).prediction, engine.predict(waves(2)).prediction)

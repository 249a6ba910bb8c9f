"""Programs that fork, spawn and are interrupted while they use an engine. Each runs in a process of its own.

python python/tests/programs.py NAME [ARGUMENT]
"""

import multiprocessing
import os
import signal
import sys
import threading
import time

import numpy as np

from atca import Engine
from harness import waves

FIELDS = waves(4)


class Predictions:
    """A data set whose items an engine makes."""

    def __init__(self, engine):
        self.engine = engine

    def __len__(self):
        return len(FIELDS)

    def __getitem__(self, index):
        return self.engine.predict(FIELDS[index], seed=3, position=(index, 0)).prediction


def loader(method):
    from torch.utils.data import DataLoader

    predictions = Predictions(Engine("burgers-dr", "cpu"))
    expected = np.stack([predictions[index] for index in range(len(predictions))])
    found = DataLoader(predictions, batch_size=None, num_workers=2, multiprocessing_context=method)
    assert np.stack(list(found)).tobytes() == expected.tobytes()


def in_fork(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    assert child.exitcode == 0


def endless(engine):
    """Hours of work in little memory."""
    engine.predict(waves(256), uniform=65_536)


def busy_fork():
    engine = Engine("kdv", "cpu", threads=1)
    expected = engine.predict(FIELDS).prediction

    def work():
        assert np.array_equal(engine.predict(FIELDS).prediction, expected)

    threading.Thread(target=endless, args=[engine], daemon=True).start()
    wait_for_work()
    in_fork(work)


def preset_fork():
    Engine("synthetic-small", "cpu")
    in_fork(lambda: print(Engine("synthetic-small", "cpu").name))


def cuda_fork():
    engines = [Engine("burgers", "cuda")]
    expected = engines[0].predict(FIELDS[0], uniform=0).prediction

    def work():
        for attempt in (lambda: engines[0].predict(FIELDS[0], uniform=0), lambda: Engine("burgers", "cuda")):
            try:
                attempt()
            except RuntimeError as error:
                print(error, flush=True)
        engines.clear()

    in_fork(work)
    assert np.array_equal(engines[0].predict(FIELDS[0], uniform=0).prediction, expected)


def wait_for_work():
    """Until the process has computed for a while, however busy the machine is."""
    start = time.process_time()
    while time.process_time() < start + 0.3:
        time.sleep(0.01)


def interrupted(where):
    engine = Engine("kdv", "cpu")
    expected = engine.predict(FIELDS).prediction
    if where == "waiting":
        threading.Thread(target=endless, args=[engine], daemon=True).start()
        wait_for_work()
    threading.Thread(target=lambda: (wait_for_work(), os.kill(os.getpid(), signal.SIGINT))).start()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        endless(engine)
    except KeyboardInterrupt:
        print("interrupted")
    if where == "computing":
        assert np.array_equal(engine.predict(FIELDS).prediction, expected)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

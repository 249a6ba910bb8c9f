"""Keeps the network of `residual_network.py` as a last stage, and measures the result on the test set of `euler`.

Each step keeps its files in the folder, so a second run only measures.
"""

import argparse
import itertools
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import residual_network
from numpy.typing import NDArray

import atca
from atca.__main__ import COMMAND

Fields = NDArray[np.float32]

_TRAINING_DATA = ["euler", "--grid=512", "--samples=6", "--rollout=48", "--seed=2"]
_ROLLOUT = 24


def solved(path: Path, *arguments: str) -> Path:
    if not path.exists():
        subprocess.run([*COMMAND, "solve", *arguments, "-o", path], check=True)
    return path


def test_pairs(folder: Path, side: int) -> Fields:
    """Returns `[pair, 2 frames, channel, x, y]`. Any command that measures on a test set leaves it in the cache."""
    cache = folder / f"cache-{side}"
    if not cache.exists():
        command = [*COMMAND, "eval", "euler", f"--grid={side}", "--uniform=0", "--against"]
        subprocess.run(command, env=os.environ | {"ATCA_CACHE": str(cache)}, check=True, capture_output=True)
    (path,) = cache.glob("test-sets/*")
    return np.load(path)["solution"]


def norm_for(truth: Fields) -> Callable[[Fields], float]:
    """As in the pooled error, each channel counts by its spread within the true frames."""
    sizes = np.sqrt(truth.var((-2, -1), dtype=np.float64).reshape(-1, truth.shape[-3]).mean(0))
    scale = sizes.astype(np.float32)[:, None, None]
    return lambda fields: float(np.sqrt(np.square(fields / scale).sum(dtype=np.float64)))


def compare(theirs: atca.Engine, mine: atca.Engine, pairs: Fields, rounds: int) -> None:
    """The contenders take turns on each pair, and a pair's time is its median CPU time over the rounds."""
    assert mine.threshold is not None
    contenders: dict[str, tuple[atca.Engine, dict[str, Any]]] = {
        "the original": (theirs, {}),
        "at the stored threshold": (mine, {}),
        "at twice that": (mine, {"threshold": 2 * mine.threshold}),
    }
    before = pairs[:, 0]
    truth = pairs[:, 1]
    norm = norm_for(truth)
    squares = np.empty((len(contenders), len(pairs)))
    seconds = np.empty((len(contenders), len(pairs), rounds))
    prediction = np.empty_like(truth[:1])
    for index, turn in itertools.product(range(len(pairs)), range(rounds)):
        for place, (engine, effort) in enumerate(contenders.values()):
            if (index, turn) == (0, 0):
                engine.predict(before[:1], out=prediction, **effort)  # the first call plans
            start = time.process_time()
            engine.predict(before[index : index + 1], out=prediction, **effort)
            seconds[place, index, turn] = time.process_time() - start
            squares[place, index] = norm(prediction - truth[index]) ** 2
    errors = np.sqrt(squares.sum(1)) / norm(before - truth)
    times = np.median(seconds, 2).mean(1)
    for name, error, mean in zip(contenders, errors, times, strict=True):
        print(f"{name}: {error:.2%} pooled error, {1000 * mean:.0f} ms a frame, {times[0] / mean:.2f}x as fast")


def approach(theirs: atca.Engine, mine: atca.Engine, before: Fields) -> None:
    original = theirs.predict(before).prediction
    norm = norm_for(original)
    assert mine.threshold is not None
    for factor in (1, 1e-2, 1e-4, 0):
        found = mine.predict(before, threshold=factor * mine.threshold).prediction
        print(
            f"at {factor:g} of the threshold: {norm(found - original) / norm(before - original):.2e} from the original"
        )


def roll_out(engines: list[atca.Engine], trajectories: Fields) -> None:
    """The error of a frame is relative to the truth's spread."""
    truth = trajectories[:, 1:]
    spread = truth - truth.mean((3, 4), keepdims=True)
    norm = norm_for(truth)
    for engine in engines:
        found = engine.rollout(trajectories[:, 0], truth.shape[1]).prediction
        errors = {time + 1: norm((found - truth)[:, time]) / norm(spread[:, time]) for time in range(5, _ROLLOUT, 6)}
        print(f"{engine.name}:", ", ".join(f"{error:.2%} at frame {frame}" for frame, error in errors.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--grid", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    folder = arguments.folder
    folder.mkdir(exist_ok=True)
    original = folder / "theirs.safetensors"
    adapted = folder / "mine.safetensors"
    data = solved(folder / "train.h5", *_TRAINING_DATA)
    if not original.exists():
        residual_network.make(data, original)
    if not adapted.exists():
        atca.adapt(None, data, adapted, refiner=original, work=folder / "work")

    theirs = atca.Engine(original, "cpu", threads=1)
    mine = atca.Engine(adapted, "cpu", threads=1)
    pairs = test_pairs(folder, arguments.grid)
    compare(theirs, mine, pairs, arguments.rounds)
    approach(theirs, mine, pairs[-1:, 0])
    at_rest = np.broadcast_to(np.reshape([1, 0, 0, 2.5], (1, 4, 1, 1)), pairs[:1, 0].shape)
    print("steps in a gas at rest:", mine.predict(at_rest).steps.sum())
    tests = solved(folder / "rollouts.npz", "euler", "--test-set", "--grid=512", "--samples=2", f"--rollout={_ROLLOUT}")
    roll_out([theirs, mine], np.load(tests)["solution"])


if __name__ == "__main__":
    main()

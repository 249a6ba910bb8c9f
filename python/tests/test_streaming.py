"""A file that is read in pieces gives the results of one that is read whole, in memory that does not grow with it."""

import numpy as np
import pytest

from harness import mean_error
from layouts import noise, pdebench_burgers, save_model

pytestmark = pytest.mark.full

CELLS, FRAMES = 256, 8
PIECE = 2**22 // CELLS  # in frames


@pytest.mark.parametrize("name", ["in.npy", "in.h5"])
def test_memory_does_not_grow_with_the_file(atca, name):
    model, peaks = save_model(atca, [CELLS]), []
    for pieces in (2, 5):
        u = np.tile(noise(PIECE // FRAMES, FRAMES, 1, CELLS), (pieces, 1, 1, 1))
        u *= np.linspace(1, 2, len(u), dtype=np.float32)[:, None, None, None]
        (np.save if name == "in.npy" else pdebench_burgers)(atca.folder / name, u)
        commands = [["eval", model, "--data", name, "--rollout=1"], ["run", model, name, "--frames=:", "-o", "out.npz"]]
        peaks.append([atca.peak_kib(*command) for command in commands])
    # The larger file has 49,152 KiB more.
    assert (np.diff(peaks, axis=0) < 8000).all(), peaks
    assert np.array_equal(atca.load("out.npz")["prediction"].reshape(u.shape), u)


def test_pairs_are_drawn_from_every_piece_and_take_no_more_memory(atca):
    # Every pair of a trajectory has the same error, and only that of the last piece is large.
    atca("solve", "burgers", "-o", "own.npz", "--param=nu=0.004")
    (first, second), peaks = atca.load("own.npz")["solution"][0], []
    flags = ["--data=in.npy", "--param=nu=0.004", "--uniform=0", "--budget=0", "--policy=learned", "--pairs=20"]
    prediction = atca.run("burgers", first, "--uniform=0", "--param=nu=0.004")["prediction"]
    for pieces in (2, 4):
        u = np.tile(np.stack([first, second]), (pieces * PIECE, 1, 1, 1))
        u[-PIECE:, 1] *= 2
        atca.save("in.npy", u)
        peaks.append(atca.peak_kib("eval", "burgers", *flags))
    assert peaks[1] < peaks[0] + 8000
    report, (small, large) = atca.json("eval", "burgers", *flags), (mean_error(prediction, k * second) for k in (1, 2))
    assert report["test_samples"] == report["trajectories"] == 20
    assert report["rows"][0]["error"] == pytest.approx(0.75 * small + 0.25 * large, rel=1e-4)


def test_a_rollout_longer_than_a_piece_meets_the_right_frames(atca):
    u = noise(3, 20, 1, 2**17) + np.arange(20, dtype=np.float32)[:, None, None]
    (row,) = atca.json("eval", save_model(atca, [2**17]), "--data", atca.save("in.npy", u))["rows"]
    expected = [mean_error(u[:, 0], u[:, time]) for time in range(1, 20)]
    assert row["scores"]["relative_l2_by_frame"] == pytest.approx(expected, rel=1e-4)

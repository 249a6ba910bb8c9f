"""Two ranks on loopback against one."""

import json
import subprocess
import sys

import pytest
import safetensors.torch

from harness import assert_agrees

pytestmark = pytest.mark.full

RECIPE = """
name = "tiny"
description = "A test"
seed = 3
uniform_share = 0.25
data = { equation = "burgers", samples = 4, rollout = 2 }
problem = { grid = [64], periodic = [true], dt = 0.05 }
parameters = [{ name = "nu", default = 0.003, min = 0.001, max = 0.01 }]
scaling = { field = [0.5], increment = [0.1], correction = [0.02], residual = [0.1] }
base = { kind = "fno", width = 4, modes = 4, projection = 4, blocks = 2 }
estimator = { coarsening = 4, widths = [8] }
patching = { patch = [16] }
refiner = { kind = "recurrent", width = 8, blocks = 1, max_depth = 2 }
[schedules]
base = { steps = 10, batch = 4, learning_rate = 0.1 }
estimator = { steps = 10, batch = 4, learning_rate = 0.1 }
refiner = { steps = 10, batch = 4, learning_rate = 0.1 }
forecast = { steps = 10, batch = 4, learning_rate = 0.1 }
"""


def launch(atca, ranks, *args):
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "-m"]
    command = [sys.executable, "-m", *(torchrun if ranks > 1 else []), *args]
    done = subprocess.run(command, cwd=atca.folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_same_scores(found, expected):
    for name in expected.keys() - {"channels"}:
        assert found[name] == pytest.approx(expected[name], rel=1e-9), name
    for ours, theirs in zip(found["channels"], expected["channels"], strict=True):
        assert ours["name"] == theirs["name"]
        assert all(ours[name] == pytest.approx(theirs[name], rel=1e-9) for name in ("rmse", "nrmse", "vrmse"))


def test_two_ranks_give_the_scores_of_one_although_the_model_draws_noise(atca):
    atca("solve", "burgers", "-o", "data.h5", "--samples=6", "--rollout=3")
    command = [
        "atca.evaluate",
        "burgers-dr",
        "--data=data.h5",
        "--samples=1:",
        "--budget=1",
        "--uniform=2",
        "--rollout=3",
        "--json",
    ]
    one, two = (json.loads(launch(atca, ranks, *command)) for ranks in (1, 2))
    assert (one["devices"], two["devices"], two["samples"]) == (["cpu"], ["cpu", "cpu"], 5)
    expected = atca.json("eval", *command[1:-1])["rows"][1:]
    for rows in zip(one["rows"], two["rows"], expected, strict=True):
        assert len({row["label"] for row in rows}) == 1
        assert_same_scores(rows[1]["scores"], rows[0]["scores"])
        assert_same_scores(rows[1]["scores"], rows[2]["scores"])


def test_single_steps_have_the_scores_of_the_command_line(atca, monkeypatch, capsys):
    from atca import evaluate

    atca("solve", "burgers", "-o", "data.npz", "--samples=3", "--rollout=3")
    flags = ["burgers", f"--data={atca.folder / 'data.npz'}", "--budget=1", "--policy=learned", "--uniform=0"]
    monkeypatch.setattr(sys, "argv", ["", *flags, "--device=cpu", "--json"])
    evaluate.main()
    for found, expected in zip(
        json.loads(capsys.readouterr().out)["rows"], atca.json("eval", *flags)["rows"], strict=True
    ):
        assert_same_scores(found["scores"], expected["scores"])


def test_two_ranks_train_the_model_that_one_does(atca):
    (atca.folder / "tiny.toml").write_text(RECIPE)
    for ranks in (1, 2):
        assert launch(atca, ranks, "atca.train", "tiny.toml", f"--work={ranks}").count("wrote " + f"{ranks}/tiny") == 1
    one, two = (safetensors.torch.load_file(atca.folder / f"{ranks}/tiny.safetensors") for ranks in (1, 2))
    for name in one:
        assert_agrees(two[name], one[name], 2e-3)

"""`python -m atca.peers`, at a tiny size. It fails by itself if an output differs. Its times are never asserted."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

from atca.peers.engine import PeerError
from atca.peers.presets import PRESETS
from atca.peers.race import Contender, race, require_agreement
from harness import BINARY, assert_agrees

pytestmark = pytest.mark.full


def peers(atca, *args):
    command = [sys.executable, "-m", "atca.peers", "--grid=32", "--rounds=1", f"--engine={BINARY}", "--json", *args]
    return subprocess.run(command, cwd=atca.folder, capture_output=True, text=True)


@pytest.mark.parametrize(("flags", "others"), [([], ["eager", "onnxruntime"]), (["--walls"], ["eager"])])
def test_the_peers_match_the_engine_in_every_mode(atca, flags, others):
    done = peers(atca, "--batch=3", "--halo=2", f"--peers={','.join(others)}", *flags)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    dense = [(mode, name) for mode in ("base", "uniform K=4") for name in ["atca", *others]]
    packed = [(mode, name) for mode in ("adaptive b=1", "adaptive b=1, halo 2") for name in ("atca", "eager")]
    assert [(row["mode"], row["contender"]) for row in report["rows"]] == dense + packed
    assert all(0 < row["difference"] < 1e-4 for row in report["rows"] if row["contender"] != "atca")

    times = {(row["mode"], row["contender"]): row["total_ms"] for row in report["rows"]}
    (headline,) = (ratio for ratio in report["ratios"] if ratio["atca"] != ratio["against"])
    assert headline["speedup"] == min(times["uniform K=4", name] for name in others) / times["adaptive b=1", "atca"]


@pytest.mark.parametrize("operator", ["fno", "upt"])
def test_pytorchs_operator_matches_the_engines(atca, operator):
    report = json.loads(peers(atca, operator, "--peers=eager").stdout)
    ours, theirs = report["rows"]
    assert 0 < theirs["difference"] < 1e-4
    assert report["ratios"] == [{"batch": 1, "peer": "eager", "speedup": theirs["total_ms"] / ours["total_ms"]}]


@pytest.mark.parametrize(("model", "rivals"), [("euler", 5), ("euler-3d", 3)])
def test_the_dense_rivals_in_pytorch_match_the_engines(atca, model, rivals):
    done = peers(atca, model, "--peers=eager", "--pairs=1")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    differences = [row["difference"] for row in report["rows"] if row["contender"] == "eager"]
    assert [ratio["label"] for ratio in report["ratios"]] == [row["label"] for row in report["rows"]][
        -len(report["ratios"]) :
    ]
    assert len(differences) == rivals and all(0 < difference < 1e-4 for difference in differences)


def test_the_onnx_file_is_the_uniform_model(atca):
    assert peers(atca, "--onnx=uniform.onnx").returncode == 0
    pipeline, a = PRESETS["synthetic-small"].pipeline(32).requires_grad_(False), torch.rand(1, 1, 32, 32)
    (found,) = onnxruntime.InferenceSession(atca.folder / "uniform.onnx").run(None, {"a": a.numpy()})
    assert_agrees(found - a.numpy(), pipeline.refinement.uniform(pipeline(a), 4) - a, 1e-4)


@pytest.mark.parametrize("wrong", [np.nan, 1.01])
def test_one_wrong_cell_stops_the_comparison(wrong):
    found = torch.ones(100_000)
    found[7] = wrong
    with pytest.raises(PeerError, match="eager differs from the engine"):
        require_agreement("eager", found, torch.ones(100_000), 1e-4)


def test_contenders_take_turns():
    turns = []
    contenders = [Contender({}, lambda name=name: (turns.append(name), (1.0, 900.0))[1]) for name in "ab"]
    assert race(contenders, 2, "part_ms", pauses=False)[0] == {"part_ms": 1.0, "total_ms": 900.0, "spread": 0.0}
    assert turns == list("ababab")


def test_a_missing_engine_is_named(atca):
    assert peers(atca, "--engine=nowhere").stderr.startswith("error: cannot start nowhere")

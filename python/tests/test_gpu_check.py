"""`scripts/gpu-check`, rehearsed on the stand-in."""

import json
import os
import shlex
import subprocess

from atca.gpu_check import STAGES
from atca.peers.__main__ import arguments
from harness import ROOT


def rehearse(folder, *stages, **env):
    env = os.environ | {"ATCA_BUILT": "1", "ATCA_GPU_CHECK": str(folder)} | env
    done = subprocess.run([ROOT / "scripts/gpu-check", "--rehearse", *stages], env=env)
    return done.returncode, json.loads((folder / "rehearsal/gpu-check.json").read_text())["records"]


def test_every_stage_passes_from_a_small_folder(tmp_path):
    status, records = rehearse(tmp_path)
    assert status == 0
    assert {record["stage"] for record in records} == set(STAGES)
    assert all("stand-in" in json.dumps(record["result"]) for record in records)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 50e6


def test_a_failure_is_logged_and_the_next_stage_still_runs(tmp_path):
    status, records = rehearse(tmp_path, "selftest", "memcheck", ATCA_STANDIN_CAPABILITY="70")
    assert status == 1
    assert [(record["stage"], record["outcome"]) for record in records] == [
        ("selftest", "failed"),
        ("memcheck", "failed"),
    ]
    assert "compute capability 7.0" in (tmp_path / "rehearsal/gpu-check.log").read_text()


def test_the_stages_fit_in_nine_minutes():
    assert sum(stage.seconds for stage in STAGES.values()) < 9 * 60


def test_the_engines_full_size_measurements_launch_within_an_a100s_limits(atca):
    for command in STAGES["bench"].commands + STAGES["profile"].commands:
        *words, _rounds = shlex.split(command)
        report = atca.json(*words[1:], 1, "--device=cuda", ATCA_STANDIN_DRY=1)
        assert report.get("rows") or report["kernels"]


def test_the_other_full_size_commands_get_as_far_as_the_gpu(atca):
    for command in STAGES["memcheck"].commands + STAGES["racecheck"].commands:
        words = shlex.split(command.partition(" atca ")[2])
        assert "compute capability" in atca.refuses(*words, "--device=cuda", ATCA_STANDIN_CAPABILITY=70)
    for command in STAGES["peers"].commands:
        assert arguments([*shlex.split(command)[3:], "--device=cuda"]).peers

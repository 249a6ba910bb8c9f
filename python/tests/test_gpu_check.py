"""`scripts/gpu-check`, rehearsed on the stand-in."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from atca.gpu_check import __main__ as check_main
from atca.gpu_check import runner
from atca.gpu_check.commands import COMMANDS, STAGES, Command
from harness import BINARY, ROOT, STANDIN, gas_at_rest


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pack")
    env = os.environ | {"ATCA_BUILT": "1", "ATCA_GPU_CHECK": str(folder)}
    subprocess.run([ROOT / "scripts/gpu-check"], env=env, check=True)
    return folder


def start(pack, folder, *words, **env):
    env = os.environ | {"LD_LIBRARY_PATH": str(STANDIN)} | env
    return subprocess.Popen(
        [pack / "check", "--rehearse", "--out", folder, "--cache", folder / "cache", *words], env=env
    )


def records_in(folder):
    return json.loads((folder / "gpu-check.json").read_text())["records"]


def outcomes_in(folder):
    return [(record["stage"], record["outcome"]) for record in records_in(folder)]


def table(*words):
    return subprocess.run([sys.executable, "-m", "atca.gpu_check.table", *words], capture_output=True, text=True)


@pytest.mark.full
def test_every_stage_passes_from_a_small_folder_and_makes_its_tables(tmp_path):
    env = os.environ | {"ATCA_BUILT": "1", "ATCA_GPU_CHECK": str(tmp_path)}
    subprocess.run([ROOT / "scripts/gpu-check", "--rehearse"], env=env, check=True)
    records = records_in(tmp_path / "rehearsal")
    assert {record["stage"] for record in records} == set(STAGES)
    assert all("stand-in" in json.dumps(record["result"]) for record in records)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 50e6

    results, page = tmp_path / "rehearsal/gpu-check.json", tmp_path / "gpu.md"
    manual = (ROOT / "docs/gpu.md").read_text()
    page.write_text(manual)
    assert "not results" in table(results, "--into", page).stderr and page.read_text() == manual
    # The same records, as if a GPU had made them.
    real = results.read_text().replace("CUDA stand-in", "GPU <1|2>").replace('"rehearsal": true', '"rehearsal": false')
    results.write_text(real)
    for _ in range(2):
        assert table(results, "--into", page).returncode == 0
    written = page.read_text()
    assert written.count("Measured on GPU &lt;1\\|2&gt;") == 1 and written.endswith(manual.split("end -->")[1])
    bench = next(record["result"]["rows"][-1] for record in records if record["stage"] == "bench")
    assert f"| {bench['refine_ms']:.3g} | {bench['total_ms']:.3g} |" in written
    assert all(f"| {ratio['speedup']:.3g} |" in written for ratio in records[-1]["result"]["ratios"])


@pytest.mark.full
def test_a_failure_is_logged_and_the_next_stage_still_runs(pack, tmp_path):
    assert start(pack, tmp_path, "selftest", "memcheck", ATCA_STANDIN_CAPABILITY="70").wait() == 1
    assert outcomes_in(tmp_path) == [("selftest", "failed"), ("memcheck", "failed")]
    assert "compute capability 7.0" in (tmp_path / "gpu-check.log").read_text()


def kill_command(check, when):
    """Kills the command that the check is running, once `when` says so."""
    while not when():
        assert check.poll() is None
        time.sleep(0.002)
    (child,) = Path(f"/proc/{check.pid}/task/{check.pid}/children").read_text().split()
    os.kill(int(child), signal.SIGKILL)


def text_of(path):
    try:
        return path.read_text()
    except FileNotFoundError:
        return ""


@pytest.mark.full
@pytest.mark.parametrize("stage", ["selftest", "tensors"])
def test_a_stage_that_is_killed_half_way_keeps_its_finished_checks(pack, tmp_path, stage):
    check = start(pack, tmp_path, stage, "racecheck")
    kill_command(check, when=lambda: text_of(tmp_path / runner.JOURNAL).count("\n") >= 2)
    assert check.wait() == 1
    assert outcomes_in(tmp_path) == [(stage, "killed"), ("racecheck", "passed")]
    assert records_in(tmp_path)[0]["result"]["passed"] >= 2


@pytest.mark.full
def test_a_killed_benchmark_loses_only_its_own_line_and_can_be_resumed(pack, tmp_path):
    check = start(pack, tmp_path, "bench", "racecheck", ATCA_STANDIN_LOG=str(tmp_path / "driver.log"))
    # Only the second command tunes, and it saves its choices before it times anything.
    kill_command(check, when=(tmp_path / "cache").exists)
    assert check.wait() == 1
    assert outcomes_in(tmp_path) == [("bench", "passed"), ("bench", "killed"), ("racecheck", "passed")]
    before = records_in(tmp_path)
    assert start(pack, tmp_path, "--resume", "bench", ATCA_STANDIN_DRY="1").wait() == 0
    first, second, third = records_in(tmp_path)
    assert [first, third] == before[::2] and second["outcome"] == "passed"


@pytest.mark.full
def test_nothing_starts_once_the_time_is_up(pack, tmp_path):
    assert start(pack, tmp_path, "--minutes=0", "selftest", "profile").wait() == 1
    assert outcomes_in(tmp_path) == [("selftest", "not run"), ("profile", "not run")]


def test_a_test_set_is_solved_once_outside_the_limits_and_the_results(tmp_path, monkeypatch):
    solve = """sh -c 'sleep 0.5; mkdir "$ATCA_CACHE"; echo solved >>"$ATCA_CACHE/set"'"""
    lines = [f"""sh -c 'grep --quiet solved "$ATCA_CACHE/set"' {name}""" for name in ("first", "second")]
    monkeypatch.setattr(check_main, "COMMANDS", [Command("bench", 1, line, preparation=solve) for line in lines])
    monkeypatch.setattr(check_main, "_MIN_SECONDS", 0.1)
    monkeypatch.setenv("ATCA_CACHE", "")
    monkeypatch.setattr(sys, "argv", ["check", f"--out={tmp_path}/out", f"--cache={tmp_path}/cache", "--slower=0.4"])
    with pytest.raises(SystemExit, match="0"):
        check_main.main()
    assert outcomes_in(tmp_path / "out") == 2 * [("bench", "passed")]
    assert (tmp_path / "cache/set").read_text() == "solved\n"
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"gpu-check.json", "gpu-check.log"}


def test_a_command_that_passes_its_limit_is_stopped_with_its_children_and_keeps_its_checks(tmp_path):
    script = f"""printf '{{"passed": true}}\\n{{"pas' >{runner.JOURNAL}; sleep 60 & echo $! >child; wait"""
    with (tmp_path / "log").open("w") as log:
        record = runner.run(shlex.join(["sh", "-c", script]), 1, True, tmp_path, log)
    assert record["outcome"] == "out of time"
    assert record["result"] == {"passed": 1, "failed": 0, "checks": [{"passed": True}]}
    status = Path("/proc", (tmp_path / "child").read_text().strip(), "status")
    deadline = time.monotonic() + 10
    while text_of(status) and "zombie" not in text_of(status):
        assert time.monotonic() < deadline


@pytest.mark.parametrize("text", ["", "[]", '{"rehearsal": false}'])
def test_another_file_makes_no_table(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    assert "is not the result of a GPU check" in table(tmp_path / "other.json").stderr


def test_the_first_command_of_every_stage_starts_within_the_default_time():
    firsts = [[command.stage for command in COMMANDS].index(stage) for stage in STAGES]
    assert sum(command.seconds for command in COMMANDS[: max(firsts) + 1]) < 9 * 60


@pytest.mark.full
@pytest.mark.parametrize("line", [command.line for command in COMMANDS if command.stage in ("bench", "profile")])
def test_the_engines_full_size_measurements_launch_within_an_a100s_limits(atca, line):
    words = shlex.split(line)[1:]
    words[words.index("--rounds") + 1] = "1"
    # Solving a whole test set would change no launch.
    samples = ["--samples=2"] if words[0] == "bench" and "synthetic" not in line else []
    if words[1].startswith("euler"):
        grid = [int(words[words.index("--grid") + 1])] * (3 if words[1] == "euler-3d" else 2)
        samples = ["--data", atca.save("gas.npy", np.stack([gas_at_rest(*grid)] * 2)[None])]
    report = atca.json(*words, *samples, "--device=cuda", ATCA_STANDIN_DRY=1)
    assert report.get("rows") or report["kernels"]


@pytest.mark.full
def test_the_other_full_size_commands_get_as_far_as_the_gpu(atca):
    from atca.peers.__main__ import arguments

    for command in COMMANDS:
        if command.stage in ("selftest", "memcheck", "racecheck"):
            words = shlex.split(command.line.partition(f"{BINARY.name} ")[2])
            assert "compute capability" in atca.refuses(*words, "--device=cuda", ATCA_STANDIN_CAPABILITY=70)
        if command.stage == "peers":
            assert arguments([*shlex.split(command.line)[3:], "--device=cuda"]).peers

"""Checks and measures the engine on this host's GPU. It carries on past a failure, and leaves one log and one JSON."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO


@dataclass(frozen=True)
class Stage:
    seconds: int
    """For all of its commands together. The stages' limits add up to less than nine minutes."""
    commands: list[str]
    rehearsal: list[str]
    """The same at a size that the stand-in driver can run."""


def _sanitizer(tool: str, seconds: int, flags: str) -> Stage:
    # The sanitizer needs a GPU. The stand-in checks bounds and races itself, so a rehearsal leaves it out.
    prefix = f"compute-sanitizer --tool {tool} --target-processes all --error-exitcode 9 --log-file /dev/stderr"
    return Stage(seconds, [f"{prefix} atca selftest {flags}"], ["atca selftest --only denoiser --precision f16"])


_PEERS = "python3 -m atca.peers"

STAGES = {
    "selftest": Stage(30, ["atca selftest"], ["atca selftest --only 'conv 1D'"]),
    "memcheck": _sanitizer("memcheck", 50, "--precision f16,f32"),
    "racecheck": _sanitizer("racecheck", 70, "--precision f16"),
    "bench": Stage(
        85,
        [
            "atca bench synthetic-paper --batch 1,16 --coupled --halo 2,4 --budget 1,2 --uniform 4 --tune --rounds 9",
            "atca bench synthetic-paper --batch 1,16 --budget 1 --uniform 4 --ablation --rounds 9",
            "atca bench synthetic-small --batch 1,16 --coupled --halo 2,4 --tune --rounds 50",
            "atca bench navier-stokes --batch 1,16,256 --budget 0.375,0.75,1 --uniform 4 --tune --rounds 30",
            "atca bench burgers --batch 1,16,1024 --precision f16,bf16,f32 --rounds 50",
            "atca bench burgers-recurrent --batch 1,256 --uniform 4,8 --tolerance 0.01 --rounds 50",
        ],
        ["atca bench burgers --batch 1,2 --samples 2 --rounds 1 --uniform 4 --budget 1 --ablation --tune"],
    ),
    "profile": Stage(
        20,
        [f"atca profile synthetic-paper --batch {batch} --rounds 9" for batch in (1, 16)],
        ["atca profile burgers --rounds 1"],
    ),
    # torch.compile comes last, since compiling the paper's U-Net may use up the time.
    "peers": Stage(
        280,
        [
            f"{_PEERS} synthetic-paper --batch 1,16 --halo 4 --peers eager,graphs",
            f"{_PEERS} layers --batch 1,16 --peers graphs",
            f"{_PEERS} fno --batch 1,16",
            f"{_PEERS} synthetic-small --batch 1,16 --halo 4 --peers eager,graphs",
            f"{_PEERS} synthetic-paper --batch 16 --peers compile",
            f"{_PEERS} synthetic-paper --batch 1 --peers compile",
        ],
        [
            f"{_PEERS} {subject} --rehearse --rounds 1 --peers graphs"
            for subject in ("layers", "fno --grid 32", "--grid 32 --halo 4")
        ],
    ),
}


def _run(command: str, seconds: float, log: TextIO) -> dict[str, Any]:
    """Runs one command on the GPU, and returns its record."""
    print(f"$ {command}", file=log, flush=True)
    start, output = time.monotonic(), ""
    # `timeout` also stops the program that a sanitizer has started.
    words = ["timeout", "--kill-after=2", f"{max(seconds, 0.01):.2f}", *shlex.split(command), "--device=cuda", "--json"]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    try:
        result = json.loads(done.stdout)
    except json.JSONDecodeError:
        result, output = None, done.stdout
    outcome = {0: "passed", 124: "out of time", 137: "out of time", 127: "not installed"}.get(done.returncode, "failed")
    elapsed = round(time.monotonic() - start, 1)
    print(f"{output}{done.stderr}{outcome} after {elapsed} s", file=log, flush=True)
    print(f"{outcome:>13}  {elapsed:5} s  {command}", flush=True)
    return {"command": command, "outcome": outcome, "seconds": elapsed, "result": result}


def main() -> None:
    parser = argparse.ArgumentParser(prog="check", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(STAGES)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for gpu-check.log and gpu-check.json")
    parser.add_argument("--rehearse", action="store_true", help="use sizes that the stand-in driver can run")
    args = parser.parse_args()
    if unknown := [name for name in args.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}; choose from {', '.join(STAGES)}")

    args.out.mkdir(parents=True, exist_ok=True)
    # Tuned shapes stay with the results, and a rehearsal's never reach a user's cache.
    os.environ["ATCA_CACHE"] = str(args.out / "tuning")
    records: list[dict[str, Any]] = []
    with (args.out / "gpu-check.log").open("w") as log:
        for name in args.stages or STAGES:
            stage = STAGES[name]
            deadline = time.monotonic() + stage.seconds
            for command in stage.rehearsal if args.rehearse else stage.commands:
                records.append({"stage": name} | _run(command, deadline - time.monotonic(), log))
                # Written after each command, so that a run that is cut short still leaves its results.
                report = {"rehearsal": args.rehearse, "records": records}
                (args.out / "gpu-check.json").write_text(json.dumps(report, indent=1))
    failed = sum(record["outcome"] != "passed" for record in records)
    print(f"{len(records) - failed} passed, {failed} failed; see {args.out / 'gpu-check.log'} and gpu-check.json")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()

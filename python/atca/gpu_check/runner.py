"""Runs one command within its limit, and keeps whatever it has finished."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import IO, Any

JOURNAL = "gpu-check.journal"


def run(line: str, seconds: float, keeps_journal: bool, folder: Path, log: IO[str]) -> dict[str, Any]:
    """The command's outcome, time and result. It runs in `folder`, and its messages go to `log` as they come."""
    journal = folder / JOURNAL
    journal.write_text("")
    words = [*shlex.split(line), "--device=cuda", "--json", *([f"--journal={journal}"] if keeps_journal else [])]
    print(f"$ {line}", file=log, flush=True)
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as stdout:
        outcome = _outcome_of(words, seconds, folder, stdout, log)
        stdout.seek(0)
        output = stdout.read()
    try:
        result = json.loads(output)
    except json.JSONDecodeError:
        log.write(output)
        result = _finished_checks(journal)
    journal.unlink()
    elapsed = round(time.monotonic() - start, 1)
    print(f"{outcome} after {elapsed} s", file=log, flush=True)
    return {"outcome": outcome, "seconds": elapsed, "result": result}


def _outcome_of(words: list[str], seconds: float, folder: Path, stdout: IO[str], log: IO[str]) -> str:
    try:
        process = subprocess.Popen(words, cwd=folder, stdout=stdout, stderr=log, start_new_session=True)
    except FileNotFoundError:
        return "not installed"
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        # A sanitizer's target or a compiler's workers would otherwise share the GPU with the next command.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return "passed" if status == 0 else "killed" if status < 0 else "failed"


def _finished_checks(journal: Path) -> dict[str, Any] | None:
    """What a command that was cut short had written. A last line that it did not finish is dropped."""
    checks = [json.loads(line) for line in journal.read_text().split("\n")[:-1]]
    passed = sum(check["passed"] for check in checks)
    return {"passed": passed, "failed": len(checks) - passed, "checks": checks} if checks else None

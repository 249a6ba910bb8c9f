"""Checks and measures the engine on this host's GPU. It carries on past a failure, and saves each result at once."""

import argparse
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any

from atca.gpu_check.commands import COMMANDS, STAGES
from atca.gpu_check.runner import run

# No command gets anywhere in less.
_MIN_SECONDS = 3


def _default_cache() -> Path:
    """It is apart from the engine's own, so that a rehearsal's tuned shapes never reach a user's runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "atca-gpu-check"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="check", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(STAGES)} (default: all)")
    add("--out", type=Path, default=Path(), help="the folder for gpu-check.log and gpu-check.json")
    add("--minutes", type=float, default=9, help="the limit for the whole check (default: 9)")
    add("--slower", type=float, default=1, metavar="FACTOR", help="multiply the limit of each command, on a slow host")
    add("--cache", type=Path, default=_default_cache(), help="the folder for solved test sets, which are large")
    add("--resume", action="store_true", help="keep the results in that folder, and run only what has not passed")
    add("--rehearse", action="store_true", help="use sizes that the stand-in driver can run")
    args = parser.parse_args()
    if unknown := [name for name in args.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}; choose from {', '.join(STAGES)}")
    return args


def _earlier_records(path: Path, rehearsal: bool) -> dict[str, dict[str, Any]]:
    try:
        report = json.loads(path.read_text())
        was_rehearsal = report["rehearsal"]
        records = {record["command"]: record for record in report["records"]}
    except (OSError, ValueError, LookupError, TypeError) as error:
        sys.exit(f"error: cannot resume from {path}: {error!r}")
    if was_rehearsal != rehearsal:
        sys.exit(f"error: cannot resume from {path}: only one of that run and this is a rehearsal")
    return records


def _save(path: Path, rehearsal: bool, records: dict[str, dict[str, Any]]) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps({"rehearsal": rehearsal, "records": list(records.values())}, indent=1))
    draft.replace(path)


def main() -> None:
    args = _arguments()
    deadline = time.monotonic() + 60 * args.minutes
    # Leaving by an exception lets the runner stop its command too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    folder = args.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    cache = args.cache.resolve()
    os.environ["ATCA_CACHE"] = str(cache)
    results = folder / "gpu-check.json"
    records = _earlier_records(results, args.rehearse) if args.resume else {}

    outcomes = []
    prepared: set[str | None] = {None}
    with (folder / "gpu-check.log").open("a" if args.resume else "w") as log:
        for command in COMMANDS:
            line = command.rehearsal if args.rehearse else command.line
            if line is None or command.stage not in (args.stages or STAGES):
                continue
            if records.get(line, {}).get("outcome") != "passed":
                if command.preparation not in prepared and deadline - time.monotonic() >= _MIN_SECONDS:
                    # If this fails, so does the command, and its record says so.
                    run(str(command.preparation), deadline - time.monotonic(), False, folder, log)
                    prepared.add(command.preparation)
                seconds = min(command.seconds * args.slower, deadline - time.monotonic())
                record: dict[str, Any] = {"outcome": "not run", "seconds": 0.0, "result": None}
                if seconds >= _MIN_SECONDS:
                    record = run(line, seconds, command.keeps_journal, folder, log)
                if record["outcome"] != "not run" or line not in records:
                    records[line] = {"stage": command.stage, "command": line} | record
                _save(results, args.rehearse, records)
                print(f"{record['outcome']:>13}  {record['seconds']:5} s  {line}", flush=True)
            outcomes.append(records[line]["outcome"])

    for tuned_shapes in cache.glob("blocks-*.json"):
        shutil.copy(tuned_shapes, folder)
    passed = outcomes.count("passed")
    not_run = outcomes.count("not run")
    remainder = f", {not_run} left for --resume" if not_run else ""
    print(f"{passed} passed, {len(outcomes) - passed - not_run} failed{remainder}; see {results} and gpu-check.log")
    sys.exit(0 if passed == len(outcomes) else 1)


if __name__ == "__main__":
    main()

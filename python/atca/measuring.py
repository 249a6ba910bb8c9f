"""`atca bench`, `atca eval` and `atca profile` as functions. They need no PyTorch."""

import json
import os
import subprocess
import sys
import warnings
from os import PathLike
from typing import Any

from atca.__main__ import COMMAND
from atca.datafile import as_flags


def bench(model: str | PathLike[str], **flags: Any) -> dict[str, Any]:
    """Runs `atca bench`, and returns its JSON record.

    Each keyword is a flag: `batch=[1, 16]` is `--batch=1,16`, `time_stride=2` is `--time-stride=2`, and `cold=True` is
    `--cold`. The record's `answers` give the speed-up against each rival.
    """
    return _record("bench", model, flags)


def eval(model: str | PathLike[str], **flags: Any) -> dict[str, Any]:
    """Runs `atca eval`, and returns its JSON record. The keywords are flags, as for `bench`."""
    return _record("eval", model, flags)


def profile(model: str | PathLike[str], **flags: Any) -> dict[str, Any]:
    """Runs `atca profile`, and returns its JSON record. The keywords are flags, as for `bench`."""
    return _record("profile", model, flags)


def _record(command: str, model: str | PathLike[str], flags: dict[str, Any]) -> dict[str, Any]:
    """The command has a process of its own, so that this one's threads and CUDA context do not disturb its times."""
    words = [*COMMAND, command, "--json", *as_flags(flags), "--", os.fspath(model)]
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode != 0:
        _, is_refusal, cause = done.stderr.partition("error: ")
        if not is_refusal:
            raise RuntimeError(f"atca {command} ended with the status {done.returncode}\n{done.stderr}")
        raise ValueError(cause.partition("\n")[0])
    for line in done.stderr.splitlines():
        if line.startswith("warning: "):
            warnings.warn(line.removeprefix("warning: "), stacklevel=3)
        else:
            print(line, file=sys.stderr)
    return json.loads(done.stdout)

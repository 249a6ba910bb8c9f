"""Runs one of the engine's commands for its JSON record, and takes a peer's turns while the engine times its rows."""

import json
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Peer = Callable[[int, tuple[int, ...]], float]
"""Returns the milliseconds of one prediction in another runtime, for a batch size and a grid."""

# Long enough for the last contender's threads to stop spinning.
PAUSE_SECONDS = 0.03
# A pause cools the caches and the clocks, so a contender that is quicker than this runs twice, and the second counts.
QUICK_MS = 500


def record(command: Sequence[str], words: Sequence[str], peers: Mapping[tuple[int, str], Peer]) -> dict[str, Any]:
    """`words` start with the subcommand, and `peers` are keyed by a rival's number and the runtime's name.

    The command has a process of its own, so that this one's threads and CUDA context do not disturb its times.
    """
    named = [f"--peer={rival}={name}" for rival, name in peers]
    line = [*command, words[0], "--json", *named, *words[1:]]
    printed = []
    with tempfile.TemporaryFile("w+") as notes:
        with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=notes, text=True) as process:
            assert process.stdin and process.stdout
            for text in process.stdout:
                if text.startswith("turn "):
                    turn = json.loads(text.removeprefix("turn "))
                    ms = _take(peers[turn["rival"], turn["peer"]], turn["batch"], tuple(turn["grid"]))
                    print(ms, file=process.stdin, flush=True)
                else:
                    printed.append(text)
        notes.seek(0)
        said = notes.read()
    if process.returncode != 0:
        _, is_refusal, cause = said.partition("error: ")
        if not is_refusal:
            raise RuntimeError(f"atca {words[0]} ended with the status {process.returncode}\n{said}")
        raise ValueError(cause.partition("\n")[0])
    for text in said.splitlines():
        if text.startswith("warning: "):
            warnings.warn(text.removeprefix("warning: "), stacklevel=4)
        else:
            print(text, file=sys.stderr)
    return json.loads("".join(printed))


def _take(peer: Peer, batch: int, grid: tuple[int, ...]) -> float:
    time.sleep(PAUSE_SECONDS)
    ms = peer(batch, grid)
    if ms < QUICK_MS:
        ms = peer(batch, grid)
    time.sleep(PAUSE_SECONDS)
    return ms

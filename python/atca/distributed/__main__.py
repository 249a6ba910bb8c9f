"""Rolls out a file over the ranks that `torchrun` starts. Each rank reads and writes only its own rows.

Each frame is one `.npy` file of [sample, channel, *space], which appears once it is whole. Any further flags select
from the input, as they do for `atca run`.
"""

import argparse
import io
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from atca import _native
from atca.distributed import Engine, ranks
from atca.distributed.exchange import Ranks

_Result = TypeVar("_Result")


def _arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(prog="torchrun -m atca.distributed", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("model")
    add("input", type=Path)
    add("-o", "--output", type=Path, required=True, metavar="FOLDER")
    add("--rollout", type=int, default=1, metavar="N", help="predict N frames, each from the one before")
    add("--every", type=int, default=1, metavar="N", help="write only each Nth frame")
    effort = parser.add_mutually_exclusive_group()
    for name, kind in (("threshold", float), ("budget", float), ("tolerance", float), ("uniform", int)):
        effort.add_argument(f"--{name}", type=kind)
    add("--boundaries")
    add("--fixed-cuts", action="store_true", help="keep the even cuts, and do not move them with the work")
    add("--device", choices=["cpu", "cuda"], help="default: the GPU of the local rank, if PyTorch sees one")
    add("--precision")
    add("--threads", type=int)
    add("--seed", type=int, default=0)
    add("--regardless", action="store_true")
    add("--json", action="store_true", help="print one JSON object for each frame")
    return parser.parse_known_args()


def _together(peers: Ranks, work: Callable[[], _Result]) -> _Result:
    """Each rank does its own work. If any fails, all do."""
    try:
        result = work()
    except (ValueError, OSError, MemoryError) as failure:
        peers.reduce(np.zeros(0), failure=failure)
        raise
    peers.reduce(np.zeros(0))
    return result


def _write_rows(path: Path, part: NDArray[np.float32], rows: range, side: int) -> None:
    """Writes some rows of an array. Every rank writes the same header."""
    header = io.BytesIO()
    shape = (*part.shape[:2], side, *part.shape[3:])
    np.lib.format.write_array_header_1_0(header, {"descr": part.dtype.str, "fortran_order": False, "shape": shape})
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(header.getvalue())
        for index, plane in enumerate(part.reshape(-1, *part.shape[2:])):
            file.seek(header.tell() + (index * side + rows.start) * plane[0].nbytes)
            file.write(plane.data)


def _prepare(folder: Path, names: Sequence[str]) -> None:
    folder.mkdir(exist_ok=True)
    if taken := [name for name in names if (folder / name).exists()]:
        raise ValueError(f"{folder} already holds {taken[0]}; give another folder")
    for draft in folder.glob(".frame_*.npy"):
        draft.unlink()


def _roll_out(args: argparse.Namespace, flags: list[str]) -> None:
    peers = Ranks(None)
    device = f"cuda:{ranks.local_rank()}" if args.device == "cuda" else args.device
    engine = Engine(args.model, device, precision=args.precision, threads=args.threads, regardless=args.regardless)
    native = engine.engine._between(args.boundaries)
    data = _native.DataSet.start(args.input, flags + ["--regardless"] * args.regardless, native)
    for warning in data.facts["warnings"] if peers.rank == 0 else ():
        warnings.warn(warning, stacklevel=1)
    grid = data.facts["grid"]
    own = engine.rows(grid, args.boundaries)[peers.rank]
    inputs, parameters, labels = _together(peers, lambda: data.inputs((own.start, own.stop)))
    forcing = dict(_together(peers, lambda: data.forcing(args.rollout, [], (own.start, own.stop))))
    first = (json.loads(labels)["labels"]["times"] or {"first_step": 0})["first_step"]
    numbers = range(first + args.every, first + args.rollout + 1, max(args.every, 1))
    names = [f"frame_{number:06}.npy" for number in numbers]
    _together(peers, lambda: _prepare(args.output, names) if peers.rank == 0 else None)

    is_resident = engine.engine.device != "cpu" and torch.cuda.is_available()
    options: dict[str, Any] = {
        name: vars(args)[name] for name in ("threshold", "budget", "tolerance", "uniform", "seed")
    }
    frames = engine.frames(
        torch.from_numpy(inputs).to(engine.engine.device if is_resident else "cpu"),
        args.rollout,
        every=args.every,
        balance=not args.fixed_cuts,
        forcing=forcing,
        boundaries=args.boundaries,
        parameters=dict(parameters),
        position=(0, first),
        **options,
    )
    del inputs
    began = time.perf_counter()
    for frame, name in zip(frames, names, strict=True):
        seconds = time.perf_counter() - began
        draft = args.output / f".{name}"
        _together(peers, lambda: _write_rows(draft, frame.prediction.cpu().numpy(), frame.rows, grid[0]))  # noqa: B023
        if peers.rank == 0:
            path = draft.replace(args.output / name)
            record = {"output": str(path), "seconds": seconds, "shares": frame.shares, "sent_bytes": frame.sent_bytes}
            shares = ", ".join(f"{share:.0%}" for share in frame.shares)
            print(
                json.dumps(record) if args.json else f"wrote {path}; the ranks' shares of the work: {shares}",
                flush=True,
            )
        began = time.perf_counter()


def main() -> None:
    args, flags = _arguments()
    try:
        with ranks.joined("gloo" if args.device == "cpu" else None):
            _roll_out(args, flags)
    # Gloo reports a rank that has died as a RuntimeError.
    except (ValueError, OSError, MemoryError, FloatingPointError, RuntimeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

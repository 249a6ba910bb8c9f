"""Whole neural operators with random weights, in the engine and in each peer.

`fno` has the usual size: four layers of width 32 with 12 modes. PyTorch's layer transforms only the kept columns, which
is faster than the usual full transform. `upt` is a RecurrUPT with the sizes of `potential-flow`.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from atca.exporting import modelfile
from atca.measuring.runtimes import Runtime, result_of
from atca.nn import Recurrence, Scaling
from atca.nn.fourier import fno
from atca.nn.pipeline import Pipeline, Problem
from atca.nn.recurrsim import repeating_the_middle
from atca.nn.stack import Stack
from atca.nn.upt import upt
from atca.peers.engine import Engine
from atca.peers.race import Contender, require_agreement

_UPT_DEPTH = 6


def _fno(side: int) -> tuple[Pipeline, int]:
    # With no input added to the output, the check of agreement sees the network alone.
    scaling = Scaling(field=[1.0], increment=[1.0], steady=True)
    return Pipeline(Problem([side, side], [True, True]), Stack(fno(scaling, 2, 32, 12, 4, 128))), 0


def _upt(points: int) -> tuple[Pipeline, int]:
    scaling = Scaling(field=[1.0] * 6, increment=[1.0], steady=True)
    parts = upt(scaling, [points], width=64, heads=4, hidden=128, blocks=1, supernodes=64, tokens=32)
    model = repeating_the_middle(parts, 1, Recurrence(_UPT_DEPTH, _UPT_DEPTH))
    return Pipeline(Problem([points], [False], channels=6), model), _UPT_DEPTH


# Each gives a model for a grid's side, and the depth at which to run it.
OPERATORS: dict[str, Callable[[int], tuple[Pipeline, int]]] = {"fno": _fno, "upt": _upt}
GRIDS = {"upt": 1024}


def contenders(engine: Engine, runtimes: Sequence[Runtime], name: str, side: int, batch: int) -> Iterator[Contender]:
    pipeline, depth = OPERATORS[name](side)
    model = pipeline.base.eval().requires_grad_(False)
    path = engine.folder / f"{name}-{batch}"
    modelfile.save(pipeline, path, name)
    a = 2 * torch.rand(batch, pipeline.problem.channels, *pipeline.problem.grid) - 1
    turn = {"model": str(path), "input": engine.save_input(a), "uniform": depth}
    expected = engine.predict(turn)[0]
    tolerance = 1e-4 if engine.setting["precision"] == "f32" else 1e-2
    yield Contender({"batch": batch, "contender": "atca"}, partial(engine.time, turn))
    for runtime in runtimes:
        call = runtime.prepare(model, a)
        difference = require_agreement(f"{runtime.peer}'s {name.upper()}", result_of(call), expected, tolerance)
        record = {"batch": batch, "contender": runtime.peer, "difference": difference}
        yield Contender(record, partial(lambda own, call: (0.0, own.time(call)), runtime, call))


def ratio(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The fastest peer's time over the engine's."""
    ours = rows[0]
    peer = min(rows[1:], key=lambda row: row["total_ms"])
    return {"batch": ours["batch"], "peer": peer["contender"], "speedup": peer["total_ms"] / ours["total_ms"]}

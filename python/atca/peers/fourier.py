"""A whole 2D FNO of the usual size, in the engine and in each peer: four layers of width 32 with 12 modes.

PyTorch's layer transforms only the kept columns, which is faster than the usual full transform.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from atca import modelfile
from atca.nn import Scaling
from atca.nn.fourier import fno
from atca.nn.stack import Stack
from atca.peers.engine import Engine
from atca.peers.race import Contender, require_agreement
from atca.peers.runtimes import Runtime, result_of
from atca.pipeline import Pipeline, Problem


def contenders(engine: Engine, runtimes: Sequence[Runtime], side: int, batch: int) -> Iterator[Contender]:
    # With no input added to the output, the check of agreement sees the network alone.
    scaling = Scaling(field=[1.0], increment=[1.0], steady=True)
    model, path = Stack(fno(scaling, 2, 32, 12, 4, 128)).eval().requires_grad_(False), engine.folder / f"fno-{batch}"
    modelfile.save(Pipeline(Problem([side, side], [True, True]), model), path, "fno")
    a = 2 * torch.rand(batch, 1, side, side) - 1
    turn = {"model": str(path), "input": engine.save_input(a), "uniform": 0}
    expected = engine.predict(turn)[0]
    tolerance = 1e-4 if engine.setting["precision"] == "f32" else 1e-2
    yield Contender({"batch": batch, "contender": "atca"}, partial(engine.time, turn))
    for runtime in runtimes:
        call = runtime.prepare(model, a)
        difference = require_agreement(f"{runtime.peer}'s FNO", result_of(call), expected, tolerance)
        record = {"batch": batch, "contender": runtime.peer, "difference": difference}
        yield Contender(record, partial(lambda own, call: (0.0, own.time(call)), runtime, call))


def ratio(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The fastest peer's time over the engine's."""
    ours, peer = rows[0], min(rows[1:], key=lambda row: row["total_ms"])
    return {"batch": ours["batch"], "peer": peer["contender"], "speedup": peer["total_ms"] / ours["total_ms"]}

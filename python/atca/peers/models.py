"""Exported models of every kind, in the command, in Python and in each peer."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import atca
from atca.measuring.runtimes import Runtime, result_of
from atca.peers import published, zoo
from atca.peers.engine import Engine, PeerError
from atca.peers.race import Contender, require_agreement

NAMES = list(zoo.KINDS)
SIZES = ["small", "large"]


def _timed(call: Callable[[], object]) -> tuple[float, float]:
    began = time.perf_counter()
    call()
    return 0.0, 1e3 * (time.perf_counter() - began)


def _exported(name: str, grid: list[int], batch: int, path: Path) -> tuple[nn.Module, Tensor]:
    with warnings.catch_warnings(action="ignore"):
        module = published.enlivened(zoo.KINDS[name].build(grid)).requires_grad_(False)
        field = torch.randn(batch, zoo.CHANNELS, *grid)
        atca.export(module, field[:1], path)
    return module, field


def contenders(engine: Engine, runtimes: Sequence[Runtime], name: str, size: str, batch: int) -> Iterator[Contender]:
    grid = getattr(zoo.KINDS[name], size)
    path = engine.folder / f"{name}-{size}-{batch}"
    module, field = _exported(name, grid, batch, path)
    turn = {"model": str(path), "input": engine.save_input(field), "uniform": 0}
    expected = engine.predict(turn)[0]
    label = {"model": name, "grid": "x".join(map(str, grid)), "batch": batch}
    yield Contender(label | {"contender": "atca"}, partial(engine.time, turn))
    if engine.setting["precision"] == "f32":
        predict = atca.Engine(path, "cpu", threads=torch.get_num_threads()).predict
        yield Contender(label | {"contender": "atca in Python"}, partial(_timed, partial(predict, field.numpy())))
    tolerance = 1e-4 if engine.setting["precision"] == "f32" else 2e-2
    for runtime in runtimes:
        try:
            call = runtime.prepare(module, field)
            result = result_of(call)
        except ImportError:
            raise
        except Exception as cause:  # A peer's compiler may refuse a module in any way.
            warnings.warn(f"{runtime.peer} cannot run {name}: {str(cause).strip().splitlines()[0]}", stacklevel=1)
            continue
        difference = require_agreement(f"{runtime.peer}'s {name}", result, expected, tolerance)
        record = label | {"contender": runtime.peer, "difference": difference}
        yield Contender(record, partial(lambda own, call: (0.0, own.time(call)), runtime, call))


def ratio(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The fastest peer's time over the engine's, in the command and in Python."""
    ours = [row for row in rows if "difference" not in row]
    peers = [row for row in rows if "difference" in row]
    if not peers:
        raise PeerError(f"no peer can run {rows[0]['model']}")
    peer = min(peers, key=lambda row: row["total_ms"])
    speedups = [peer["total_ms"] / row["total_ms"] for row in ours]
    label = {key: rows[0][key] for key in ("model", "grid", "batch", "total_ms")}
    return label | {"peer": peer["contender"]} | dict(zip(["speedup", "in_python"], speedups, strict=False))

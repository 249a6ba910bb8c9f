"""A shipped local model against its dense rivals, in the engine and in each peer, at matched increment error."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from atca import modelfile
from atca.peers.engine import Engine
from atca.peers.forms import for_speed
from atca.peers.race import Contender, require_agreement
from atca.peers.runtimes import Runtime, result_of
from atca.train import recipe

Row = dict[str, Any]

GRIDS = {"euler": 512, "euler-3d": 64}
"""Each model's default side."""


class Comparison:
    """The errors are the engine's own, on at most `pairs` of the test set. The peers are checked to agree with it."""

    def __init__(self, engine: Engine, runtimes: Sequence[Runtime], model: str, side: int, pairs: int) -> None:
        self.engine = engine
        self.runtimes = runtimes
        measured = engine.report("bench", model, f"--grid={side}", f"--pairs={pairs}", "--batch=1", "--rounds=1")
        self.adaptive = [row for row in measured["rows"] if row["mode"] == "adaptive"]
        self.rivals = [row for row in measured["rows"] if "-dense-" in row["model"]]
        # The fronts decide where the refiner reads, so the input is a solved frame.
        solved = engine.folder / "solved.npz"
        engine.report("solve", model, f"--output={solved}", f"--grid={side}", "--samples=1", "--rollout=8")
        with np.load(solved) as arrays:
            self.frame = torch.from_numpy(arrays["solution"][:, -1])

    def contenders(self, batch: int) -> Iterator[Contender]:
        a = torch.cat([self.frame] * batch)
        source = self.engine.save_input(a)
        for row in self.adaptive:
            turn = {"model": row["model"], "input": source, "budget": row["budget"]}
            yield Contender(_record(row, batch, "atca"), partial(self.engine.time, turn))
        for row in self.rivals:
            yield from self._rival(row, a, {"model": row["model"], "input": source, "uniform": 0})

    def _rival(self, row: Row, a: Tensor, turn: Row) -> Iterator[Contender]:
        expected = self.engine.predict(turn)[0]
        yield Contender(_record(row, len(a), "atca"), partial(self.engine.time, turn))
        path = self.engine.folder / "rival.safetensors"
        self.engine.report("inspect", row["model"], f"--save={path}")
        network = for_speed(_network(path))
        tolerance = 1e-4 if self.engine.setting["precision"] == "f32" else 2e-2
        for runtime in self.runtimes:
            call = runtime.prepare(network, a)
            found = result_of(call) - runtime.rounded(a)
            difference = require_agreement(f"{runtime.peer}'s {row['model']}", found, expected - a, tolerance)
            record = _record(row, len(a), runtime.peer) | {"difference": difference}
            yield Contender(record, partial(lambda own, call: (0.0, own.time(call)), runtime, call))


def _record(row: Row, batch: int, contender: str) -> Row:
    return {"batch": batch, "label": row["label"], "contender": contender, "increment_error": row["increment_error"]}


def _network(path: Path) -> nn.Module:
    """A model file records its recipe, which gives the architecture."""
    network = recipe.parse(modelfile.manifest_of(path)["recipe"]).pipeline().base
    weights = modelfile.weights_of(path)
    for name, parameter in network.named_parameters():
        parameter.data = weights[name if name.startswith("features.") else f"base.{name}"]
    return network


def _time_at(error: float, rows: Sequence[Row]) -> float | None:
    """Returns the time at this error on the lower convex hull of `rows`, in log error and log time."""
    better = [row for row in rows if row["increment_error"] <= error]
    worse = [row for row in rows if row["increment_error"] > error]
    if not (better and worse):
        return None

    def on_chord(*ends: Row) -> float:
        errors, times = np.log([[end["increment_error"], end["total_ms"]] for end in ends]).T
        return math.exp(np.interp(math.log(error), errors, times))

    chords = [on_chord(first, second) for first in better for second in worse]
    return min([*chords, *(row["total_ms"] for row in better)])


def ratios(rows: Sequence[Row]) -> list[Row]:
    """For each budget, the frontier's time over its own: in the engine, and with each rival in its fastest peer."""
    adaptive = [row for row in rows if row["label"].startswith("adaptive")]
    rivals = [row for row in rows if row not in adaptive]
    frontiers = {
        "against_atca": [row for row in rivals if row["contender"] == "atca"],
        "against_peers": [row for row in rivals if row["contender"] != "atca"],
    }
    found = []
    for ours in adaptive:
        times = {name: _time_at(ours["increment_error"], members) for name, members in frontiers.items()}
        speedups = {name: time and time / ours["total_ms"] for name, time in times.items()}
        found.append({name: ours[name] for name in ("batch", "label", "increment_error")} | speedups)
    return found

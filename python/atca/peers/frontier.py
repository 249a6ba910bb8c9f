"""A shipped local model against its dense rivals, in the engine and in each peer, as `atca bench` measures them."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from atca.exporting import modelfile
from atca.measuring.records import record
from atca.measuring.runtimes import Call, Runtime, result_of
from atca.nn import CoarseBase
from atca.peers.engine import Engine, PeerError
from atca.peers.forms import for_speed
from atca.peers.race import require_agreement
from atca.train import recipe

Row = dict[str, Any]

GRIDS = {"euler": 512, "euler-3d": 64}
"""Each model's default side."""


class _Rival:
    """One network in one runtime. Its first call for each batch size checks that it agrees with the engine."""

    def __init__(self, engine: Engine, runtime: Runtime, name: str, frame: Tensor) -> None:
        self.engine = engine
        self.runtime = runtime
        self.name = name
        self.frame = frame
        self.differences: dict[int, float] = {}
        self.prepared = functools.lru_cache(maxsize=1)(self._prepare)

    def __call__(self, batch: int, _grid: tuple[int, ...]) -> float:
        return self.runtime.time(self.prepared(batch))

    def _prepare(self, batch: int) -> Call:
        a = torch.cat([self.frame] * batch)
        expected = self.engine.predict({"model": self.name, "input": self.engine.save_input(a), "uniform": 0})[0]
        path = self.engine.folder / "rival.safetensors"
        self.engine.report("inspect", self.name, f"--save={path}")
        call = self.runtime.prepare(for_speed(_network(path)), a)
        found = result_of(call) - self.runtime.rounded(a)
        tolerance = 1e-4 if self.engine.setting["precision"] == "f32" else 2e-2
        label = f"{self.runtime.peer}'s {self.name}"
        self.differences[batch] = require_agreement(label, found, expected - a, tolerance)
        return call


def measure(
    engine: Engine, runtimes: Sequence[Runtime], model: str, side: int, flags: Sequence[str]
) -> tuple[list[Row], list[Row]]:
    """Returns the rows, and each adaptive one's speed-up over the engine's frontier and over the peers'."""
    solved = engine.folder / "solved.npz"
    engine.report("solve", model, f"--output={solved}", f"--grid={side}", "--samples=1", "--rollout=8")
    with np.load(solved) as arrays:
        frame = torch.from_numpy(arrays["solution"][:, -1])
    shipped = (one["name"] for one in engine.report("inspect")["models"])
    names = [name for name in shipped if name.startswith(f"{model}-dense-")]
    peers = {
        (number, runtime.peer): _Rival(engine, runtime, name, frame)
        for number, name in enumerate(names)
        for runtime in runtimes
    }
    try:
        found = record(
            engine.command, ["bench", model, f"--grid={side}", f"--against={','.join(names)}", *flags], peers
        )
    except ValueError as error:
        raise PeerError(error) from error

    def timed(row: Row) -> Row:
        own = {name: row[name] for name in ("batch", "label", "pooled_error", "total_ms", "doubt")}
        if row["peer"] is None:
            return own | {"contender": "atca"}
        difference = peers[names.index(row["model"]), row["peer"]].differences[row["batch"]]
        return own | {"contender": row["peer"], "difference": difference}

    ratios = [
        {"batch": frontier["batch"], "label": saving["adaptive"], "pooled_error": saving["error"]}
        | {"against_atca": saving["engine_time"]["ratio"], "against_peers": saving["peer_time"]["ratio"]}
        for frontier in found["frontiers"]
        for saving in frontier["savings"]
    ]
    return [*map(timed, found["rows"])], ratios


def _network(path: Path) -> nn.Module:
    """A model file records its recipe, which gives the architecture."""
    # The last layer's taps were made to sum to zero at the export, so the peer is spared that work too.
    network = recipe.parse(modelfile.manifest_of(path)["recipe"]).varied({"conserved": False}).pipeline().base
    assert isinstance(network, CoarseBase)
    weights = modelfile.weights_of(path)
    for name, parameter in network.named_parameters():
        if name.startswith("features."):
            parameter.data = weights[name]
    constants = (tensor for name, tensor in weights.items() if name.startswith("base.head."))
    network.head.bias.data, network.head.weight.data = sorted(constants, key=Tensor.dim)
    return network

"""A preset's base, uniform refinement and adaptive refinement, in the engine and in each peer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from atca.exporting import modelfile
from atca.measuring.runtimes import Call, Runtime, result_of
from atca.nn.pipeline import Pipeline
from atca.peers import forms
from atca.peers.engine import Engine
from atca.peers.race import Contender, require_agreement

DEPTH = 4
UNIFORM = f"uniform K={DEPTH}"
COUPLED = "adaptive b=1"


@dataclass
class Comparison:
    engine: Engine
    runtimes: Sequence[Runtime]
    pipeline: Pipeline
    halos: Sequence[int]

    def __post_init__(self) -> None:
        manifest, weights = modelfile.describe(self.pipeline, "preset")
        self.model = self.engine.folder / "preset.safetensors"
        modelfile.write(manifest | {"synthetic": True}, weights, self.model)
        forms.for_speed(self.pipeline)

    def contenders(self, batch: int) -> Iterator[Contender]:
        a = 2 * torch.rand(batch, 1, *self.pipeline.problem.grid) - 1
        files: dict[str, Any] = {"model": str(self.model), "input": self.engine.save_input(a)}
        u0 = self.engine.predict(files | {"uniform": 0})[0]
        # The networks' own parts are compared, since the size of the field would hide an error in them.
        tolerance = 1e-4 if self.engine.setting["precision"] == "f32" else 2e-2
        bases = [runtime.prepare(self.pipeline.base, a) for runtime in self.runtimes]

        turns = {"base": {"uniform": 0}, UNIFORM: {"uniform": DEPTH}, COUPLED: {}}
        for mode, turn in (turns | {f"{COUPLED}, halo {halo}": {"halo": halo} for halo in self.halos}).items():
            field, depths = self.engine.predict(files | turn)
            record = {"batch": batch, "mode": mode}
            yield Contender(record | {"contender": "atca"}, partial(self.engine.time, files | turn))
            form = self._form(turn, depths)
            for runtime, base in zip(self.runtimes, bases, strict=True):
                if runtime.peer == "onnxruntime" and "uniform" not in turn:
                    continue
                refine = runtime.prepare(form, u0, a) if form else None
                found, expected = (result_of(refine), field - u0) if refine else (result_of(base) - a, u0 - a)
                difference = require_agreement(f"{runtime.peer}'s {mode}", found, expected, tolerance)
                details = {"contender": runtime.peer, "difference": difference}
                yield Contender(record | details, partial(_time, runtime, base, refine))

    def _form(self, turn: dict[str, int], depths: Tensor) -> nn.Module | None:
        refinement = self.pipeline.refinement
        assert refinement
        if "uniform" in turn:
            return forms.Uniform(refinement, turn["uniform"]) if turn["uniform"] else None
        return forms.Isolated(refinement, depths, turn["halo"]) if "halo" in turn else forms.Coupled(refinement, depths)


def _time(runtime: Runtime, base: Call, refine: Call | None) -> tuple[float, float]:
    base_ms = runtime.time(base)
    refine_ms = runtime.time(refine) if refine else 0.0
    return refine_ms, base_ms + refine_ms


def ratios(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the fastest peer's time over the engine's, for the rows of one batch size."""
    ours = {row["mode"]: row for row in rows if row["contender"] == "atca"}
    pairs = [(mode, mode, "total_ms") for mode in ours] + [(COUPLED, UNIFORM, "total_ms")]
    found = []
    for mode, against, time in pairs + [(mode, mode, "refine_ms") for mode in ours if mode != "base"]:
        peer = min((row for row in rows if row["mode"] == against and row is not ours[against]), key=lambda r: r[time])
        names = {"batch": peer["batch"], "atca": mode, "against": against, "peer": peer["contender"], "time": time}
        found.append(names | {"speedup": peer[time] / ours[mode][time]})
    return found

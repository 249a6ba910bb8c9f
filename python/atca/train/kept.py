"""A user's own network, which `atca.adapt` keeps unchanged as a model's last stage."""

import json
import math
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from atca import _native
from atca.__main__ import COMMAND
from atca.exporting.modelfile import StoredNetwork
from atca.nn.patches import PatchGrid
from atca.nn.pipeline import Parameter
from atca.train.clips import Clips
from atca.train.description import knows_its_field

# The network is expected to run on the patches that hold this share of the squared change.
_FRONTS = 0.9
# If its rings make that more than this share of the field, and more than twice the patches, its reach is too long.
_TOO_WIDE = 0.5


class Kept(StoredNetwork):
    """Refuses a file that cannot be an exact stage."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.path = path
        self.name = self.engine.name
        if self.manifest["refinement"] or self.manifest.get("recurrence"):
            raise ValueError(f"`refiner` must be one network that runs once, but {path} has a depth of its own")
        if self.manifest["dt"] is None:
            raise ValueError(f"`refiner` must step in time, but {path} was exported without `dt`")
        self.reach: list[int] = _native.reach(path)
        self.parameters = [Parameter(**entry) for entry in self.manifest["parameters"]]
        inspected = subprocess.run([*COMMAND, "inspect", path, "--json"], capture_output=True, check=True)
        self.kiloflops: float = json.loads(inspected.stdout)["base_flops"] / math.prod(self.manifest["grid"]) / 1000
        """For each cell."""

    @property
    def periodic(self) -> list[bool]:
        """An axis wraps if the file says so, or if one of its layers does."""
        wrapping = [self.manifest["periodic"]]
        for node in [*(self.manifest.get("features") or []), *self.manifest["base"]]:
            if "conv" in node["op"]:
                wrapping.append(node["op"]["conv"]["periodic"])
            elif "pad" in node["op"] and node["op"]["pad"]["mode"] == "circular":
                wrapping.append([cells > 0 for cells in node["op"]["pad"]["before"]])
        return [any(axis) for axis in zip(*wrapping, strict=True)]

    def manifest_keys(self, weights: dict[str, Tensor]) -> dict[str, Any]:
        """What carries over to the new model. The constants of its bounds are added to `weights`."""
        keys = {key: self.manifest[key] for key in ("arguments", "equation") if self.manifest.get(key)}
        if knows_its_field(self.manifest):
            keys["field"] = self.manifest.get("field")
        if self.manifest.get("bounds"):
            keys["bounds"] = self.copied(self.manifest["bounds"], "kept", weights)
        return keys

    def objection(self, patches: PatchGrid, changes: Sequence[Tensor]) -> str | None:
        """Says if the network would run on most of the field, however few patches take it.

        `changes` have each channel over its size. The first layer of a network covers its whole reach round those
        patches, and the last one none of it.
        """
        squares = torch.cat([patches.norms(change) for change in changes]).square()
        descending = squares.flatten().double().sort(descending=True).values
        least = descending[torch.searchsorted(descending.cumsum(0), _FRONTS * descending.sum())]
        fronts = patches.spread(squares >= least)
        covered = fronts
        for axis, cells in enumerate(self.reach, start=2):
            for _ in range(min(cells // 2, covered.shape[axis])):
                covered = covered | covered.roll(1, axis) | covered.roll(-1, axis)
        share = float(fronts.float().mean())
        with_rings = float(covered.float().mean())
        if with_rings <= max(_TOO_WIDE, 2 * share):
            return None
        return (
            f"{self.name} reads {max(self.reach)} cells in each direction. The patches that change most are "
            f"{share:.0%} of the field, but with those rings it would run on {with_rings:.0%}. "
            "Keeping it will not pay."
        )


@dataclass(frozen=True)
class KeptClips(Clips):
    """Rollouts of the kept network from a file's inputs, so that the file needs no truths."""

    kept: Kept

    @property
    def pairs(self) -> int:
        return self.most_pairs

    def _frames(self, sample: int, start: int, params: Tensor) -> Tensor:
        given = self.file.frames(range(sample, sample + 1), range(start, start + self.problem.history))
        values = self.kept.named(params[None])
        predicted = self.kept.engine.rollout(self.file.inputs(given)[:, 0], self.pairs, uniform=0, parameters=values)
        past = torch.from_numpy(given[0])
        static = past[-1:, self.problem.frame_channels :].repeat_interleave(self.pairs, 0)
        return torch.cat([past, torch.cat([torch.from_numpy(predicted.prediction[0]), static], 1)])

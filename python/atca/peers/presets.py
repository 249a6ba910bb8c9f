"""The synthetic presets. `python -m atca.peers.presets FOLDER` writes their manifests; the engine seeds the weights."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from atca.exporting.modelfile import describe
from atca.nn import CoarseBase, Corrector, Estimator, FeatureEstimator, Network, RecurrentRefiner, Scaling, UNetBase
from atca.nn.coarse import kiloflops
from atca.nn.pipeline import Patching, Pipeline, Problem, Refinement


@dataclass(frozen=True)
class Preset:
    description: str
    base_widths: Sequence[int]
    base_blocks: int
    estimator_widths: Sequence[int]
    width: int
    blocks: int

    def pipeline(self, side: int = 128, periodic: bool = True) -> Pipeline:
        problem = Problem(grid=[side, side], periodic=[periodic] * 2)
        patching = Patching(patch=[16, 16])
        scaling = Scaling(field=[1.0], increment=[0.1], correction=[0.1])
        base = UNetBase(scaling, self.base_widths, self.base_blocks, problem.periodic)
        estimator = Estimator(scaling, patching.patch, 8, self.estimator_widths, problem.periodic)
        refiner = RecurrentRefiner(scaling, self.width, self.blocks, 8, problem.periodic)
        return Pipeline(problem, base, Refinement(problem, patching, estimator, refiner))


@dataclass(frozen=True)
class CoarsePreset:
    """A 3D model whose base and estimator work at level 4, and whose refiner works at full resolution."""

    description: str
    base_width: int
    width: int

    def pipeline(self, side: int = 64, periodic: bool = True) -> Pipeline:
        problem = Problem(grid=[side] * 3, periodic=[periodic] * 3)
        patching = Patching(patch=[16] * 3)
        scaling = Scaling(field=[1.0], increment=[0.1], correction=[0.1])
        base = CoarseBase(scaling, self.base_width, 2, problem.periodic, level=4)
        estimator = FeatureEstimator(scaling, patching.patch, self.base_width, level=4)
        refiner = RecurrentRefiner(scaling, self.width, 1, 4, problem.periodic)
        return Pipeline(problem, base, Refinement(problem, patching, estimator, refiner))


@dataclass(frozen=True)
class StagesPreset:
    """Four channels in 2D. The first stage takes the base's place, and the second corrects the first."""

    description: str

    def pipeline(self, side: int = 1024, periodic: bool = True) -> Pipeline:
        problem = Problem(grid=[side] * 2, periodic=[periodic] * 2, channels=4)
        patching = Patching(patch=[8, 8], gamma=None)
        scaling = Scaling(field=[1.0] * 4, increment=[0.1] * 4, correction=[0.1] * 4)
        base = CoarseBase(scaling, 8, 1, problem.periodic, level=4, kernel=6)
        estimator = FeatureEstimator(
            scaling, patching.patch, 8, level=4, width=8, filters=8, periodic=problem.periodic, forecast_depth=2
        )
        first = CoarseBase(scaling, 32, 1, problem.periodic, level=2, kernel=4)
        second = Corrector(scaling, 16, 1, problem.periodic)
        stages = [Network(first, ["a"], kiloflops(first)), Network(second, ["u0", "a"], kiloflops(second))]
        refinement = Refinement(problem, patching, estimator, *stages)
        refinement.margin = 1.0
        return Pipeline(problem, base, refinement)


PRESETS: dict[str, Preset | CoarsePreset | StagesPreset] = {
    "synthetic-small": Preset(
        "Seeded weights, for timing only: a step of 2.4 GFLOP", [16, 32, 64, 128], 1, [32, 32], 64, 1
    ),
    "synthetic-paper": Preset(
        "Seeded weights, for timing only: the ATCA paper's U-Net and a step of 116 GFLOP",
        [64, 128, 256, 1024],
        2,
        [32, 64, 64, 32],
        256,
        3,
    ),
    "synthetic-3d": CoarsePreset("Seeded weights, for timing only: a coarse 3D base and a step of 116 GFLOP", 32, 64),
    "synthetic-stages": StagesPreset("Seeded weights, for timing only: a base at level 4, and two exact stages"),
}


def _range_of(weight: Tensor) -> dict[str, object]:
    """The uniform range from which the engine draws a tensor like this one."""
    constant = bool(weight.min() == weight.max())
    size = float(f"{weight.flatten()[0] if constant else weight.abs().max():.2g}")
    return {"shape": list(weight.shape), "centre": size if constant else 0.0, "spread": 0.0 if constant else size}


def render(name: str) -> str:
    """The JSON text of a preset."""
    torch.manual_seed(0)
    manifest, weights = describe(PRESETS[name].pipeline(), name, PRESETS[name].description)
    ranges = {key: _range_of(weight) for key, weight in weights.items()}
    text = json.dumps({"seed": 1, "manifest": manifest | {"synthetic": True}, "weights": ranges}, separators=(",", ":"))
    # One node or tensor to a line keeps a change readable.
    return text.replace('{"name"', '\n{"name"').replace('},"base.', '},\n"base.') + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m atca.peers.presets", description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for name in PRESETS:
        (folder / f"{name}.json").write_text(render(name))


if __name__ == "__main__":
    main()

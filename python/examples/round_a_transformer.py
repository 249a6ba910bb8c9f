"""Trains a small scOT on Navier-Stokes, refines it adaptively, and measures that against uniform refinement.

It needs `pdetransformer`, which has a copy of Poseidon's scOT. Each step keeps its file in the folder, so a second run
only measures.
"""

import argparse
import subprocess
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import atca
from atca.__main__ import COMMAND
from atca.peers import published
from atca.train.losses import norms

_SIDE = 64
_DT = 0.5
_SIZES = {"embed_dim": 32, "depths": [2, 2], "num_heads": [2, 4], "skip_connections": [1, 0], "window_size": 8}
_DEPTH = 2


class Stepper(nn.Module):
    """scOT predicts the change over one frame."""

    def __init__(self) -> None:
        super().__init__()
        self.scot = published.Poseidon(_SIDE, channels=1, lead_time=1.0, **_SIZES)

    def forward(self, field: Tensor) -> Tensor:
        return field + 0.3 * self.scot(field)


def solved(path: Path, *arguments: str) -> Path:
    if not path.exists():
        flags = ["--rollout=16", "--param=re=1000", *arguments]
        subprocess.run([*COMMAND, "solve", "navier-stokes", *flags, "-o", path], check=True)
    return path


def trained(data: Path, iterations: int) -> nn.Module:
    frames = torch.from_numpy(np.load(data)["solution"])
    pairs = torch.stack([frames[:, :-1], frames[:, 1:]], 2).flatten(0, 1)
    torch.manual_seed(0)
    module = Stepper()
    optimiser = torch.optim.AdamW(module.parameters(), betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, iterations, pct_start=0.05, cycle_momentum=False)
    for rows in torch.randint(len(pairs), (iterations, 8)):
        # The domain is periodic, so a shifted pair is as true as the original.
        before, after = pairs[rows].roll(torch.randint(_SIDE, [2]).tolist(), [-2, -1]).unbind(1)
        loss = (norms(module(before) - after) / norms(after)).mean()
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1)
        optimiser.step()
        schedule.step()
    return module.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--iterations", type=int, default=4000, help="the training iterations of scOT")
    parser.add_argument("--steps", type=int, default=1200, help="the training iterations of each refiner")
    arguments = parser.parse_args()
    folder = arguments.folder
    folder.mkdir(exist_ok=True)
    data = solved(folder / "train.npz", "--samples=160", "--seed=1")
    base = folder / "scot.safetensors"
    if not base.exists():
        atca.export(trained(data, arguments.iterations), torch.randn(1, 1, _SIDE, _SIDE), base, dt=_DT, periodic=True)

    adaptive = folder / "adaptive.safetensors"
    specialists = {depth: folder / f"k{depth}.safetensors" for depth in (1, _DEPTH)}
    for depth, path in [(None, adaptive), *specialists.items()]:
        if not path.exists():
            atca.adapt(base, data, path, max_depth=_DEPTH, steps=arguments.steps, batch=8, specialist=depth)

    test = solved(folder / "test.npz", "--test-set", "--samples=32")
    validation = solved(folder / "validation.npz", "--samples=16", "--seed=2")
    flags = ["--data", str(test), "--validation", str(validation), "--budget=0.125,0.25,0.375,0.5,0.75,1,1.25,1.5"]
    rivals = ",".join(map(str, specialists.values()))
    subprocess.run([*COMMAND, "eval", adaptive, *flags, "--policy=learned", "--against", rivals], check=True)


if __name__ == "__main__":
    main()

"""The tutorial on neuraloperator's small Darcy files: trains an FNO, exports it, makes it adaptive and measures it."""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from neuralop.models import FNO
from torch import Tensor

import atca

BATCH = 16


def load(path: Path) -> tuple[Tensor, Tensor]:
    """The coefficients and the pressures, as `[sample, 1, 16, 16]`."""
    arrays = torch.load(path, weights_only=True)
    return arrays["x"][:, None].float().contiguous(), arrays["y"][:, None].contiguous()


def train(x: Tensor, y: Tensor, steps: int) -> torch.nn.Module:
    torch.manual_seed(0)
    fno = FNO(n_modes=(8, 8), in_channels=1, out_channels=1, hidden_channels=24, n_layers=4)
    optimiser = torch.optim.Adam(fno.parameters(), 8e-3)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for rows in torch.randint(len(x), (steps, BATCH)):
        optimiser.zero_grad()
        errors = (fno(x[rows]) - y[rows]).flatten(1).norm(dim=1) / y[rows].flatten(1).norm(dim=1)
        errors.mean().backward()
        optimiser.step()
        decay.step()
    return fno


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds darcy_train_16.pt and darcy_test_16.pt")
    parser.add_argument("--steps", type=int, default=2000, help="of the FNO, and of the refiner")
    args = parser.parse_args()

    x, y = load(args.folder / "darcy_train_16.pt")
    # The FNO does not see the last tenth, which `adapt` holds out.
    seen = len(x) - len(x) // 10
    atca.export(train(x[:seen], y[:seen], args.steps), x[:2], "fno.safetensors")
    atca.adapt("fno.safetensors", (x, y), "adaptive.safetensors", patch=4, width=16, steps=args.steps)

    x, y = load(args.folder / "darcy_test_16.pt")
    np.savez("test.npz", input=x, target=y)
    command = ["bench", "adaptive.safetensors", "--data=test.npz", "--batch=16", "--report=report.html"]
    subprocess.run([sys.executable, "-m", "atca", *command], check=True)


if __name__ == "__main__":
    main()

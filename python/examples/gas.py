"""Makes what a user of the tutorial already has: simulations of a gas in SI units, and a U-Net trained on them.

Blast waves in air pass through porous obstacles, which a mask marks. The files have The Well's layout.
"""

import argparse
import math
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from tqdm import trange

Field = NDArray[np.float32]

GAMMA = 1.4
CELL = 0.01  # m
DENSITY = 1.2  # kg/m³
PRESSURE = 1e5  # Pa
SPEED = math.sqrt(PRESSURE / DENSITY)  # m/s
DT = 2 * CELL / SPEED  # s

CROP = 48
MARGIN = 6


def solved(*arguments: str | Path) -> Field:
    """`[sample, time, channel, x, y]` for two frames, in the solver's own units."""
    with TemporaryDirectory() as folder:
        output = Path(folder, "frames.npz")
        command = [sys.executable, "-m", "atca", "solve", "euler", *arguments, "-o", output]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return np.load(output)["solution"]


def simulate(samples: int, frames: int, grid: int, seed: int) -> tuple[Field, Field]:
    """The frames and the mask. After each frame, the obstacles turn half of the momentum in them into heat."""
    centres = np.random.default_rng(seed).uniform(8, grid - 8, (samples, 6, 2, 1, 1))
    mask = (np.square(np.indices((grid, grid)) - centres).sum(2).min(1) < 8**2).astype(np.float32)
    states = [solved(f"--samples={samples}", f"--grid={grid}", f"--seed={seed}")[:, 0]]
    with TemporaryDirectory() as folder:
        while len(states) < frames:
            np.save(Path(folder, "state.npy"), states[-1])
            states.append(solved(Path(folder, "state.npy"), f"--param=gamma={GAMMA}")[:, 1].copy())
            states[-1][:, 1:3] *= 1 - mask[:, None] / 2
    return np.stack(states, 1), mask


def write_well(path: str, states: Field, mask: Field) -> None:
    samples, frames, _, grid, _ = states.shape
    density = states[:, :, 0]
    energy = states[:, :, 3]
    velocity = np.moveaxis(states[:, :, 1:3], 2, -1) / density[..., None]
    pressure = (GAMMA - 1) * (energy - density * np.square(velocity).sum(-1) / 2)
    groups = {
        "t0_fields": {"density": DENSITY * density, "pressure": PRESSURE * pressure, "mask": mask},
        "t1_fields": {"velocity": SPEED * velocity},
        "t2_fields": {},
    }
    with h5py.File(path, "w") as file:
        file.attrs.update(dataset_name="gas", n_spatial_dims=2, n_trajectories=samples)
        file.create_group("dimensions").attrs["spatial_dims"] = ["x", "y"]
        file["dimensions"].update(time=DT * np.arange(frames), x=CELL * np.arange(grid), y=CELL * np.arange(grid))
        for group, fields in groups.items():
            file.create_group(group).attrs["field_names"] = list(fields)
            for name, values in fields.items():
                varies = {"sample_varying": True, "time_varying": name != "mask", "dim_varying": [True, True]}
                file[group].create_dataset(name, data=values).attrs.update(varies)


def read_well(path: str) -> tuple[Tensor, Tensor]:
    """`[sample, time, channel, x, y]` and `[sample, 1, x, y]`."""
    with h5py.File(path) as file:
        scalars = [file[f"t0_fields/{name}"][:][..., None] for name in ("density", "pressure")]
        frames = np.concatenate([*scalars, file["t1_fields/velocity"][:]], -1)
        return torch.from_numpy(frames).movedim(-1, 2), torch.from_numpy(file["t0_fields/mask"][:][:, None])


def block(inputs: int, outputs: int) -> nn.Module:
    layers = [nn.Conv2d(channels, outputs, 3, padding=1, padding_mode="circular") for channels in (inputs, outputs)]
    return nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU())


class UNet(nn.Module):
    """From two frames and the mask to the next frame, through three levels."""

    centre: Tensor
    size: Tensor

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.register_buffer("centre", torch.tensor([DENSITY, PRESSURE, 0, 0]).reshape(4, 1, 1))
        self.register_buffer("size", 0.2 * torch.tensor([DENSITY, PRESSURE, SPEED, SPEED]).reshape(4, 1, 1))
        self.down = nn.ModuleList([block(9, width), block(width, 2 * width)])
        self.middle = block(2 * width, 4 * width)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * channels, channels, 2, 2) for channels in (2 * width, width))
        self.up = nn.ModuleList(block(2 * channels, channels) for channels in (2 * width, width))
        self.head = nn.Conv2d(width, 4, 1)

    def forward(self, frames: Tensor, mask: Tensor) -> Tensor:
        x = torch.cat([((frames - self.centre) / self.size).flatten(1, 2), mask], 1)
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([grow(x), skips.pop()], 1))
        return frames[:, -1] + self.size * self.head(x)


def train(frames: Tensor, mask: Tensor, iterations: int) -> UNet:
    """On crops round the cells that change, by the root mean square error with every channel at unit size."""
    torch.manual_seed(0)
    unet = UNet()
    optimiser = torch.optim.Adam(unet.parameters(), betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, iterations, pct_start=0.05, cycle_momentum=False)
    grid = frames.shape[-1]
    chances = F.avg_pool2d((frames[:, 2:, 1] - frames[:, 1:-1, 1]).square(), 8).sqrt()
    draws = torch.multinomial(chances.flatten(), 8 * iterations, replacement=True)
    places = torch.stack(torch.unravel_index(draws, chances.shape), 1).reshape(iterations, 8, 4)

    def crop(field: Tensor, x: int, y: int) -> Tensor:
        rows, columns = (
            (8 * at + torch.arange(CROP) - torch.randint(MARGIN, CROP - MARGIN, ())) % grid for at in (x, y)
        )
        return field[..., rows[:, None], columns]

    for iteration in trange(iterations, desc="U-Net", mininterval=2):
        crops = [
            crop(torch.cat([frames[sample, time : time + 3].flatten(0, 1), mask[sample]]), x, y)
            for sample, time, x, y in places[iteration].tolist()
        ]
        past, truth, masks = torch.stack(crops).split([8, 4, 1], 1)
        errors = (unet(past.unflatten(1, (2, 4)), masks) - truth) / unet.size
        optimiser.zero_grad()
        errors[..., MARGIN:-MARGIN, MARGIN:-MARGIN].square().mean().sqrt().backward()
        optimiser.step()
        schedule.step()
    return unet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grid", type=int, default=256, help="the cells a side, a multiple of 8")
    parser.add_argument("--samples", type=int, default=20, help="the trajectories to train on")
    parser.add_argument("--frames", type=int, default=18, help="the frames of each")
    parser.add_argument("--iterations", type=int, default=6000, help="of the U-Net's training")
    args = parser.parse_args()
    states, mask = simulate(args.samples * 7 // 5, args.frames, args.grid, seed=1)
    write_well("train.hdf5", states[: args.samples], mask[: args.samples])
    write_well("test.hdf5", states[args.samples :], mask[args.samples :])
    torch.save(train(*read_well("train.hdf5"), args.iterations).state_dict(), "unet.pt")


if __name__ == "__main__":
    main()

"""A gas in SI units in The Well's layout, and a user's model of it that takes two frames and a mask."""

import h5py
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

NAMES = ["density", "pressure", "velocity_x", "velocity_y"]
CENTRES = np.array([1.2, 1e5, 0, 0], np.float32)
SIZES = np.array([0.3, 2e4, 50, 50], np.float32)
DT = 1e-3


def drifting_discs(samples, frames, grid=(32, 32), seed=0):
    """`[sample, time, channel, *space]` and a mask. In each field a disc moves a cell a frame along every axis."""
    random = np.random.default_rng(seed)
    sides = np.reshape(grid, (-1, *[1] * len(grid)))
    centres = random.uniform(0, 1, (samples, 1, 4, *sides.shape)) * sides
    offsets = np.indices(grid) - centres - np.arange(frames).reshape(-1, *[1] * (len(grid) + 2))
    distances = np.linalg.norm((offsets + sides / 2) % sides - sides / 2, axis=3)
    by_channel = (-1, *[1] * len(grid))
    fields = CENTRES.reshape(by_channel) + SIZES.reshape(by_channel) * np.tanh(2 * (3 - distances))
    return fields.astype(np.float32), (random.uniform(0, 1, (samples, 1, *grid)) < 0.1).astype(np.float32)


def pulses(samples, frames, cells=64, seed=0):
    """`[sample, time, 1, x]`: a pulse of random height with steep sides, which moves a cell a frame."""
    random = np.random.default_rng(seed)
    centres = random.uniform(0, cells, (samples, 1, 1, 1)) + np.arange(frames).reshape(-1, 1, 1)
    distances = np.abs((np.arange(cells) - centres + cells / 2) % cells - cells / 2)
    return (random.uniform(0.5, 1.5, (samples, 1, 1, 1)) * (1 + np.tanh(10 - distances))).astype(np.float32)


def write_well(path, fields, mask):
    samples, frames, _, *grid = fields.shape
    with h5py.File(path, "w") as file:
        file.attrs.update(dataset_name="gas", n_spatial_dims=2, n_trajectories=samples)
        dimensions = file.create_group("dimensions")
        dimensions.attrs["spatial_dims"] = ["x", "y"]
        dimensions.update(time=DT * np.arange(frames), x=np.arange(grid[0]) / 10, y=np.arange(grid[1]) / 10)
        groups = {
            "t0_fields": {"density": fields[:, :, 0], "mask": mask[:, 0], "pressure": fields[:, :, 1]},
            "t1_fields": {"velocity": np.moveaxis(fields[:, :, 2:], 2, -1)},
            "t2_fields": {},
        }
        for group, arrays in groups.items():
            file.create_group(group).attrs["field_names"] = list(arrays)
            for name, array in arrays.items():
                flags = {"sample_varying": True, "time_varying": name != "mask", "dim_varying": [True, True]}
                file[group].create_dataset(name, data=array).attrs.update(flags)
    return path


class TwoFrames(nn.Module):
    """It takes `[sample, time, channel, x, y]` and a mask, and every one of their channels matters."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centres", torch.from_numpy(CENTRES)[:, None, None])
        self.register_buffer("sizes", torch.from_numpy(SIZES)[:, None, None])
        self.conv = nn.Conv2d(9, 4, 3, padding=1, padding_mode="circular")

    def forward(self, frames, mask):
        scaled = ((frames - self.centres) / self.sizes).flatten(1, 2)
        return frames[:, -1] + self.sizes * F.tanh(self.conv(torch.cat([scaled, mask], 1)))


@torch.no_grad()
def by_hand(module, frames, mask, count):
    frames, mask = torch.from_numpy(frames), torch.from_numpy(mask)
    for _ in range(count):
        frames = torch.cat([frames, module(frames[:, -2:], mask)[:, None]], 1)
    return frames[:, 2:].numpy()


def scaled(fields):
    """Every channel of `[..., channel, x, y]` at unit size, so that a comparison heeds them all."""
    return (fields - CENTRES[:, None, None]) / SIZES[:, None, None]

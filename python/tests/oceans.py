"""A small labelled data set, and a module with a forcing, a static channel and a diagnostic that is made for it."""

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import nn

from atca import export

GRID, CELL = (6, 8), 250.0
UNITS = {"heat": "K", "flow": "m s-1", "depth": "m", "wind": "m s-1"}


class Ocean(nn.Module):
    """From two frames of heat and flow, the depth and the wind, it gives the next frame and the rain."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(6, 3, 3, padding=1, padding_mode="circular")

    def forward(self, x, drag):
        return torch.tanh(self.conv(x)) * drag[:, None, None, None]


def export_ocean(path):
    module = Ocean()
    export(
        module,
        (torch.randn(2, 6, *GRID), torch.tensor([0.5, 1.5])),
        path,
        dt=6,
        history=2,
        periodic=True,
        channels=["heat", "flow", "depth", "wind"],
        forcing=["wind"],
        diagnostics=["rain"],
        units=UNITS,
        ranges=dict.fromkeys(UNITS, (-3, 3)),
        axes=["y", "x"],
        cell_size=CELL,
        length_unit="m",
        time_unit="hours",
        fixed={"gravity": 9.81},
    )
    return module


def ocean(samples=2, frames=8):
    random = np.random.default_rng(0)

    def field(name, *leading):
        shape = [{"sample": samples, "time": frames}[axis] for axis in leading]
        return (
            (*leading, "y", "x"),
            random.standard_normal((*shape, *GRID), np.float32),
            {"units": UNITS.get(name, "1")},
        )

    arrays = {name: field(name, "sample", "time") for name in ("heat", "flow", "wind", "rain")}
    places = {axis: (axis, CELL * np.arange(cells), {"units": "m"}) for axis, cells in zip("yx", GRID, strict=True)}
    times = {"time": pd.date_range("2020-01-01", periods=frames, freq="6h")}
    return xr.Dataset(arrays | {"depth": field("depth", "sample"), "drag": 0.75}, places | times, {"gravity": 9.81})


def by_hand(module, data, steps, wind=None, drag=None):
    """`[sample, time, channel, y, x]`. The wind at an input's newest frame drives the step from it."""
    state = torch.from_numpy(np.stack([data.heat[:, :2], data.flow[:, :2]], 2))
    depth = torch.from_numpy(data.depth.values)
    wind = torch.as_tensor(data.wind.values[:, 1:] if wind is None else wind, dtype=torch.float32)
    frames = []
    with torch.no_grad():
        for step in range(steps):
            x = torch.cat([state.flatten(1, 2), depth[:, None], wind[:, step, None]], 1)
            frames.append(module(x, torch.full([len(x)], 0.75 if drag is None else drag[step])))
            state = torch.stack([state[:, 1], frames[-1][:, :2]], 1)
    return torch.stack(frames, 1).numpy()


def stacked(result, names=("heat", "flow", "rain")):
    """`[sample, time, channel, y, x]` from a Dataset."""
    return result[list(names)].to_dataarray("channel").transpose("sample", "time", "channel", "y", "x").values

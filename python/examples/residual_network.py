"""What a user already has: a residual network for blast waves, of six 3x3 layers and 32 channels, and its training.

`keep_your_model.py` makes it faster.
"""

from pathlib import Path

import h5py
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import atca
from atca.train.optimiser import fit
from atca.train.recipe import Schedule

DT = 2.0
CENTRES = torch.tensor([1.03, 0.0, 0.0, 2.63]).reshape(4, 1, 1)
SIZES = torch.tensor([0.145, 0.135, 0.135, 0.52]).reshape(4, 1, 1)

_WIDTH = 32
_CROP = 40
_REACH = 6
_CROPS_A_FRAME = 24
_STEPS = 7000
_BATCH = 8
# So many crops of a batch start from the network's own last prediction, which keeps its rollouts stable.
_PUSHED = 2


class ResidualNetwork(nn.Module):
    def __init__(self, padding_mode: str = "circular") -> None:
        super().__init__()

        def layer(inputs: int, outputs: int) -> nn.Conv2d:
            return nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode=padding_mode)  # type: ignore[arg-type]

        self.lift = layer(4, _WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.GELU(), layer(_WIDTH, _WIDTH), nn.GELU(), layer(_WIDTH, _WIDTH)) for _ in range(2)
        )
        self.head = layer(_WIDTH, 4)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.lift((x - CENTRES) / SIZES)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return x + 0.3 * SIZES * self.head(F.gelu(hidden))


def cut_crops(data: Path) -> Tensor:
    """Returns `[crop, 3 frames, channel, x, y]`. A cell is drawn as a centre in proportion to its change."""
    crops = []
    offsets = torch.arange(_CROP) - _CROP // 2
    with h5py.File(data) as file:
        samples, frames, _, side, _ = file["solution"].shape
        for sample in range(samples):
            for first in range(frames - 2):
                run = torch.from_numpy(file["solution"][sample, first : first + 3])
                change = ((run[2] - run[1]) / SIZES).square().sum(0).sqrt()
                for cell in torch.multinomial(change.flatten(), _CROPS_A_FRAME, replacement=True).tolist():
                    rows = (cell // side + offsets) % side
                    columns = (cell % side + offsets) % side
                    crops.append(run[:, :, rows[:, None], columns])
    return torch.stack(crops)


def train(data: Path, checkpoint: Path) -> ResidualNetwork:
    torch.manual_seed(0)
    crops = cut_crops(data)
    # The cells that a crop's padding reaches are not scored, so the cheapest padding will do.
    on_crops = ResidualNetwork("zeros").to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    inside = (..., slice(_REACH, -_REACH), slice(_REACH, -_REACH))

    def loss(_step: Tensor) -> Tensor:
        earlier, before, truth = crops[torch.randint(len(crops), (_BATCH,))].unbind(1)
        with torch.no_grad():
            before[:_PUSHED][inside] = on_crops(earlier[:_PUSHED])[inside]
        prediction = on_crops(before.contiguous(memory_format=torch.channels_last))
        return 100 * ((prediction - truth)[inside] / SIZES).square().mean().sqrt()

    fit(on_crops, lambda: loss, Schedule(_STEPS, _BATCH, 4e-3, "soap"), checkpoint)
    network = ResidualNetwork()
    network.load_state_dict(on_crops.state_dict())
    return network


def make(data: Path, path: Path) -> None:
    """Trains on the trajectories of `atca solve euler`, from a checkpoint if there is one, and exports the network."""
    network = train(data, path.with_suffix(".pt"))
    with h5py.File(data) as file:
        example = torch.from_numpy(file["solution"][0, -2:])
    atca.export(network, example, path, dt=DT, periodic=True)

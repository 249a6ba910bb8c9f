"""ACDM (Kohl, Chen and Thuerey, 2023) and PDE-Refiner (Lippe et al., 2023), for a periodic field of one channel."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from atca.nn import Scaling, UNet
from atca.nn.layers import ParameterCode


class _Diffusion(nn.Module):
    """A U-Net of two channels, the condition and the noisy target, with a DDPM schedule of these variances."""

    variances: Tensor
    kept: Tensor

    def __init__(self, scaling: Scaling, widths: Sequence[int], variances: Tensor) -> None:
        super().__init__()
        self.size = scaling.field[0]
        self.increment = scaling.increment[0]
        self.code = ParameterCode(scaling.parameters) if scaling.parameters else None
        self.unet = UNet(2, widths, 1, [True], 1 + len(scaling.parameters), plain=True)
        self.register_buffer("variances", variances)
        self.register_buffer("kept", (1 - variances).cumprod(0))

    def network(self, condition: Tensor, noisy: Tensor, params: Tensor, level: Tensor) -> Tensor:
        scalars = [2 * level / (len(self.kept) - 1) - 1, *([] if self.code is None else [self.code(params)])]
        return self.unet(torch.cat([condition, noisy], 1), torch.cat(scalars, 1))

    def random_levels(self, like: Tensor) -> Tensor:
        return torch.randint(len(self.kept), (len(like), 1, 1), device=like.device)

    def amplitudes(self, level: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the amplitudes of the signal and of the noise."""
        return self.kept[level].sqrt().float(), (1 - self.kept[level]).sqrt().float()

    def clean(self, a: Tensor, noisy: Tensor, params: Tensor, level: Tensor) -> Tensor:
        """The network's guess at the target."""
        raise NotImplementedError

    def sample(self, a: Tensor, params: Tensor) -> Tensor:
        x = torch.randn_like(a)
        for level in reversed(range(len(self.kept))):
            clean = self.clean(a, x, params, torch.full((len(a), 1, 1), level, device=a.device))
            variance = self.variances[level]
            kept = self.kept[level]
            earlier = self.kept[level - 1] if level else torch.ones_like(kept)
            mean = (earlier.sqrt() * variance * clean + (1 - variance).sqrt() * (1 - earlier) * x) / (1 - kept)
            x = mean + (variance * (1 - earlier) / (1 - kept)).sqrt() * torch.randn_like(x)
        return x


class Acdm(_Diffusion):
    """Predicts the noise in the next frame, or else in the increment, in 20 steps. The condition is noised too."""

    def __init__(self, scaling: Scaling, widths: Sequence[int], on_increment: bool = False) -> None:
        super().__init__(scaling, widths, torch.linspace(0.0025, 0.5, 20, dtype=torch.float64))
        self.on_increment = on_increment

    def clean(self, a: Tensor, noisy: Tensor, params: Tensor, level: Tensor) -> Tensor:
        signal, noise = self.amplitudes(level)
        condition = signal * a / self.size + noise * torch.randn_like(a)
        return (noisy - noise * self.network(condition, noisy, params, level)[:, 1:]) / signal

    def forward(self, a: Tensor, params: Tensor) -> Tensor:
        drawn = self.sample(a, params)
        return a + self.increment * drawn if self.on_increment else self.size * drawn

    def loss(self, a: Tensor, params: Tensor, truth: Tensor) -> Tensor:
        target = (truth - a) / self.increment if self.on_increment else truth / self.size
        both = torch.cat([a / self.size, target], 1)
        level = self.random_levels(a)
        (signal, noise) = self.amplitudes(level)
        drawn = torch.randn_like(both)
        condition, noisy = (signal * both + noise * drawn).chunk(2, 1)
        return F.smooth_l1_loss(self.network(condition, noisy, params, level), drawn)


class PdeRefiner(_Diffusion):
    """Predicts the increment's velocity, in four calls whose noise falls exponentially."""

    def __init__(self, scaling: Scaling, widths: Sequence[int]) -> None:
        super().__init__(scaling, widths, 4e-7 ** torch.linspace(1, 0, 4, dtype=torch.float64))

    def clean(self, a: Tensor, noisy: Tensor, params: Tensor, level: Tensor) -> Tensor:
        signal, noise = self.amplitudes(level)
        return signal * noisy - noise * self.network(a / self.size, noisy, params, level)[:, 1:]

    def forward(self, a: Tensor, params: Tensor) -> Tensor:
        return a + self.increment * self.sample(a, params)

    def loss(self, a: Tensor, params: Tensor, truth: Tensor) -> Tensor:
        target = (truth - a) / self.increment
        level = self.random_levels(a)
        (signal, noise) = self.amplitudes(level)
        drawn = torch.randn_like(a)
        velocity = self.network(a / self.size, signal * target + noise * drawn, params, level)[:, 1:]
        return F.mse_loss(velocity, signal * drawn - noise * target)

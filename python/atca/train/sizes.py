"""The typical size of each channel of `[sample, channel, *space]`, rounded so that a recipe reads well."""

from torch import Tensor

# A spread under this share of a channel's mean is rounding.
_ROUNDING = 1e-6


def root_mean_squares(fields: Tensor) -> list[float]:
    """A channel that is zero everywhere has the size 1."""
    return [_rounded(size, 3) or 1.0 for size in _by_channel(fields).square().mean(1).sqrt().tolist()]


def means(fields: Tensor) -> list[float]:
    return [_rounded(mean, 5) for mean in _by_channel(fields).mean(1).tolist()]


def spreads(fields: Tensor) -> list[float]:
    """The standard deviations. A constant channel has its own size instead."""
    deviations = _by_channel(fields).std(1, correction=0).tolist()
    both = zip(deviations, root_mean_squares(fields), strict=True)
    return [_rounded(deviation, 3) if deviation > _ROUNDING * size else size for deviation, size in both]


def _by_channel(fields: Tensor) -> Tensor:
    return fields.transpose(0, 1).flatten(1).double()


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")

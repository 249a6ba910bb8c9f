"""What the data says of each channel of `[sample, channel, *space]`. Sizes are rounded so that a recipe reads well."""

from torch import Tensor

# A spread under this share of a channel's mean is rounding.
_ROUNDING = 1e-6
# A sum is conserved if it moves by under this share of what a source term would move it by.
_DRIFT = 0.01


def root_mean_squares(fields: Tensor, of_zeros: float = 1.0) -> list[float]:
    """A channel that is zero everywhere has the size `of_zeros`."""
    return [_rounded(size, 3) or of_zeros for size in _by_channel(fields).square().mean(1).sqrt().tolist()]


def means(fields: Tensor) -> list[float]:
    return [_rounded(mean, 5) for mean in _by_channel(fields).mean(1).tolist()]


def spreads(fields: Tensor) -> list[float]:
    """The standard deviations. A constant channel has its own size instead."""
    deviations = _by_channel(fields).std(1, correction=0).tolist()
    both = zip(deviations, root_mean_squares(fields), strict=True)
    return [_rounded(deviation, 3) if deviation > _ROUNDING * size else size for deviation, size in both]


def conserved(before: Tensor, after: Tensor) -> list[int]:
    """The channels whose sums stay the same from `before` to `after`.

    A sum that is the same in all samples proves nothing: a damped wave keeps its mean of zero too.
    """
    change = after - before
    drift = change.flatten(2).double().mean(2).square().mean(0).sqrt()
    rate = _by_channel(change).square().mean(1).sqrt() / _by_channel(before).std(1, correction=0)
    variety = before.flatten(2).double().mean(2).std(0, correction=0)
    return (drift < _DRIFT * rate * variety).nonzero().flatten().tolist()


def _by_channel(fields: Tensor) -> Tensor:
    return fields.transpose(0, 1).flatten(1).double()


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")

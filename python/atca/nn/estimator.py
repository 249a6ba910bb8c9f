"""The difficulty estimator."""

import itertools
import operator
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from atca.nn.layers import FIELDS, Conv, Features, Scaling, average_pool


class Estimator(nn.Module):
    """Predicts each patch's L2 error from a grid that is `coarsening` times coarser than the field's.

    Averaging would cancel the residual of a shock, whose sign alternates. Where that matters, `stem` channels
    are computed on the fine grid first, at every `stem_stride`-th cell. A forecast has a further channel for the error
    after each of `forecast_depth` steps.
    """

    def __init__(
        self,
        scaling: Scaling,
        patch: Sequence[int],
        coarsening: int,
        widths: Sequence[int],
        periodic: Sequence[bool],
        stem: int = 0,
        stem_stride: int = 1,
        reads: Sequence[str] = FIELDS,
        forecast_depth: int = 0,
    ) -> None:
        super().__init__()
        if any(length % coarsening for length in patch):
            raise ValueError(f"the coarsening {coarsening} does not divide the patch {list(patch)}")
        if coarsening % stem_stride or (stem_stride > 1 and not stem):
            raise ValueError(f"a `stem_stride` of {stem_stride} needs a stem, and must divide the coarsening")
        self.coarsening = [coarsening // stem_stride] * len(patch)
        self.coarse_patch = [length // coarsening for length in patch]
        self.features = Features(scaling, reads)
        self.stem = Conv(self.features.channels, stem, 3, periodic, stem_stride) if stem else None
        pairs = itertools.pairwise([stem or self.features.channels, *widths])
        self.convs = nn.ModuleList(Conv(inputs, outputs, 3, periodic) for inputs, outputs in pairs)
        self.norms = nn.ModuleList(nn.GroupNorm(1, width) for width in widths)
        self.head = Conv(widths[-1], 1 + forecast_depth, 1, periodic)
        self.typical_error = max(map(operator.mul, scaling.correction, scaling.error_weights))

    def start_from(self, other: "Estimator") -> None:
        """Takes the weights of an estimator of the same sizes that does not forecast."""
        own = self.state_dict()
        self.load_state_dict({name: value.expand_as(own[name]) for name, value in other.state_dict().items()})

    def forward(
        self,
        u0: Tensor,
        a: Tensor,
        r0: Tensor | None = None,
        params: Tensor | None = None,
        features: Tensor | None = None,
    ) -> Tensor:
        x = self.features(u0, a, r0, params)
        if self.stem is not None:
            x = F.gelu(self.stem(x))
        x = average_pool(x, self.coarsening)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = F.gelu(norm(conv(x)))
        # The network works with the logarithm, since errors span several decades.
        return self.head(average_pool(x, self.coarse_patch)).exp() * self.typical_error

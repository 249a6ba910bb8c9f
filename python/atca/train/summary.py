"""What `atca.adapt` says of a model: its error on held-out data, and whether that error is concentrated."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from atca.distributed import ranks
from atca.engine import Engine, Prediction
from atca.nn.ops import per_channel
from atca.nn.patches import PatchGrid
from atca.nn.pipeline import Parameter
from atca.train.pairs import Pairs

_WORST_PATCHES = 0.1
# Where the worst patches hold less of the squared error than this, uniform refinement does about as well.
_CONCENTRATED = 0.5


@dataclass(frozen=True)
class Summary:
    """Relative L2 errors of one frame on the held-out data, by the name of each channel.

    For a channel of zeros, it is the root mean square of the prediction.
    """

    before: dict[str, float]
    """Each channel's error with the base alone."""
    after: dict[str, float]
    """Each channel's error after refinement at the model's default effort."""
    budget: float
    """The mean steps of a patch at that effort, or a specialist's depth."""
    concentration: float
    """The share of the base's squared error that the worst tenth of the patches holds."""

    def __str__(self) -> str:
        width = max(map(len, ["held-out error", *self.before]))
        lines = [f"{'held-out error':{width}}  {'base':>9}  {'refined':>9}"]
        for name, before in self.before.items():
            lines.append(f"{name:{width}}  {100 * before:8.3g}%  {100 * self.after[name]:8.3g}%")
        held = _statement(self.concentration, "the base's squared error")
        return "\n".join([*lines, f"A patch took {self.budget:.3g} steps on average. {held}"])


@dataclass(frozen=True)
class Scorer:
    """Measures on the CPU, so that every rank finds the same."""

    channels: Sequence[str]
    sizes: Sequence[float]
    patches: PatchGrid
    parameters: Sequence[Parameter]

    def concentration(self, errors: Iterable[Tensor]) -> float:
        """The mean over samples, with each channel over its size. A sample without any error does not count."""
        shares = []
        for error in errors:
            squares = self.patches.norms(error / per_channel(torch.tensor(self.sizes), error)).flatten(1).square()
            worst = squares.topk(math.ceil(_WORST_PATCHES * squares.shape[1])).values
            shares.append(worst.sum(1) / squares.sum(1))
        return float(torch.cat(shares).nanmean())

    def forewarn(self, errors: Iterable[Tensor], what: str) -> None:
        """Says before training, while the user can still stop it, if `what` is spread over the whole field."""
        concentration = self.concentration(errors)
        if concentration < _CONCENTRATED:
            ranks.on_first(lambda: print(_statement(concentration, what), flush=True))

    def results(self, engine: Engine, pieces: Iterable[Pairs], effort: Mapping[str, Any]) -> Iterator[Prediction]:
        for pairs in pieces:
            values = {parameter.name: column for parameter, column in zip(self.parameters, pairs.params.T, strict=True)}
            yield engine.predict(pairs.before, initial=pairs.initial, parameters=values, **effort)

    def summary(self, engine: Engine, pieces: Sequence[Pairs], effort: Mapping[str, Any]) -> Summary:
        """`effort` has the arguments of `Engine.predict` to refine with."""
        truth = _squares(pairs.after for pairs in pieces)
        cells = sum(pairs.after[:, 0].numel() for pairs in pieces)

        def errors(results: Iterable[Prediction]) -> list[Tensor]:
            both = zip(results, pieces, strict=True)
            return [torch.from_numpy(result.prediction) - pairs.after for result, pairs in both]

        def by_channel(errors: Iterable[Tensor]) -> dict[str, float]:
            relative = (_squares(errors) / torch.where(truth > 0, truth, cells)).sqrt()
            return dict(zip(self.channels, relative.tolist(), strict=True))

        of_base = errors(self.results(engine, pieces, {"uniform": 0}))
        refined = list(self.results(engine, pieces, effort))
        budget = float(np.concatenate([result.steps for result in refined]).mean())
        return Summary(by_channel(of_base), by_channel(errors(refined)), budget, self.concentration(of_base))


def _squares(pieces: Iterable[Tensor]) -> Tensor:
    return torch.stack([piece.double().square().transpose(0, 1).flatten(1).sum(1) for piece in pieces]).sum(0)


def _statement(concentration: float, what: str) -> str:
    held = f"The worst tenth of the patches holds {concentration:.0%} of {what}"
    return f"{held}. That is spread out, so adaptivity will not pay." if concentration < _CONCENTRATED else f"{held}."

"""What `atca.adapt` says of a model: its error on held-out data, and whether that error is concentrated."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from atca import ranks
from atca.engine import Engine
from atca.nn.ops import per_channel
from atca.patches import PatchGrid
from atca.pipeline import Parameter
from atca.train.pairs import Pairs

_WORST_PATCHES = 0.1
# Where the worst patches hold less of the squared error than this, uniform refinement does about as well.
_CONCENTRATED = 0.5


@dataclass(frozen=True)
class Summary:
    """Relative L2 errors of one frame on the held-out data, by the name of each channel."""

    before: dict[str, float]
    """Each channel's error with the base alone."""
    after: dict[str, float]
    """Each channel's error after refinement at `budget`."""
    budget: float
    """The mean steps of a patch: the model's default budget, or a specialist's depth."""
    concentration: float
    """The share of the base's squared error that the worst tenth of the patches holds."""

    def __str__(self) -> str:
        width = max(map(len, ["held-out error", *self.before]))
        lines = [f"{'held-out error':{width}}  {'base':>9}  {'refined':>9}"]
        for name, before in self.before.items():
            lines.append(f"{name:{width}}  {100 * before:8.3g}%  {100 * self.after[name]:8.3g}%")
        held = _statement(self.concentration, "the base's squared error")
        return "\n".join([*lines, f"A patch took {self.budget:g} steps on average. {held}"])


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

    def errors(self, engine: Engine, pieces: Iterable[Pairs], effort: Mapping[str, Any]) -> Iterator[Tensor]:
        for pairs in pieces:
            values = {parameter.name: column for parameter, column in zip(self.parameters, pairs.params.T, strict=True)}
            result = engine.predict(pairs.before, initial=pairs.initial, parameters=values, **effort)
            yield torch.from_numpy(result.prediction) - pairs.after

    def summary(self, engine: Engine, pieces: Sequence[Pairs], effort: Mapping[str, Any]) -> Summary:
        """`effort` is the `budget` or the `uniform` depth to refine with."""
        truth = _squares(pairs.after for pairs in pieces)

        def by_channel(errors: Iterable[Tensor]) -> dict[str, float]:
            return dict(zip(self.channels, (_squares(errors) / truth).sqrt().tolist(), strict=True))

        of_base = list(self.errors(engine, pieces, {"uniform": 0}))
        (budget,) = effort.values()
        after = by_channel(self.errors(engine, pieces, effort))
        return Summary(by_channel(of_base), after, float(budget), self.concentration(of_base))


def _squares(pieces: Iterable[Tensor]) -> Tensor:
    return torch.stack([piece.double().square().transpose(0, 1).flatten(1).sum(1) for piece in pieces]).sum(0)


def _statement(concentration: float, what: str) -> str:
    held = f"The worst tenth of the patches holds {concentration:.0%} of {what}"
    return f"{held}. That is spread out, so adaptivity will not pay." if concentration < _CONCENTRATED else f"{held}."

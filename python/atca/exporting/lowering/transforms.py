"""What a traced call of `torch.fft` computes."""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor, fx

from atca.exporting.lowering.builder import arguments_of, name_of

TRANSFORMS = [f"fft_{kind}{axes}" for kind in ("fft", "ifft", "rfft", "irfft") for axes in ("", "2", "n")]


@dataclass(frozen=True)
class Transform:
    points: dict[int, int]
    """The length in space of each axis of the tensor that is transformed, in the order of the call."""
    inverse: bool
    halved: int | None
    """The axis on which a real transform has only the frequencies that are not negative."""
    power: float
    """The sums are divided by this power of the number of points."""

    @classmethod
    def of(cls, node: fx.Node) -> "Transform":
        name = name_of(node)
        named = arguments_of(node, node.args, node.kwargs)
        before = named["self"].meta["val"].shape
        after = node.meta["val"].shape
        lengths = named.get("s", None if named.get("n") is None else [named["n"]])
        listed = range(-len(lengths or before), 0) if named["dim"] is None else named["dim"]
        indices = [index % len(before) for index in ([listed] if isinstance(listed, int) else listed)]
        inverse = name.startswith("fft_i")
        halved = indices[-1] if "rfft" in name else None
        points = {index: after[index] for index in indices}
        if halved is not None and not inverse:
            points[halved] = lengths[-1] if lengths and lengths[-1] > 0 else before[halved]
        power = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}[named["norm"] or "backward"]
        return cls(points, inverse, halved, 1 - power if inverse else power)

    @property
    def scale(self) -> float:
        return prod(self.points.values()) ** -self.power


def twins(bins: Tensor, points: int) -> Tensor:
    """How often a real inverse counts each bin: twice, unless it is its own conjugate."""
    return torch.where(2 * bins % points == 0, 1.0, 2.0).double()

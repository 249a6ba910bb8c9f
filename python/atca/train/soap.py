"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight matrix's gradients."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM = 0.95
_MEMORY = 0.99
# A kernel's inputs and taps share one basis up to this size. Past it, that would cost more than the network does.
_MAX_SIDE = 400


class Soap(torch.optim.Optimizer):
    """A field's cells are strongly correlated, which the basis undoes."""

    def __init__(self, parameters: Iterable[nn.Parameter], rate: float) -> None:
        super().__init__(list(parameters), {"lr": rate})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for parameter in group["params"]:
            if parameter.grad is not None:
                update = _update(parameter.grad.reshape(_axes_of(parameter)), self.state[parameter])
                parameter.sub_(update.reshape_as(parameter) * group["lr"])

    def update_bases(self) -> None:
        """One round of power iteration follows the eigenvectors, and each keeps its variance. Call it now and then."""
        for state in self.state.values():
            for axis, (gram, basis) in enumerate(zip(state["grams"], state["bases"], strict=True)):
                stretched = gram @ basis
                order = (basis * stretched).sum(0).argsort(descending=True)
                basis.copy_(torch.linalg.qr(stretched[:, order]).Q)
                state["variance"].copy_(state["variance"].index_select(axis, order))


def _axes_of(parameter: Tensor) -> list[int]:
    outputs, inputs, *kernel = parameter.shape
    taps = math.prod(kernel)
    return [outputs, inputs * taps] if inputs * taps <= _MAX_SIDE else [outputs, inputs, taps]


def _rotated(tensor: Tensor, bases: Iterable[Tensor]) -> Tensor:
    """Each product moves the first axis to the end, so one for each axis restores their order."""
    for basis in bases:
        tensor = torch.tensordot(tensor, basis, ([0], [0]))
    return tensor


def _update(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    unfolded = [gradient.movedim(axis, 0).flatten(1) for axis in range(gradient.dim())]
    if not state:
        grams = [rows @ rows.T for rows in unfolded]
        bases = [torch.linalg.eigh(gram.double().cpu()).eigenvectors.flip(1).to(gram) for gram in grams]
        zeros = torch.zeros_like(gradient)
        state.update(count=zeros.new_zeros(()), grams=grams, bases=bases, momentum=zeros, variance=zeros.clone())
    state["count"] += 1
    momentum = _rotated(state["momentum"].lerp_(gradient, 1 - _MOMENTUM), state["bases"])
    variance = state["variance"].lerp_(_rotated(gradient, state["bases"]).square(), 1 - _MEMORY)
    unbiased = (1 - _MEMORY ** state["count"]) ** 0.5 / (1 - _MOMENTUM ** state["count"])
    update = _rotated(momentum * unbiased / (variance.sqrt() + 1e-8), (basis.T for basis in state["bases"]))

    for gram, rows in zip(state["grams"], unfolded, strict=True):
        gram.addmm_(rows, rows.T, beta=_MEMORY, alpha=1 - _MEMORY)
    return update

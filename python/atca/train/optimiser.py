"""One phase's optimisation, with progress and checkpoints."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from atca import ranks
from atca.train.recipe import Schedule
from atca.train.soap import Soap

_CHECKPOINT_EVERY = 500


class Muon(torch.optim.Optimizer):
    """Momentum whose update is made orthogonal (Jordan et al., 2024), with each kernel flattened to a matrix.

    PyTorch's own version takes only 2D parameters. The update is scaled to Adam's size, so one rate serves both.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], rate: float) -> None:
        super().__init__(list(parameters), {"lr": rate})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
            momentum.lerp_(parameter.grad, 0.05)
            update = _orthogonalise(parameter.grad.lerp(momentum, 0.95).flatten(1))
            parameter.add_(update.reshape_as(parameter), alpha=-group["lr"] * 0.2 * max(update.shape) ** 0.5)


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Brings every singular value near one by five Newton-Schulz steps."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), matrix, beta=3.4445)
    return matrix


class _Objective(nn.Module):
    """A loss as the `forward` of the module that it trains, which is the form that DDP wraps."""

    def __init__(self, module: nn.Module, loss: Callable[[], Tensor]) -> None:
        super().__init__()
        self.trained, self.loss = module, loss

    def forward(self, _step: int) -> Tensor:
        return self.loss()


def _generators() -> dict[str, Tensor]:
    on_gpu = {"gpu_random": torch.cuda.get_rng_state(ranks.device())} if ranks.device().type == "cuda" else {}
    return {"random": torch.get_rng_state()} | on_gpu


def _set_generators(saved: dict[str, Any]) -> None:
    """A run may resume on another kind of device than it began on."""
    torch.set_rng_state(saved["random"])
    if ranks.device().type == "cuda" and "gpu_random" in saved:
        torch.cuda.set_rng_state(saved["gpu_random"], ranks.device())


def _save(state: dict[str, Any], checkpoint: Path) -> None:
    draft = checkpoint.with_suffix(".draft")
    torch.save(state, draft)
    draft.replace(checkpoint)


def fit(module: nn.Module, loss: Callable[[], Tensor], schedule: Schedule, checkpoint: Path) -> None:
    """Minimises `loss` over the module's parameters, carrying on from `checkpoint` where there is one."""
    # Muon would give a narrow layer's few directions too large a step.
    matrices, narrowest = {"muon": (Muon, 8), "soap": (Soap, 1)}[schedule.optimiser]
    hidden = {p for p in module.parameters() if p.dim() > 2 and min(p.shape[:2]) >= narrowest}
    rate = schedule.learning_rate
    optimisers: list[torch.optim.Optimizer] = [
        torch.optim.Adam([p for p in module.parameters() if p not in hidden], rate, (0.9, 0.99), fused=True)
    ]
    if hidden:
        optimisers.append(matrices((p for p in module.parameters() if p in hidden), rate))

    done = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, "cpu")
        module.load_state_dict(saved["module"])
        for optimiser, state in zip(optimisers, saved["optimisers"], strict=True):
            optimiser.load_state_dict(state)
        _set_generators(saved)
        done = saved["done"]

    if done == schedule.steps:
        return
    objective: nn.Module = _Objective(module, loss)
    if ranks.count() > 1:
        objective = DistributedDataParallel(objective, find_unused_parameters=True)
    steps, quiet = range(done, schedule.steps), ranks.rank() > 0
    progress = tqdm(steps, checkpoint.stem, schedule.steps, initial=done, mininterval=2, disable=quiet)
    recent: list[float] = []
    for step in progress:
        value = objective(step)
        module.zero_grad()
        value.backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1.0, error_if_nonfinite=True, foreach=True)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 100, 1 - step / schedule.steps)
            optimiser.step()
        recent.append(value.item())

        if (step + 1) % _CHECKPOINT_EVERY == 0 or step + 1 == schedule.steps:
            progress.set_postfix(loss=f"{sum(recent) / len(recent):.4g}")
            recent.clear()
            states = [optimiser.state_dict() for optimiser in optimisers]
            saved = {"module": module.state_dict(), "optimisers": states, **_generators()}
            ranks.on_first(partial(_save, saved | {"done": step + 1}, checkpoint))

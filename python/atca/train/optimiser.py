"""One phase's optimisation, with progress and checkpoints."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from atca.distributed import ranks
from atca.train.recipe import Schedule
from atca.train.replay import Replayed
from atca.train.soap import Soap

Loss = Callable[[Tensor], Tensor]
"""Takes the number of the step."""

_CHECKPOINT_EVERY = 500
# So often, the host looks at the loss and SOAP's bases follow the gradients.
_LOOK_EVERY = 20
_WARM_UP_STEPS = 100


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
            parameter.sub_(update.reshape_as(parameter) * group["lr"], alpha=0.2 * max(update.shape) ** 0.5)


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

    def __init__(self, module: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.trained = module
        self.loss = loss

    def forward(self, step: Tensor) -> Tensor:
        return self.loss(step)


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


def _optimisers(module: nn.Module, schedule: Schedule) -> list[torch.optim.Optimizer]:
    # Muon would give a narrow layer's few directions too large a step.
    matrices, narrowest = {"muon": (Muon, 8), "soap": (Soap, 1)}[schedule.optimiser]
    hidden = {p for p in module.parameters() if p.dim() > 2 and min(p.shape[:2]) >= narrowest}
    rate = schedule.learning_rate
    optimisers: list[torch.optim.Optimizer] = [
        torch.optim.Adam([p for p in module.parameters() if p not in hidden], rate, (0.9, 0.99), fused=True)
    ]
    if hidden:
        optimisers.append(matrices((p for p in module.parameters() if p in hidden), rate))
    return optimisers


class _Descent:
    """One step of all the optimisers. Its number, its rate and the sum of the losses stay on the device."""

    def __init__(
        self, objective: nn.Module, optimisers: list[torch.optim.Optimizer], schedule: Schedule, done: int
    ) -> None:
        self.objective = objective
        self.optimisers = optimisers
        self.schedule = schedule
        self.step = torch.tensor(done, device=next(objective.parameters()).device)
        self.losses = torch.zeros((), device=self.step.device)

    def __call__(self) -> None:
        self.objective.zero_grad()
        loss = self.objective(self.step)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.objective.parameters(), 1.0, foreach=True)
        share = torch.minimum((self.step + 1) / _WARM_UP_STEPS, 1 - self.step / self.schedule.steps)
        is_recorded = self.step.is_cuda and torch.cuda.is_current_stream_capturing()
        for optimiser in self.optimisers:
            optimiser.param_groups[0].update(lr=self.schedule.learning_rate * share, capturable=is_recorded)
            optimiser.step()
        self.losses += torch.where(norm.isfinite(), loss.detach(), norm)
        self.step += 1


def fit(
    module: nn.Module, new_loss: Callable[[], Loss], schedule: Schedule, checkpoint: Path, replays: bool = False
) -> None:
    """Minimises a loss over the module's parameters, carrying on from `checkpoint` where there is one.

    `new_loss` is called once, and only if steps remain. With `replays`, the loss does the same work on the device in
    every step and none on the host, so a single GPU replays the step as a CUDA graph.
    """
    optimisers = _optimisers(module, schedule)
    saved = torch.load(checkpoint, "cpu") if checkpoint.exists() else None
    done = saved["done"] if saved else 0
    if saved:
        module.load_state_dict(saved["module"])
        for optimiser, state in zip(optimisers, saved["optimisers"], strict=True):
            optimiser.load_state_dict(state)
    if done == schedule.steps:
        return
    objective: nn.Module = _Objective(module, new_loss())
    if saved:
        _set_generators(saved)
    if ranks.count() > 1:
        objective = DistributedDataParallel(objective, find_unused_parameters=True)
    descent = _Descent(objective, optimisers, schedule, done)
    descend = Replayed(descent) if replays and descent.step.is_cuda and ranks.count() == 1 else descent

    steps = range(done + 1, schedule.steps + 1)
    progress = tqdm(steps, checkpoint.stem, schedule.steps, initial=done, mininterval=2, disable=ranks.rank() > 0)
    for step in progress:
        descend()
        is_saved = step % _CHECKPOINT_EVERY == 0 or step == schedule.steps
        if (is_saved or step % _LOOK_EVERY == 0) and not descent.losses.isfinite():
            raise ValueError(f"the loss or its gradient is not finite by step {step} of {checkpoint.stem}")
        if step % _LOOK_EVERY == 0 and isinstance(optimisers[-1], Soap):
            optimisers[-1].update_bases()
        if is_saved:
            progress.set_postfix(loss=f"{float(descent.losses) / (step - done):.4g}")
            descent.losses.zero_()
            done = step
            states = [optimiser.state_dict() for optimiser in optimisers]
            state = {"module": module.state_dict(), "optimisers": states, "done": done, **_generators()}
            ranks.on_first(partial(_save, state, checkpoint))

"""Trains RecurrSim's baselines on a recipe's data and schedule, and measures their rollouts as `atca eval` would."""

from collections.abc import Callable

import torch
from torch import Tensor

from atca.nn.fourier import fno
from atca.results.baselines.diffusion import Acdm, PdeRefiner
from atca.results.baselines.equilibrium import Equilibrium
from atca.results.measure import Bench, Report
from atca.results.study import DepthStudy
from atca.train.optimiser import fit
from atca.train.recipe import Recipe

Rival = Equilibrium | Acdm | PdeRefiner


def _equilibrium(study: DepthStudy) -> Equilibrium:
    sizes = {name: value for name, value in study.main.base.items() if name not in ("kind", "recurrence")}
    return Equilibrium(fno(study.main.scaling, len(study.main.problem.grid), **sizes))


RIVALS: dict[str, Callable[[DepthStudy], Rival]] = {
    "FNO-DEQ": _equilibrium,
    "ACDM": lambda study: Acdm(study.main.scaling, study.unet_widths),
    "PDE-Refiner": lambda study: PdeRefiner(study.main.scaling, study.unet_widths),
}


def scores(found: Tensor, truth: Tensor, dt: float) -> Report:
    """Scores `[sample, time, ...]` frames. A rollout that is not finite has no figures."""
    if not found.isfinite().all():
        return dict.fromkeys(["error", "mse", "mean_horizon", "worst_horizon"])
    found = found.flatten(2).double()
    truth = truth.flatten(2).double()
    correlation = torch.cosine_similarity(found - found.mean(2, True), truth - truth.mean(2, True), 2)
    holding = (correlation >= torch.arange(70, 100).double().reshape(-1, 1, 1) / 100).cumprod(2).sum(2)
    horizons = dt * (holding + 1).clamp(max=truth.shape[1]).double()
    return {
        "error": ((found - truth).norm(dim=2) / truth.norm(dim=2)).mean().item(),
        "mse": (found - truth).square().mean().item(),
        "mean_horizon": horizons.mean().item(),
        "worst_horizon": horizons.amin(1).mean().item(),
    }


def trained(bench: Bench, recipe: Recipe, key: str, untrained: Callable[[], Rival]) -> Rival:
    """The `key` names its checkpoint."""
    data = bench.directory.data(recipe)
    schedule = recipe.schedules.base
    assert schedule is not None
    torch.manual_seed(recipe.seed)
    model = untrained()

    def loss(_step: Tensor) -> Tensor:
        pairs = data.training.draw(schedule.batch)
        return model.loss(pairs.before, pairs.params.unsqueeze(2), pairs.after)

    fit(model, lambda: loss, schedule, bench.directory.folder / f"{key}.pt")
    return model


def rival_row(bench: Bench, study: DepthStudy, name: str) -> Report:
    recipe = study.main
    data = bench.directory.data(study.main)
    key = "-".join([name, *map(str, study.unet_widths), recipe.key("base")])

    def measure() -> Report:
        model = trained(bench, recipe, key, lambda: RIVALS[name](study))
        test = data.pairs(bench.test(recipe))
        steps = recipe.data.rollout
        frames = [test.before[::steps]]
        params = test.params[::steps].unsqueeze(2)
        torch.manual_seed(recipe.seed)
        with torch.no_grad():
            for _ in range(steps):
                frames.append(model(frames[-1], params))
        assert recipe.problem.dt is not None
        found = scores(torch.stack(frames[1:], 1), test.after.unflatten(0, (-1, steps)), recipe.problem.dt)
        return found | {"weights": sum(weight.numel() for weight in model.parameters())}

    return bench.kept([key], measure)

"""The sizes of the networks that `atca.adapt` trains without a base, from the shape of the data alone."""

import math
from dataclasses import asdict, dataclass

from atca.distributed import ranks
from atca.nn.layers import check_level
from atca.nn.pipeline import Problem
from atca.train.kept import Kept
from atca.train.recipe import Source
from atca.train.task import Task


@dataclass(frozen=True)
class _Defaults:
    crop_side: int
    margin: int
    base_coarsening: int
    """The base's level over that of the first stage."""
    max_depth: int
    steps: int
    batch: int


# By the number of axes. The lengths are for the default level.
_DEFAULTS = {
    1: _Defaults(crop_side=112, margin=16, base_coarsening=2, max_depth=2, steps=6000, batch=32),
    2: _Defaults(crop_side=48, margin=8, base_coarsening=2, max_depth=2, steps=6000, batch=8),
    3: _Defaults(crop_side=24, margin=4, base_coarsening=1, max_depth=1, steps=3000, batch=4),
}
_LEVEL = 2
_MAX_LEVEL = 8
_PATCH = 8
_ESTIMATOR_STEPS = 3000
# A network that amplifies disturbances trains for this share of its steps more.
_STABILITY_SHARE = 0.15
# A stage goes before a kept network only if that costs this many times as much.
_WORTH_A_STAGE = 3


def design(task: Task, problem: Problem, kept: Kept | None) -> Source:
    """All of the recipe that does not depend on the data's values."""
    defaults = _DEFAULTS[len(problem.grid)]
    # A level must divide the grid and the patch.
    level = task.level or math.gcd(_LEVEL, task.patch or 0, *problem.grid)
    check_level(level)
    patch = task.patch or max(_PATCH, 2 * level)
    if patch > min(problem.grid):
        raise ValueError(f"the grid {list(problem.grid)} is smaller than a patch of {patch} cells a side")
    base_level = math.gcd(defaults.base_coarsening * level, _MAX_LEVEL, patch, *problem.grid)
    # A base at the level of the first stage is cheap only if it is narrow.
    base_width = task.width / 2 if base_level > level else task.width / 4
    margin = defaults.margin * max(level, _LEVEL) // _LEVEL
    side = min(max(defaults.crop_side + 2 * (margin - defaults.margin), 2 * patch), *problem.grid) // patch * patch
    batch = task.batch or defaults.batch
    steps = task.steps or defaults.steps
    schedule = {"steps": steps, "batch": batch, "learning_rate": 4e-3, "optimiser": "soap"}
    forecast = schedule | {"steps": min(steps, _ESTIMATOR_STEPS), "learning_rate": 1e-2}
    stability = schedule | {"steps": math.ceil(_STABILITY_SHARE * steps), "learning_rate": 2e-3}
    last = "exact stages" if kept is None else kept.name
    return {
        "description": f"A coarse base, and {last} on the patches where it errs",
        "problem": {key: value for key, value in asdict(problem).items() if key not in ("equation", "parameters")},
        "parameters": [asdict(parameter) for parameter in problem.parameters],
        "crop_bank": {"side": side, "margin": min(margin, side // 4)},
        "patching": {"patch": [patch] * len(problem.grid)},
        "base": {"kind": "coarse"}
        | _network(base_level, 4 * math.ceil(max(base_width, 2 * problem.frame_channels) / 4)),
        "estimator": {"width": 12},
        "stages": _stages(task, problem, level, kept),
        "rollouts": batch // ranks.count() // 4 * ranks.count(),
        "schedules": {"base": schedule, "refiner": schedule, "forecast": forecast, "stability": stability},
    }


def _network(level: int, width: int) -> Source:
    return {"level": level, "width": width, "blocks": 1, "kernel": level + 2 if level > 1 else 3, "balanced": True}


def _stages(task: Task, problem: Problem, level: int, kept: Kept | None) -> list[Source]:
    """The first takes the base's place. Those after it correct it, and the last does so at full resolution."""
    axes = len(problem.grid)
    # At full resolution it takes a second block to see as far.
    first = _network(level, task.width) | {"blocks": 1 if level > 1 else 2}
    depth = task.specialist or task.max_depth
    if kept is not None:
        first_kiloflops = 4 * first["blocks"] * 3**axes * task.width**2 / level**axes / 1000
        count = (depth or 1 + (kept.kiloflops > _WORTH_A_STAGE * first_kiloflops)) - 1
        return [*[first] * count, {"kept": kept.kiloflops}]
    count = depth or _DEFAULTS[axes].max_depth
    return [first] if count == 1 else [*[first] * (count - 1), _network(1, (task.width + 1) // 2)]

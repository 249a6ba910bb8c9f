"""An estimator and a refiner round a base that does not change. They train on whole fields, all held in memory."""

import itertools
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from atca._datafile import DataFile, is_data_file
from atca.distributed import ranks
from atca.engine import Engine
from atca.exporting import modelfile
from atca.nn.equations import Custom
from atca.nn.patches import PatchGrid
from atca.train import description, examples, sizes
from atca.train.examples import Examples
from atca.train.frozen import Exported, InPytorch
from atca.train.on_fields import OnFields
from atca.train.pairs import Pairs
from atca.train.recipe import Source
from atca.train.summary import Scorer, Summary
from atca.train.task import Task, digest
from atca.train.training import Training

_MAX_DEPTH = 4
_STEPS = 2000
_BATCH = 16
# The estimator may cost this share of one refinement step on the whole field.
_ESTIMATOR_SHARE = 0.2


def train(task: Task, frozen: Exported | InPytorch, folder: Path) -> Summary:
    file = task.open(frozen.path) if is_data_file(task.data) else None
    given, timing, channels = _read(task, frozen, file)
    grid = list(given.training.before.shape[2:])
    wraps = task.wraps(grid, (file and description.periodic_axes(file)) or frozen.manifest.get("periodic", False))
    pairs, held_out = (replace(part, initial=frozen.predict(part)) for part in (given.training, given.held_out))
    assert pairs.initial is not None and held_out.initial is not None
    residuals = [] if task.equation is None else [_residuals(task.equation, pairs)]

    level = task.level or 1
    # A patch is as wide as can be, while eight still fit the shortest axis.
    usual_side = max((cells for cells in (8, 16) if 8 * cells <= min(grid)), default=4)
    side = task.patch or min(16, max(level, usual_side))
    max_depth = task.max_depth or _MAX_DEPTH
    steps = task.steps or _STEPS
    schedule = {"steps": (steps + 1) // 2, "batch": task.batch or _BATCH, "learning_rate": 6e-3}
    # Where the base is exact the correction has the size 0, so the refiner leaves that channel as it is.
    correction = sizes.root_mean_squares(pairs.after - pairs.initial, of_zeros=0.0)
    if not pairs.after.any():
        raise ValueError("the truths are zero everywhere, so an error relative to them is undefined")
    if not any(correction):
        raise ValueError("the base's predictions are the truths, so there is nothing to learn")
    is_zero = [not channel.any() for channel in pairs.after.unbind(1)]
    spreads = sizes.spreads(pairs.after)
    scaling = {
        "centre": sizes.means(pairs.before),
        "field": sizes.spreads(pairs.before),
        "increment": sizes.root_mean_squares(pairs.after),
        "correction": correction,
        "error": [own if zero else spread for own, spread, zero in zip(correction, spreads, is_zero, strict=True)],
    }
    read_channels = pairs.before.shape[1] + (1 + len(residuals)) * pairs.after.shape[1]
    step_cost = 2 * task.width**2 / level ** len(grid)
    made = task.recipe(
        {
            "description": f"{frozen.name}, with a recurrent refiner on coupled patches",
            "data": {"digest": digest([*vars(pairs).values(), *residuals])},
            "problem": {"grid": grid, "periodic": wraps, "channels": pairs.before.shape[1]} | timing,
            "parameters": [asdict(parameter) for parameter in frozen.parameters],
            "scaling": scaling | ({"residual": sizes.root_mean_squares(residuals[0])} if residuals else {}),
            "base": {"kind": "given"},
            "patching": {"patch": [side] * len(grid)},
            "estimator": _estimator(grid, side, read_channels, _ESTIMATOR_SHARE * step_cost),
            "refiner": {"kind": "recurrent", "width": task.width, "blocks": 1, "max_depth": max_depth, "level": level},
            "budgets": [budget for budget in (0.5, 1.0, 2.0) if budget <= max_depth],
            "uniform_share": 0.25,
            "pooled": True,
            "schedules": {"estimator": schedule, "refiner": schedule | {"steps": steps}, "forecast": schedule},
        }
    )
    made = replace(made, problem=replace(made.problem, equation=task.equation))
    scorer = Scorer(channels, spreads, PatchGrid(grid, [side] * len(grid), wraps), frozen.parameters)
    scorer.forewarn([held_out.initial - held_out.after], "the base's squared error")

    folder.mkdir(parents=True, exist_ok=True)
    pipeline = Training(OnFields(made, Examples(pairs, held_out)), folder).run()
    manifest, weights = frozen.joined_to(*modelfile.describe(pipeline, made.name, made.description, made.source))
    if file is not None and not description.knows_its_field(frozen.manifest):
        manifest["field"] = _field(file, frozen, pairs) if file.steady or manifest["dt"] else None
    ranks.on_first(lambda: modelfile.write(manifest, weights, task.path))
    effort = {"budget": 1.0} if task.specialist is None else {"uniform": task.specialist}
    pieces = [held_out[first : first + _BATCH] for first in range(0, len(held_out), _BATCH)]
    return scorer.summary(Engine(task.path, "cpu", regardless=True), pieces, effort)


def _read(task: Task, frozen: Exported | InPytorch, file: DataFile | None) -> tuple[Examples, Source, list[str]]:
    """The pairs, the problem's `dt`, `history` and `static`, and the names of the predicted channels."""
    known = task.agreeing_with(frozen.manifest, frozen.name)
    history = known.history or 1
    static = known.static or 0
    dt = known.dt
    if file is not None:
        if task.parameters:
            raise ValueError("round a base, the parameters are the base's own, so leave out `parameters`")
        given = examples.of_file(file, frozen.parameters)
        channels = file.channel_names
        history = max(history, file.history)
        static = max(static, file.static)
        dt = dt or file.dt
    else:
        if not isinstance(task.data, tuple | list):
            raise ValueError("`data` needs the inputs and their truths")
        values = task.parameters if isinstance(task.parameters, Mapping) else {}
        given = examples.of_arrays(task.data[0], task.data[1], values, frozen.parameters)
        channels = [f"channel {index}" for index in range(given.training.after.shape[1])]

    inputs = given.training.before.shape[1]
    steps_in_time = dt is not None and inputs == history * len(channels) + static
    if not steps_in_time and (task.history or task.static or task.dt):
        raise ValueError(
            f"a model that steps in time needs `dt`, and {history} frame(s) of {len(channels)} channel(s) with "
            f"{static} static channel(s) to make up its {inputs} input channel(s)"
        )
    return given, {"dt": dt, "history": history, "static": static} if steps_in_time else {"dt": None}, channels


def _field(file: DataFile, frozen: Exported | InPytorch, pairs: Pairs) -> description.Field:
    if file.steady:
        return description.described(file, frozen.parameters, [torch.cat([pairs.after, pairs.before], 1)])
    newest = pairs.before[:, (file.history - 1) * pairs.after.shape[1] :]
    return description.described(file, frozen.parameters, [newest])


def _estimator(grid: list[int], side: int, channels: int, allowance: float) -> Source:
    """The largest whose cost is within the `allowance`, or else the smallest. Costs count products for each tap."""
    coarsenings = [factor for factor in range(max(1, side // 4), side + 1) if side % factor == 0]
    strides = [1, 2] if all(length % 2 == 0 for length in grid) else [1]
    costs = {
        (width, coarsening, stride): channels * width / stride ** len(grid) + 2 * width**2 / coarsening ** len(grid)
        for width, coarsening, stride in itertools.product([16, 8, 4], coarsenings, strides)
        if coarsening % stride == 0
    }
    affordable = [choice for choice, cost in costs.items() if cost <= allowance]
    width, coarsening, stride = max(affordable, key=costs.__getitem__, default=min(costs, key=costs.__getitem__))
    return {"stem": width, "stem_stride": stride, "coarsening": coarsening, "widths": [width, width]}


@torch.no_grad()
def _residuals(equation: Custom, pairs: Pairs) -> Tensor:
    assert pairs.initial is not None
    params = pairs.params.reshape(*pairs.params.shape, *[1] * (pairs.before.dim() - 2))
    found = equation.module(**equation.arguments(pairs.before, pairs.initial, params))
    if found.shape != pairs.after.shape or not found.isfinite().all():
        raise ValueError(
            f"`residual` must give finite values in the shape of the prediction, {list(pairs.after.shape)}"
        )
    return found

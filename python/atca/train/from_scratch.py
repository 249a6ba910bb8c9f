"""A whole local model for a user's trajectories: a coarse base, an estimator and a sparse refiner.

The file is read one clip at a time, and only a bank of crops and a few held-out pairs are kept.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from numpy.typing import ArrayLike

from atca import modelfile, ranks
from atca.datafile import DataFile
from atca.engine import Engine
from atca.nn.ops import per_channel
from atca.patches import PatchGrid
from atca.pipeline import Parameter, Problem
from atca.train import examples, sizes
from atca.train.clips import Clips
from atca.train.crop_bank import Crops, Cutter
from atca.train.local import LocalTraining
from atca.train.pairs import Pairs, ranges
from atca.train.recipe import CropBankRecipe, Recipe, Source
from atca.train.summary import Scorer, Summary
from atca.train.task import Task, digest


@dataclass(frozen=True)
class _Defaults:
    crop_side: int
    margin: int
    max_depth: int
    steps: int
    batch: int
    budgets: Sequence[float]
    """The budgets for each depth. Nearly every crop holds a front, so they are far above those of a whole field."""


# By the number of axes. The lengths are for the default level.
_DEFAULTS = {
    1: _Defaults(crop_side=96, margin=8, max_depth=2, steps=6000, batch=32, budgets=(0.2, 0.4, 0.6)),
    2: _Defaults(crop_side=40, margin=6, max_depth=2, steps=6000, batch=8, budgets=(0.35, 0.55, 0.75)),
    3: _Defaults(crop_side=24, margin=4, max_depth=1, steps=3000, batch=4, budgets=(0.5, 0.7, 0.9)),
}
_LEVEL = 2
_PATCH = 8

# The values that are kept of the training data and of the held-out data, and the clips that are read for them.
_BANK_VALUES = 1 << 27
_SAMPLED_VALUES = 1 << 25
_MAX_CLIPS = 512
_MAX_SAMPLED_CLIPS = 32

# The shares of the greatest depth that a benchmark tries as budgets.
_BUDGETS = (0.025, 0.05, 0.1, 0.2, 0.4, 0.7)
# The default budget is the least of those whose held-out error is within this factor of the lowest.
_NEAR_BEST = 1.1


def train(task: Task, folder: Path) -> Summary:
    if task.equation is not None:
        raise ValueError("`residual` needs a base, since a model that trains on crops has no domain of a fixed length")
    if task.parameters:
        raise ValueError("`parameters` are those of a model file, so they need one as the base")
    if isinstance(task.data, str | PathLike):
        return _train(task, task.open(task.data), folder)
    with TemporaryDirectory() as scratch:
        return _train(task, _as_file(task, *task.data, Path(scratch, "pairs.npy")), folder)


def _train(task: Task, file: DataFile, folder: Path) -> Summary:
    problem = _problem(task, file)
    training, held_out = (Clips(file, samples, problem.parameters) for samples in examples.split(file.samples))
    stored = torch.stack([training[index].frames[0] for index in _sampled(training)])
    centres, spreads = sizes.means(stored), sizes.spreads(stored)
    outputs = len(file.channel_names)

    design = _design(task, problem, outputs)
    cutter = _cutter(design, problem, training, spreads[:outputs])
    pieces = [_last_pair(held_out, index, problem) for index in _sampled(held_out)]
    patches = PatchGrid(problem.grid, design["patching"]["patch"], problem.periodic)
    scorer = Scorer(file.channel_names, spreads[:outputs], patches, problem.parameters)
    changes = (pairs.after - pairs.before[:, problem.newest] for pairs in pieces)
    scorer.forewarn(changes, "the squared change from one frame to the next")

    bank = cutter.bank(training[index] for index in training.spread(_clip_count(design, training)))
    made = task.recipe(design | _fitted(bank, cutter, problem, centres, spreads))
    folder.mkdir(parents=True, exist_ok=True)
    pipeline = LocalTraining(made, bank, folder).run()
    manifest, weights = modelfile.describe(pipeline, made.name, made.description, made.source)
    manifest |= {"local": True, "input_ranges": problem.for_input(ranges(bank.frames.flatten(0, 1)))}
    ranks.on_first(lambda: modelfile.write(manifest, weights, task.path))

    engine = Engine(task.path, "cpu")
    if task.specialist is not None:
        return scorer.summary(engine, pieces, {"uniform": task.specialist})
    suggested = _suggested(made, engine, scorer, pieces)
    ranks.on_first(lambda: None)  # every rank has opened the file before it is replaced
    ranks.on_first(lambda: modelfile.write(manifest | {"suggested": suggested}, weights, task.path))
    return scorer.summary(engine, pieces, {"budget": suggested["budget"]})


def _as_file(task: Task, inputs: ArrayLike, truths: ArrayLike, path: Path) -> DataFile:
    """Each pair becomes a short trajectory."""
    before, after = examples.tensors(inputs, truths)
    history, static, outputs = task.history or 1, task.static or 0, after.shape[1]
    if before.shape[1] != history * outputs + static:
        raise ValueError(
            f"the inputs have {before.shape[1]} channel(s), which are not {history} frame(s) like the truths and "
            f"{static} static channel(s); give `history` and `static`"
        )
    *frames, statics = before.split([outputs] * history + [static], 1)
    np.save(path, torch.stack([torch.cat([frame, statics], 1) for frame in (*frames, after)], 1))
    file = DataFile(path, [f"--axes=stc{'xyz'[: after.dim() - 2]}", f"--history={history}", f"--static={static}"])
    file.channel_names = [f"channel {index}" for index in range(outputs)]
    return file


def _problem(task: Task, file: DataFile) -> Problem:
    if file.steady:
        raise ValueError(f"{file.path} holds a steady problem, but without a base `adapt` needs frames in time")
    if not (task.dt or file.dt):
        raise ValueError("the data does not say how far apart its frames are; give `dt`")
    parameters = []
    for name, values in file.parameters.items():
        least, greatest = float(values.min()), float(values.max())
        if 0 < least < greatest:
            parameters.append(Parameter(name, float(np.median(values)), least, greatest))
        elif least < greatest:
            warnings.warn(f"`{name}` varies in {file.path} but is not positive, so the model ignores it", stacklevel=5)
    channels = file.history * len(file.channel_names) + file.static
    periodic = task.wraps(file.grid)
    return Problem(file.grid, periodic, channels, task.dt or file.dt, None, parameters, file.history, file.static)


def _design(task: Task, problem: Problem, outputs: int) -> Source:
    """All of the recipe that does not depend on the data's values."""
    defaults = _DEFAULTS[len(problem.grid)]
    level = task.level or _LEVEL
    patch = task.patch or max(_PATCH, 2 * level)
    if patch > min(problem.grid):
        raise ValueError(f"the grid {list(problem.grid)} is smaller than a patch of {patch} cells a side")
    margin = defaults.margin * max(level, _LEVEL) // _LEVEL
    side = min(max(defaults.crop_side + 2 * (margin - defaults.margin), 2 * patch), *problem.grid) // patch * patch
    max_depth = task.max_depth or defaults.max_depth
    has_finer = max_depth > 1 and level > 1
    base_width = 4 * math.ceil(max(3 * task.width / 8, 2 * outputs) / 4)
    kernel = level + 2 if level > 1 else 3
    batch = task.batch or defaults.batch
    return {
        "description": "A coarse base, and a refiner on the patches where it errs",
        "problem": {key: value for key, value in asdict(problem).items() if key not in ("equation", "parameters")},
        "parameters": [asdict(parameter) for parameter in problem.parameters],
        "crop_bank": {"side": side, "margin": min(margin, side // 4)},
        "patching": {"patch": [patch] * len(problem.grid)},
        "base": {"kind": "coarse", "level": level, "width": base_width, "blocks": 1, "kernel": kernel},
        "estimator": {"width": 8},
        "refiner": {
            "kind": "recurrent",
            "level": level,
            "width": task.width,
            "blocks": 1,
            "max_depth": max_depth - has_finer,
            "encoder_kernel": kernel,
            "features": base_width,
            "reads_increment": True,
            "zero_at_rest": True,
        },
        "budgets": [round(share * max_depth, 3) for share in defaults.budgets],
        "rollouts": batch // ranks.count() // 4 * ranks.count(),
        "schedules": {
            "joint": {"steps": task.steps or defaults.steps, "batch": batch, "learning_rate": 4e-3, "optimiser": "soap"}
        },
    } | ({"finer": {"width": (task.width + 1) // 2}} if has_finer else {})


def _values_a_cell(clips: Clips) -> int:
    return (clips.file.history + clips.pairs) * (len(clips.file.channel_names) + clips.file.static)


def _sampled(clips: Clips) -> list[int]:
    values = math.prod(clips.file.grid) * _values_a_cell(clips) // clips.pairs
    return clips.spread(min(max(_SAMPLED_VALUES // values, 1), _MAX_SAMPLED_CLIPS))


def _crop_count(design: Source, clips: Clips) -> int:
    """As many as training draws, if they fit."""
    schedule = design["schedules"]["joint"]
    values = design["crop_bank"]["side"] ** len(clips.file.grid) * _values_a_cell(clips)
    return max(min(_BANK_VALUES // values, schedule["steps"] * schedule["batch"]), 1)


def _clip_count(design: Source, clips: Clips) -> int:
    return min(len(clips), _MAX_CLIPS, _crop_count(design, clips))


def _cutter(design: Source, problem: Problem, clips: Clips, spreads: Sequence[float]) -> Cutter:
    per_clip = _crop_count(design, clips) // _clip_count(design, clips)
    return Cutter(CropBankRecipe(**design["crop_bank"], per_clip=per_clip), problem.periodic, spreads, problem.history)


def _fitted(bank: Crops, cutter: Cutter, problem: Problem, centres: list[float], spreads: list[float]) -> Source:
    """The rest of the recipe. The increment's size is taken on the crops, where the networks have to be right."""
    some = bank.frames[:: math.ceil(len(bank.frames) / _MAX_CLIPS), :, : len(cutter.sizes)]
    increment = sizes.root_mean_squares(some[:, -1] - some[:, -2])
    # A channel that never changes has the size 1, which may be far above its own.
    increment = [min(size, spread) for size, spread in zip(increment, cutter.sizes, strict=True)]
    return {
        "data": {"digest": digest([bank.frames, bank.params])},
        "crop_bank": {"side": cutter.recipe.side, "margin": cutter.recipe.margin, "per_clip": cutter.recipe.per_clip},
        "scaling": {
            "centre": problem.for_input(centres),
            "field": problem.for_input(spreads),
            "increment": increment,
            "correction": [size / 2 for size in increment],
        },
    }


def _last_pair(clips: Clips, index: int, problem: Problem) -> Pairs:
    clip = clips[index]
    before, after = problem.pair_of(clip.frames[None, -problem.history - 1 :])
    return Pairs(before, after.clone(), clip.params[None])


def _suggested(made: Recipe, engine: Engine, scorer: Scorer, pieces: Sequence[Pairs]) -> Source:
    def error_at(budget: float) -> float:
        errors = scorer.errors(engine, pieces, {"budget": budget})
        return sum(float((error / per_channel(torch.tensor(scorer.sizes), error)).norm()) for error in errors)

    budgets = [round(share * engine.max_depth, 3) for share in _BUDGETS]
    errors = [error_at(budget) for budget in budgets]
    near_best = [budget for budget, error in zip(budgets, errors, strict=True) if error <= _NEAR_BEST * min(errors)]
    batch = max(1, min(16, (1 << 16) // math.prod(made.problem.grid)))
    return {"budget": near_best[0], "budgets": budgets, "batches": [batch]}

"""A whole local model for a user's trajectories: a coarse base, an estimator and exact stages.

The file is read one clip at a time, and only a bank of crops and a few held-out pairs are kept.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from atca._datafile import DataFile, is_data_file
from atca.distributed import ranks
from atca.engine import Engine
from atca.exporting import modelfile
from atca.nn.ops import per_channel
from atca.nn.patches import PatchGrid
from atca.nn.pipeline import Parameter, Pipeline, Problem
from atca.train import description, examples, sizes
from atca.train.clips import Clips
from atca.train.crop_bank import Crops, Cutter
from atca.train.design import design
from atca.train.ghosts import Ghosts
from atca.train.kept import Kept, KeptClips
from atca.train.on_crops import OnCrops
from atca.train.pairs import Pairs
from atca.train.recipe import CropBankRecipe, Source
from atca.train.summary import Scorer, Summary
from atca.train.task import Task, digest
from atca.train.training import Training

# The values that are kept of the training data, and the clips that are read for them.
_BANK_VALUES = 1 << 27
_MAX_CLIPS = 512


@dataclass(frozen=True)
class _Split:
    crops: Crops
    held_out_pieces: Sequence[Pairs]
    ghosts: Ghosts | None


def train(task: Task, kept: Kept | None, folder: Path) -> Summary:
    if task.equation is not None:
        raise ValueError("`residual` needs a base, since a model that trains on crops has no domain of a fixed length")
    if kept is not None:
        task = task.agreeing_with(kept.manifest, kept.name)
    if is_data_file(task.data):
        return _train(task, task.open(kept.path if kept else None, needs_truths=kept is None), kept, folder)
    with TemporaryDirectory() as scratch:
        return _train(task, _as_file(task, Path(scratch, "pairs.npy"), kept), kept, folder)


def _train(task: Task, file: DataFile, kept: Kept | None, folder: Path) -> Summary:
    problem = _problem(task, file, kept)
    source = design(task, problem, kept)
    description.declared(file.field, task, file.channel_names)  # a wrong name is refused before any data is read
    vector_axes = [channel.get("axis") for channel in file.field["channels"]]
    # A kept network has a padding of its own.
    ghosts = None if kept else Ghosts(description.boundary_rules(task, file), problem, vector_axes)
    training, held_out = _split(file, problem, kept)
    seen = training.some_pairs()
    pieces = held_out.some_pairs()
    before = torch.cat([pairs.before for pairs in seen])
    stored = before[:, problem.newest.start :]
    centres = sizes.means(stored)
    spreads = sizes.spreads(stored)
    output_spreads = spreads[: problem.frame_channels]
    conserved = sizes.conserved(before[:, problem.newest], torch.cat([pairs.after for pairs in seen]))

    patches = PatchGrid(problem.grid, source["patching"]["patch"], problem.periodic)
    scorer = Scorer(file.channel_names, output_spreads, patches, problem.parameters)
    changes = [pairs.after - pairs.before[:, problem.newest] for pairs in pieces]
    scorer.forewarn(changes, "the squared change from one frame to the next")
    if kept is not None:
        scale = per_channel(torch.tensor(output_spreads), changes[0])
        if objection := kept.objection(patches, [change / scale for change in changes]):
            ranks.on_first(lambda: print(objection, flush=True))
        training = KeptClips(file, problem, training.samples, training.steps, kept)
    elif names := [file.channel_names[index] for index in conserved if file.channel_names[index] not in task.conserved]:
        ranks.on_first(lambda: print(f"The data conserves sums that the engine can keep: give conserved={names}."))

    crops, clips = _counts(source, training)
    cutting = CropBankRecipe(**source["crop_bank"], per_clip=crops // clips)
    bank = Cutter(cutting, problem.periodic, output_spreads, problem.history, ghosts).bank(training.spread(clips))
    source |= {"data": {"digest": digest([bank.frames, bank.params])}, "crop_bank": asdict(cutting)}
    made = task.recipe(source | {"scaling": _scaling(bank, problem, centres, spreads), "conserved": conserved})
    course = OnCrops(made, _Split(bank, pieces, ghosts), kept)
    field = description.described(file, problem.parameters, [stored, bank.frames.flatten(0, 1)])
    field = description.declared(field, task, file.channel_names) | ({"boundaries": ghosts.rules} if ghosts else {})

    def write(pipeline: Pipeline, path: Path) -> None:
        manifest, weights = modelfile.describe(pipeline, made.name, made.description, made.source)
        manifest |= course.manifest_keys() | {"field": field} | (kept.manifest_keys(weights) if kept else {})
        modelfile.write(manifest, weights, path)

    if kept is not None:
        # The engine refuses a network that it cannot run on these patches, and should do so before any training.
        with TemporaryDirectory() as scratch:
            untrained = made.pipeline(kept)
            assert untrained.refinement is not None
            untrained.refinement.margin = 1.0
            write(untrained, Path(scratch, kept.path.name))
            next(scorer.results(Engine(Path(scratch, kept.path.name), "cpu"), pieces, {"budget": 1.0}))
    folder.mkdir(parents=True, exist_ok=True)
    pipeline = Training(course, folder).run()
    ranks.on_first(lambda: write(pipeline, task.path))
    engine = Engine(task.path, "cpu", regardless=True)
    return scorer.summary(engine, pieces, {"uniform": task.specialist} if task.specialist else {})


def _as_file(task: Task, path: Path, kept: Kept | None) -> DataFile:
    """Each pair becomes a short trajectory. With a kept network there need be no truths."""
    inputs, truths = task.data if isinstance(task.data, tuple | list) else (task.data, None)
    if truths is None and kept is None:
        raise ValueError("`data` needs the inputs and their truths, unless a `refiner` can give those")
    before, after = examples.tensors(inputs, inputs if truths is None else truths)
    history = task.history or 1
    static = task.static or 0
    outputs = (before.shape[1] - static) // history if truths is None else after.shape[1]
    if before.shape[1] != history * outputs + static:
        raise ValueError(
            f"the inputs have {before.shape[1]} channel(s), which are not {history} frame(s) like the truths and "
            f"{static} static channel(s); give `history` and `static`"
        )
    *frames, statics = before.split([outputs] * history + [static], 1)
    frames += [] if truths is None else [after]
    np.save(path, torch.stack([torch.cat([frame, statics], 1) for frame in frames], 1))
    flags = [f"--axes=stc{'xyz'[: after.dim() - 2]}", f"--history={history}", f"--static={static}"]
    file = DataFile(path, flags, needs_truths=truths is not None)
    file.channel_names = [f"channel {index}" for index in range(outputs)]
    if isinstance(task.parameters, Mapping):
        file.parameters = {name: np.broadcast_to(values, len(before)) for name, values in task.parameters.items()}
    return file


def _problem(task: Task, file: DataFile, kept: Kept | None) -> Problem:
    if file.steady or (file.steps < 1 and kept is None):
        raise ValueError(f"{file.path} holds no frames in time, which `adapt` needs without a base")
    if not (task.dt or file.dt):
        raise ValueError("the data does not say how far apart its frames are; give `dt`")
    channels = file.history * len(file.channel_names) + file.static
    if kept is not None and channels != kept.manifest["channels"]:
        raise ValueError(f"the inputs have {channels} channel(s), but {kept.name} takes {kept.manifest['channels']}")
    parameters = _parameters(task, file) if kept is None else kept.parameters
    if unknown := set(task.parameters) - {parameter.name for parameter in parameters}:
        raise ValueError(f"`refiner` has no parameter `{min(unknown)}`")
    if kept is None:
        periodic = [low == "periodic" for low, _ in description.boundary_rules(task, file)]
    else:
        periodic = task.wraps(file.grid, kept.periodic)
    return Problem(file.grid, periodic, channels, task.dt or file.dt, None, parameters, file.history, file.static)


def _parameters(task: Task, file: DataFile) -> list[Parameter]:
    """Those that the user names. A number that varies may be a seed or a run's index, so none is taken unasked."""
    if unknown := set(task.parameters) - set(file.parameters):
        raise ValueError(
            f"{file.path} has no parameter `{min(unknown)}`; it has {', '.join(file.parameters) or 'none'}"
        )
    for name, values in file.parameters.items():
        if name not in task.parameters and values.min() < values.max():
            warnings.warn(
                f"`{name}` varies in {file.path}, but the model ignores it; "
                f'to make it an input, give parameters=["{name}"]',
                stacklevel=6,
            )
    chosen = {name: file.parameters[name] for name in task.parameters}
    return [
        Parameter(name, float(np.median(values)), float(values.min()), float(values.max()))
        for name, values in chosen.items()
    ]


def _split(file: DataFile, problem: Problem, kept: Kept | None) -> list[Clips]:
    """The clips to train on and to hold out. A kept network stands in for truths that the file lacks."""
    if kept is not None and file.steps < 1:
        return [KeptClips(file, problem, samples, range(1), kept) for samples in examples.split(file.samples)]
    return [Clips(file, problem, *part) for part in examples.split_steps(file.samples, file.steps)]


def _counts(source: Source, clips: Clips) -> tuple[int, int]:
    """As many crops as one network draws, if they fit, and the clips to cut them from."""
    schedule = source["schedules"]["refiner"]
    values = source["crop_bank"]["side"] ** len(clips.file.grid) * clips.values_a_cell
    crops = max(min(_BANK_VALUES // values, schedule["steps"] * schedule["batch"]), 1)
    return crops, min(len(clips), _MAX_CLIPS, crops)


def _scaling(bank: Crops, problem: Problem, centres: list[float], spreads: list[float]) -> Source:
    """The increment's size is taken on the crops, where the networks have to be right.

    A channel that never changes has an increment of size 0, so the model leaves it as it is.
    """
    frames = bank.frames[:, :, : problem.frame_channels]
    changes = [bool((channel[:, 1:] != channel[:, :-1]).any()) for channel in frames.unbind(2)]
    if not any(changes):
        raise ValueError("no frame of the training data differs from the one before it, so there is nothing to learn")
    some = frames[:: math.ceil(len(frames) / _MAX_CLIPS)]
    typical = sizes.root_mean_squares(some.diff(dim=1).flatten(0, 1))
    increment = [min(size, spread) * moves for size, spread, moves in zip(typical, spreads, changes, strict=False)]
    return {
        "centre": problem.for_input(centres),
        "field": problem.for_input(spreads),
        "increment": increment,
        "correction": [size / 2 for size in increment],
        "error": [spread * moves for spread, moves in zip(spreads, changes, strict=False)],
    }

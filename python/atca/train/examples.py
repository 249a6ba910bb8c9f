"""Pairs to train on, from a user's file or arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from atca._datafile import DataFile
from atca.nn.pipeline import Parameter
from atca.train.pairs import Pairs


@dataclass(frozen=True)
class Examples:
    training: Pairs
    held_out: Pairs
    closed: None = None


def split(samples: int) -> tuple[range, range]:
    """Nine samples in ten to train on, and the last tenth to hold out."""
    if samples < 2:
        raise ValueError("the data is read as one sample or trajectory, and validation needs another")
    first = samples - max(1, samples // 10)
    return range(first), range(first, samples)


def split_steps(samples: int, steps: int) -> list[tuple[range, range]]:
    """The samples and the steps to train on, and those to hold out. Of a single trajectory, that is its last tenth."""
    if samples == 1 and steps > 1:
        return [(range(1), part) for part in split(steps)]
    return [(part, range(steps)) for part in split(samples)]


def read(file: DataFile, samples: range, parameters: Sequence[Parameter]) -> Pairs:
    """Every pair of these samples, in order. `parameters` that the file lacks keep their defaults."""
    if file.steady:
        before = torch.from_numpy(file.first_inputs(samples))
        after = torch.from_numpy(file.truths(samples, range(1)))
    else:
        frames = file.frames(samples, range(file.history + file.steps))
        before = torch.from_numpy(file.inputs(frames[:, :-1])).flatten(0, 1)
        after = torch.from_numpy(frames[:, file.history :, : len(file.channel_names)])
    params = table(file.parameters, parameters, file.samples)[samples.start : samples.stop]
    return Pairs(before, after.flatten(0, 1), params.repeat_interleave(file.steps, 0))


def of_file(file: DataFile, parameters: Sequence[Parameter]) -> Examples:
    if file.samples == 1:
        return _split_pairs(read(file, range(1), parameters))
    training, held_out = (read(file, samples, parameters) for samples in split(file.samples))
    return Examples(training, held_out)


def tensors(inputs: ArrayLike, truths: ArrayLike) -> tuple[Tensor, Tensor]:
    before, after = (
        torch.from_numpy(np.asarray(array).astype(np.float32, "C", "same_kind")) for array in (inputs, truths)
    )
    if before.dim() < 3 or (len(before), before.shape[2:]) != (len(after), after.shape[2:]):
        raise ValueError(
            f"the inputs are {list(before.shape)} and the truths {list(after.shape)}; "
            "both must be [sample, channel, *space], with the same samples and grid"
        )
    if not (before.isfinite().all() and after.isfinite().all()):
        raise ValueError("the data holds a value that is not finite")
    return before, after


def of_arrays(
    inputs: ArrayLike, truths: ArrayLike, values: Mapping[str, ArrayLike], parameters: Sequence[Parameter]
) -> Examples:
    before, after = tensors(inputs, truths)
    if unknown := set(values) - {parameter.name for parameter in parameters}:
        raise ValueError(f"the base has no parameter `{min(unknown)}`")
    return _split_pairs(Pairs(before, after, table(values, parameters, len(before))))


def _split_pairs(pairs: Pairs) -> Examples:
    training, held_out = (pairs[rows.start : rows.stop] for rows in split(len(pairs)))
    return Examples(training, held_out)


def table(values: Mapping[str, ArrayLike], parameters: Sequence[Parameter], samples: int) -> Tensor:
    columns = [np.broadcast_to(values.get(parameter.name, parameter.default), samples) for parameter in parameters]
    return torch.from_numpy(np.array(columns, np.float32).reshape(len(parameters), samples).T.copy())

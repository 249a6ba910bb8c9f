"""`atca.adapt`: an adaptive model for a user's data, round their base or from nothing."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from atca import ranks
from atca.equations import Custom
from atca.train import around_base, from_scratch
from atca.train.frozen import Exported, InPytorch
from atca.train.summary import Summary
from atca.train.task import Task


def adapt(
    base: str | PathLike[str] | Callable[[Tensor], Tensor] | None,
    data: str | PathLike[str] | tuple[ArrayLike, ArrayLike],
    path: str | PathLike[str],
    *,
    select: Mapping[str, Any] | None = None,
    parameters: Mapping[str, ArrayLike] | None = None,
    periodic: bool | Sequence[bool] | None = None,
    patch: int | None = None,
    max_depth: int | None = None,
    width: int = 32,
    steps: int | None = None,
    batch: int | None = None,
    seed: int = 0,
    work: str | PathLike[str] | None = None,
    level: int | None = None,
    residual: nn.Module | None = None,
    length: float = 1.0,
    history: int | None = None,
    static: int | None = None,
    dt: float | None = None,
    specialist: int | None = None,
) -> Summary:
    """Trains an adaptive model, writes it to `path`, and prints and returns its errors on a held-out tenth of the data.

    If `base` is None, a coarse base, an estimator and a sparse refiner all train on crops of the data. That can replace
    a model with a cheaper one. Otherwise the base does not change, and an estimator and a refiner learn its errors. A
    model file then becomes part of the result. A module or a function from `[sample, channel, *space]` to the same
    stays outside, and the engine takes its prediction as `initial`.

    `data` is a file, of which `select` chooses a part by the names of the command line's flags, or else inputs and
    their true results. With arrays, `parameters` has a model file's equation parameters. An input is `history` frames,
    oldest first, and then `static` channels that never change. Frames are `dt` apart. A model file knows all three, and
    most data files know `dt`.

    `patch` is a patch's side, `width` the refiner's channels, and `level` the cells a side that one cell of its latent
    covers. It trains for `steps` iterations, on batches of `batch`. With a `work` folder an interrupted call resumes.
    Under `torchrun`, the ranks share each batch. With `specialist`, the same networks train for that many uniform steps
    alone, which makes the fair baseline. docs/tutorial.md has the defaults.

    `residual` is the equation's residual as a module (see `atca.equations.Custom`), on a domain whose sides have this
    `length`. The estimator and the refiner round a base then read it.
    """
    frozen = None if base is None else InPytorch(base) if callable(base) else Exported(Path(base))
    task = Task(
        data=data,
        path=Path(path),
        select=select or {},
        parameters=parameters or {},
        periodic=periodic,
        patch=patch,
        max_depth=max_depth,
        width=width,
        steps=steps,
        batch=batch,
        seed=seed,
        level=level,
        equation=None if residual is None else Custom(length, residual),
        history=history,
        static=static,
        dt=dt,
        specialist=specialist,
    )
    if any(
        isinstance(given, str | PathLike) and Path(given).resolve() == task.path.resolve() for given in (base, data)
    ):
        raise ValueError(f"{path} is also an input, which would be lost; write to another file")
    with ranks.joined(), torch.random.fork_rng(), torch.enable_grad():
        with TemporaryDirectory() if work is None else nullcontext(work) as folder:
            if frozen is None:
                summary = from_scratch.train(task, Path(folder))
            else:
                summary = around_base.train(task, frozen, Path(folder))
        ranks.on_first(lambda: print(summary))
    return summary

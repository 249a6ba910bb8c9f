"""`atca.adapt`: an adaptive model for a user's data, round their base or from nothing."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from atca._arguments import Boundaries
from atca.distributed import ranks
from atca.nn.equations import Custom
from atca.train import around_base, from_scratch
from atca.train.frozen import Exported, InPytorch
from atca.train.kept import Kept
from atca.train.summary import Summary
from atca.train.task import Task


def adapt(
    base: str | PathLike[str] | Callable[[Tensor], Tensor] | None,
    data: str | PathLike[str] | tuple[ArrayLike, ArrayLike] | ArrayLike,
    path: str | PathLike[str],
    *,
    refiner: str | PathLike[str] | None = None,
    select: Mapping[str, Any] | None = None,
    parameters: Mapping[str, ArrayLike] | Sequence[str] | None = None,
    periodic: bool | Sequence[bool] | None = None,
    boundaries: Boundaries | None = None,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    conserved: Sequence[str] = (),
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

    If `base` is None, a coarse base, an estimator and exact stages all train on crops of the data. That can replace
    a model with a cheaper one. Otherwise the base does not change, and an estimator and a refiner learn its errors. A
    model file then becomes part of the result. A module or a function from `[sample, channel, *space]` to the same
    stays outside, and the engine takes its prediction as `initial`.

    `refiner` is the model file of a local network, which becomes the last stage unchanged. Only what comes before it
    trains, on its predictions, so `data` need hold only inputs.

    `data` is a file or an xarray Dataset, of which `select` chooses a part by the names of the command line's flags,
    or else inputs and their true results. `parameters` lists the numbers in a file that become inputs of a new model.
    With arrays, it has each parameter's values by name. An input is `history` frames, oldest first, and then `static`
    channels that never change. Frames are `dt` apart. A model file knows all three, and most data files know `dt`.

    A new model has `boundaries`, as `Engine.predict` takes them. By default they are the file's, or else walls on each
    axis that is not `periodic`. The engine keeps the sum of each channel that is named in `conserved`, and holds each
    one in `bounds` between its least and its greatest value, of which either may be None.

    `patch` is a patch's side, `width` the refiner's channels, and `level` the cells a side that one cell of its latent
    covers. It trains for `steps` iterations, on batches of `batch`. With a `work` folder an interrupted call resumes.
    Under `torchrun`, the ranks share each batch. With `specialist`, the same networks train for that many uniform steps
    alone, which makes the fair baseline. docs/tutorial.md has the defaults.

    `residual` is the equation's residual as a module (see docs/equations.md), on a domain whose sides have this
    `length`. The estimator and the refiner round a base then read it.
    """
    if base is not None and refiner is not None:
        raise ValueError("`refiner` gets a new base that suits it, so `base` must be None")
    if (base is not None or refiner is not None) and (boundaries is not None or bounds or conserved):
        raise ValueError("`boundaries`, `bounds` and `conserved` are for a new model; your own keeps what it has")
    if refiner is not None and specialist is not None:
        raise ValueError(
            "a `refiner` does not train, so it has no `specialist`; the fair baseline is that model itself"
        )
    frozen = None if base is None else InPytorch(base) if callable(base) else Exported(_model_file(base))
    kept = None if refiner is None else Kept(_model_file(refiner))
    if isinstance(residual, nn.Module):
        # A copy moves between devices with the networks, and the caller's stays where it is.
        residual = copy.deepcopy(residual).cpu().requires_grad_(False)
    task = Task(
        data=data,
        path=Path(path),
        select=select or {},
        parameters=[parameters] if isinstance(parameters, str) else parameters or {},
        periodic=periodic,
        boundaries=boundaries,
        bounds=bounds or {},
        conserved=[conserved] if isinstance(conserved, str) else conserved,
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
    files = [Path(given) for given in (base, refiner, data) if isinstance(given, str | PathLike)]
    if any(file.resolve() == task.path.resolve() for file in files):
        raise ValueError(f"{path} is also an input, which would be lost; write to another file")
    with ranks.joined(), ranks.forked_random(), torch.enable_grad():
        with TemporaryDirectory() if work is None else nullcontext(work) as folder:
            if frozen is None:
                summary = from_scratch.train(task, kept, Path(folder))
            else:
                summary = around_base.train(task, frozen, Path(folder))
        ranks.on_first(lambda: print(summary))
    return summary


def _model_file(path: str | PathLike[str]) -> Path:
    if not Path(path).is_file():
        raise FileNotFoundError(f"{path} is not a file; write one with atca.export, or `atca inspect NAME --save`")
    return Path(path)

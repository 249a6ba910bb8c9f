"""`atca.adapt`: an estimator and a refiner round a frozen base."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from atca import modelfile, ranks
from atca.datafile import DataFile, as_flags
from atca.equations import Custom
from atca.train import examples, recipe
from atca.train.frozen import Exported, InPytorch
from atca.train.pairs import Pairs
from atca.train.stages import Training

_MAX_DEPTH = 64


def adapt(
    base: str | PathLike[str] | Callable[[Tensor], Tensor],
    data: str | PathLike[str] | tuple[ArrayLike, ArrayLike],
    path: str | PathLike[str],
    *,
    select: Mapping[str, Any] | None = None,
    parameters: Mapping[str, ArrayLike] | None = None,
    periodic: bool | Sequence[bool] | None = None,
    patch: int | None = None,
    max_depth: int = 4,
    width: int = 32,
    steps: int = 2000,
    batch: int = 16,
    seed: int = 0,
    work: str | PathLike[str] | None = None,
    level: int = 1,
    residual: nn.Module | None = None,
    length: float = 1.0,
) -> None:
    """Trains an estimator and a refiner on the errors of `base`, which does not change, and writes the model to `path`.

    `base` is a model file, which becomes part of the result. Or it is a module or a function from
    `[sample, channel, *space]` to the same, which stays outside: the engine then takes its prediction as `initial`.

    `data` is a file, of which `select` chooses a part by the names of the command line's flags, or else inputs and
    their true results. With arrays, `parameters` has a model file's equation parameters. A tenth is held out.

    `patch` is a patch's side, and `width` the refiner's channels. It trains for `steps` steps, and the estimator for as
    many. With a `work` folder an interrupted call resumes. Under `torchrun`, the ranks share each batch.

    One cell of the refiner's latent covers `level` cells a side. `residual` is the equation's residual as a module (see
    `atca.equations.Custom`), on a domain whose sides have this `length`. The estimator and the refiner then read it.
    """
    path, frozen = Path(path), InPytorch(base) if callable(base) else Exported(Path(base))
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    if any(isinstance(source, str | PathLike) and Path(source).resolve() == path.resolve() for source in (base, data)):
        raise ValueError(f"{path} is also an input, which would be lost; write to another file")
    if min(max_depth, width, steps, batch, 1 if patch is None else patch) < 1:
        raise ValueError("`patch`, `max_depth`, `width`, `steps` and `batch` must be at least 1")
    if max_depth > _MAX_DEPTH:
        raise ValueError(f"`max_depth` must be at most {_MAX_DEPTH}")
    dt = frozen.manifest.get("dt")
    if isinstance(data, str | PathLike):
        if parameters:
            raise ValueError('`parameters` goes with arrays; for a file, give select={"param": "NAME=VALUE"}')
        file = DataFile(data, as_flags(select or {}), frozen.path)
        given, dt = examples.of_file(file, frozen.parameters), dt or file.dt
    elif select:
        raise ValueError("`select` goes with a file; slice the arrays instead")
    else:
        given = examples.of_arrays(*data, parameters or {}, frozen.parameters)
    grid = list(given.training.before.shape[2:])
    wraps = frozen.manifest.get("periodic", False) if periodic is None else periodic
    wraps = [wraps] * len(grid) if isinstance(wraps, bool) else list(wraps)
    if len(wraps) != len(grid):
        raise ValueError(f"`periodic` needs one entry for each axis of the grid {grid}")
    pairs, held_out = (replace(part, initial=frozen.predict(part)) for part in (given.training, given.held_out))

    equation = None if residual is None else Custom(length, residual)
    residuals = [] if equation is None else [_residuals(equation, pairs)]
    side = patch or min(16, max(4, level, 1 << (min(grid) // 8).bit_length() >> 1))
    schedule = {"steps": (steps + 1) // 2, "batch": batch, "learning_rate": 6e-3}
    source = {
        "name": path.stem,
        "description": f"{frozen.name}, with a recurrent refiner on coupled patches",
        "seed": seed,
        "data": {"digest": _digest([*vars(pairs).values(), *residuals])},
        "problem": {
            "grid": grid,
            "periodic": wraps,
            "channels": pairs.before.shape[1],
            "dt": dt if pairs.before.shape == pairs.after.shape else None,
        },
        "parameters": [asdict(parameter) for parameter in frozen.parameters],
        "scaling": _scaling(pairs) | ({"residual": _sizes(residuals[0])} if residuals else {}),
        "base": {"kind": "given"},
        "patching": {"patch": [side] * len(grid)},
        "estimator": {"stem": 16, "coarsening": side // 4 if side % 4 == 0 else 1, "widths": [16, 16]},
        "refiner": {"kind": "recurrent", "width": width, "blocks": 1, "max_depth": max_depth, "level": level},
        "budgets": [budget for budget in (0.5, 1.0, 2.0) if budget <= max_depth],
        "uniform_share": 0.25,
        "schedules": {"estimator": schedule, "refiner": schedule | {"steps": steps}, "forecast": schedule},
    }
    with ranks.joined(), torch.random.fork_rng(), torch.enable_grad():
        with TemporaryDirectory() if work is None else nullcontext(work) as folder:
            Path(folder).mkdir(parents=True, exist_ok=True)
            made = recipe.parse(source)
            made = replace(made, problem=replace(made.problem, equation=equation))
            pipeline = Training(made, examples.Examples(pairs, held_out), Path(folder)).run()
        described = modelfile.describe(pipeline, made.name, made.description, source)
        ranks.on_first(lambda: modelfile.write(*frozen.joined_to(*described), path))


def _sizes(fields: Tensor) -> list[float]:
    """Each channel's root mean square, or 1 where it has none."""
    sizes = fields.transpose(0, 1).flatten(1).double().square().mean(1).sqrt()
    return [float(f"{size:.3g}") or 1.0 for size in sizes.tolist()]


def _scaling(pairs: Pairs) -> dict[str, list[float]]:
    assert pairs.initial is not None
    centre = pairs.before.mean([0, *range(2, pairs.before.dim())], keepdim=True)
    return {
        "centre": [float(f"{mean:.5g}") for mean in centre.flatten().tolist()],
        "field": _sizes(pairs.before - centre),
        "increment": _sizes(pairs.after),
        "correction": _sizes(pairs.after - pairs.initial),
    }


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


def _digest(parts: Sequence[Tensor]) -> str:
    """Names the checkpoints, so that other data or another base never resumes from them."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.contiguous().numpy().data)
    return digest.hexdigest()[:16]

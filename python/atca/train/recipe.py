"""A recipe: the TOML file that says how a model is made (docs/training.md)."""

import hashlib
import inspect
import json
import re
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from atca.exporting.modelfile import StoredNetwork
from atca.nn import (
    CoarseBase,
    Corrector,
    Denoiser,
    Estimator,
    FeatureEstimator,
    GasFloors,
    Network,
    RecurrentRefiner,
    Refiner,
    ResidualGuided,
    Scaling,
    UNetBase,
)
from atca.nn.coarse import kiloflops
from atca.nn.equations import EQUATIONS, at_order
from atca.nn.fourier import fno
from atca.nn.layers import check_level
from atca.nn.pipeline import GivenBase, Parameter, Patching, Pipeline, Problem, Refinement
from atca.nn.recurrsim import Recurrence, repeating_the_middle
from atca.nn.stack import Stack
from atca.nn.transformer import vit
from atca.nn.upt import upt
from atca.train.clips import USUAL_PAIRS

Source = dict[str, Any]

# What each phase reads of a recipe, beyond its schedule and what the phases before it read.
_READS = {
    "data": ["data", "problem", "parameters"],
    "base": ["seed", "scaling.centre", "scaling.field", "scaling.increment", "base", "rounding_noise", "bf16"],
    "estimator": ["scaling", "patching.patch", "estimator"],
    "refiner": ["patching", "refiner", "budgets", "uniform_share", "specialist", "crop"],
    "joint": ["budgets"],
    "forecast": [],
}
_CROP_READS = {
    "data": [*_READS["data"], "crop_bank", "scaling.field"],
    "base": [*_READS["base"], "rollouts", "conserved", "patching.patch", "estimator"],
    "refiner": ["scaling", "stages", "specialist"],
    "forecast": [],
    "stability": [],
}


@dataclass(frozen=True)
class Data:
    """The arguments of `atca solve`, or else a user's file."""

    equation: str | None = None
    samples: int = 0
    file: str | None = None
    rollout: int = 1
    closed_samples: int = 0
    """How many training trajectories are solved again on a grid whose last point repeats its first."""
    varied_samples: int = 0
    """How many more trajectories a crop bank takes from `atca solve --varied`."""
    varied_grid: int | None = None
    """The side of their grid; by default the problem's."""
    param: dict[str, float] = field(default_factory=dict)
    """The values of `--param`, by name."""
    select: dict[str, Any] = field(default_factory=dict)
    """What to read of the file, by the names of the command line's flags."""
    digest: str | None = None
    """The digest of the pairs and the base's predictions that `atca.adapt` holds, in place of all the above."""

    def __post_init__(self) -> None:
        if self.file is None and self.digest is None and (self.equation is None or self.samples < 2):
            raise ValueError("`data` needs a `file`, or an `equation` and at least two `samples`")


@dataclass(frozen=True)
class CropBankRecipe:
    """How the crops that a local model trains on are cut."""

    side: int
    margin: int
    """The cells next to a cut that are not scored. It is the farthest that a wave travels in one frame."""
    per_clip: int
    """The crops that are cut from each clip."""
    pairs: int = USUAL_PAIRS
    """The most pairs in a clip, and so the length of a rollout in training."""
    vector: Sequence[int] = ()
    """The channels of a velocity or momentum, axis by axis. With them, crops are turned and mirrored at random."""


@dataclass(frozen=True)
class Schedule:
    """How long and how fast one phase learns."""

    steps: int
    batch: int
    learning_rate: float
    optimiser: str = "muon"
    """The optimiser of the convolutions' kernels. Adam trains the rest."""
    points: int | None = None
    """A batch of clouds has only so many of their points, drawn afresh each time."""

    def __post_init__(self) -> None:
        if self.optimiser not in ("muon", "soap"):
            raise ValueError(f"the `optimiser` is {self.optimiser!r}; choose muon or soap")


@dataclass(frozen=True)
class Schedules:
    """A phase without a schedule is left out. Each of several `stages` trains by the schedule `refiner`."""

    base: Schedule | None = None
    estimator: Schedule | None = None
    refiner: Schedule | None = None
    joint: Schedule | None = None
    forecast: Schedule | None = None
    stability: Schedule | None = None


@dataclass(frozen=True)
class Recipe:
    name: str
    description: str
    seed: int
    data: Data
    problem: Problem
    scaling: Scaling
    base: dict[str, Any]
    schedules: Schedules
    source: Source
    """The file as it was read, which the model records."""
    patching: Patching | None = None
    estimator: dict[str, Any] = field(default_factory=dict)
    """The arguments of `atca.nn.Estimator`, such as the fields that it `reads`, or on crops of `FeatureEstimator`."""
    refiner: dict[str, Any] = field(default_factory=dict)
    """One of the papers' refiners, which trains under masks on whole fields, as the model's only stage."""
    stages: Sequence[dict[str, Any]] = ()
    """The sizes of each exact stage. These train dense, on a crop bank."""
    conserved: Sequence[int] = ()
    """The channels whose sums a coarse base and the exact stages keep."""
    sums: dict[str, int] = field(default_factory=dict)
    """The channels whose sums the engine restores after the last stage, by the name of each sum."""
    pooled: bool = False
    """The loss on whole fields sums the samples' squared errors, as that on crops always does."""
    budgets: Sequence[float] = (1.0,)
    """The budgets that the refiner trains under."""
    uniform_share: float = 0.0
    """The share of the samples that take one depth throughout."""
    rounding_noise: float = 0.0
    """The base trains with this relative noise on its activations, so that f16 costs it little accuracy."""
    specialist: bool = False
    """The refiner trains for uniform refinement at its greatest depth alone."""
    crop: int | None = None
    """The refiner trains on runs or squares of this many patches a side."""
    bf16: bool = False
    """The base and the refiner train with bf16 activations."""
    crop_bank: CropBankRecipe | None = None
    """With a crop bank, every network trains on crops."""
    suggested: dict[str, Any] | None = None
    """The default effort and those of a benchmark, in place of any that training chooses."""
    rollouts: int = 0
    """How many crops of a batch start from the last prediction. Their squared error is divided by their age."""
    gas_floors: dict[str, float] | None = None
    """The least `density` and `pressure` that the engine lets a prediction have. Training does not apply them."""
    residual_order: int = 2
    """The order of the central differences in the equation's residual."""

    def pipeline(self, kept: StoredNetwork | None = None) -> Pipeline:
        """The untrained model. Each part's weights follow from the seed and its own sizes.

        `kept` is the network of a stage that the recipe only holds the place of.
        """
        base = self._new_base()
        bounds = None if self.gas_floors is None else GasFloors(**self.gas_floors)
        if not (self.schedules.estimator or self.stages):
            return Pipeline(self.problem, base, bounds=bounds)
        if self.patching is None or "recurrence" in self.base:
            raise ValueError("a model with an estimator needs `patching`, and a base without a `recurrence`")
        for level in [sizes.get("level", 1) for sizes in self.stages or [self.refiner]]:
            check_level(level)
            if any(length % level for length in [*self.problem.grid, *self.patching.patch]):
                raise ValueError(f"the refiner's level {level} must divide the grid and the patch")
        if not self.stages:
            refinement = Refinement(self.problem, self.patching, self.new_estimator(), self._new_refiner())
            return Pipeline(self.problem, base, refinement, bounds)
        assert isinstance(base, CoarseBase)
        stages = self._new_stages(kept)
        sizes: Source = {
            "filters": 8,
            "periodic": self.problem.periodic,
            "forecast_depth": len(stages),
        } | self.estimator
        torch.manual_seed(self.seed)
        estimator = FeatureEstimator(self.scaling, self.patching.patch, base.width, base.level, **sizes)
        refinement = Refinement(self.problem, replace(self.patching, gamma=None), estimator, *stages)
        return Pipeline(self.problem, base, refinement, bounds)

    def _new_stages(self, kept: StoredNetwork | None) -> list[Network]:
        """A stage that does not correct the one before takes its place, so it costs only what it adds."""
        stages: list[Network] = []
        for given in self.stages:
            sizes: Source = {"level": 1} | given
            spent = sum(stage.cost for stage in stages)
            if "kept" in sizes:
                stages.append(Network(kept or _absent, ["a", "params"], _added_cost(sizes["kept"], spent)))
                continue
            corrects = sizes.pop("corrects", bool(stages))
            torch.manual_seed(self.seed)
            kind = Corrector if corrects else CoarseBase
            body = kind(self.scaling, periodic=self.problem.periodic, conserved=self.conserved, **sizes)
            reads = ["u0", "a", "params"] if corrects else ["a", "params"]
            stages.append(Network(body, reads, _added_cost(kiloflops(body), 0 if corrects else spent)))
        return stages

    def _new_base(self) -> nn.Module:
        torch.manual_seed(self.seed)
        sizes = dict(self.base)
        grid = self.problem.grid
        kind = sizes.pop("kind", "unet")
        if (kind == "given") != (self.schedules.base is None):
            raise ValueError("the base needs a schedule, `schedules.base`")
        points = self.schedules.base.points if self.schedules.base else None
        if points is not None and (kind != "upt" or not 1 <= points <= grid[0]):
            raise ValueError(f'`points` goes from 1 to {grid[0]}, with a base of the kind "upt"')
        if kind == "given":
            return GivenBase(len(self.scaling.correction))
        if kind == "coarse":
            return CoarseBase(self.scaling, periodic=self.problem.periodic, conserved=self.conserved, **sizes)
        if kind == "unet":
            return UNetBase(self.scaling, periodic=self.problem.periodic, **sizes)
        recurrence = sizes.pop("recurrence", None)
        stacked = {"fno": partial(fno, self.scaling, len(grid)), "vit": partial(vit, self.scaling, grid)}
        stacked["upt"] = partial(upt, self.scaling, grid)
        parts = stacked[kind](**sizes)
        return Stack(parts) if recurrence is None else repeating_the_middle(parts, len(grid), Recurrence(**recurrence))

    def new_estimator(self, forecast_depth: int = 0) -> Estimator:
        assert self.patching is not None
        torch.manual_seed(self.seed)
        periodic = self.problem.periodic
        patch = self.patching.patch
        return Estimator(self.scaling, patch, periodic=periodic, forecast_depth=forecast_depth, **self.estimator)

    def _new_refiner(self) -> Refiner:
        torch.manual_seed(self.seed)
        sizes = dict(self.refiner)
        kind = sizes.pop("kind")
        if (kind == "residual") != (self.schedules.refiner is None):
            raise ValueError("a learned refiner needs a schedule, and a residual-guided one takes none")
        if kind == "residual":
            return ResidualGuided(**sizes)
        learned: dict[str, Callable[..., Refiner]] = {"recurrent": RecurrentRefiner, "denoising": Denoiser}
        return learned[kind](self.scaling, periodic=self.problem.periodic, **sizes)

    def key(self, phase: str, stages: int | None = None) -> str:
        """A name for a phase's result, which is the same for all recipes that would make the same one.

        The result depends only on the first so many `stages`.
        """
        source: dict[str, Any] = self.source | ({"stages": self.stages[:stages]} if self.stages else {})
        reads = _CROP_READS if self.crop_bank else _READS
        phases = list(reads)
        read = list[Any]()
        if phase != "data" and set(self.scaling.error_weights) != {1.0}:
            read.append(self.scaling.error_weights)
        if phase != "data" and (self.pooled or self.stages):
            read.append(["pooled", len(self.stages)])
        if phase not in ("data", "base") and self.residual_order != 2:
            read.append(self.residual_order)
        if self.data.file is not None:
            with open(self.data.file, "rb") as file:
                read.append(hashlib.file_digest(file, "sha256").hexdigest())
        for earlier in phases[: phases.index(phase) + 1]:
            for path in [*reads[earlier], f"schedules.{earlier}"]:
                table, _, entry = path.partition(".")
                read.append(source.get(table, {}).get(entry) if entry else source.get(table))
        return f"{phase}-{hashlib.sha256(json.dumps(read, sort_keys=True).encode()).hexdigest()[:10]}"

    def varied(self, changes: Source) -> "Recipe":
        return parse(_extended(self.source, changes))


def _added_cost(own: float, saved: float) -> float:
    if own <= saved:
        raise ValueError("a stage that takes the place of those before it must cost more than they do")
    return float(f"{own - saved:.3g}")


def _absent(**_inputs: Tensor) -> Tensor:
    raise ValueError("a `kept` stage is a user's own model, which only `atca.adapt` is given")


def merged(source: Source, changes: Source) -> Source:
    """Tables are merged key by key, and `false` removes a key."""
    result = dict(source)
    for key, value in changes.items():
        result[key] = merged(source.get(key, {}), value) if isinstance(value, dict) else value
    return {key: value for key, value in result.items() if value is not False}


def _check_keys(
    table: Source, place: str, *makers: Callable[..., Any], but: Sequence[str], also: Sequence[str]
) -> None:
    known = {name for maker in makers for name in inspect.signature(maker).parameters} - {*but} | {*also}
    if unknown := sorted(set(table) - known):
        raise ValueError(f"{place} has no key `{unknown[0]}`; it takes {', '.join(sorted(known))}")


def _check_crops(recipe: Recipe, crops: CropBankRecipe) -> None:
    schedules = recipe.schedules
    grid = recipe.problem.grid
    if schedules.estimator or not schedules.base or (recipe.stages and not (schedules.refiner and schedules.forecast)):
        raise ValueError("a `crop_bank` takes the schedule `base`, and with `stages` also `refiner` and `forecast`")
    if recipe.base.get("kind") != "coarse" or recipe.problem.dt is None:
        raise ValueError('a `crop_bank` needs a base of the kind "coarse", and a problem with `dt`')
    if not 0 <= 2 * crops.margin < crops.side <= min(grid):
        raise ValueError(f"the crops' `side` must be over twice their `margin`, and fit the grid {list(grid)}")
    blocks = [recipe.base.get("level", 4) * (2 if "inner_width" in recipe.base else 1)]
    for block in [*blocks, *(recipe.patching.patch if recipe.patching and recipe.stages else [])]:
        if crops.side % block:
            raise ValueError(f"the crops' `side` must be a multiple of {block}")
    if crops.pairs < 1:
        raise ValueError("a clip needs at least one of its `pairs`")
    if len(crops.vector) not in (0, len(grid)):
        raise ValueError("`vector` needs one channel for each axis")
    if (
        not 0
        <= recipe.rollouts
        < min(phase.batch for phase in (schedules.base, schedules.refiner, schedules.stability) if phase)
    ):
        raise ValueError("`rollouts` must be fewer than the batch")


def _extended(source: Source, changes: Source) -> Source:
    """With a crop bank, `refiner` and `finer` name the first two stages, and `joint` the schedule of every network.

    Model files record their recipes in these words too.
    """
    result = merged(source, changes)
    if "crop_bank" not in result:
        return result
    stages = list(result.get("stages", []))
    for index, name in enumerate(["refiner", "finer"]):
        if changes.get(name) is False:
            del stages[index:]
        elif name in result:
            given = {key.removeprefix("encoder_"): value for key, value in result.pop(name).items()}
            sizes = {key: given[key] for key in ("level", "width", "blocks", "kernel") if key in given}
            stages[index : index + 1] = [{"blocks": 1} | dict(*stages[index : index + 1]) | sizes]
    joint = result.get("schedules", {}).get("joint")
    phases = ["base", "refiner", "forecast", *({"stability"} & set(result.get("schedules", {})))]
    schedules = dict.fromkeys(phases, joint) if joint else {}
    unused = dict.fromkeys(["joint"] if stages else ["joint", "refiner", "forecast"], False)
    return merged(result, {"stages": stages or False, "schedules": schedules | unused})


def parse(source: Source) -> Recipe:
    """A missing or misspelt key raises a ValueError that names it."""
    source = _extended({}, source)
    _check_keys(source, "the recipe", Recipe, but=["source"], also=["parameters"])
    _check_keys(
        source.get("refiner", {}), "`refiner`", RecurrentRefiner, Denoiser, but=["scaling", "periodic"], also=["kind"]
    )
    for stage in source.get("stages", []):
        _check_keys(stage, "a stage", Corrector, but=["scaling", "periodic", "conserved"], also=["corrects", "kept"])
    try:
        data = Data(**source["data"])
        parameters = [Parameter(**entry) for entry in source.get("parameters", [])]
        varies = any(parameter.min < parameter.max for parameter in parameters)
        ranges = [(parameter.min, parameter.max) for parameter in parameters] if varies else []
        equation = None if data.equation is None else EQUATIONS[data.equation]
        equation = at_order(equation, source.get("residual_order", 2))
        problem = Problem(**source["problem"], equation=equation, parameters=parameters)
        parsed: dict[str, Any] = {
            "data": data,
            "problem": problem,
            "scaling": Scaling(
                **source["scaling"], parameters=ranges, steady=problem.dt is None, history=problem.history
            ),
            "patching": Patching(**source["patching"]) if "patching" in source else None,
            "crop_bank": CropBankRecipe(**source["crop_bank"]) if "crop_bank" in source else None,
            "schedules": Schedules(**{name: Schedule(**entry) for name, entry in source["schedules"].items()}),
        }
        plain = {key: value for key, value in source.items() if key != "parameters"}
        recipe = Recipe(**plain | parsed, source=source)
        if recipe.crop_bank:
            _check_crops(recipe, recipe.crop_bank)
        elif recipe.stages or recipe.conserved or recipe.sums or recipe.schedules.stability:
            raise ValueError(
                "`stages`, `conserved`, `sums` and `stability` are for networks that train on a `crop_bank`"
            )
        recipe.pipeline()
        if recipe.gas_floors and (data.equation not in ("euler", "euler-3d") or "recurrence" in recipe.base):
            raise ValueError("`gas_floors` needs the Euler equations, and a base without a recurrence")
    except KeyError as error:
        raise ValueError(f"{error} is missing or unknown") from None
    except TypeError as error:
        raise ValueError(
            re.sub(r".* unexpected keyword argument '(.*?)'.*", r"`\1` is an unknown key", str(error))
        ) from None
    return recipe


def _read(path: Path, extended: tuple[Path, ...] = ()) -> Source:
    if path.resolve() in extended:
        raise ValueError(f"{path} extends itself")
    source = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    parent = source.pop("extends", None)
    return _extended({} if parent is None else _read(path.parent / parent, (*extended, path.resolve())), source)


def load(path: Path) -> Recipe:
    try:
        return parse(_read(path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def specialist(recipe: Recipe, depth: int) -> Recipe:
    """The same base, refiner and schedules, trained for `depth` uniform steps."""
    names = {
        "name": f"{recipe.name}-k{depth}",
        "description": f"The refiner of {recipe.name}, trained for uniform K = {depth} alone",
        "specialist": True,
        "suggested": False,
        "sums": False,
    }
    if not recipe.stages:
        # It allocates nothing, so models that differ only in `gamma` share it.
        changes = {"patching": {"gamma": 1.0}, "refiner": {"max_depth": depth}, "schedules": {"forecast": False}}
        return recipe.varied(names | changes)
    if depth > len(recipe.stages):
        raise ValueError(f"{recipe.name} has {len(recipe.stages)} stage(s), so it has no specialist of depth {depth}")
    return recipe.varied(names | {"stages": list(recipe.stages[:depth])})

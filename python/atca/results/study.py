"""One equation's models: the shipped one, and the variations of its recipe that it is compared with."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from atca.train.recipe import Recipe, Source, load, specialist

SPECIALIST_DEPTHS = (1, 2, 3, 4)
SEEDED_DEPTH = 2
DEEP = 8
"""The greatest depth of the models that are compared at b = 4."""

_GUIDED: Source = {
    "refiner": {"kind": "residual", "max_depth": DEEP, "width": False, "blocks": False, "encoder_kernel": False},
    "schedules": {"refiner": False, "forecast": False},
}
_BASE_ALONE: Source = {"schedules": {"estimator": False, "refiner": False, "forecast": False}}
_DEEP: Source = {"refiner": {"max_depth": DEEP}, "budgets": [2.0, 4.0]}


@dataclass(frozen=True)
class Study:
    main: Recipe
    denoiser: Recipe
    wider_base: Source
    """The sizes of a base that costs about as much as the whole pipeline at a small budget."""
    brief_steps: int
    """The refiner's schedule in the ablations and in the model of depth 8."""
    graded: Source = field(default_factory=dict)
    """What turns a model that gives a patch all of its steps or none into one whose depths follow the difficulties.
    The ablations, the model of depth 8 and the residual-guided one start from that."""
    seeds: list[int] = field(default_factory=list)
    """Further seeds, each of which trains the model and its first two specialists anew."""
    ablations: dict[str, Source] = field(default_factory=dict)
    """Changes to the recipe, by label."""
    estimator_inputs: list[list[str]] = field(default_factory=list)
    gammas: list[float] = field(default_factory=list)
    unseen: str | None = None
    """A parameter's value outside the training range, as NAME=VALUE."""

    def _varied(self, suffix: str, *changes: Source) -> Recipe:
        recipe = self.main.varied({"name": f"{self.main.name}-{suffix}"})
        for change in changes:
            recipe = recipe.varied(change)
        return recipe

    def _brief(self, suffix: str, change: Source) -> Recipe:
        brief = {"schedules": {"refiner": {"steps": self.brief_steps}, "forecast": False}}
        return self._varied(suffix, self.graded, brief, change)

    @property
    def regraded(self) -> list[Recipe]:
        return [self._varied("graded", self.graded, {"schedules": {"forecast": False}})] if self.graded else []

    @property
    def wide(self) -> Recipe:
        return self._varied("wide", _BASE_ALONE, {"base": self.wider_base})

    @property
    def guided(self) -> Recipe:
        return self._varied("rr", self.graded, _GUIDED)

    @property
    def deep(self) -> Recipe:
        return self._brief("deep", _DEEP)

    def seeded(self, seed: int) -> Recipe:
        return self._varied(f"seed-{seed}", {"seed": seed})

    def reading(self, inputs: list[str]) -> Recipe:
        """Only its estimator is measured, so it takes the refiner that needs no training."""
        return self._varied("-".join(inputs), self.graded, _GUIDED, {"estimator": {"reads": inputs}})

    def ablated(self) -> dict[str, Recipe]:
        numbered = enumerate(self.ablations.items())
        return {label: self._brief(f"ablation-{index}", change) for index, (label, change) in numbered}

    def recipes(self) -> list[Recipe]:
        """Every model that the study trains."""
        others = [self.wide, self.denoiser, self.guided, self.deep, *map(self.reading, self.estimator_inputs)]
        seeded = [recipe for one in map(self.seeded, self.seeds) for recipe in (one, *specialists(one)[:SEEDED_DEPTH])]
        return [self.main, *specialists(self.main), *self.regraded, *others, *self.ablated().values(), *seeded]


@dataclass(frozen=True)
class DepthStudy:
    """A recurrent-depth model."""

    main: Recipe
    plain_blocks: int
    """The blocks of the same operator without a recurrence."""
    unet_widths: list[int] = field(default_factory=list)
    """The widths of ACDM's and PDE-Refiner's U-Net. Without them, the plain operator is the only baseline."""

    @property
    def plain(self) -> Recipe:
        base = {"blocks": self.plain_blocks, "recurrence": False}
        return self.main.varied({"name": f"{self.main.name}-plain", "description": "No recurrence", "base": base})

    def recipes(self) -> list[Recipe]:
        return [self.main, self.plain]


@dataclass(frozen=True)
class DepartureStudy:
    """A recurrent-depth model against plain operators, and with each of its departures from the paper undone."""

    main: Recipe
    sides: dict[str, Source]
    """Changes to the recipe, by label. These also train at the least of the `rates`, and for `longer_steps`."""
    departures: dict[str, Source]
    """Changes to `base.recurrence`, by label. They take the rate that is best for the unchanged model."""
    rates: list[float]
    """Each side takes the one with its least validation error."""
    seeds: list[int]
    """The rates are tuned with the first."""
    longer_steps: int
    unet_widths: list[int]
    """The widths of ACDM's U-Net."""

    def recipes(self) -> list[Recipe]:
        """None is exported, since PyTorch measures them."""
        return []


def specialists(recipe: Recipe) -> list[Recipe]:
    return [specialist(recipe, depth) for depth in SPECIALIST_DEPTHS]


AnyStudy = Study | DepthStudy | DepartureStudy


def load_studies(path: Path) -> list[AnyStudy]:
    """Each table of the file is named after a recipe beside it. One with patches names the recipe of its `denoiser`."""

    def study(main: Recipe, table: Source) -> AnyStudy:
        if "departures" in table:
            return DepartureStudy(main, **table)
        if "recurrence" in main.base:
            return DepthStudy(main, **table)
        return Study(main, load(path.with_name(table.pop("denoiser"))), **table)

    tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    return [study(load(path.with_name(f"{name}.toml")), table) for name, table in tables.items()]

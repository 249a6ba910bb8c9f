"""A recipe: the TOML file that says how a model is made."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from atca.equations import Burgers
from atca.nn import Denoiser, Estimator, RecurrentRefiner, Scaling, UNetBase
from atca.pipeline import Parameter, Patching, Pipeline, Problem, Refinement

_REFINERS: dict[str, type[RecurrentRefiner | Denoiser]] = {"recurrent": RecurrentRefiner, "denoising": Denoiser}


@dataclass(frozen=True)
class Data:
    """The arguments of `atca solve`."""

    equation: str
    samples: int
    rollout: int
    closed_samples: int = 0
    """How many training trajectories are solved again on a grid whose last point repeats its first."""


@dataclass(frozen=True)
class Schedule:
    """How long and how fast one stage learns."""

    steps: int
    batch: int
    learning_rate: float


@dataclass(frozen=True)
class Recipe:
    name: str
    description: str
    seed: int
    data: Data
    problem: Problem
    scaling: Scaling
    patching: Patching
    base: dict[str, Any]
    estimator: dict[str, Any]
    refiner: dict[str, Any]
    schedules: dict[str, Schedule]
    budgets: list[float]
    uniform_share: float
    source: dict[str, Any]
    """The file as it was read, which the model records."""
    rounding_noise: float = 0.0

    def pipeline(self) -> Pipeline:
        """The untrained model."""
        shared: dict[str, Any] = {"scaling": self.scaling, "periodic": self.problem.periodic}
        sizes = dict(self.refiner)
        refiner = _REFINERS[sizes.pop("kind")](**shared, **sizes)
        estimator = Estimator(**shared, patch=self.patching.patch, **self.estimator)
        refinement = Refinement(self.problem, self.patching, estimator, refiner)
        return Pipeline(self.problem, UNetBase(**shared, **self.base), refinement)


def load(path: Path) -> Recipe:
    """Reads a recipe. A missing or misspelt key raises a ValueError that names it."""
    with path.open("rb") as file:
        source = tomllib.load(file)
    try:
        data = Data(**source["data"])
        parameters = [Parameter(**entry) for entry in source["parameters"]]
        equation = {"burgers": Burgers}[data.equation]()
        ranges = [(parameter.min, parameter.max) for parameter in parameters]
        parsed: dict[str, Any] = {
            "data": data,
            "problem": Problem(**source["problem"], equation=equation, parameters=parameters),
            "scaling": Scaling(**source["scaling"], parameters=ranges),
            "patching": Patching(**source["patching"]),
            "schedules": {name: Schedule(**source["schedules"][name]) for name in ("base", "estimator", "refiner")},
        }
        plain = {key: value for key, value in source.items() if key != "parameters"}
        recipe = Recipe(**plain | parsed, source=source)
        recipe.pipeline()
    except KeyError as error:
        raise ValueError(f"{path}: {error} is missing or unknown") from None
    except TypeError as error:
        raise ValueError(f"{path}: {error}") from None
    return recipe

"""The table of docs/papers.md on why our ordering differs from RecurrSim's. PyTorch measures its small models."""

from collections.abc import Callable
from functools import partial
from statistics import mean, stdev

import torch
from torch import Tensor

from atca.results.baselines.diffusion import Acdm
from atca.results.measure import Bench, Report
from atca.results.rivals import trained
from atca.results.study import DepartureStudy
from atca.results.table import Lines, Table, digits
from atca.train.losses import relative_error
from atca.train.pairs import Pairs
from atca.train.recipe import Recipe

Measure = Callable[[Recipe], Report]
"""Gives a recipe's `weights`, and its error of one frame on the `validation` and the `test` data, in per cent."""

# ACDM calls its network 20 times for each pair, and neighbouring frames are much alike.
_PAIR_STRIDE = 10


def _report(bench: Bench, recipe: Recipe, model: torch.nn.Module, predict: Callable[[Pairs], Tensor]) -> Report:
    data = bench.directory.data(recipe)
    report: Report = {"weights": sum(weight.numel() for weight in model.parameters())}
    for name, every_pair in (("validation", data.held_out), ("test", data.pairs(bench.test(recipe)))):
        pairs = every_pair[::_PAIR_STRIDE]
        torch.manual_seed(recipe.seed)
        with torch.no_grad():
            report[name] = relative_error(predict(pairs) - pairs.after, pairs.after).item()
    return report


def _operator(bench: Bench, recipe: Recipe) -> Report:
    def measure() -> Report:
        pipeline = bench.directory.training(recipe).run()
        return _report(bench, recipe, pipeline, lambda pairs: pipeline(pairs.before, pairs.params)["u0"])

    return bench.kept(["departures", recipe.key("base")], measure)


def _acdm(bench: Bench, widths: list[int], on_increment: bool, recipe: Recipe) -> Report:
    key = "-".join(map(str, ["ACDM", *widths, on_increment, recipe.key("base")]))

    def measure() -> Report:
        model = trained(bench, recipe, key, lambda: Acdm(recipe.scaling, widths, on_increment))
        return _report(bench, recipe, model, lambda pairs: model(pairs.before, pairs.params.unsqueeze(2)))

    return bench.kept([key], measure)


def _scheduled(recipe: Recipe, **schedule: float) -> Recipe:
    return recipe.varied({"schedules": {"base": schedule}})


def _best_rate(study: DepartureStudy, measure: Measure, recipe: Recipe) -> float:
    first = recipe.varied({"seed": study.seeds[0]})
    return min(study.rates, key=lambda rate: measure(_scheduled(first, learning_rate=rate))["validation"])


def _line(study: DepartureStudy, measure: Measure, recipe: Recipe, rate: float, is_side: bool = False) -> list[str]:
    def over_seeds(one: Recipe) -> str:
        errors = [measure(one.varied({"seed": seed}))["test"] for seed in study.seeds]
        return f"{digits(mean(errors))}±{stdev(errors):.2f}"

    tuned = _scheduled(recipe, learning_rate=rate)
    others = [_scheduled(recipe, learning_rate=min(study.rates)), _scheduled(tuned, steps=study.longer_steps)]
    further = [over_seeds(other) if is_side else "" for other in others]
    return [f"{measure(tuned)['weights'] / 1e3:.0f}K", f"{rate:g}", over_seeds(tuned), *further]


def departures(bench: Bench, study: DepartureStudy) -> Lines:
    operator = partial(_operator, bench)
    for label, change in study.sides.items():
        side = study.main.varied(change)
        yield [label, *_line(study, operator, side, _best_rate(study, operator, side), is_side=True)]
    rate = _best_rate(study, operator, study.main)
    for label, change in study.departures.items():
        yield [f"with {label}", *_line(study, operator, study.main.varied({"base": {"recurrence": change}}), rate)]
    on_frame, on_increment = (partial(_acdm, bench, study.unet_widths, choice) for choice in (False, True))
    rate = _best_rate(study, on_frame, study.main)
    yield ["ACDM", *_line(study, on_frame, study.main, rate)]
    yield ["on the increment", *_line(study, on_increment, study.main, rate)]


DEPARTURE_TABLES = {
    "departures": Table(
        "model | weights | rate | error | at the least rate | trained longer", departures, kind=DepartureStudy
    )
}

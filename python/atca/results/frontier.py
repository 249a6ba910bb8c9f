"""Savings against a baseline. A pair of rows is chosen on validation data and reported on test data."""

from collections.abc import Callable
from dataclasses import dataclass

from atca.results.measure import Bench, Report
from atca.results.study import SPECIALIST_DEPTHS, specialists
from atca.train.recipe import Recipe

BUDGETS = (0.125, 0.1875, 0.25, 0.375, 0.5, 0.625, 0.75, 1, 1.25, 1.5, 2, 2.5, 3)

# The best of many pairs lies at the very edge, so without a margin it would fail on test data half of the time.
_MARGIN = 1.01

Baselines = Callable[[Report], bool]


def is_specialist(row: Report) -> bool:
    return row["mode"] == "against" and row["budget"] > 0


def is_wider_base(row: Report) -> bool:
    return row["mode"] == "against" and row["budget"] == 0


def has_same_weights(row: Report) -> bool:
    return row["mode"] == "uniform" and row["budget"] > 0


@dataclass(frozen=True)
class Pair:
    baseline: Report
    adaptive: Report

    def ratio(self, field: str) -> float:
        """The baseline's figure over the adaptive row's."""
        return self.baseline[field] / self.adaptive[field]


@dataclass(frozen=True)
class Frontier:
    """The rows of `atca eval` on the two sets, by label."""

    validation: dict[str, Report]
    test: dict[str, Report]

    @staticmethod
    def of(bench: Bench, recipe: Recipe, *wide: Recipe, deepest: int | None = None) -> "Frontier":
        most = recipe.refiner["max_depth"]
        depths, budgets = (",".join(str(n) for n in tried if n <= most) for tried in (SPECIALIST_DEPTHS, BUDGETS))
        flags = [f"--uniform={depths}", "--policy=learned,gain", f"--budget={budgets}"]
        rivals, sets = [*specialists(recipe)[:deepest], *wide], (bench.validation(recipe), bench.test(recipe))
        return Frontier(*(by_label(bench.evaluate(recipe, data, *flags, against=rivals)) for data in sets))

    def _pairs(self, kind: Baselines) -> list[Pair]:
        """A baseline counts only if no cheaper one of its kind reaches its error."""
        rows = sorted(self.validation.values(), key=lambda row: row["total_flops"])
        baselines = list(filter(kind, rows))
        best = [row for n, row in enumerate(baselines) if all(row["error"] < other["error"] for other in baselines[:n])]
        return [Pair(baseline, row) for baseline in best for row in rows if row["mode"] == "adaptive"]

    def _best(self, pairs: list[Pair], merit: Callable[[Pair], float]) -> Pair | None:
        if not pairs:
            return None
        chosen = max(pairs, key=merit)
        return Pair(self.test[chosen.baseline["label"]], self.test[chosen.adaptive["label"]])

    def at_matched_error(self, kind: Baselines) -> Pair | None:
        """The largest saving of FLOPs with no more error. A base alone has only its total to compare."""
        pairs = [pair for pair in self._pairs(kind) if pair.ratio("error") >= _MARGIN]
        return self._best(pairs, lambda pair: pair.ratio("refine_flops") or pair.ratio("total_flops"))

    def at_matched_cost(self, kind: Baselines) -> Pair | None:
        """The largest fall in error with no more FLOPs."""
        pairs = [pair for pair in self._pairs(kind) if pair.ratio("total_flops") >= 1]
        return self._best(pairs, lambda pair: pair.ratio("error"))


def by_label(report: Report) -> dict[str, Report]:
    return {row["label"]: row for row in report["rows"]}

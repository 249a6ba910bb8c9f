"""The best saving against a kind of baseline. `atca eval` matches the rows on validation data, and tests the match."""

from collections.abc import Callable
from dataclasses import dataclass

from atca.results.measure import Bench, Report
from atca.results.study import SPECIALIST_DEPTHS, specialists
from atca.train.recipe import Recipe

BUDGETS = (0.125, 0.1875, 0.25, 0.375, 0.5, 0.625, 0.75, 1, 1.25, 1.5, 2, 2.5, 3)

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
    holds: bool = False
    """The test data bears out that the adaptive row has no more error."""

    def ratio(self, field: str) -> float:
        """The baseline's figure over the adaptive row's."""
        return self.baseline[field] / self.adaptive[field]


@dataclass(frozen=True)
class Frontier:
    report: Report
    """The record of `atca eval`."""

    @staticmethod
    def of(bench: Bench, recipe: Recipe, *wide: Recipe, deepest: int | None = None) -> "Frontier":
        most = recipe.refiner["max_depth"]
        depths, budgets = (",".join(str(n) for n in tried if n <= most) for tried in (SPECIALIST_DEPTHS, BUDGETS))
        flags = [f"--uniform={depths}", "--policy=learned,gain", f"--budget={budgets}"]
        # The paper's error is the relative L2, and its costs are FLOPs, so the times may be rough.
        flags += ["--metric=error", "--rounds=1", f"--validation={bench.validation(recipe)}"]
        rivals = [*specialists(recipe)[:deepest], *wide]
        return Frontier(bench.evaluate(recipe, bench.test(recipe), *flags, against=rivals))

    @property
    def test(self) -> dict[str, Report]:
        return by_label(self.report)

    @property
    def validation_errors(self) -> dict[str, float]:
        return self.report["split"]["validation_errors"]

    def _savings(self, kind: Baselines, choice: str) -> list[Report]:
        """A baseline counts only if no cheaper one of its kind reaches its error."""
        savings = [saving for saving in self.report["savings"] if kind(self.test[saving["baseline"]])]
        savings.sort(key=lambda saving: self.test[saving["baseline"]]["total_flops"])
        errors = [self.validation_errors[saving["baseline"]] for saving in savings]
        best = (saving for n, saving in enumerate(savings) if all(errors[n] < error for error in errors[:n]))
        return [saving for saving in best if saving[choice]]

    def at_matched_error(self, kind: Baselines) -> Pair | None:
        """The largest saving of FLOPs with no more error. A base alone has only its total to compare."""
        savings = self._savings(kind, "adaptive")
        best = max(savings, key=lambda one: one["refine_flops_ratio"] or one["total_flops_ratio"], default=None)
        return Pair(self.test[best["baseline"]], self.test[best["adaptive"]], best["holds"]) if best else None

    def at_matched_cost(self, kind: Baselines) -> Pair | None:
        """The largest fall in error with no more FLOPs."""
        savings = self._savings(kind, "at_equal_cost")
        errors = self.validation_errors
        best = max(savings, key=lambda one: errors[one["baseline"]] / errors[one["at_equal_cost"]], default=None)
        return Pair(self.test[best["baseline"]], self.test[best["at_equal_cost"]]) if best else None


def by_label(report: Report) -> dict[str, Report]:
    return {row["label"]: row for row in report["rows"]}

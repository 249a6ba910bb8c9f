"""The tables of docs/papers.md on patches. Each function gives one study's lines of one table."""

from functools import partial

from atca.results.frontier import Frontier, Pair, by_label, has_same_weights, is_specialist, is_wider_base
from atca.results.measure import Bench, Report
from atca.results.pino import pino_error
from atca.results.study import SEEDED_DEPTH, Study
from atca.results.table import Lines, Table, digits, error
from atca.train.recipe import Recipe, specialist

_BASELINES = {"specialists": is_specialist, "same weights": has_same_weights, "wider base": is_wider_base}


def _error_and_cost(row: Report) -> str:
    return f"{error(row)} ({digits(row['total_flops'] / 1e6)})"


def _name(row: Report) -> str:
    """A baseline by its depth, and an adaptive row by its policy and budget."""
    return row["label"] if row["policy"] else f"K={row['budget']:g}"


def _pair(pair: Pair) -> list[str]:
    return [f"{_name(row)}: {error(row)}" for row in (pair.baseline, pair.adaptive)]


def _saving(pair: Pair) -> list[str]:
    ratios = [f"{pair.ratio(field):.2f}×" if pair.baseline[field] else "–" for field in ("refine_flops", "total_flops")]
    return [*ratios, "yes" if pair.holds else "no"]


def _fall(pair: Pair) -> str:
    return f"{1 - 1 / pair.ratio('error'):.1%}"


def matched_error(bench: Bench, study: Study) -> Lines:
    for name, kind in _BASELINES.items():
        pair = Frontier.of(bench, study.main, study.wide).at_matched_error(kind)
        yield [name, *([*_pair(pair), *_saving(pair)] if pair else ["no budget matches it", *["–"] * 4])]


def matched_cost(bench: Bench, study: Study) -> Lines:
    for name, kind in _BASELINES.items():
        pair = Frontier.of(bench, study.main, study.wide).at_matched_cost(kind)
        yield [name, *([*_pair(pair), _fall(pair)] if pair else ["no budget is as cheap", "–", "–"])]


def frontier(bench: Bench, study: Study) -> Lines:
    rows = Frontier.of(bench, study.main, study.wide).test

    def cells(chosen: list[Report]) -> list[str]:
        return [*map(_error_and_cost, chosen), *[""] * (4 - len(chosen))]

    yield ["base, and wider base", *cells([rows["base"], *filter(is_wider_base, rows.values())])]
    for name, kind in (("specialists", is_specialist), ("same weights", has_same_weights)):
        yield [f"{name}, K = 1, 2, 3, 4", *cells(list(filter(kind, rows.values())))]
    for policy in ("learned", "gain"):
        yield [f"{policy}, b = 0.25, 0.5, 1, 2", *cells([rows[f"{policy} b={b}"] for b in (0.25, 0.5, 1, 2)])]


def seeds(bench: Bench, study: Study) -> Lines:
    for recipe in [study.main, *map(study.seeded, study.seeds)] if study.seeds else []:
        found = Frontier.of(bench, recipe, deepest=SEEDED_DEPTH)
        same_error = found.at_matched_error(is_specialist)
        same_cost = found.at_matched_cost(is_specialist)
        errors = [error(found.test[label]) for label in ("base", "learned b=1")]
        saving = _saving(same_error)[::2] if same_error else ["–", "–"]
        yield [str(recipe.seed), *errors, *saving, _fall(same_cost) if same_cost else "–"]


def _at(bench: Bench, recipe: Recipe, budget: int) -> Report:
    return bench.evaluate(recipe, bench.test(recipe), f"--uniform={budget}", f"--budget={budget}")


def _pino(bench: Bench, recipe: Recipe, steps: int) -> str:
    def measure() -> float:
        data = bench.directory.data(recipe)
        validation = data.pairs(bench.validation(recipe))
        test = data.pairs(bench.test(recipe))
        return pino_error(bench.directory.training(recipe).run(), validation, test, steps)

    return digits(100 * bench.kept(["pino", recipe.key("base"), str(steps)], measure))


def policies(budget: int, bench: Bench, study: Study) -> Lines:
    recurrent = study.main if budget == 1 else study.deep
    own, denoised, guided = (by_label(_at(bench, one, budget)) for one in (recurrent, study.denoiser, study.guided))
    simple = [own[f"{policy} b={budget}"] for policy in ("random", "gradient", "residual")]
    learned = [rows[f"learned b={budget}"] for rows in (denoised, guided, own)]
    uniform = [error(own[label]) for label in ("base", f"uniform K={budget}")]
    yield [*uniform, _pino(bench, study.main, budget), *map(error, [*simple, *learned, own[f"oracle b={budget}"]])]


def other_refiners(bench: Bench, study: Study) -> Lines:
    for budget in (1, 4):
        denoised, guided = (by_label(_at(bench, one, budget)) for one in (study.denoiser, study.guided))
        labels = ["base", f"windows K={budget}", f"uniform K={budget}", f"learned b={budget}"]
        yield [str(budget), *(error(denoised[label]) for label in labels), *(error(guided[x]) for x in labels[2:])]


def _rho(report: Report) -> str:
    return next(f"{one['rho']:.2f}" for one in report["spearman"] if one["policy"] == "learned")


def estimator(bench: Bench, study: Study) -> Lines:
    report = bench.evaluate(study.main, bench.test(study.main), "--budget=0,1", "--policy=learned")
    flops = {label: row["refine_flops"] for label, row in by_label(report).items()}
    cost = flops["learned b=0"] / (flops["uniform K=2"] - flops["uniform K=1"])
    best = min(
        row["share_of_base"] for row in Frontier.of(bench, study.main, study.wide).test.values() if row["policy"]
    )
    held = report["concentration"][1]["error"]
    yield [_rho(report), f"{cost:.1%}", f"{held:.0%}", f"{report['decay_rate']:.2f}", f"{1 - best:.0%}"]


def tolerances(bench: Bench, study: Study) -> Lines:
    typical = Frontier.of(bench, study.main, study.wide).validation_errors["learned b=1"]
    asked = ",".join(f"{factor * typical:.2g}" for factor in (1, 2))
    for row in bench.evaluate(
        study.main, bench.test(study.main), "--budget=1", "--policy=gain", f"--tolerance={asked}"
    )["rows"]:
        if found := row["tolerance"]:
            met = "–" if found["met"] is None else f"{found['met']:.0%}"
            yield [f"{found['requested']:g}", f"{row['budget']:.2f}", f"{found['out_of_reach']:.0%}", met]


def ablations(bench: Bench, study: Study) -> Lines:
    def line(label: str, report: Report) -> list[str]:
        rows = {name.removesuffix(", pooled"): row for name, row in by_label(report).items()}
        errors = [error(rows[name]) for name in ("base", "uniform K=1", "learned b=0.5", "learned b=1")]
        return [label, _rho(report), *errors, digits(rows["learned b=1"]["total_flops"] / 1e6)]

    main = study.main
    test = bench.test(study.main)
    flags = ("--uniform=1", "--budget=0.5,1", "--policy=learned")
    if study.ablations or study.graded:
        yield line("as above", bench.evaluate(main, test, *flags))
    for graded in study.regraded:
        yield line("trained with γ = 1 and depths to 4", bench.evaluate(graded, test, *flags))
    if study.ablations:
        yield line("budget pooled over each batch", bench.evaluate(main, test, *flags, "--pooled"))
    for gamma in study.gammas:
        yield line(f"run with γ = {gamma:g}", bench.evaluate(bench.with_gamma(main, gamma), test, *flags))
    for label, recipe in study.ablated().items():
        yield line(label, bench.evaluate(recipe, test, *flags))
    for inputs in study.estimator_inputs:
        yield [
            f"estimator reads {', '.join(inputs)}",
            _rho(bench.evaluate(study.reading(inputs), test, *flags)),
            *["–"] * 5,
        ]


def unseen(bench: Bench, study: Study) -> Lines:
    if study.unseen is None:
        return
    rivals = [specialist(study.main, k) for k in (1, 2, 3)]
    flags = ("--uniform=1,2,3", "--budget=1,2,3", "--policy=learned")
    report = bench.evaluate(study.main, bench.test(study.main, study.unseen), *flags, against=rivals)
    rows = by_label(report)
    for depth, rival in enumerate(filter(is_specialist, report["rows"]), start=1):
        compared = [rows["base"], rows[f"uniform K={depth}"], rival, rows[f"learned b={depth}"]]
        yield [study.unseen, str(depth), _rho(report), *map(error, compared)]


def rollouts(bench: Bench, study: Study) -> Lines:
    if study.main.problem.dt is None:
        return
    frames = study.main.data.rollout
    rivals = [specialist(study.main, depth) for depth in (1, 2)]
    flags = [f"--rollout={frames}", "--uniform=1,2", "--budget=0.5,1", "--carry=0.5", "--over-rollout"]
    base, *rows = bench.evaluate(study.main, bench.test(study.main), *flags, against=rivals)["rows"]
    uniform = rows[:2]
    half = rows[2:5]
    one = rows[5:8]
    special = rows[8:]
    lines = {
        "0.5": [None, None, *half],
        "1": [uniform[0], special[0], *one],
        "2": [uniform[1], special[1], *[None] * 3],
    }
    for steps, line in lines.items():
        yield [str(frames), steps, error(base), *(_error_and_cost(row) if row else "–" for row in line)]


def classical(bench: Bench, study: Study) -> Lines:
    found = Frontier.of(bench, study.main, study.wide)
    pair = found.at_matched_error(is_specialist)
    row = pair.adaptive if pair else found.test["learned b=1"]
    solved = bench.classical(study.main, row["error"])
    yield [
        error(row),
        *([str(solved[0]), digits(100 * solved[1]), digits(solved[2])] if solved else ["none", "–", "–"]),
    ]


_POLICIES = "base | uniform | PINO | random | gradient | residual | DR | RR | recurrent | oracle"
TABLES = {
    "matched error": Table("against | baseline | adaptive | refinement | total | holds", matched_error),
    "matched cost": Table("against | baseline | adaptive | less error", matched_cost),
    "frontier": Table("rows | | | |", frontier),
    "seeds": Table("seed | base | b = 1 | refinement FLOPs | holds | less error at matched cost", seeds),
    "budget 1": Table(_POLICIES, partial(policies, 1)),
    "budget 4": Table(_POLICIES, partial(policies, 4)),
    "other refiners": Table("steps | base | DR, windows | DR, whole field | DR | RR, whole field | RR", other_refiners),
    "estimator": Table("ρ | cost in steps | worst quarter | β | error removed", estimator),
    "tolerances": Table("tolerance | mean steps | out of reach | met on the rest", tolerances),
    "ablations": Table("change | ρ | base | K = 1 | b = 0.5 | b = 1 | MFLOP at b = 1", ablations),
    "unseen": Table("parameter | steps | ρ | base | same weights | specialist | adaptive", unseen),
    "rollouts": Table("frames | steps | base | same weights | specialist | adaptive | carried | one budget", rollouts),
    "classical": Table("model's error | `--refine` | solver's error | solver ms", classical, timed=True),
}

"""The tables of docs/papers.md on recurrent depth."""

from atca.results.frontier import by_label
from atca.results.measure import Bench, Report
from atca.results.rivals import RIVALS, rival_row
from atca.results.study import DepthStudy
from atca.results.table import Lines, Table, digits, error

_DEPTHS = (1, 2, 3, 4, 6, 8, 12, 24, 48)
_UNIFORM = f"--uniform={','.join(map(str, _DEPTHS))}"
_TOLERANCES = [f"{10 ** (-step / 10):.2g}" for step in range(5, 41)]
_MATCHED_DEPTHS = (4, 6, 8)


def _mse(row: Report) -> str:
    return "–" if row["mse"] is None else f"{row['mse']:.2e}"


def _rollouts(bench: Bench, study: DepthStudy) -> list[Report]:
    return bench.evaluate(study.main, bench.test(study.main), _UNIFORM, against=[study.plain])["rows"]


def depths(bench: Bench, study: DepthStudy) -> Lines:
    yield ["one frame, %", *map(error, bench.step_errors(study.main, bench.test(study.main), _UNIFORM)["rows"])]
    yield ["rollout, %", *map(error, _rollouts(bench, study)[:-1])]


def baselines(bench: Bench, study: DepthStudy) -> Lines:
    rows = _rollouts(bench, study)
    kind = {"fno": "FNO", "vit": "ViT"}[study.main.base["kind"]]
    recurrent = rows[_DEPTHS.index(study.main.base["recurrence"]["depth"])]
    named = {
        f"Recurr{kind}": recurrent | {"weights": bench.weights(study.main)},
        kind: rows[-1] | {"weights": bench.weights(study.plain)},
    }
    for name, row in (named | {name: rival_row(bench, study, name) for name in RIVALS if study.unet_widths}).items():
        horizons = ["–" if row[key] is None else digits(row[key]) for key in ("mean_horizon", "worst_horizon")]
        yield [name, f"{row['weights'] / 1e3:.0f}K", error(row), _mse(row), *horizons]


def early_stopping(bench: Bench, study: DepthStudy) -> Lines:
    flags = [_UNIFORM, f"--tolerance={','.join(_TOLERANCES)}"]
    tried = by_label(bench.step_errors(study.main, bench.validation(study.main), *flags))
    for depth in _MATCHED_DEPTHS:
        matching = (
            one
            for one in _TOLERANCES
            if tried[f"tolerance {one}"]["error"] <= 1.001 * tried[f"uniform K={depth}"]["error"]
        )
        if (tolerance := next(matching, None)) is None:
            continue
        efforts = [f"--uniform={depth}", f"--tolerance={tolerance}"]
        fixed, stopped = bench.step_errors(study.main, bench.test(study.main), *efforts)["rows"]
        errors = [f"{100 * row['error']:#.4g}" for row in (fixed, stopped)]
        saving = fixed["total_flops"] / stopped["total_flops"]
        yield [str(depth), errors[0], tolerance, errors[1], f"{stopped['budget']:.2f}", f"{saving:.2f}×"]


DEPTH_TABLES = {
    "depths": Table(f"error | K = {' | '.join(map(str, _DEPTHS))}", depths, kind=DepthStudy),
    "baselines": Table("model | weights | error, % | MSE | horizon | worst", baselines, kind=DepthStudy),
    "early stopping": Table("K | error | tolerance | error | mean steps | FLOPs", early_stopping, kind=DepthStudy),
}

"""Scores a model on a data file. Under torchrun, each rank takes a share of the samples on a device of its own."""

import argparse
import json
import math
import sys
import warnings
from typing import Any

import numpy as np

from atca import _native
from atca._datafile import DataFile
from atca.distributed import ranks
from atca.engine import Engine

Effort = dict[str, Any]

# The cells of a batch: enough to fill a device, without needing much memory.
_BATCH_CELLS = 1 << 18
_COLUMNS = ("relative_l2", "rmse", "nrmse", "crmse", "max_error", "brmse", "frmse_low", "frmse_mid", "frmse_high")


def _forcing(engine: Engine, file: DataFile, samples: range, steps: int) -> dict[str, Any]:
    """Each forcing channel as `[sample, step, *space]`."""
    stored = [channel for channel in engine.field["channels"] if channel["role"] != "diagnostic"]
    forced = {channel["name"]: index for index, channel in enumerate(stored) if channel["role"] == "forcing"}
    if not forced:
        return {}
    frames = file.frames(samples, range(file.history - 1, file.history - 1 + steps))
    return {name: frames[:, :, index] for name, index in forced.items()}


def _score(engine: Engine, file: DataFile, shard: range, effort: Effort, rollout: int | None, seed: int) -> str:
    """The sums of one shard. Without a `rollout`, each step starts from the truth, and all count as the first frame."""
    scores = _native.Scores()
    size = max(1, _BATCH_CELLS // math.prod(file.grid))
    for samples in (shard[first : first + size] for first in range(0, len(shard), size)):
        settings: Effort = effort | {
            "parameters": {name: each[samples] for name, each in file.parameters.items()},
            "seed": seed,
        }
        if rollout:
            forcing = _forcing(engine, file, samples, rollout)
            found = engine.rollout(
                file.first_inputs(samples), rollout, forcing=forcing, position=(samples.start, 0), **settings
            )
        for step in range(rollout or file.steps):
            if rollout:
                prediction = np.ascontiguousarray(found.prediction[:, step])
            else:
                fields = file.inputs(file.frames(samples, range(step, step + file.history)))[:, 0]
                prediction = engine.predict(fields, position=(samples.start, step), **settings).prediction
            scores.add_frame(step if rollout else 0, prediction, file.truths(samples, range(step, step + 1))[:, 0])
    return scores.state()


def evaluate(args: argparse.Namespace, flags: list[str]) -> dict[str, Any]:
    """Every rank gets the same report."""
    on_gpu = args.device == "cuda" or (args.device == "auto" and _native.gpu_count() > 0)
    device = f"cuda:{ranks.local_rank()}" if on_gpu else "cpu"
    engine = Engine(
        args.model, device, precision=args.precision, threads=args.threads, regardless="--regardless" in flags
    )
    file = DataFile(args.data, flags, args.model)
    if args.rollout is not None and file.steady and args.rollout > 1:
        raise ValueError(f"{args.data} holds a steady problem, so it has no rollout")
    if args.rollout is not None and not 1 <= args.rollout <= file.steps:
        raise ValueError(f"the trajectories allow a rollout of 1 to {file.steps} frames, and not {args.rollout}")
    efforts: dict[str, Effort] = {f"uniform K={depth}": {"uniform": depth} for depth in args.uniform}
    efforts |= {f"{args.policy} b={budget:g}": {"budget": budget, "policy": args.policy} for budget in args.budget}
    efforts |= {f"threshold {value:g}": {"threshold": value, "policy": args.policy} for value in args.threshold}

    first, end = (file.samples * rank // ranks.count() for rank in (ranks.rank(), ranks.rank() + 1))
    rows = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for label, effort in (efforts or {"default": {}}).items():
            merged = _native.Scores()
            for state in ranks.gathered(_score(engine, file, range(first, end), effort, args.rollout, args.seed)):
                merged.merge(state)
            rows.append({"label": label, "scores": json.loads(merged.summary(file.channel_names))})
    notes = ranks.gathered([*file.warnings, *dict.fromkeys(str(warning.message) for warning in caught)])
    return {
        "model": engine.name,
        "devices": ranks.gathered(engine.device),
        "precision": engine.precision,
        "samples": file.samples,
        "frames": args.rollout or file.steps,
        "warnings": list(dict.fromkeys(note for own in notes for note in own)),
        "rows": rows,
    }


def _text(report: dict[str, Any]) -> str:
    lines = [f"{'':16}" + "".join(f"{name:>12}" for name in _COLUMNS)]
    for row in report["rows"]:
        cells = ("-" if row["scores"][name] is None else f"{row['scores'][name]:.3e}" for name in _COLUMNS)
        lines.append(f"{row['label']:16}" + "".join(f"{cell:>12}" for cell in cells))
    sizes = f"{report['samples']} samples of {report['frames']} predicted frames"
    return "\n".join([f"{report['model']}: {sizes}, on {', '.join(report['devices'])}", *lines])


def main() -> None:
    epilog = "The flags that read a file, such as --samples and --variable, are those of `atca eval`."
    parser = argparse.ArgumentParser("python -m atca.evaluate", description=__doc__, epilog=epilog, allow_abbrev=False)
    parser.add_argument("model", help="a shipped model's name, or a model file")
    parser.add_argument("--data", required=True, metavar="FILE")
    parser.add_argument("--uniform", type=lambda text: [*map(int, text.split(","))], default=[], metavar="K,..")
    parser.add_argument("--budget", type=lambda text: [*map(float, text.split(","))], default=[], metavar="B,..")
    parser.add_argument("--threshold", type=lambda text: [*map(float, text.split(","))], default=[], metavar="T,..")
    parser.add_argument("--policy", default="learned")
    parser.add_argument("--rollout", type=int, metavar="N", help="score rollouts of N frames, in place of single steps")
    parser.add_argument(
        "--device", choices=["auto", "cuda", "cpu"], default="auto", help="a rank takes its local rank's GPU"
    )
    parser.add_argument("--precision")
    parser.add_argument("--threads", type=int, help="of each rank [default: all cores]")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args, flags = parser.parse_known_args()
    try:
        # Only small sums travel, so gloo serves on GPUs too.
        with ranks.joined("gloo"):
            report = evaluate(args, flags)
            prints = ranks.rank() == 0
    except (OSError, ValueError, RuntimeError, MemoryError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    if prints:
        sys.stderr.writelines(f"warning: {warning}\n" for warning in report["warnings"])
        print(json.dumps(report, indent=2) if args.json else _text(report))


if __name__ == "__main__":
    main()

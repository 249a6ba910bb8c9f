"""Times the engine beside PyTorch and ONNX Runtime: the same weights, input and threads, with outputs checked equal."""

import argparse
import contextlib
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from atca.measuring.runtimes import PEERS, Runtime, write_onnx
from atca.nn.pipeline import Pipeline
from atca.peers import forms, frontier, layers, models, operators, pipelines
from atca.peers.engine import Engine, PeerError
from atca.peers.presets import PRESETS, Preset
from atca.peers.race import race


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def positives(text: str) -> list[int]:
    return [positive(part) for part in text.split(",")]


_SEEDED = [name for name, preset in PRESETS.items() if isinstance(preset, Preset)]


def arguments(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m atca.peers", description=__doc__)
    add = parser.add_argument
    add(
        "subject",
        nargs="?",
        default="synthetic-small",
        choices=[*_SEEDED, *frontier.GRIDS, "layers", "models", *operators.OPERATORS],
        help="a preset, a trained model against its rivals, single layers, exported models, an FNO or a RecurrUPT",
    )
    add("--device", choices=list(PEERS), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--peers", type=lambda text: text.split(","), metavar="NAME,..", help=f"default: all of {PEERS}")
    add("--only", nargs="+", choices=models.NAMES, default=models.NAMES, metavar="NAME", help=f"of {models.NAMES}")
    add("--size", nargs="+", choices=models.SIZES, default=models.SIZES, help="the grids of exported models")
    add("--batch", type=positives, default=[1], metavar="N,..")
    add("--halo", type=positives, default=[], metavar="CELLS,..", help="also time isolated patches with these halos")
    add("--grid", type=positive, metavar="CELLS", help="the grid's side; default: a trained model's own, or 128")
    add("--pairs", type=positive, default=8, metavar="N", help="measure a trained model's errors on N pairs of frames")
    add("--epilogue", action="store_true", help="give single layers the bias, sums and GELU of a refiner's step")
    add("--walls", action="store_true", help="pad with zeros, which spares the peers their copies for periodic padding")
    add("--rounds", type=positive, default=11, metavar="N")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)), metavar="N")
    add("--engine", default="atca", metavar="BINARY")
    add("--onnx", type=Path, metavar="FILE", help="write the base and four uniform steps as ONNX, and time nothing")
    add("--json", action="store_true")
    add(
        "--rehearse", action="store_true", help="keep the peers on the CPU and the layers tiny, for the stand-in driver"
    )
    args = parser.parse_args(words)
    args.grid = args.grid or (frontier.GRIDS | operators.GRIDS).get(args.subject, 128)
    if unknown := [name for name in args.peers or [] if name not in PEERS[args.device]]:
        parser.error(f"{unknown[0]} is not a peer on {args.device}; choose from {', '.join(PEERS[args.device])}")
    if args.grid % 16 or args.grid < 32 or any(halo > 16 for halo in args.halo):
        parser.error("patches are 16 cells wide, so the grid must be 32, 48, 64 and so on, and a halo at most 16")
    if args.onnx and args.subject not in PRESETS:
        parser.error("--onnx writes a preset")
    if args.subject in operators.OPERATORS:
        if "onnxruntime" in (args.peers or []):
            parser.error(f"the {args.subject.upper()}'s peers are PyTorch's")
        args.peers = args.peers or [name for name in PEERS[args.device] if name != "onnxruntime"]
    return args


def _pipeline(args: argparse.Namespace) -> Pipeline:
    return PRESETS[args.subject].pipeline(args.grid, periodic=not args.walls)


def _export(args: argparse.Namespace) -> dict[str, Any]:
    pipeline = _pipeline(args)
    assert pipeline.refinement
    whole = forms.for_speed(forms.Whole(pipeline.base, forms.Uniform(pipeline.refinement, pipelines.DEPTH)))
    with tempfile.TemporaryDirectory(dir=args.onnx.parent) as folder:
        write_onnx(whole, [torch.rand(args.batch[0], 1, args.grid, args.grid)], Path(folder) / "draft.onnx")
        (Path(folder) / "draft.onnx").replace(args.onnx)
    return {"wrote": str(args.onnx)}


def _measure(args: argparse.Namespace, engine: Engine) -> dict[str, Any]:
    device = torch.device("cpu" if args.rehearse else args.device)
    runtimes = [Runtime(peer, device) for peer in args.peers or PEERS[args.device]]
    rows = []
    ratios = []
    summary = {}
    pauses = args.device == "cpu"
    if args.subject == "layers":
        for size in [(16, 8)] if args.rehearse else layers.SIZES:
            contenders = list(layers.contenders(engine, runtimes, size, args.batch, args.epilogue))
            rows += race(contenders, args.rounds, "layer_ms", pauses)
        ratios = layers.ratios(rows)
        summary = layers.summary(ratios)
    elif args.subject == "models":
        for name, grid, batch in itertools.product(args.only, args.size, args.batch):
            timed = race(list(models.contenders(engine, runtimes, name, grid, batch)), args.rounds, "total_ms", pauses)
            rows += timed
            ratios.append(models.ratio(timed))
    elif args.subject in operators.OPERATORS:
        for batch in args.batch:
            contenders = list(operators.contenders(engine, runtimes, args.subject, args.grid, batch))
            timed = race(contenders, args.rounds, "total_ms", pauses)
            rows = rows + timed
            ratios = [*ratios, operators.ratio(timed)]
    elif args.subject in frontier.GRIDS:
        flags = [f"--pairs={args.pairs}", f"--rounds={args.rounds}", *(f"--batch={batch}" for batch in args.batch)]
        rows, ratios = frontier.measure(engine, runtimes, args.subject, args.grid, flags)
    else:
        comparison = pipelines.Comparison(engine, runtimes, _pipeline(args), args.halo)
        for batch in args.batch:
            timed = race(list(comparison.contenders(batch)), args.rounds, "refine_ms", pauses)
            rows = rows + timed
            ratios = ratios + pipelines.ratios(timed)
    setting = {name: value for name, value in engine.setting.items() if name not in ("model", "grid", "patch", "halo")}
    versions = {"torch": torch.__version__, "cudnn": torch.backends.cudnn.version() if device.type == "cuda" else None}
    return {"subject": args.subject, **setting, **versions, **summary, "rows": rows, "ratios": ratios}


def _compare(args: argparse.Namespace) -> dict[str, Any]:
    if args.device == "cuda" and not args.rehearse and not torch.cuda.is_available():
        raise PeerError("this PyTorch sees no GPU; use --device cpu")
    command = [args.engine, f"--device={args.device}", f"--threads={args.threads}", *["--tune"] * (not args.rehearse)]
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Engine(command, Path(folder))) as engine:
        return _measure(args, engine)


def _table(records: Sequence[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for record in records for name in record))
    values = [names, *([record.get(name, "-") for name in names] for record in records)]
    cells = [[f"{value:.4g}" if isinstance(value, float) else str(value) for value in line] for line in values]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def main() -> None:
    args = arguments(sys.argv[1:])
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    try:
        # Exporters and compilers print as they work.
        with contextlib.redirect_stdout(sys.stderr):
            report = _export(args) if args.onnx else _compare(args)
    except (PeerError, OSError) as error:
        sys.exit(f"error: {error}")
    except ImportError as error:
        sys.exit(f"error: {error}; install the extra `atca[peers]`, or leave that peer out of --peers")
    if args.json:
        print(json.dumps(report, indent=1))
        return
    for name, value in report.items():
        if value is not None:
            print(f"\n{_table(value)}" if isinstance(value, list) else f"{name}: {value}")


if __name__ == "__main__":
    main()

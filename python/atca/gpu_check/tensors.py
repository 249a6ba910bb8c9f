"""Passes CUDA tensors through the engine by DLPack. Each result must have the bits of one that went by the host."""

import argparse
import json
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from atca import Engine, _native
from atca.gpu_check.libraries import Driver, Library, Torch, Values

_MODEL = "burgers"


def _fields(samples: int) -> Values:
    cells = np.linspace(-np.pi, np.pi, 256, endpoint=False)
    return np.sin(cells + samples * np.arange(1, samples + 1)[:, None, None]).astype(np.float32)


def _expect(library: Library, tensor: Any, expected: Values) -> None:
    np.testing.assert_array_equal(library.download(tensor), expected, strict=True)


def on_the_default_stream(library: Library, engine: Engine) -> None:
    fields = _fields(2)
    result = library.from_dlpack(engine.predict(library.upload(fields)).prediction)
    _expect(library, result, engine.predict(fields).prediction)


def on_a_side_stream(library: Library, engine: Engine) -> None:
    with library.side_stream():
        on_the_default_stream(library, engine)


def into_a_given_tensor(library: Library, engine: Engine) -> None:
    fields = _fields(1)
    with library.side_stream():
        out = library.upload(np.zeros_like(fields))
        engine.predict(library.upload(fields), out=out)
        _expect(library, out, engine.predict(fields).prediction)


def dropped_before_it_is_read(library: Library, engine: Engine) -> None:
    """The next result would take the memory of one that was freed too early."""
    fields = _fields(1)
    other = library.upload(-fields)
    library.synchronize()
    with library.side_stream():
        copy = library.copy(library.from_dlpack(engine.predict(library.upload(fields)).prediction))
        # Another thread has another stream, so its prediction does not wait for the copy.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(engine.predict, other).result()
        _expect(library, copy, engine.predict(fields).prediction)


def from_two_threads(library: Library, engine: Engine) -> None:
    """One thread plans new shapes while the other drops results and synchronises the whole device."""

    def plan() -> None:
        own = Engine(_MODEL, engine.device)
        with library.side_stream():
            for samples in range(1, 7):
                fields = _fields(samples)
                result = library.from_dlpack(own.predict(library.upload(fields), uniform=0).prediction)
                _expect(library, result, own.predict(fields, uniform=0).prediction)

    tensor = library.upload(_fields(1))
    with ThreadPoolExecutor(1) as pool:
        planning = pool.submit(plan)
        while not planning.done():
            library.from_dlpack(engine.predict(tensor, uniform=0).prediction)
            for _ in range(100):
                library.synchronize()
        planning.result()


def on_two_devices_in_turn(library: Library, engine: Engine) -> None:
    """The first device stays the current one throughout."""
    fields = _fields(1)
    with library.on_device(0):
        engines = [engine, Engine(_MODEL, "cuda:1")]
        devices = [library.current_device()]
        for ordinal in (1, 0, 1):
            with library.on_device(ordinal):
                tensor = library.upload(fields)
            result = engines[ordinal].predict(tensor).prediction
            expected = engines[ordinal].predict(fields).prediction
            devices.append(library.current_device())
            with library.on_device(ordinal):
                _expect(library, library.from_dlpack(result), expected)
        del engines, result
        np.testing.assert_array_equal([*devices, library.current_device()], 0, "the current device has changed")


def _check(case: Callable[[Library, Engine], None], library: Library, engine: Engine) -> dict[str, Any]:
    fault = None
    try:
        case(library, engine)
    except Exception:
        fault = traceback.format_exc()
        print(fault, file=sys.stderr, flush=True)
    return {"case": case.__name__.replace("_", " "), "fault": fault, "passed": fault is None}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m atca.gpu_check.tensors", description=__doc__)
    parser.add_argument("--device", choices=["cuda"], default="cuda")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--journal", type=Path, metavar="FILE", help="append each check here as soon as it ends")
    parser.add_argument("--rehearse", action="store_true", help="use the driver's own calls in place of PyTorch")
    args = parser.parse_args()

    library: Library = Driver() if args.rehearse else Torch()
    engine = Engine(_MODEL, args.device)
    cases = [on_the_default_stream, on_a_side_stream, into_a_given_tensor, dropped_before_it_is_read, from_two_threads]
    if _native.gpu_count() > 1:
        cases.append(on_two_devices_in_turn)
    if not args.rehearse:
        from atca.gpu_check.modules import CASES

        cases += CASES
    checks = []
    for case in cases:
        checks.append(_check(case, library, engine))
        if args.journal:
            with args.journal.open("a") as journal:
                print(json.dumps(checks[-1]), file=journal)
    passed = sum(check["passed"] for check in checks)
    report = {"library": library.name, "passed": passed, "failed": len(checks) - passed, "checks": checks}
    print(json.dumps(report, indent=1) if args.json else f"{library.name}: {passed} passed, {report['failed']} failed")
    sys.exit(1 if report["failed"] else 0)


if __name__ == "__main__":
    main()

"""What a benchmark needs to know of an export, so that a module is not beaten merely for being slow in the engine."""

import contextlib
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from atca.engine import Engine
from atca.exporting.checking import Comparison
from atca.exporting.signature import Signature

# A shorter time is mostly that of Python's call.
_LEAST_MS = 1.0
# Another thread's CPU time is counted only every few milliseconds.
_TIMING_SECONDS = 0.05
_NOTABLE_SLOWDOWN = 1.5


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def times(comparison: Comparison) -> dict[str, float] | None:
    """Times one sample of the example in the engine and in the module, unless that is too quick to tell.

    Each has one thread, and the CPU's time counts, so other work on the machine changes little.
    """
    field = comparison.field[:1]
    values = comparison.values[:1]
    engine = Engine(comparison.path, "cpu", threads=1)
    parameters = {one.name: column.numpy() for one, column in zip(comparison.parameters, values.T, strict=True)}
    oracle = comparison.oracle
    arguments = oracle.signature.arguments(field, values, oracle.example)
    with threads(1):
        engine_ms = _cpu_ms(lambda: engine.predict(field.numpy(), parameters=parameters), _LEAST_MS)
        if engine_ms < _LEAST_MS:
            return None
        return {"engine_ms": engine_ms, "module_ms": _cpu_ms(lambda: oracle.module(*arguments), 0.0)}


def _cpu_ms(call: Callable[[], object], least_ms: float) -> float:
    """A call that is plainly quicker than `least_ms` is timed once, by the wall's clock."""
    call()
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    call()
    if (wall_ms := 1e3 * (time.perf_counter() - wall_start)) < least_ms:
        return wall_ms
    calls = 1
    while time.process_time() - cpu_start < _TIMING_SECONDS:
        call()
        calls += 1
    return 1e3 * (time.process_time() - cpu_start) / calls


def slowdown_warning(label: str, timed: dict[str, float] | None) -> str | None:
    if timed is None or timed["engine_ms"] < _NOTABLE_SLOWDOWN * timed["module_ms"]:
        return None
    return (
        f"{label} takes {timed['engine_ms']:.3g} ms in the engine and {timed['module_ms']:.3g} ms in PyTorch, on one "
        "CPU thread. To measure a speed-up over it fairly, give atca.bench the module itself as `against`"
    )


@dataclass(frozen=True)
class Exported:
    """A module's latest export."""

    path: Path
    signature: Signature
    example: list[Any]
    checksums: tuple[int, int]

    @staticmethod
    def note(module: nn.Module, path: Path, signature: Signature, example: list[Any]) -> None:
        first = [one[:1].clone() if isinstance(one, Tensor) else one for one in example]
        _EXPORTED[module] = Exported(path.resolve(), signature, first, _checksums(module, path))

    @staticmethod
    def of(module: nn.Module) -> "Exported | None":
        """There is none if the module's weights or the file have changed since."""
        known = _EXPORTED.get(module)
        return known if known and known.path.exists() and known.checksums == _checksums(module, known.path) else None

    def arguments(self, batch: int, grid: tuple[int, ...]) -> list[Any]:
        """Stretches the example to a batch and a grid."""
        field = nn.functional.interpolate(self.signature.field(self.example), grid)
        values = self.signature.values(self.example)
        return self.signature.arguments(torch.cat([field] * batch), torch.cat([values] * batch), self.example)


_EXPORTED = weakref.WeakKeyDictionary[nn.Module, Exported]()


def _checksums(module: nn.Module, path: Path) -> tuple[int, int]:
    weights = 0
    for tensor in (*module.parameters(), *module.buffers()):
        values = tensor.detach().cpu().resolve_conj().flatten().contiguous()
        weights = zlib.crc32(values.view(torch.uint8).numpy().data, weights)
    return weights, zlib.crc32(path.read_bytes())

"""A user's PyTorch module as a rival: its errors come from its export, and it is also timed in PyTorch itself."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from atca import _native
from atca.engine import Engine
from atca.exporting import export, twin_of
from atca.exporting.rivalry import Exported, threads
from atca.measuring.records import Peer
from atca.measuring.runtimes import Runtime


@contextlib.contextmanager
def module_rival(
    module: nn.Module, model: str | PathLike[str], flags: Mapping[str, Any]
) -> Iterator[tuple[Path, Peer]]:
    """Gives the module's model file, and its timer. PyTorch gets the engine's device and threads."""
    with tempfile.TemporaryDirectory() as folder, threads(flags.get("threads") or len(os.sched_getaffinity(0))):
        exported = Exported.of(module) or _export_like(model, module, Path(folder))
        device = _device(str(flags.get("device") or "auto"))
        twin = twin_of(module).to(device)
        dtype = torch.bfloat16 if flags.get("precision") == "bf16" else torch.float16
        is_narrow = device.type == "cuda" and flags.get("precision") != "f32"

        @functools.lru_cache(maxsize=1)
        def arguments(batch: int, grid: tuple[int, ...]) -> list[Any]:
            return [one.to(device) if isinstance(one, Tensor) else one for one in exported.arguments(batch, grid)]

        def time(batch: int, grid: tuple[int, ...]) -> float:
            given = arguments(batch, grid)
            with torch.no_grad(), torch.autocast(device.type, dtype, enabled=is_narrow):
                return Runtime("eager", device).time(lambda: twin(*given))

        yield exported.path, time


def _export_like(model: str | PathLike[str], module: nn.Module, folder: Path) -> Exported:
    like = Engine(model, "cpu")
    example = 0.5 + torch.rand(1, like.channels, *like.grid, generator=torch.Generator().manual_seed(0))
    layout: dict[str, Any] = {"dt": like.dt, "history": like.history, "static": like.static}
    try:
        export(module, example, folder / "rival.safetensors", name=type(module).__name__, **layout)
    except (TypeError, RuntimeError) as cause:
        raise ValueError(
            f"{type(module).__name__} does not run on {list(example.shape)}, as {like.name} does: {cause}. If it takes "
            "other arguments, first give it to atca.export with an example of them, and again after it has changed"
        ) from cause
    exported = Exported.of(module)
    assert exported is not None
    return exported


def _device(name: str) -> torch.device:
    if not (name.startswith("cuda") or (name == "auto" and _native.gpu_count() > 0)):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ValueError("the engine would run on a GPU that this PyTorch does not see; give device='cpu' to both")
    return torch.device("cuda" if name == "auto" else name)

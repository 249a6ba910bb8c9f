"""Exports a PyTorch module that was not written for the engine (docs/export.md)."""

import copy
import math
import operator
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from atca.exporting import modelfile, rivalry
from atca.exporting.checking import Comparison, MismatchError
from atca.exporting.field import Field
from atca.exporting.folding import folded
from atca.exporting.lowering import Graph, UnsupportedError
from atca.exporting.lowering.builder import Builder
from atca.exporting.lowering.layout import RefusalError
from atca.exporting.lowering.walk import walk
from atca.exporting.oracle import Oracle, tensors_in
from atca.exporting.signature import signatures

__all__ = ["MismatchError", "UnsupportedError", "export"]


def export(
    module: nn.Module,
    example: Tensor | tuple[Any, ...],
    path: str | PathLike[str],
    *,
    name: str | None = None,
    output: int | str | None = None,
    dt: float | None = None,
    history: int = 1,
    static: int = 0,
    periodic: bool | Sequence[bool] = False,
    parameters: Mapping[str, tuple[float, float]] | None = None,
    channels: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    forcing: Sequence[str] = (),
    diagnostics: Sequence[str] = (),
    units: Mapping[str, str] | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    vectors: Sequence[Sequence[str]] = (),
    axes: Sequence[str] | None = None,
    cell_size: float | Sequence[float] | None = None,
    length_unit: str | None = None,
    time_unit: str | None = None,
    fixed: Mapping[str, float] | None = None,
) -> None:
    """Writes `module`, as it computes in eval mode, to the model file `path`.

    `example` is a typical batch: a tensor, or a tuple of the arguments of `forward`. Whatever their layout, the engine
    takes `[sample, channel, *space]`, with the channels of the fields in order. Tensors of `[sample]` or `[sample, k]`
    beside a field are the equation's parameters, and `parameters` gives the name and the trained range of each.

    If the module returns several tensors, `output` chooses one by its position, its key or its field's name.

    A model that steps in time needs `dt` to roll out. Its channels are `history` frames, oldest first, and then
    `static` channels that never change, such as a mask. Its output is one frame.

    The other arguments describe the field, and data is held against them. `channels` names those of a frame and then
    those that are only read, of which `forcing` lists the ones that are given anew for each frame. `diagnostics` names
    further channels at the end of the output, which are not fed back, and `outputs` those of a steady model. `units`
    and `ranges` are by name, and each of `vectors` names a component for each axis. `axes` says which of x, y and z
    each axis is. `fixed` holds the numbers that had one value in training.

    Raises `UnsupportedError` if the engine lacks an op, and `MismatchError` if its output differs from the module's.
    Then nothing is written. The module is never changed.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"export takes a live torch.nn.Module, not {type(module).__name__}. It opens no checkpoint, since "
            "unpickling one can run code: build the module, load its weights yourself, and pass the module"
        )
    path = Path(path)
    label = type(module).__name__
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of the model file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} does not exist")
    if dt is not None and not 0 < dt < math.inf:
        raise ValueError(f"`dt` is {dt}; it must be positive")
    if operator.index(history) < 1 or operator.index(static) < 0:
        raise ValueError("`history` must be at least 1, and `static` cannot be negative")
    if dt is None and (history, static) != (1, 0):
        raise ValueError("`history` and `static` describe a model that steps in time, so they need `dt`")
    known = Field(
        channels, outputs, forcing, diagnostics, units, ranges, vectors, axes, cell_size, length_unit, time_unit, fixed
    )
    arguments = _arguments(example)

    with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        # Tracing, and runs on other grids, warn of nothing that the caller can act on.
        warnings.simplefilter("ignore")
        twin = twin_of(module)
        oracle, graph, weights = _lowered(twin, arguments, label, output)
        signature = oracle.signature
        result = oracle.output
        field = signature.field(arguments)
        static = static if dt is None else known.only_read(result.channels, static)
        if (
            dt is not None
            and (history * (result.channels - len(diagnostics)) + static, *result.sides) != field.shape[1:]
        ):
            raise ValueError(
                f"with `dt`, a prediction is the next input's newest frame, but {label} turns the channels and grid "
                f"{list(field.shape[1:])} into {[result.channels, *result.sides]}. The input must be `history` such "
                f"frames (now {history}) and then `static` further channels (now {static})"
            )
        described = signature.parameters(arguments, twin, parameters)
        manifest: dict[str, Any] = {
            "format": modelfile.FORMAT,
            "name": path.stem if name is None else name,
            "description": f"{label}, exported from PyTorch",
            "grid": signature.grid,
            "periodic": [periodic] * result.axes if isinstance(periodic, bool) else list(periodic),
            "channels": field.shape[1],
            **modelfile.input_layout(history, static),
            **known.described(result.axes, field.shape[1], result.channels, None if dt is None else static),
            "arguments": signature.described(arguments),
            "dt": None if dt is None else float(dt),
            "equation": None,
            "parameters": [asdict(parameter) for parameter in described],
            "synthetic": False,
            "recipe": None,
            "base": graph,
            "refinement": None,
        }
        with tempfile.TemporaryDirectory(prefix=".atca-", dir=path.parent) as folder:
            draft = Path(folder, path.name)
            modelfile.write(manifest, weights, draft)
            comparison = Comparison(oracle, described, draft)
            comparison.check()
            timed = rivalry.times(comparison)
            if set(map(str, lengths := comparison.safe_lengths())) != {"any"}:
                graph = _guarded(graph, {"name": label, "op": {"check_grid": lengths}, "inputs": [0]})
            modelfile.write(manifest | {"base": graph, "recipe": {"export": timed} if timed else None}, weights, draft)
            draft.replace(path)
    rivalry.Exported.note(module, path, signature, arguments)
    if warning := rivalry.slowdown_warning(label, timed):
        warnings.warn(warning, stacklevel=2)


def _arguments(example: Any) -> list[Any]:
    """Copies on the CPU, with real tensors in at least single precision."""
    arguments = list(example) if isinstance(example, tuple | list) else [example]
    for index, argument in enumerate(arguments):
        if isinstance(argument, Tensor) and argument.is_floating_point() and argument.dim() and argument.numel():
            if not argument.isfinite().all():
                raise ValueError(f"argument {index} of the example is not finite")
            arguments[index] = argument.detach().to("cpu", torch.promote_types(argument.dtype, torch.float32))
        elif not isinstance(argument, float | int | str | None):
            found = f"{argument.dtype} of {list(argument.shape)}" if isinstance(argument, Tensor) else None
            raise TypeError(
                f"argument {index} of the example is {found or type(argument).__name__}; "
                "give a floating-point tensor whose first axis is the samples, or a plain constant"
            )
    return arguments


def twin_of(module: nn.Module) -> nn.Module:
    """A copy on the CPU, in eval mode and at least single precision. Merely running a module may fill its caches."""
    # Tensors that autograd has a history for, such as weight_norm leaves behind, refuse to be copied.
    held = (value for part in module.modules() for value in vars(part).values() if isinstance(value, Tensor))
    twin = copy.deepcopy(module, {id(tensor): tensor.detach().to("cpu", copy=True) for tensor in held}).cpu()
    twin.eval()
    return twin.float() if any(p.dtype in (torch.float16, torch.bfloat16) for p in twin.parameters()) else twin


def _position(result: Any, output: int | str | None, label: str) -> int:
    """Which of the tensors in a module's result is the output."""
    names = [name for name, _ in tensors_in(result)]
    if output is None and len(names) == 1:
        return 0
    if str(output) in names:
        return names.index(str(output))
    if not names:
        raise UnsupportedError(f"{label} must return a tensor, and it returns {type(result).__name__}")
    if output is None:
        raise UnsupportedError(f"{label} returns {len(names)} tensors, so `output` must choose one of {names}")
    raise ValueError(f"`output` is {output!r}, but {label} returns {names if any(names) else 'one tensor'}")


def _lowered(
    twin: nn.Module, arguments: list[Any], label: str, output: int | str | None
) -> tuple[Oracle, Graph, dict[str, Tensor]]:
    """Tries each reading of the example's axes. If none fits, the one that got furthest has the telling error."""
    candidates = signatures(arguments)
    failures = list[UnsupportedError]()

    def pair() -> tuple[Any, ...]:
        # An axis of one sample could not be told from one that broadcasts.
        return tuple(x[[0, -1]].contiguous() if isinstance(x, Tensor) else x for x in arguments)

    # A module that cannot run raises its own error here, and one that caches a tensor keeps a real one.
    position = _position(twin(*pair()), output, label)
    try:
        program = torch.export.export(twin, pair())
    except Exception as cause:
        reason = str(cause).strip().partition("\n")[0]
        raise UnsupportedError(f"torch.export cannot trace {label}: {reason}") from cause
    for signature in candidates:
        builder = Builder(label, signature.grid, allows_noise=True)
        try:
            result = walk(program, signature.inputs(builder, arguments), builder, position)
        except UnsupportedError as failure:
            failures.append(failure)
            continue
        except RefusalError as what:
            failures.append(UnsupportedError(f"{label} takes {what}, which the engine does not support"))
            continue
        space = [part.role for part in result.parts if result.is_whole(part)]
        if space != sorted(space):
            raise UnsupportedError(f"{label} returns the axes of space in another order than it takes them")
        weights = dict[str, Tensor]()
        oracle = Oracle(twin, arguments, signature, position, result, builder.noise or [])
        return oracle, *folded(builder.finish(result.node, weights), weights)
    raise max(failures, key=lambda failure: failure.progress)


def _guarded(graph: Graph, guard: dict[str, Any]) -> Graph:
    """Puts `guard` after the input. Nothing reads it, so it costs no kernel, unless the input is all there is."""
    return [graph[0], guard, *(node | {"inputs": [i + (i > 0) for i in node["inputs"]]} for node in graph[1:])]

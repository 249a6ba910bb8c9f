"""Writes a pipeline as a model file (docs/model-format.md)."""

import json
import os
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from atca.equations import Custom, WithResidual
from atca.lowering import lower
from atca.nn import CoarseBase, Denoiser, RecurrSim, ResidualGuided
from atca.pipeline import GivenBase, Pipeline, Refinement

FORMAT = 2


def input_layout(history: int, static: int) -> dict[str, int]:
    """The keys of a manifest whose input is more than one frame."""
    return {} if (history, static) == (1, 0) else {"history": int(history), "static": int(static)}


def describe(
    pipeline: Pipeline, name: str, description: str = "", recipe: dict[str, Any] | None = None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The manifest of a pipeline, and the weights that it names."""
    problem, weights = pipeline.problem, dict[str, Tensor]()
    # Two samples, since export treats an axis of length one as broadcast.
    a = torch.ones(2, problem.channels, *problem.grid)
    params = torch.tensor([[p.default for p in problem.parameters]] * 2) if problem.parameters else None
    equation, base, inputs = problem.equation, pipeline.base, pipeline.base_inputs(a, params)
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "name": name,
        "description": description,
        "grid": list(problem.grid),
        "periodic": list(problem.periodic),
        "channels": problem.channels,
        **input_layout(problem.history, problem.static),
        "dt": problem.dt,
        "equation": None if equation is None or isinstance(equation, Custom) else equation.stored(),
        "parameters": [asdict(parameter) for parameter in problem.parameters],
        "synthetic": False,
        "recipe": recipe,
        "base": [],
        "refinement": None,
    }
    if isinstance(base, CoarseBase):
        manifest["features"] = lower(base.features, inputs, "features", weights)
        inputs["features"] = base.features(**inputs).detach()
    if isinstance(equation, WithResidual) and equation.order != 2:
        manifest["residual_order"] = equation.order
    if isinstance(equation, Custom):
        example = equation.arguments(a, a, inputs.get("params"))
        manifest["residual"] = {
            "length": equation.length,
            "graph": lower(equation.module, example, "residual", weights),
        }
    if isinstance(base, GivenBase):
        manifest["initial_channels"] = base.channels
    else:
        manifest["base"] = lower(base.encode if isinstance(base, RecurrSim) else base, inputs, "base", weights)
    if isinstance(base, RecurrSim):
        c = base.encode(**inputs).detach()
        manifest["recurrence"] = {
            "step": lower(base.step, {"z": c, "c": c}, "step", weights),
            "decode": lower(base.decode, {"z": c, "a": a}, "decode", weights),
            "depth": base.recurrence.depth,
            "max_depth": base.recurrence.max_depth,
        }
    if pipeline.refinement is not None:
        with torch.no_grad():
            manifest["refinement"] = _describe_refinement(pipeline.refinement, pipeline(a, params), weights)
    return manifest, weights


def _describe_refinement(
    refinement: Refinement, inputs: dict[str, Tensor], weights: dict[str, Tensor]
) -> dict[str, Any]:
    refiner, u0, step = refinement.refiner, inputs["u0"], torch.tensor(0)
    estimator = lower(refinement.estimator, inputs, "estimator", weights)
    inputs = refinement.refiner_inputs(inputs)
    graphs: dict[str, Any]
    if isinstance(refiner, Denoiser):
        fixed = {name: value for name, value in inputs.items() if name != "u0"}
        graph = lower(refiner, {"u": u0, "noise": u0, "step": step, **fixed}, "step", weights)
        graphs = {"denoising": {"step": graph, "sigmas": refiner.sigmas}}
    elif isinstance(refiner, ResidualGuided):
        graphs = {"residual": {}}
    else:
        c = refiner.encode(**inputs)
        mask = torch.ones_like(c[:, :1])
        graphs = {
            "recurrent": {
                "encode": lower(refiner.encode, inputs, "encode", weights),
                "step": lower(refiner.step, {"z": c, "c": c, "mask": mask, "step": step}, "step", weights),
                "decode": lower(refiner.decode, {"z": c, "depth": mask.long()}, "decode", weights),
            }
        }
    described = {"max_depth": refinement.max_depth, "estimator": estimator, "refiner": graphs}
    if refinement.finer is not None:
        fields = {name: value for name, value in inputs.items() if name in ("u0", "a", "params")}
        described["finer"] = lower(refinement.finer, fields | {"mask": torch.ones_like(u0[:, :1])}, "finer", weights)
    forecast = {} if refinement.margin is None else {"forecast": {"margin": refinement.margin}}
    return asdict(refinement.patching) | described | forecast


def save(
    pipeline: Pipeline, path: Path, name: str, description: str = "", recipe: dict[str, Any] | None = None, **keys: Any
) -> None:
    """Exports a pipeline. `recipe` records how it was made, and `keys` are further ones of the manifest."""
    manifest, weights = describe(pipeline, name, description, recipe)
    write(manifest | keys, weights, path)


def _narrowest(tensor: Tensor) -> Tensor:
    return tensor.half() if tensor.dtype == torch.float32 and tensor.half().float().equal(tensor) else tensor


def write(manifest: dict[str, Any], weights: dict[str, Tensor], path: Path) -> None:
    """Writes the file beside `path` and renames it, so that `path` is never incomplete."""
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(f"{path} is read-only; make it writable, or write to another file")
    text = json.dumps(manifest, separators=(",", ":"), allow_nan=False)
    if manifest["format"] != 1:
        weights = {name: _narrowest(tensor) for name, tensor in weights.items()}
    checksum = zlib.crc32(text.encode())
    for name in sorted(weights):
        checksum = zlib.crc32(weights[name].numpy().tobytes(), checksum)
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(safetensors.torch.save(weights, {"atca.manifest": text, "atca.crc32": f"{checksum:08x}"}))
    draft.replace(path)


def manifest_of(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["atca.manifest"])


def weights_of(path: Path) -> dict[str, Tensor]:
    return {name: tensor.float() for name, tensor in safetensors.torch.load_file(path).items()}

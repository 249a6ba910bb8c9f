"""Writes a pipeline as a model file (docs/model-format.md), and reads a file's parts back."""

import json
import os
import zlib
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from atca import _native
from atca.engine import Engine
from atca.exporting.lowering import Graph, lower
from atca.nn import CoarseBase, Denoiser, Network, RecurrSim, Refiner, ResidualGuided
from atca.nn.equations import Custom, WithResidual
from atca.nn.pipeline import GivenBase, Pipeline, Refinement, cost_of

FORMAT = 3


def input_layout(history: int, static: int) -> dict[str, int]:
    """The keys of a manifest whose input is more than one frame."""
    return {} if (history, static) == (1, 0) else {"history": int(history), "static": int(static)}


def describe(
    pipeline: Pipeline, name: str, description: str = "", recipe: dict[str, Any] | None = None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The manifest of a pipeline, and the weights that it names."""
    problem = pipeline.problem
    weights = dict[str, Tensor]()
    # Two samples, since export treats an axis of length one as broadcast.
    a = torch.ones(2, problem.channels, *problem.grid)
    params = torch.tensor([[p.default for p in problem.parameters]] * 2) if problem.parameters else None
    equation = problem.equation
    base = pipeline.base
    inputs = pipeline.base_inputs(a, params)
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
    if pipeline.bounds is not None:
        example = {"u0": a[:, problem.newest].contiguous(), "params": inputs["params"]}
        manifest["bounds"] = lower(pipeline.bounds, example, "bounds", weights)
    return manifest, weights


def _describe_refinement(
    refinement: Refinement, inputs: dict[str, Tensor], weights: dict[str, Tensor]
) -> dict[str, Any]:
    estimator = lower(refinement.estimator, inputs, "estimator", weights)
    stages = []
    for number, stage in enumerate(refinement.stages, start=1):
        suffix = "" if number == 1 else str(number)
        refiner = _describe_refiner(stage, refinement.stage_inputs(stage, inputs), suffix, weights)
        stages.append(
            {"steps": stage.max_depth, "cost": cost_of(stage), "halo": refinement.halo_of(stage), "refiner": refiner}
        )
    return {
        "patch": list(refinement.patching.patch),
        "gamma": refinement.patching.gamma,
        "estimator": estimator,
        "forecast": None if refinement.margin is None else {"margin": refinement.margin},
        "stages": stages,
    }


def _describe_refiner(
    refiner: Refiner, inputs: dict[str, Tensor], suffix: str, weights: dict[str, Tensor]
) -> dict[str, Any]:
    """The `suffix` keeps the names of each stage's weights apart."""

    def lowered(part: str, module: nn.Module, example: dict[str, Tensor]) -> Graph:
        return lower(module, example, part + suffix, weights)

    u0 = inputs["u0"]
    step = torch.tensor(0)
    if isinstance(refiner, Network):
        if isinstance(refiner.body, StoredNetwork):
            return {"network": {"graph": refiner.body.graph(f"network{suffix}", weights)}}
        assert isinstance(refiner.body, nn.Module)
        example = refiner.arguments(inputs | {"mask": torch.ones_like(u0[:, :1])})
        return {"network": {"graph": lowered("network", refiner.body, example)}}
    if isinstance(refiner, Denoiser):
        fixed = {name: value for name, value in inputs.items() if name != "u0"}
        graph = lowered("step", refiner, {"u": u0, "noise": u0, "step": step, **fixed})
        return {"denoising": {"step": graph, "sigmas": refiner.sigmas}}
    if isinstance(refiner, ResidualGuided):
        return {"residual": {}}
    c = refiner.encode(**inputs)
    mask = torch.ones_like(c[:, :1])
    return {
        "recurrent": {
            "encode": lowered("encode", refiner.encode, inputs),
            "step": lowered("step", refiner.step, {"z": c, "c": c, "mask": mask, "step": step}),
            "decode": lowered("decode", refiner.decode, {"z": c, "depth": mask.long()}),
        }
    }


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
    weights = {name: _narrowest(tensor) for name, tensor in weights.items()}
    checksum = zlib.crc32(text.encode())
    for name in sorted(weights):
        checksum = zlib.crc32(weights[name].numpy().tobytes(), checksum)
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(safetensors.torch.save(weights, {"atca.manifest": text, "atca.crc32": f"{checksum:08x}"}))
    draft.replace(path)


def manifest_of(model: str | PathLike[str]) -> dict[str, Any]:
    """The manifest of a model file or a shipped model, which the engine's loader brings to the present format."""
    contents = _native.read_model(model)
    header_bytes = int.from_bytes(contents[:8], "little")
    return json.loads(json.loads(contents[8 : 8 + header_bytes])["__metadata__"]["atca.manifest"])


def weights_of(model: str | PathLike[str]) -> dict[str, Tensor]:
    return {name: tensor.float() for name, tensor in safetensors.torch.load(_native.read_model(model)).items()}


class StoredNetwork:
    """The base of a model file, as the body of a stage. The engine computes it, and its graph is copied unchanged."""

    def __init__(self, path: Path) -> None:
        # Every rank must find the same predictions, whatever its GPU.
        self.engine = Engine(path, "cpu")
        self.manifest = manifest_of(path)
        self.weights = weights_of(path)

    def __call__(self, a: Tensor, params: Tensor | None = None) -> Tensor:
        prediction = self.engine.predict(a.cpu(), uniform=0, parameters=self.named(params)).prediction
        return torch.from_numpy(prediction).to(a.device)

    def named(self, params: Tensor | None) -> dict[str, Tensor]:
        """Names the columns of `[sample, parameter, ...]`."""
        if params is None:
            return {}
        names = [parameter["name"] for parameter in self.manifest["parameters"]]
        return dict(zip(names, params.flatten(1).cpu().T, strict=True))

    def graph(self, prefix: str, weights: dict[str, Tensor]) -> Graph:
        """One graph of the features and the base. Its constants are added to `weights`, under names with `prefix`."""
        graph = self.copied(self.manifest.get("features") or [], prefix, weights)
        features = len(graph) - 1
        inputs = {node["op"]["input"]: place for place, node in enumerate(graph) if "input" in node["op"]}
        inputs |= {"features": features} if graph else {}
        places: list[int] = []
        for node in self.copied(self.manifest["base"], prefix, weights):
            if "input" in node["op"] and node["op"]["input"] in inputs:
                places.append(inputs[node["op"]["input"]])
            else:
                graph.append(node | {"inputs": [places[source] for source in node["inputs"]]})
                places.append(len(graph) - 1)
        return graph

    def copied(self, graph: Graph, prefix: str, weights: dict[str, Tensor]) -> Graph:
        """One of the file's graphs. Its constants are added to `weights`, under names with `prefix`."""

        def renamed(item: Any) -> Any:
            if isinstance(item, dict):
                return {key: renamed(value) for key, value in item.items()}
            if isinstance(item, str) and item in self.weights:
                weights[f"{prefix}.{item}"] = self.weights[item]
                return f"{prefix}.{item}"
            return item

        return [node | {"name": f"{prefix}.{node['name']}", "op": renamed(node["op"])} for node in graph]

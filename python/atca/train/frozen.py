"""The two kinds of base that `atca.adapt` takes: a model file, and whatever PyTorch can run."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from atca.engine import Engine
from atca.exporting import modelfile
from atca.nn.pipeline import Parameter
from atca.train.pairs import Pairs

Manifest = dict[str, Any]
Weights = dict[str, Tensor]

_BATCH = 16


def _in_batches(predict: Callable[[Pairs], Tensor], pairs: Pairs) -> Tensor:
    found = torch.cat([predict(pairs[first : first + _BATCH]) for first in range(0, len(pairs), _BATCH)])
    if found.shape != pairs.after.shape:
        raise ValueError(
            f"the base's predictions have the shape {list(found.shape)}, but the truth has {list(pairs.after.shape)}"
        )
    if not found.isfinite().all():
        raise ValueError("one of the base's predictions is not finite")
    return found


class Exported:
    """The engine runs it, so the refiner learns the errors of the base that it will follow."""

    def __init__(self, path: Path) -> None:
        # Every rank must find the same predictions, whatever its GPU.
        self.path = path
        self.engine = Engine(path, "cpu")
        self.manifest = modelfile.manifest_of(path)
        self.name = self.engine.name
        self.parameters = [Parameter(**entry) for entry in self.manifest["parameters"]]
        if self.manifest.get("recurrence") or not self.manifest["base"]:
            raise ValueError(f"{path} has no base that gives a prediction by itself")

    def predict(self, pairs: Pairs) -> Tensor:
        def batch(part: Pairs) -> Tensor:
            values = {parameter.name: column for parameter, column in zip(self.parameters, part.params.T, strict=True)}
            return torch.from_numpy(self.engine.predict(part.before, uniform=0, parameters=values).prediction)

        return _in_batches(batch, pairs)

    def joined_to(self, manifest: Manifest, weights: Weights) -> tuple[Manifest, Weights]:
        """This base with the refinement of `manifest`, in place of any that it had."""
        graphs = json.dumps([self.manifest["base"], self.manifest.get("features"), self.manifest.get("bounds")])
        own = {name: tensor for name, tensor in modelfile.weights_of(self.path).items() if json.dumps(name) in graphs}
        new = {key: manifest[key] for key in ("format", "name", "description", "grid", "periodic", "refinement")}
        new["suggested"] = None  # those efforts suited the refinement that is replaced
        if "residual" in manifest:
            new |= {"residual": manifest["residual"], "equation": None, "residual_order": None}
        elif "residual" in self.manifest:
            new["residual"] = None
        return self.manifest | new | {"recipe": manifest["recipe"] | {"base": self.manifest["recipe"]}}, own | weights


class InPytorch:
    path = None

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", type(function).__name__)
        self.manifest: Manifest = {}
        self.parameters: list[Parameter] = []

    @torch.no_grad()
    def predict(self, pairs: Pairs) -> Tensor:
        """A module runs where its weights are, in evaluation mode, and is left as it was."""
        module = self.function if isinstance(self.function, nn.Module) else nn.Module()
        device = next(module.parameters(), pairs.before).device
        modes = {part: part.training for part in module.modules()}
        module.eval()
        try:
            # A copy, since a base may work in place.
            return _in_batches(lambda part: self.function(part.before.to(device, copy=True)).float().cpu(), pairs)
        finally:
            for part, training in modes.items():
                part.training = training

    def joined_to(self, manifest: Manifest, weights: Weights) -> tuple[Manifest, Weights]:
        return manifest, weights

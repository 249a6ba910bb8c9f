"""Published surrogates, built from their own packages with random weights. Each package is imported on first use."""

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn


def pde_transformer_module(name: str) -> ModuleType:
    """One of the package's files of models. Its `__init__` files would import all that its training needs."""
    for package in ("pdetransformer", "pdetransformer.core", "pdetransformer.core.mixed_channels"):
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            if spec is None:
                raise ModuleNotFoundError(f"No module named {package!r}", name=package)
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"pdetransformer.core.mixed_channels.{name}")


def scot(side: int, channels: int, **changes: Any) -> nn.Module:
    """Poseidon-T's architecture. It takes a field and a lead time."""
    package = pde_transformer_module("scot")
    sizes = {"image_size": side, "num_channels": channels, "num_out_channels": channels}
    return package.ScOT(package.ScOTConfig(**package.MODEL_MAP["T"] | sizes | changes))


class Poseidon(nn.Module):
    """scOT at one lead time, so that it takes a field and gives a field."""

    def __init__(self, side: int, channels: int, lead_time: float, **changes: Any) -> None:
        super().__init__()
        self.module = scot(side, channels, **changes)
        self.lead_time = lead_time

    def forward(self, field: Tensor) -> Tensor:
        result = self.module(field, field.new_full([len(field)], self.lead_time))
        return result if isinstance(result, Tensor) else result[0]


def avit(grid: list[int], channels: int, **changes: Any) -> nn.Module:
    """The Well's axial transformer. It takes a field with its channels last."""
    from the_well.benchmark.models import AViT

    return AViT(channels, channels, len(grid), tuple(grid), **changes)


def transolver(grid: list[int], channels: int, **changes: Any) -> nn.Module:
    """PhysicsNeMo's, with the sizes of the paper's Navier-Stokes benchmark. It takes a field with its channels last."""
    # Its file imports Transformer Engine, which needs a GPU to install and is not called with `use_te=False`.
    if "transformer_engine" not in sys.modules and importlib.util.find_spec("transformer_engine") is None:
        sys.modules["transformer_engine"] = ModuleType("transformer_engine")
        sys.modules["transformer_engine.pytorch"] = ModuleType("transformer_engine.pytorch")
    from physicsnemo.models.transolver import Transolver

    sizes = {"n_layers": 8, "n_hidden": 256, "n_head": 8, "slice_num": 32, "mlp_ratio": 1} | changes
    return Transolver(channels, channels, unified_pos=True, structured_shape=tuple(grid), use_te=False, **sizes)


def enlivened(module: nn.Module) -> nn.Module:
    """Gives every branch weights that count, as training would, and returns the module in eval mode.

    Initial weights are often zero or tiny, which would hide a wrong layer.
    """
    with torch.no_grad():
        for name, weight in module.named_parameters():
            if weight.is_complex():
                continue
            if weight.dim() > 1 and name.endswith("weight"):
                weight.normal_(0, weight[0].numel() ** -0.5)
            elif weight.min() == weight.max():
                weight.add_(0.5 * torch.rand_like(weight))
            elif "table" in name:
                weight.normal_()
    return module.eval()

"""The ops of exported models inside a refiner, in the counts of work, and in damaged files."""

import json

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from atca.exporting import export, modelfile
from foreign import Corners, Lambda
from harness import ROOT

SHIPPED = ROOT / "models/burgers.safetensors"


def refusal_of_step_with(atca, change):
    """`change` edits the nodes of a coupled step."""
    manifest = modelfile.manifest_of(SHIPPED)
    change(manifest["refinement"]["stages"][0]["refiner"]["recurrent"]["step"])
    modelfile.write(manifest, safetensors.torch.load_file(SHIPPED), atca.folder / "model.safetensors")
    return atca.refuses("inspect", "model.safetensors")


@pytest.mark.parametrize(
    ("op", "cause"),
    [
        ({"pad": {"before": [1], "after": [-1], "mode": "circular"}}, "a coupled step may not"),
        ({"resize": {"from": [1], "to": [1], "mode": "linear"}}, "a coupled step may not"),
        ({"pad": {"before": [2**63 - 1], "after": [1], "mode": "zeros"}}, "`before` is"),
        ({"pad": {"before": [-999], "after": [0], "mode": "zeros"}}, "its input is too small"),
        ({"resize": {"from": [0], "to": [1], "mode": "nearest"}}, "`from` is [0]"),
        ({"resize": {"from": [3], "to": [1], "mode": "nearest"}}, "do not divide [256]"),
        ({"resize": {"from": [1], "to": [2**26], "mode": "nearest"}}, "the limits are"),
        ({"select": []}, "must list channels of its input"),
        ({"select": [None, 9999]}, "must list channels of its input"),
        ({"rms_norm": {"epsilon": 0, "floor": 0}}, "must be positive"),
        ({"unary": {"leaky_relu": 1e300}}, "its factor is out of range"),
        ({"ramp": {"weight": "encode.conv.bias", "closed": False}}, "has the shape"),
        ({"check_grid": []}, "one entry for each axis"),
        ({"check_grid": [{"range": {"least": 1, "step": 0, "most": None}}]}, "must be positive"),
        ({"check_grid": [{"range": {"least": 2**64 - 1, "step": 2**64 - 1, "most": 0}}]}, "only with"),
        ({"axis_matrix": {"axis": 1, "weight": "encode.conv.bias"}}, "`axis` is 1"),
        ({"axis_matrix": {"axis": 0, "weight": "encode.conv.bias"}}, "not [any, 256]"),
    ],
    ids=json.dumps,
)
def test_a_wrong_op_in_a_step_is_named(atca, op, cause):
    assert cause in refusal_of_step_with(atca, lambda step: next(n for n in step if n["op"] == "mask").update(op=op))


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [({"groups": 0}, "0 groups do not"), ({"groups": 2}, "has the shape"), ({"dilation": [0]}, "`dilation` is [0]")],
)
def test_a_wrong_convolution_is_named(atca, attributes, cause):
    def change(step):
        next(node["op"]["conv"] for node in step if "conv" in node["op"]).update(attributes)

    assert cause in refusal_of_step_with(atca, change)


BINS = {"from": 8, "to": 6, "read": [0, 1, 2], "write": [0, 1, 2]}


def test_a_wrong_spectral_layer_is_named(atca):
    path = atca.folder / "model.safetensors"
    export(nn.Sequential(Corners(2, 2, [3])), torch.randn(1, 2, 8), path)
    weights = modelfile.weights_of(path) | {"bypass": torch.eye(2)}
    manifest = modelfile.manifest_of(path)
    layer = manifest["base"][-1]["op"]["spectral"]
    for change, cause in [
        ({"axis": 2**64 - 1}, "it must be less than 1"),
        ({"axis": 0, "bypass": "bypass"}, "excludes `axis` and `bins`"),
        ({"bins": []}, "one entry for each transformed axis"),
        ({"bins": [BINS | {"from": 9}]}, "those of 9 cells, not of 8"),
        ({"bins": [BINS | {"read": [0, 1]}]}, "must list 3 of the frequencies of 8 cells"),
        ({"bins": [BINS | {"write": [0, 1, 6]}]}, "must list 3 of the frequencies of 6 cells"),
        ({"bins": [BINS | {"to": 2**64 - 1}]}, "cells is over"),
    ]:
        manifest["base"][-1]["op"]["spectral"] = layer | change
        modelfile.write(manifest, weights, path)
        assert cause in atca.refuses("inspect", path)


def test_flops_and_bytes_count_only_what_an_op_needs(atca):
    def layers(x, depthwise, grouped):
        return F.interpolate(grouped(depthwise(x))[:, :3, 2:], scale_factor=2)

    module = Lambda(layers, nn.Conv1d(8, 8, 7, padding=3, groups=8), nn.Conv1d(8, 6, 3, 1, 2, 2, groups=2))
    export(module, torch.randn(1, 8, 10), atca.folder / "model.safetensors")
    kernels = atca.json("profile", "model.safetensors", "--rounds=1", "--batch=1")["kernels"][1:]
    assert [kernel["flops"] for kernel in kernels] == [2 * 10 * 8 * 7, 2 * 10 * 6 * 4 * 3, 0, 0, 0]
    values = [80 + 8 * 7 + 80, 80 + 6 * 4 * 3 + 60, 30 + 30, 24 + 24, 24 + 48]
    assert [kernel["bytes"] for kernel in kernels] == [4 * count for count in values]

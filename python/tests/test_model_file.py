"""The model file and its validator."""

import numpy as np
import pytest
import safetensors.torch
import torch

from atca.exporting import modelfile
from atca.peers import presets
from harness import ROOT, waves

SHIPPED = ROOT / "models/burgers.safetensors"


def test_a_saved_model_gives_the_same_bits(atca):
    atca("inspect", "burgers", "--save", "copy.safetensors")
    assert np.array_equal(*(atca.run(model, waves(2))["prediction"] for model in ("burgers", "copy.safetensors")))
    described = atca.json("inspect", "copy.safetensors")
    assert (described["grid"], described["dt"], described["recipe"]["name"]) == ([256], 0.05, "burgers")


@pytest.mark.parametrize("kept", [0, 5, 100, 30_000, -1])
def test_a_truncated_model_is_refused(atca, kept):
    (atca.folder / "cut.safetensors").write_bytes(SHIPPED.read_bytes()[:kept])
    assert "cut.safetensors: the model file is truncated" in atca.refuses("inspect", "cut.safetensors")


def test_one_wrong_bit_is_noticed(atca):
    damaged = bytearray(SHIPPED.read_bytes())
    damaged[-100] ^= 1
    (atca.folder / "model.safetensors").write_bytes(damaged)
    assert "checksum" in atca.refuses("inspect", "model.safetensors")


def test_other_files_and_names_are_told_apart(atca):
    safetensors.torch.save_file({"w": torch.ones(2)}, atca.folder / "plain.safetensors")
    assert "no atca manifest" in atca.refuses("inspect", "plain.safetensors")
    assert "neither a file nor a shipped model (burgers," in atca.refuses("inspect", "burger")


def step_of(manifest):
    return manifest["refinement"]["stages"][0]["refiner"]["recurrent"]["step"]


def masks(manifest):
    return [node for node in step_of(manifest) if node["op"] == "mask"]


def activation_of(manifest):
    return next(node for node in step_of(manifest) if node["op"] == {"unary": "gelu"})


def normalise_over_space(manifest, weights):
    weights["ones"] = torch.ones(len(weights["step.blocks.0.conv1.bias"]))
    masks(manifest)[0]["op"] = {"group_norm": {"groups": 1, "epsilon": 1e-5, "weight": "ones", "bias": "ones"}}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m, _: m.update(format=99), "format 99, and this atca reads formats 1 to 3"),
        (lambda m, _: m.update(colour="red"), "unknown field `colour`"),
        (lambda m, _: m.update(grid=[]), "one to three axes"),
        (lambda m, _: m["base"][-1].update(inputs=[0, 9999]), "does not come before it"),
        (lambda m, _: m["base"][-1].update(op="cumsum"), "unknown variant `cumsum`"),
        (lambda m, _: activation_of(m).update(op={"unary": {"elu": 1e39}}), "out of range"),
        (lambda m, _: m["refinement"].update(patch=[0]), "the patch [0]"),
        (lambda m, _: m["refinement"].update(patch=[16]), "must give each patch a value"),
        (lambda _, w: w.pop("step.blocks.0.conv1.bias"), "no tensor `step.blocks.0.conv1.bias`"),
        (lambda _, w: w.update({"step.blocks.0.conv1.bias": torch.ones(3)}), "has the shape [3]"),
        (lambda _, w: w["encode.conv.bias"].fill_(torch.nan), "`encode.conv.bias` is not finite"),
        (lambda m, _: masks(m)[0].update(op={"unary": "tanh"}), "must read either a masked value"),
        (lambda m, _: masks(m)[-1].update(op={"unary": "tanh"}), "resting patch unchanged"),
        (normalise_over_space, "may not normalise over space"),
    ],
)
def test_the_validator_names_what_is_wrong(atca, change, cause):
    manifest, weights = modelfile.manifest_of(SHIPPED), modelfile.weights_of(SHIPPED)
    change(manifest, weights)
    modelfile.write(manifest, weights, atca.folder / "model.safetensors")
    assert cause in atca.refuses("inspect", "model.safetensors")


def drop_the_last_layers(stage):
    del stage["refiner"]["network"]["graph"][-4:]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda stage: stage.update(halo=2), "halo"),
        (lambda stage: stage.update(steps=2), "one step"),
        (lambda stage: stage.update(cost=0), "`cost`"),
        (drop_the_last_layers, "in the shape of the base's"),
    ],
)
def test_the_validator_names_what_is_wrong_with_a_network(atca, change, cause):
    path = ROOT / "models/euler.safetensors"
    manifest = modelfile.manifest_of(path)
    change(manifest["refinement"]["stages"][0])
    modelfile.write(manifest, modelfile.weights_of(path), atca.folder / "model.safetensors")
    assert cause in atca.refuses("inspect", "model.safetensors")


@pytest.mark.parametrize("name", presets.PRESETS)
@pytest.mark.full
def test_a_preset_is_what_its_definition_renders(name):
    assert (ROOT / f"models/{name}.json").read_text() == presets.render(name)


@pytest.mark.parametrize(("name", "base", "step"), [("synthetic-small", 2.4, 2.4), ("synthetic-paper", 114, 116)])
def test_a_preset_has_its_stated_size(atca, name, base, step):
    described = atca.json("inspect", name)
    assert described["base_flops"] == pytest.approx(base * 1e9, rel=0.1)
    assert described["refinement"]["step_flops"] == pytest.approx(step * 1e9, rel=0.01)

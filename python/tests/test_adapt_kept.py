"""`atca.adapt` with a user's own network as the last stage."""

import numpy as np
import pytest
import torch
from torch import nn

from atca import Engine, adapt, export
from atca.exporting import modelfile
from harness import ROOT, assert_agrees
from surrogates import DT, TwoFrames, by_hand, drifting_discs, pulses, scaled, write_well

pytestmark = pytest.mark.full


class Steepening(nn.Module):
    """Moves a field by a cell, and adds a little where it has a slope. `middle` goes between its two layers."""

    def __init__(self, middle=None):
        super().__init__()
        self.lift = nn.Conv1d(1, 48, 3, padding=1, padding_mode="circular", bias=False)
        self.lift.weight.data -= self.lift.weight.data.mean(2, keepdim=True)
        self.middle = middle or nn.Conv1d(48, 48, 5, padding=2, padding_mode="circular", bias=False)
        self.head = nn.Conv1d(48, 1, 1, bias=False)

    def forward(self, x):
        return x.roll(1, 2) + self.head(self.middle(self.lift(x).tanh()).tanh())


def exported(folder, module, **options):
    export(module, torch.from_numpy(pulses(2, 1, 256)[:, 0]), folder / "theirs.safetensors", **{"dt": 0.1} | options)
    return folder / "theirs.safetensors"


def test_inputs_alone_give_a_model_that_becomes_the_original_as_the_threshold_falls(tmp_path):
    module, path = Steepening(), tmp_path / "mine.safetensors"
    adapt(None, pulses(60, 1, 256)[:, 0], path, refiner=exported(tmp_path, module), steps=300, width=12)
    engine, x = Engine(path, "cpu"), pulses(8, 1, 256, seed=1)[:, 0]
    original = module(torch.from_numpy(x)).detach().numpy()
    assert engine.max_depth == 2 and modelfile.manifest_of(path)["periodic"] == [True]
    assert_agrees(engine.predict(x, threshold=0).prediction, original, 1e-5)

    results = [engine.predict(x, threshold=engine.threshold * factor) for factor in (1e4, 1, 1e-4)]
    departures = [np.linalg.norm(result.prediction - original) / np.linalg.norm(x - original) for result in results]
    assert departures == sorted(departures, reverse=True) and departures[1] < 0.02
    assert (results[1].steps == 2).mean() < 0.35
    found = engine.predict(x, tolerance=0.003).prediction
    assert (np.linalg.norm(found - original, axis=(1, 2)) < 0.003 * np.linalg.norm(original, axis=(1, 2))).mean() > 0.8


def test_the_kept_network_brings_its_past_frames_and_its_arguments(tmp_path):
    fields, mask = drifting_discs(4, 5, (16, 16))
    module, theirs = TwoFrames(), tmp_path / "theirs.safetensors"
    export(module, (torch.from_numpy(fields[:, :2]), torch.from_numpy(mask)), theirs, dt=DT, history=2, static=1)
    well = write_well(tmp_path / "gas.hdf5", fields, mask)
    adapt(None, well, tmp_path / "mine.safetensors", refiner=theirs, steps=2, width=8)
    found = Engine(tmp_path / "mine.safetensors", "cpu").rollout((fields[:, :2], mask), 3, threshold=0).prediction
    assert_agrees(scaled(found), scaled(by_hand(module, fields[:, :2], mask, 3)), 1e-5)


def test_a_model_file_with_features_a_parameter_and_bounds_is_kept_whole(atca):
    atca("solve", "euler", "--grid=32", "--samples=2", "--rollout=2", "-o", "data.npz")
    theirs, path = ROOT / "models/euler-dense-16.safetensors", atca.folder / "mine.safetensors"
    adapt(None, atca.folder / "data.npz", path, refiner=theirs, steps=2, width=8)
    # At a twentieth of its size, the gas meets the floors.
    x = atca.load("data.npz")["solution"][:, -1] * np.reshape([1, 0.05], (2, 1, 1, 1)).astype(np.float32)
    expected, found = (
        atca.run(model, x, *flags)["prediction"] for model, *flags in [[theirs], [path, "--threshold=0"]]
    )
    assert_agrees(found, expected, 1e-5)


@pytest.mark.parametrize(
    ("message", "middle", "options"),
    [("group_norm", nn.GroupNorm(1, 48), {}), ("exported without `dt`", None, {"dt": None})],
)
def test_a_network_that_cannot_be_a_stage_is_refused_before_training(tmp_path, message, middle, options):
    theirs = exported(tmp_path, Steepening(middle), **options)
    with pytest.raises(ValueError, match=message):
        adapt(None, pulses(4, 1, 256)[:, 0], tmp_path / "mine.safetensors", refiner=theirs, work=tmp_path / "work")
    assert list(tmp_path.iterdir()) == [theirs]


@pytest.mark.parametrize(("dilation", "pays"), [(1, True), (50, False)])
def test_a_reach_that_is_too_long_is_pointed_out_before_training(tmp_path, capsys, dilation, pays):
    middle = nn.Conv1d(48, 48, 5, padding=2 * dilation, dilation=dilation, padding_mode="circular", bias=False)
    theirs = exported(tmp_path, Steepening(middle))
    pairs = pulses(10, 2, 256)
    adapt(None, (pairs[:, 0], pairs[:, 1]), tmp_path / "mine.safetensors", refiner=theirs, steps=2, width=8)
    assert capsys.readouterr().out.splitlines()[0].endswith("Keeping it will not pay.") != pays

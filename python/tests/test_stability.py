"""Faint disturbances of a uniform field: how their growth is measured, and that training ends it."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import atca
from atca.nn.pipeline import Problem
from atca.train import recipe
from atca.train.crop_bank import Crops
from atca.train.on_crops import OnCrops
from atca.train.stability import Disturbance, States
from atca.train.training import Training


def diffused(u, rate):
    """The shortest wave along the last axis is multiplied by 1 - 4 rate."""
    return u + rate * (u.roll(1, -1) - 2 * u + u.roll(-1, -1))


def disturbance(predict, axes, count=2, **inputs):
    """The second channel never changes, and the last is static."""
    problem = Problem([8] * axes, [True] * axes, 2 * inputs.get("history", 1) + 1, 1.0, static=1, **inputs)
    torch.manual_seed(0)
    states = States(torch.ones(count, 3), torch.zeros(count, 0), torch.ones(count))
    return Disturbance(predict, 1, problem, states, torch.tensor([5.0, 0.0]))


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize(("rate", "grows"), [(-0.05, True), (0.2, False), (0.0, False)])
def test_a_disturbance_grows_only_under_negative_diffusion(axes, rate, grows):
    assert disturbance(lambda a, _: diffused(a[:, :2], rate), axes).grows() == grows


@pytest.mark.parametrize(("history", "expected"), [(1, math.log(1.2)), (2, math.log(1.2) / 2)])
def test_the_growth_is_that_of_the_fastest_wave(history, expected):
    # With two frames, each prediction follows from the older one.
    growth = disturbance(lambda a, _: diffused(a[:, :2], -0.05), 2, history=history).growth
    found = [float(growth()) for _ in range(12)]
    assert found[0] < found[-1] == pytest.approx(expected, rel=0.03)


def test_a_crop_is_still_only_if_it_changes_little_and_no_more_at_its_end():
    changes = torch.tensor([[0, 0], [1e-3, 1e-4], [1e-4, 1e-3], [1, 1], [9, 8]])
    bank = Crops(torch.arange(120.0).reshape(5, 3, 1, 8), torch.ones(5, 1, 8), torch.ones(5), torch.zeros(5, 0))
    assert States.of_still_crops(bank, changes).cells.tolist() == [[4], [28]]
    assert not disturbance(lambda a, _: diffused(a[:, :2], -0.05), 1, count=0).grows()


@pytest.mark.full
def test_the_last_phase_ends_a_networks_growth_and_changes_its_last_layer_alone(tmp_path):
    frames = torch.zeros(32, 3, 1, 32)
    frames[:16, 0] = torch.randn(16, 1, 32, generator=torch.Generator().manual_seed(0))
    for time in (1, 2):
        frames[:, time] = diffused(frames[:, time - 1], 0.1)
    data = SimpleNamespace(
        crops=Crops(frames, torch.ones(32, 1, 32) > 0, torch.ones(32), torch.zeros(32, 0)), ghosts=None
    )
    source = {
        "name": "heat",
        "description": "A base that hardly trains",
        "seed": 0,
        "data": {"digest": "0"},
        "problem": {"grid": [32], "periodic": [True], "dt": 1.0},
        "scaling": {"field": [1.0], "increment": [2.0]},
        "crop_bank": {"side": 32, "margin": 4, "per_clip": 1},
        "base": {"kind": "coarse", "level": 1, "width": 8, "blocks": 1},
        "conserved": [0],
    }

    def trained(**schedules):
        base = {"steps": 1, "batch": 4, "learning_rate": 1e-6}
        course = OnCrops(recipe.parse(source | {"schedules": {"base": base} | schedules}), data)
        return Training(course, tmp_path).run().state_dict(), course.disturbances(0)[0].grows()

    before, grew = trained()
    after, grows = trained(stability={"steps": 200, "batch": 4, "learning_rate": 1e-2})
    assert grew and not grows
    assert [name for name in before if not before[name].equal(after[name])] == ["base.head.weight"]


@pytest.mark.parametrize("boundaries", ["periodic", "wall", "open"])
def test_the_shipped_model_leaves_a_gas_at_rest_alone(boundaries):
    rest = np.array([1, 0, 0, 2.5], np.float32)[None, :, None, None] * np.ones([64, 64], np.float32)
    result = atca.Engine("euler", "cpu").rollout(rest, 200, boundaries=boundaries)
    changes = np.abs(result.prediction[0] - rest).max((1, 2, 3))
    # The rounding of f32 adds up. Growth at a side is slow, but not nil.
    assert changes[:20].max() < 1e-5 and changes.max() < (1e-5 if boundaries == "periodic" else 2e-3)
    assert not result.steps.any()

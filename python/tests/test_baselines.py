"""RecurrSim's baselines. A fault in one would flatter RecurrSim."""

import pytest
import torch

from atca.baselines.diffusion import Acdm, PdeRefiner
from atca.baselines.equilibrium import anderson
from atca.nn import Scaling
from harness import assert_agrees

SCALING = Scaling(field=[2.0], increment=[0.5])


def test_anderson_finds_a_fixed_point_that_plain_iteration_is_far_from():
    rates, source = torch.tensor([0.95, -0.9, 0.5], dtype=torch.double), torch.randn(4, 3, dtype=torch.double)
    assert_agrees(anderson(lambda z: rates * z + source, torch.zeros_like(source), 12), source / (1 - rates), 1e-3)


@pytest.mark.parametrize("kind", [Acdm, PdeRefiner])
def test_with_a_perfect_network_the_loss_is_zero_and_sampling_ends_at_the_truth(kind):
    model, (a, truth), params = kind(SCALING, [8]), torch.randn(2, 64, 1, 16), torch.ones(64, 1, 1)

    def perfect(condition, noisy, _params, level):
        signal, noise = model.amplitudes(level)
        if kind is Acdm:
            return (torch.cat([condition, noisy], 1) - signal * torch.cat([a, truth], 1) / 2) / noise
        return ((signal * noisy - (truth - a) / 0.5) / noise).expand(-1, 2, -1)

    assert model.loss(a, params, truth) > 0.1
    model.network = perfect
    assert model.loss(a, params, truth) < 1e-6
    assert_agrees(model(a, params), truth, 1e-5)

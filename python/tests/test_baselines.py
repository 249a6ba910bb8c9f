"""RecurrSim's baselines. A fault in one would flatter RecurrSim."""

import pytest
import torch

from atca.nn import Scaling
from atca.results.baselines.diffusion import Acdm, PdeRefiner
from atca.results.baselines.equilibrium import anderson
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


@pytest.mark.parametrize("on_increment", [False, True])
def test_with_the_exact_score_acdm_draws_from_the_targets_distribution(on_increment):
    """The test above sees only the last step of the sampler, and this one sees them all."""
    torch.manual_seed(0)
    model, mean, deviation = Acdm(SCALING, [8], on_increment), 0.7, 0.6

    def exact(_condition, noisy, _params, level):
        signal, noise = model.amplitudes(level)
        return (noise * (noisy - signal * mean) / ((signal * deviation) ** 2 + noise**2)).expand(-1, 2, -1)

    model.network = exact
    drawn = model(torch.ones(64, 1, 1024), torch.ones(64, 1, 1))
    drawn = (drawn - 1) / 0.5 if on_increment else drawn / 2
    assert drawn.mean().item() == pytest.approx(mean, rel=0.01)
    # DDPM's posterior variance leaves out the doubt about the target, so few steps give a somewhat narrow draw.
    assert 0.8 * deviation < drawn.std().item() < deviation

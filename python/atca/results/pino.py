"""Test-time optimisation in the style of PINO (Li et al.): for each sample, the base's weights descend its residual."""

import copy

import torch

from atca.nn.pipeline import Pipeline
from atca.train.losses import relative_error
from atca.train.pairs import Pairs

_RATES = (1e-6, 1e-5, 1e-4, 1e-3)
_TUNING_PAIRS = 32


def _error(pipeline: Pipeline, pairs: Pairs, steps: int, rate: float) -> float:
    tuned = Pipeline(pipeline.problem, copy.deepcopy(pipeline.base))
    errors = []
    for row in range(len(pairs)):
        one = pairs[row : row + 1]
        tuned.base.load_state_dict(pipeline.base.state_dict())
        optimiser = torch.optim.Adam(tuned.parameters(), rate, fused=True)
        for _ in range(steps):
            optimiser.zero_grad()
            tuned(one.before, one.params)["r0"].square().sum().log().backward()
            optimiser.step()
        with torch.no_grad():
            errors.append(relative_error(tuned(one.before, one.params)["u0"] - one.after, one.after))
    return torch.stack(errors).mean().item() / 100


def pino_error(pipeline: Pipeline, validation: Pairs, test: Pairs, steps: int) -> float:
    """The mean relative L2 error after `steps` steps of Adam, at the rate that is best on the validation pairs."""
    torch.manual_seed(0)
    tuning = validation.draw(_TUNING_PAIRS)
    return _error(pipeline, test, steps, min(_RATES, key=lambda rate: _error(pipeline, tuning, steps, rate)))

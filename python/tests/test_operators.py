"""Spectral layers and a transformer's, against definitions that share no code with the package."""

import numpy as np
import pytest
import torch
from torch import nn

from atca.exporting import modelfile
from atca.nn import Scaling, ops
from atca.nn.fourier import fno
from atca.nn.pipeline import Pipeline, Problem
from atca.nn.stack import Stack
from atca.nn.transformer import TransformerBlock, vit
from harness import BACKENDS, CPU, assert_agrees

SCALING = Scaling(field=[1.0, 1.0], increment=[1.0, 1.0], steady=True)


class Call(nn.Module):
    def __init__(self, function, *constants):
        super().__init__()
        self.function, self.constants = function, nn.ParameterList(constants)

    def forward(self, a):
        return self.function(a, *self.constants)


def export(atca, module, channels, grid):
    path = atca.folder / "layer.safetensors"
    modelfile.save(Pipeline(Problem(grid, [True] * len(grid), channels), module), path, "layer")
    return path


def assert_every_backend_gives(atca, path, fields, expected):
    for backend in BACKENDS:
        assert_agrees(atca.run(path, fields, *backend.flags)["prediction"][:, 0], expected.detach(), backend.tolerance)


def by_fft(x, weight):
    """The whole transform in f64, one mode at a time."""
    grid, weight = x.shape[2:], torch.view_as_complex(weight.double())
    spectrum = torch.fft.rfftn(x.double(), dim=list(range(2, x.dim())))
    result = spectrum.new_zeros(len(x), weight.shape[1], *spectrum.shape[2:])
    for index in np.ndindex(weight.shape[2:]):
        signed = [j - count // 2 for j, count in zip(index[:-1], weight.shape[2:], strict=False)]
        if all(-n <= 2 * k < n for k, n in zip(signed, grid, strict=False)) and 2 * index[-1] <= grid[-1]:
            result[..., *signed, index[-1]] = spectrum[..., *signed, index[-1]] @ weight[..., *index]
    return torch.fft.irfftn(result, grid)


# The grid and the modes. Random weights give the zero and Nyquist bins an imaginary part.
SIZES = [
    *(([side], [16]) for side in (64, 85, 127, 130, 1024)),
    *(([side], [side // 2 + 1]) for side in (64, 85, 130)),
    ([64, 85], [24, 12]),
    ([130, 127], [7, 5]),
    ([12, 10], [12, 6]),
    ([9, 7], [9, 4]),
    ([6, 5], [16, 8]),
    ([6, 9, 8], [4, 5, 3]),
    ([4, 5, 6], [4, 5, 4]),
]


@pytest.mark.parametrize(("grid", "modes"), SIZES, ids=str)
def test_a_spectral_layer_agrees_with_torch_fft(atca, grid, modes):
    weight, fields = torch.randn(3, 5, *modes, 2), torch.randn(2, 3, *grid)
    expected = by_fft(fields, weight)
    assert_agrees(ops.spectral(fields, weight), expected, 1e-5)
    assert_every_backend_gives(atca, export(atca, Call(ops.spectral, weight), 3, grid), fields, expected)


def test_an_imaginary_part_in_the_zero_and_nyquist_bins_is_dropped(atca):
    weight, fields = torch.zeros(1, 1, 9, 2), torch.randn(1, 1, 16) + 3 + 3 * torch.tensor([1, -1] * 8)
    weight[..., 0], weight[..., [0, -1], 1] = 1, 1
    assert_every_backend_gives(atca, export(atca, Call(ops.spectral, weight), 1, [16]), fields, fields)


def test_a_large_mean_does_not_overflow_f16(atca):
    weight, fields = torch.randn(1, 1, 4, 2), 500 + 100 * torch.randn(1, 1, 4096)
    assert_every_backend_gives(
        atca, export(atca, Call(ops.spectral, weight), 1, [4096]), fields, by_fft(fields, weight)
    )


@pytest.mark.parametrize(("trained", "other"), [([32], [77]), ([16, 12], [5, 30]), ([8, 6, 8], [5, 9, 4])], ids=str)
def test_an_fno_runs_on_its_own_grid_and_on_another(atca, trained, other):
    model = Stack(fno(SCALING, len(trained), 12, 3, 2, 20))
    path = export(atca, model, 2, trained)
    for fields in (torch.randn(2, 2, *grid) for grid in (trained, other)):
        assert_every_backend_gives(atca, path, fields, model.double()(fields.double()))


@pytest.mark.parametrize(
    ("tokens", "heads", "width"), [(2, 1, 8), (47, 2, 16), (65, 3, 40), (130, 1, 64), (257, 4, 32)]
)
def test_attention_agrees_with_pytorchs_at_ragged_lengths(atca, tokens, heads, width):
    fields = torch.randn(2, 3 * heads * width, tokens)
    parts = (part.unflatten(1, (heads, width)).mT for part in fields.double().chunk(3, 1))
    expected = torch.nn.functional.scaled_dot_product_attention(*parts).mT.flatten(1, 2)
    path = export(atca, Call(lambda a: ops.attention(a, heads)), 3 * heads * width, [tokens])
    assert_every_backend_gives(atca, path, fields, expected)


def test_scores_far_beyond_the_exponentials_range_still_pick_the_best_key(atca):
    fields = torch.randn(1, 24, 70)
    fields[:, :8], fields[:, 8:16, 66] = 50, 50
    path = export(atca, Call(lambda a: ops.attention(a, 1)), 24, [70])
    assert_every_backend_gives(atca, path, fields, fields[:, 16:, 66:67].expand(-1, -1, 70))


def test_a_block_is_pytorchs_encoder_layer(atca):
    theirs = nn.TransformerEncoderLayer(48, 2, 40, 0.0, "gelu", batch_first=True, norm_first=True)
    ours, fields = TransformerBlock(48, 2, 40, 2), torch.randn(2, 48, 5, 7)
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        own.data = other.data.add_(0.05 * torch.randn_like(other)).reshape_as(own).clone()
    expected = theirs.double()(fields.double().flatten(2).mT).mT.reshape_as(fields)
    assert_every_backend_gives(atca, export(atca, Call(lambda a: ours(a)), 48, [5, 7]), fields, expected)


def test_a_vit_runs_on_its_own_grid_alone(atca):
    model, fields = Stack(vit(SCALING, [12, 20], 16, 2, 24, 4, 2)), torch.randn(2, 2, 12, 20)
    path = export(atca, model, 2, [12, 20])
    assert_every_backend_gives(atca, path, fields, model.double()(fields.double()))
    other = atca.save("other.npy", torch.randn(1, 2, 16, 20))
    assert "takes the shape [12, 20]" in atca.refuses("run", path, other, "-o", "out.npz", *CPU.flags)


@pytest.mark.parametrize(
    ("module", "grid", "message"),
    [
        (Call(lambda a: ops.attention(a, 2)), [9], "a head's width must be a multiple of 8"),
        (Call(torch.nn.functional.conv3d, torch.randn(2, 12, 9, 9, 9)), [9, 9, 9], "more than 512 taps"),
    ],
)
def test_a_layer_that_the_engine_cannot_run_is_refused(atca, module, grid, message):
    assert message in atca.refuses("inspect", export(atca, module, 12, grid))

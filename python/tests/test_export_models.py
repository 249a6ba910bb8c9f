"""Whole models of other projects, exported unmodified, against their own output. `-s` prints the differences."""

import numpy as np
import pytest
import torch
from torch import nn

from atca.exporting import UnsupportedError, export
from atca.modelfile import manifest_of
from foreign import ChannelsLastFno, Corners, ModernUNet, trained
from harness import CPU, CUDA_F16, assert_agrees

pytestmark = pytest.mark.full

pytestmark = pytest.mark.filterwarnings("ignore:Importing from timm")
MODEL = "model.safetensors"


def neuralop_fno(modes, **options):
    from neuralop.models import FNO

    return trained(FNO(modes, in_channels=2, out_channels=2, hidden_channels=8, **{"n_layers": 2} | options))


def assert_matches(atca, fields, expected, *flags):
    for backend, tolerance in ((CPU, 1e-4), (CUDA_F16, 1e-2)):
        found, wanted = atca.run(MODEL, fields, *backend.flags, *flags)["prediction"][:, 0], expected.detach().numpy()
        assert_agrees(found, wanted, tolerance)
        error = found - wanted
        print(f"{backend}: {np.linalg.norm(error) / np.linalg.norm(wanted):.1e} in norm,", end=" ")
        print(f"{np.abs(error).max() / np.abs(wanted).max():.1e} in the worst cell")


def ops_of(atca):
    return [node["op"] for node in manifest_of(atca.folder / MODEL)["base"]]


def refusal(atca, fields):
    return atca.refuses("run", MODEL, atca.save("other.npy", fields), "-o", "out.npz")


@pytest.mark.parametrize(
    ("modes", "grid", "other"),
    [([12], [37], [64]), ([6, 8], [12, 13], [20, 6]), ([5, 4, 4], [8, 6, 7], [6, 8, 4])],
    ids=["1D", "2D", "3D"],
)
def test_neuraloperators_fno_exports_and_keeps_its_freedom_of_grid(atca, modes, grid, other):
    module = neuralop_fno(modes, n_layers=4)
    export(module, torch.randn(1, 2, *grid), atca.folder / MODEL)
    assert [bool(op["spectral"]["bypass"]) for op in ops_of(atca) if "spectral" in op] == [True] * 4
    for fields in (torch.randn(2, 2, *sides) for sides in (grid, other)):
        assert_matches(atca, fields, module(fields))


def test_a_padded_factorised_and_normalised_fno_is_tied_to_its_grid(atca):
    module = neuralop_fno([4, 4], domain_padding=0.25, factorization="tucker", rank=0.5, norm="instance_norm")
    fields = torch.randn(2, 2, 8, 12)
    export(module, fields, atca.folder / MODEL)
    assert_matches(atca, fields, module(fields))
    assert "only with 8 cells on axis 0" in refusal(atca, torch.randn(1, 2, 16, 12))


def test_neuraloperators_wrong_shift_on_an_odd_axis_is_refused(atca):
    module, odd = neuralop_fno([4, 4], n_layers=1), torch.randn(1, 2, 9, 8)
    with pytest.raises(UnsupportedError, match=r"FNO.fno_blocks.convs.0 .* back wrongly on the odd .* use even sizes"):
        export(module, odd, atca.folder / MODEL)
    export(module, torch.randn(1, 2, 8, 8), atca.folder / MODEL)
    assert "only with an even number of cells on axis 0" in refusal(atca, odd)


@pytest.mark.parametrize("name", ["UNetClassic", "UNetConvNext"])
def test_the_wells_unets_export(atca, name):
    from the_well.benchmark import models

    module, fields = trained(getattr(models, name)(3, 2, 2, (16, 32), init_features=4)), torch.randn(2, 3, 16, 32)
    export(module, fields, atca.folder / MODEL)
    assert_matches(atca, fields, module(fields))
    if name == "UNetClassic":
        assert not any("scale" in op or "shift" in op for op in ops_of(atca))


@pytest.mark.parametrize(
    ("modes", "grid", "padded_axes"), [([5], [21], 1), ([3, 4], [9, 11], 2), ([2, 3, 2], [5, 7, 6], 1)], ids=str
)
def test_a_channels_last_fno_with_corner_weights_and_padding_exports(atca, modes, grid, padded_axes):
    module = ChannelsLastFno(2, 6, modes, padded_axes)
    export(module, (torch.randn(1, *grid, 4), torch.rand(1, *grid, len(grid))), atca.folder / MODEL)
    x, coordinates = torch.randn(2, *grid, 4), torch.rand(2, *grid, len(grid))
    expected = module(x, coordinates).squeeze(-2).movedim(-1, 1)
    assert_matches(atca, torch.cat([x, coordinates], -1).movedim(-1, 1), expected)


@pytest.mark.parametrize(("grid", "modes"), [([16], [9]), ([13, 17], [6, 9]), ([6, 10], [3, 6])], ids=str)
def test_every_mode_of_prime_and_even_grids_survives_f16(atca, grid, modes):
    # These complex weights give the zero and the Nyquist bin an imaginary part, which irfft drops.
    module, fields = nn.Sequential(Corners(2, 3, modes)), torch.randn(2, 2, *grid)
    export(module, fields, atca.folder / MODEL)
    assert_matches(atca, fields, module(fields))


def test_a_modern_unet_takes_a_history_and_parameters(atca):
    module = trained(ModernUNet(history=2, channels=3))
    example = (torch.randn(2, 2, 3, 8, 12), torch.tensor([0.5, 4.0]), torch.tensor([[1.0, 0.0], [2.0, 1.0]]))
    export(module, example, atca.folder / MODEL)
    frames = torch.randn(1, 2, 3, 8, 12)
    expected = module(frames, torch.tensor([3.0]), torch.tensor([[1.0, 0.25]]))[:, 0]
    assert_matches(atca, frames.flatten(1, 2), expected, "--param=time=3", "--param=z_1=0.25")

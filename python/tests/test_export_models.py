"""Whole models of other projects, exported unmodified, against their own output. `-s` prints the differences."""

import numpy as np
import pytest
import torch
from torch import nn

from atca import Engine
from atca.exporting import export
from atca.exporting.modelfile import manifest_of
from foreign import (
    ChannelsLastFno,
    Corners,
    Factorised,
    FullSpectrum,
    Lambda,
    ModernUNet,
    Resizing,
    SplitInverse,
    lively,
    trained,
)
from harness import CPU, CUDA_F16, assert_agrees

pytestmark = [
    pytest.mark.full,
    pytest.mark.filterwarnings(
        "ignore:Importing from timm", "ignore:.*grid", "ignore:invalid escape", "ignore:`torch.jit.script`"
    ),
]
MODEL = "model.safetensors"


def neuralop_fno(modes, **options):
    from neuralop.models import FNO

    return trained(FNO(modes, in_channels=2, out_channels=2, hidden_channels=8, **{"n_layers": 2} | options))


def assert_matches(atca, fields, expected, *flags):
    for backend, tolerance in ((CPU, 1e-4), (CUDA_F16, 1e-2)):
        found, wanted = atca.run(MODEL, fields, *backend.flags, *flags)["prediction"][:, 0], expected.detach().numpy()
        assert found.shape == wanted.shape
        for sample in range(len(found)):
            assert_agrees(found[sample], wanted[sample], tolerance)
        error, wanted = (np.abs(array).reshape(len(found), -1) for array in (found - wanted, wanted))
        print(f"{backend}: {max(np.linalg.norm(error, axis=1) / np.linalg.norm(wanted, axis=1)):.1e} in norm,", end=" ")
        print(f"{max(error.max(1) / wanted.max(1)):.1e} in the worst cell")


def kinds_of_field(channels, grid):
    """Noise, a smooth field and a constant one."""
    angles = torch.meshgrid([torch.arange(side) * 2 * torch.pi / side for side in grid], indexing="ij")
    smooth = sum(torch.sin(angle + 6 * torch.rand(channels, *[1] * len(grid))) for angle in angles)
    return torch.stack(
        [torch.randn(channels, *grid), smooth, torch.randn(channels, *[1] * len(grid)).expand_as(smooth)]
    )


def channels_first(module):
    return lambda fields: module(fields.movedim(1, -1)).movedim(-1, 1)


def assert_exports(atca, module, channels, grid, others=(), channels_last=False):
    """The file matches on each kind of field, also on those of the `others` grids that it accepts. Returns those."""
    example = torch.randn(1, channels, *grid)
    function = channels_first(module) if channels_last else module
    export(module, example.movedim(1, -1) if channels_last else example, atca.folder / MODEL)
    fields = kinds_of_field(channels, grid)
    assert_matches(atca, fields, function(fields))
    engine, accepted = Engine(atca.folder / MODEL, "cpu"), []
    for other in others:
        fields = kinds_of_field(channels, other)
        try:
            found = engine.predict(fields).prediction
        except ValueError as refused:
            assert f"the input's grid is {other}" in str(refused)
            continue
        for sample, wanted in zip(found, function(fields).detach(), strict=True):
            assert_agrees(sample, wanted, 1e-4)
        accepted.append(other)
    return accepted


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


def test_neuraloperators_shift_on_an_odd_axis_is_kept_or_refused(atca):
    module, others = neuralop_fno([4, 4], n_layers=1), [[8, 8], [9, 8], [11, 8], [4, 7]]
    assert assert_exports(atca, module, 2, [9, 8], others) == [[9, 8]]
    assert assert_exports(atca, module, 2, [8, 8], others) == [[8, 8], [4, 7]]
    assert "only with an even number of cells on axis 0" in refusal(atca, torch.randn(1, 2, 9, 8))


@pytest.mark.parametrize(
    "grid",
    [[12, 16], [7, 9], [21], [8, 6, 7]],
    ids=str,
)
def test_neuraloperators_uno_exports(atca, grid):
    from neuralop.models import UNO

    layers = {
        "uno_out_channels": [4, 6, 4],
        "uno_n_modes": [[4] * len(grid)] * 3,
        "uno_scalings": [[factor] * len(grid) for factor in (1, 0.5, 2)],
    }
    module = lively(UNO(2, 2, 4, 8, 8, n_layers=3, channel_mlp_skip="linear", **layers))
    assert assert_exports(atca, module, 2, grid, [[2 * side for side in grid], [5] * len(grid)]) == []


@pytest.mark.parametrize(
    ("name", "options", "grid", "others", "accepted"),
    [
        ("UNetClassic", {"init_features": 2}, [16, 16, 16], [[32, 16, 16], [17, 16, 16], [8, 8, 8]], 1),
        ("UNetConvNext", {"init_features": 4, "stages": 2}, [4, 8, 12], [[4, 4, 4], [5, 8, 7]], 1),
        ("DilatedResNet", {"hidden_dim": 4, "blocks": 1}, [5, 9, 10], [[2, 3, 1], [17, 7, 11]], 2),
    ],
    ids=["classic", "ConvNeXt", "dilated"],
)
def test_the_wells_convolutional_nets_export_in_3d(atca, name, options, grid, others, accepted):
    from the_well.benchmark import models

    module = lively(getattr(models, name)(3, 2, 3, grid, **options))
    assert assert_exports(atca, module, 3, grid, others) == others[:accepted]


@pytest.mark.parametrize(
    ("grid", "patch", "gain"),
    [
        ([96, 96], 4, 1),
        ([8, 8], 8, 1),
        ([15, 21], 3, 20),
        ([8, 16], 8, 20),
        ([16, 16, 24], 8, 20),
        ([9, 15, 9], 3, 20),
    ],
    ids=str,
)
def test_the_wells_afno_exports_with_its_filter(atca, grid, patch, gain):
    # With the default weights, the filter gives zeros for unit noise and shows only on a smooth or constant field.
    from the_well.benchmark.models import AFNO

    module = AFNO(3, 2, len(grid), grid, hidden_dim=32, n_blocks=2, patch_size=patch).eval()
    for name, weight in module.named_parameters():
        weight.data *= gain if "cmlp" in name else 1
    assert assert_exports(atca, module, 3, grid, [[2 * side for side in grid], [3 * patch] * len(grid)], True) == []


@pytest.mark.parametrize(
    ("grid", "patch", "kept"),
    [([32, 32], [4, 4], 1.0), ([21, 15], [3, 3], 0.6), ([4, 9], [2, 3], 1.0), ([2, 12], [2, 3], 1.0)],
    ids=str,
)
def test_physicsnemos_afno_exports(atca, grid, patch, kept):
    from physicsnemo.models.afno import AFNO

    module = lively(AFNO(grid, 3, 2, patch, embed_dim=16, depth=2, num_blocks=4, hard_thresholding_fraction=kept))
    for name, weight in module.named_parameters():
        weight.data *= 20 if "filter" in name else 1
    assert assert_exports(atca, module, 3, grid, [[2 * side for side in grid], [5, 7]]) == []


def test_physicsnemos_unet_exports(atca):
    from physicsnemo.models.unet import UNet

    module = lively(UNet(3, 2, model_depth=3, feature_map_channels=[4, 4, 6, 6, 8, 8]))
    assert assert_exports(atca, module, 3, [8, 8, 12], [[4, 4, 4], [12, 4, 20], [5, 7, 9]]) == [[4, 4, 4], [12, 4, 20]]


@pytest.mark.parametrize(
    ("layer", "modes", "grid", "others"),
    [
        (SplitInverse, [3, 4], [12, 10], [[6, 6], [7, 9], [31, 18], [5, 10]]),
        (FullSpectrum, [3, 4], [12, 11], [[7, 7], [8, 9], [31, 18], [5, 10]]),
        (SplitInverse, [2, 2, 3], [7, 6, 9], [[4, 4, 4], [5, 7, 5], [9, 8, 8], [7, 3, 9]]),
    ],
    ids=["split inverse", "fft2", "split inverse in 3D"],
)
def test_other_ways_to_write_a_spectral_layer_give_one_op_for_any_grid(atca, layer, modes, grid, others):
    assert assert_exports(atca, nn.Sequential(layer(2, 3, modes)), 2, grid, others) == others[:3]
    assert sum("spectral" in op for op in ops_of(atca)) == 1


@pytest.mark.parametrize("sides", [[6, 7], [21, 16]], ids=str)
def test_a_spectral_layer_may_change_the_grid(atca, sides):
    assert assert_exports(atca, nn.Sequential(Resizing(2, 3, [3, 4], sides)), 2, [11, 12], [[22, 24]]) == []


@pytest.mark.parametrize(
    ("modes", "grid", "others"),
    [([4, 3], [12, 9], [[6, 4], [7, 21], [5, 9]]), ([2, 3, 2], [5, 8, 6], [[2, 4, 2], [7, 5, 9], [5, 3, 6]])],
    ids=["2D", "3D"],
)
def test_layers_that_transform_one_axis_export(atca, modes, grid, others):
    assert assert_exports(atca, Factorised(6, modes), 6, grid, others, channels_last=True) == others[:2]
    assert [op["spectral"]["axis"] for op in ops_of(atca) if "spectral" in op] == list(range(len(grid)))


@pytest.mark.parametrize("gain", [1, 1e-4])
def test_corner_weights_refuse_an_axis_on_which_they_would_overlap(atca, gain):
    # With the small gain, an overlap of one row is far too faint for a comparison to see.
    module = Lambda(lambda x, layer: x + gain * layer(x), Corners(2, 2, [12, 12]))
    others = [[24, 22], [25, 41], [23, 32], [20, 20], [32, 21]]
    assert assert_exports(atca, module, 2, [32, 32], others) == others[:2]
    message = refusal(atca, torch.randn(1, 2, 20, 32))
    assert "only with at least 24 cells on axis 0" in message
    assert "multiples" not in message


def test_corner_weights_that_overlap_on_the_example_are_tied_to_it(atca):
    others = [[20, 40], [21, 24], [24, 24], [40, 24]]
    assert assert_exports(atca, nn.Sequential(Corners(2, 2, [12, 12])), 2, [20, 24], others) == others[:1]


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


@pytest.mark.parametrize("grid", [[4, 7], [4, 12]], ids=str)
def test_an_output_with_an_axis_of_one_cell_refuses_the_grids_on_which_that_grows(atca, grid):
    module = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.AvgPool2d(4))
    assert assert_exports(atca, module, 2, grid, [grid, [8, grid[1]]]) == [grid]

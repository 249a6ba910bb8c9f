"""What `export` promises of any module: its ops, its checks, its errors, and that it harms nothing."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from atca import Engine
from atca.exporting import MismatchError, UnsupportedError, export
from atca.exporting.modelfile import manifest_of
from foreign import Corners, Lambda, trained
from harness import assert_agrees


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def side_by_side(*layers):
    return Lambda(lambda x, *layers: torch.cat([layer(x) for layer in layers], 1), *layers)


def each(*functions):
    return Lambda(lambda x: torch.cat([function(x) for function in functions], 1))


def in_place(x, conv):
    y = F.relu(conv(x), inplace=True)
    y += x
    return y.mul_(2)


def attention(x, project):
    queries, keys, values = project(x.flatten(2).mT).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(queries, keys, values, scale=0.5).transpose(2, 3).reshape(-1, 16, 6, 8)


def own_norms(x):
    mean = x.mean(1, keepdim=True)
    standard = (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 0.1)
    return standard + x / x.std((2, 3), keepdim=True) + x.sum((2, 3))[..., None, None] / 9


def coordinates(x):
    rows, columns = torch.meshgrid(torch.linspace(-1, 1, x.shape[2]), torch.linspace(0, 3, x.shape[3]), indexing="ij")
    return torch.cat([torch.stack([rows, columns]).expand(len(x), -1, -1, -1), x], 1)


def assigns(x):
    y = x * 2
    y[:, :1].mul_(3)
    y[:, 2, 1:-2] = 0.5
    y[..., 3] += x[..., 0]
    z = FIELD.repeat(len(x), 1, 1, 1)
    z[:, 1:3, :, :5] = y[:, 2:, :, 3:]
    return torch.cat([y, z], 1)


def filtered(function, **options):
    return lambda x: torch.fft.irfft2(function(torch.fft.rfft2(x, norm="ortho")), norm="ortho", **options)


def in_blocks(x, project):
    blocks = project(x.movedim(1, -1)).unflatten(-1, (2, 3, -1))
    return blocks.permute(0, 5, 1, 3, 2, 4).reshape(len(x), -1, 2 * x.shape[2], 3 * x.shape[3])


def in_heads(x, project, linear, narrow_norm, wide_norm):
    heads = project(x).movedim(1, -1).unflatten(-1, (6, 8))
    own = [
        narrow_norm(linear(heads)),
        wide_norm(heads),
        8 * heads.softmax(-1),
        6 * heads.softmax(-2),
        F.normalize(heads, dim=-1),
    ]
    return torch.cat(own, -1).flatten(3).movedim(-1, 1)


FIELD = torch.randn(4, 6, 8, generator=torch.Generator().manual_seed(0))
# Each takes [sample, 4, 6, 8]. The outputs that one module joins are of like size, so that none hides another.
CASES = {
    "activations": lambda: side_by_side(
        *(nn.ReLU(), nn.LeakyReLU(0.2), nn.SiLU(), nn.Sigmoid(), nn.ELU(0.7), nn.SELU(), nn.CELU(2), nn.Mish()),
        *(nn.Softplus(2), nn.GELU("tanh"), nn.Hardtanh(-0.5, 1), nn.ReLU6(), nn.PReLU(4), nn.Dropout()),
    ),
    "arithmetic": lambda: each(
        *(torch.abs, torch.cos, torch.neg, lambda x: 1 - x, lambda x: 2 / (x * x + 1), lambda x: x**3 / 9),
        *(lambda x: (x.square() + 1).rsqrt(), lambda x: x.exp() ** 0.5, lambda x: x.clamp(min=0.3)),
        *(lambda x: torch.maximum(x, x[:, :1]), lambda x: torch.minimum(FIELD, x), lambda x: x.clamp(-x * x, x.abs())),
        *(lambda x: x * FIELD, lambda x: FIELD[0] - x, lambda x: x * x[:, :1], torch.ones_like),
    ),
    "convolutions": lambda: side_by_side(
        nn.Conv2d(4, 4, 7, padding=3, groups=4),
        nn.Conv2d(4, 8, 3, padding=(2, 3), dilation=(2, 3), groups=4, padding_mode="circular"),
        nn.Conv2d(4, 6, (4, 3), padding="same", groups=2),
        nn.Conv2d(4, 2, 11, padding=5),
        nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
        nn.ConvTranspose2d(4, 6, 1, groups=2),
        nn.Sequential(nn.AvgPool2d(2), nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), nn.BatchNorm2d(6)),
        nn.Sequential(nn.ZeroPad2d(1), nn.ConvTranspose2d(4, 3, 3, 1, 2), nn.BatchNorm2d(3)),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 2, 1)),
    ),
    "pads": lambda: each(
        *(lambda x, m=m: F.pad(x, [2, 1, 0, 3], m) for m in ("constant", "circular", "reflect", "replicate")),
        lambda x: F.pad(x[..., 1:, :-2].roll((1, -2), (2, 3)), [5, 0, 2, 2, 1, 0]),
    ),
    "resizing": lambda: each(
        *(lambda x, m=m: F.interpolate(x, (12, 6), mode=m) for m in ("nearest", "nearest-exact", "bilinear")),
        lambda x: F.interpolate(x, scale_factor=(2, 0.75), mode="bilinear", align_corners=True),
        lambda x: F.interpolate(F.adaptive_avg_pool2d(x, (3, 2)), scale_factor=(4, 3)),
    ),
    "channels": lambda: each(
        *(lambda x: x[:, 1::2], lambda x: x[:, [3, 0, -2]], lambda x: x[:, -1, None], lambda x: x.repeat(1, 2, 1, 1)),
        lambda x: x.unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2),
        lambda x: torch.stack(x.unbind(1)[::-1], -1).permute(0, 3, 1, 2),
        lambda x: torch.stack(x.split([2, 2], 1), 2).flatten(1, 2),
        lambda x: x[:, 2:3].expand(-1, 3, -1, -1),
        lambda x: torch.einsum("oi,bi...->bo...", FIELD[:, 1, :4], x.flip(1)),
        lambda x: torch.einsum("...i,io->...o", x.movedim(1, -1), FIELD[:, 2]).movedim(-1, 1),
        lambda x: (x.movedim(1, -1) @ FIELD[:, 0]).movedim(-1, 1),
    ),
    "norms": lambda: side_by_side(
        *(nn.BatchNorm2d(4), nn.InstanceNorm2d(4, affine=True), nn.LayerNorm([4, 6, 8]), Lambda(own_norms)),
        Lambda(lambda x: 2 * F.normalize(x, dim=1, eps=1.5)),
        Lambda(lambda x, norm: norm(x.movedim(1, -1)).movedim(-1, 1), nn.RMSNorm(4)),
    ),
    "assignment": lambda: Lambda(assigns),
    "cubic and antialiased resizing": lambda: each(
        lambda x: F.interpolate(x, (4, 12), mode="bicubic", align_corners=True),
        lambda x: F.interpolate(x, scale_factor=(0.7, 1.55), mode="bicubic"),
        *(lambda x, m=m: F.interpolate(x, (4, 12), mode=m, antialias=True) for m in ("bicubic", "bilinear")),
    ),
    "depth to space": lambda: side_by_side(
        Lambda(in_blocks, nn.Linear(4, 12, bias=False)),
        Lambda(in_blocks, nn.Linear(4, 12)),
        Lambda(lambda x: F.pad(F.pixel_shuffle(x, 2), [0, 8])),
    ),
    "spectra that are not one linear layer": lambda: each(
        filtered(lambda z: z / (1 + z.abs())),
        filtered(lambda z: z * z.conj().roll(1, 2)),
        filtered(lambda z: z + 1j * FIELD[..., :5]),
        filtered(lambda z: torch.complex(z.imag, 2 * z.real) / (2 + 1j)),
        filtered(lambda z: torch.fft.fftshift(z[..., :5, :3], 2), s=(6, 8)),
        lambda x: torch.fft.ifft(torch.fft.fft(x, n=9, dim=2), n=6, dim=2).imag,
        lambda x: torch.fft.irfft(torch.fft.rfft(x) * FIELD[..., :5] + torch.fft.rfft(x.sin())),
    ),
    "space to depth": lambda: side_by_side(
        Lambda(lambda x: F.pixel_unshuffle(x, 2)),
        Lambda(lambda x: torch.cat([x[..., i::2, j::2] for i in (1, 0) for j in (0, 1)], 1)),
        Lambda(lambda x: x[..., 3:6, 1:7:2].repeat_interleave(2, 1)[..., :1].repeat_interleave(4, -1)),
        Lambda(lambda x: x.unflatten(2, (3, 2)).unflatten(-1, (4, 2)).mean((3, 5))),
        Lambda(
            lambda x, layer: layer(x.unflatten(3, (4, 2)).movedim(1, -1).flatten(3)[:, ::2]).movedim(-1, 1),
            nn.Linear(8, 3),
        ),
    ),
    "heads": lambda: Lambda(in_heads, nn.Conv2d(4, 48, 1), nn.Linear(8, 5), nn.LayerNorm(5), nn.LayerNorm(8)),
    "frames in the batch": lambda: Lambda(
        lambda x, layers: layers(x.unflatten(1, (2, 2)).flatten(0, 1)).unflatten(0, (-1, 2)).flatten(1, 2),
        nn.Sequential(nn.Conv2d(2, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.MaxPool2d(2), nn.BatchNorm2d(6)),
    ),
    "in place": lambda: Lambda(in_place, nn.Conv2d(4, 4, 1)),
    "attention": lambda: Lambda(attention, nn.Linear(4, 48)),
    "an inline spectral filter": lambda: Lambda(
        lambda x: torch.fft.irfft2(torch.fft.rfft2(x.tanh(), norm="ortho") * FIELD[0, :, :5]) + x / 9
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_ops_agree_with_pytorch(path, name):
    module, fields = trained(CASES[name]()), torch.randn(3, 4, 6, 8)
    export(module, torch.randn(1, 4, 6, 8), path)
    for device in ("cpu", "reference"):
        assert_agrees(Engine(path, device).predict(fields).prediction, module(fields).detach(), 1e-5)


@pytest.mark.parametrize(("shape", "mode"), [([7], "linear"), ([3, 4, 5], "trilinear"), ([3, 4, 5], "nearest")])
def test_lines_and_volumes_resize(path, shape, mode):
    module = Lambda(lambda x: F.interpolate(F.interpolate(x, scale_factor=3, mode=mode).sin(), shape, mode=mode))
    export(module, fields := torch.randn(2, 2, *shape), path)
    assert_agrees(Engine(path, "cpu").predict(fields).prediction, module(fields), 1e-5)


@pytest.mark.filterwarnings("ignore:.*grid")
def test_a_model_runs_on_another_grid_only_if_the_module_does_the_same_there(path):
    other = torch.randn(1, 1, 9, 5)
    export(Lambda(coordinates), torch.randn(1, 1, 6, 8), path)
    assert_agrees(Engine(path, "cpu").predict(other).prediction, coordinates(other), 1e-5)
    export(Lambda(lambda x: x / x.shape[-1]), torch.randn(1, 1, 6, 8), path)
    Engine(path, "cpu").predict(torch.randn(1, 1, 9, 8))
    with pytest.raises(ValueError, match="only with 8 cells on axis 1"):
        Engine(path, "cpu").predict(other)


@pytest.mark.filterwarnings("ignore:.*grid")
@pytest.mark.parametrize(
    ("function", "accepted"),
    [
        (lambda x: x * (x.shape[2] > 5), [[8, 8], [9, 13], [16, 16], [100, 8]]),
        (lambda x: x * (x.shape[2] < 50), [[3, 8], [8, 8], [9, 13], [16, 16]]),
        (lambda x: x * (x.shape[2] % 4 + 1), [[8, 8], [16, 16], [100, 8]]),
        (lambda x: x / min(x.shape[2:]), [[8, 8]]),
        (lambda x: F.pad(x, [0, 0, 4, 4], "reflect"), [[8, 8], [9, 13], [16, 16], [100, 8]]),
    ],
    ids=["short", "long", "multiples", "two axes together", "the module fails"],
)
def test_a_file_refuses_the_lengths_at_which_the_module_does_something_else(path, function, accepted):
    export(Lambda(function), torch.randn(1, 1, 8, 8), path)
    engine = Engine(path, "cpu")
    for grid in ([3, 8], [8, 8], [9, 13], [16, 16], [100, 8]):
        field = torch.randn(1, 1, *grid)
        if grid in accepted:
            assert_agrees(engine.predict(field).prediction, function(field), 1e-5)
        else:
            with pytest.raises(ValueError, match="matches the module that it was exported from only with"):
                engine.predict(field)


@pytest.mark.parametrize(
    "function",
    [
        lambda z: z + torch.view_as_complex(F.softshrink(torch.view_as_real(z), 50)),
        lambda z: torch.complex(z.real.clamp(max=50), z.imag),
        lambda z: z + 1e-6 * z * z,
    ],
    ids=["softshrink", "clamp", "square"],
)
def test_a_filter_that_is_linear_only_for_small_values_is_not_taken_for_a_linear_one(path, function):
    export(Lambda(filtered(function)), torch.randn(1, 1, 6, 8), path)
    field = 500 + torch.randn(1, 1, 6, 8)
    assert_agrees(Engine(path, "cpu").predict(field).prediction, filtered(function)(field), 1e-5)


def test_options_name_the_model_and_let_it_roll_out(atca, path):
    module = Lambda(
        lambda u, nu, power, conv: u + nu.log()[:, None] ** power * conv(u[:, None])[:, 0], nn.Conv1d(1, 1, 1)
    )
    u, nu = torch.randn(1, 10).double(), torch.tensor([0.5]).double()
    export(module.double(), (u, nu, 2), str(path), name="heat", dt=0.1, periodic=True, parameters={"nu": (0.1, 1)})
    manifest = manifest_of(path)
    assert [manifest[key] for key in ("name", "dt", "periodic", "refinement")] == ["heat", 0.1, [True], None]
    assert manifest["parameters"] == [{"name": "nu", "default": 0.5, "min": 0.1, "max": 1}]
    last = atca.run(path, u, "--rollout=2")["prediction"][:, -1, 0]
    assert_agrees(last, module(module(u, nu, 2), nu, 2).detach(), 1e-5)


def test_the_module_the_example_and_the_generator_are_left_as_they_were(path):
    module = nn.Sequential(nn.ReLU(inplace=True), nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.Dropout()).half()
    module[1].register_forward_hook(lambda layer, *_: setattr(layer, "cache", 1))
    example = torch.randn(2, 2, 9).half()
    before = copy.deepcopy([module.state_dict(), example, torch.get_rng_state()])
    export(module, example, path)
    torch.testing.assert_close([module.state_dict(), example, torch.get_rng_state()], before, rtol=0, atol=0)
    assert all(layer.training and not hasattr(layer, "cache") for layer in module.modules())
    assert_agrees(
        Engine(path, "cpu").predict(example).prediction, module.float().eval()(example.float()).detach(), 1e-5
    )


def unless_traced(function):
    """A module whose trace is the identity, whatever it does when it runs."""
    return Lambda(lambda x: x * 1 if torch.compiler.is_exporting() else function(x))


def one_cell_off(x):
    x = x.clone()
    x[0, 0, 0] += 5e-4
    return x


def overwrites_a_view(x):
    y = x * 2
    flat = y.flatten(1)
    y[:, :1].mul_(3)
    return flat.view_as(x)


def clips_the_modes(x, layer):
    spectrum = torch.fft.rfft(x)
    return torch.fft.irfft(layer.mix(spectrum / (1 + spectrum.abs()), torch.zeros_like(spectrum)))


LINE = torch.linspace(-1, 1, 512).reshape(1, 2, 256)


@pytest.mark.parametrize(
    ("module", "error", "message"),
    [
        (nn.Sequential(nn.Tanh(), nn.Sequential(nn.Hardswish())), UnsupportedError, "Sequential.1.0 uses aten.hards"),
        (Lambda(lambda x: x - x.mean(0)), UnsupportedError, "a sum or a mean over the batch"),
        (Lambda(lambda x: x + torch.arange(len(x))[:, None, None]), UnsupportedError, "from sample to sample"),
        (Lambda(lambda x: x if x.sum() > 0 else -x), UnsupportedError, "torch.export cannot trace Lambda"),
        (
            Lambda(lambda x, conv: conv(x).flip(2), nn.Conv1d(2, 2, 3)),
            UnsupportedError,
            "flipping or repetition across space",
        ),
        (
            Lambda(lambda x: (x, -x)),
            UnsupportedError,
            r"returns 2 tensors, so `output` must choose one of \['0', '1'\]",
        ),
        (Lambda(lambda x: x + torch.rand_like(x)), UnsupportedError, "the random op aten.rand_like"),
        (Lambda(lambda x: x * torch.bernoulli(torch.full([256], 0.5))), UnsupportedError, "random op aten.bernoulli"),
        (Lambda(lambda x: x + float(np.random.rand())), MismatchError, "another result each time"),
        (Lambda(overwrites_a_view), UnsupportedError, "later read through another view"),
        (Lambda(clips_the_modes, Corners(2, 2, [5])), UnsupportedError, "weights for each cell or mode, other than in"),
        (Lambda(torch.fft.rfft), UnsupportedError, "complex numbers in its output"),
        (Lambda(lambda x: torch.fft.rfft(x).exp().real), UnsupportedError, "aten.exp.default on complex numbers"),
        (Lambda(lambda x: torch.fft.fft(x, dim=0).real), UnsupportedError, "along an axis that is not one of space"),
        (
            Lambda(lambda x, conv: (x.mT @ conv(x)).tanh() @ x.mT, nn.Conv1d(2, 2, 1)),
            UnsupportedError,
            "tanh.default of attention's scores",
        ),
        (
            nn.Sequential(nn.Conv1d(2, 2, 513, padding=169)),
            UnsupportedError,
            "Sequential.0: its kernel has more than 512 taps",
        ),
        (Lambda(torch.log), MismatchError, "own output on the example is not finite"),
        (Lambda(lambda x: (x.double() * 1e30).square().sqrt()), MismatchError, "by nan in norm"),
        (unless_traced(one_cell_off), MismatchError, r"on the example .* 3.8e-05 in norm and 5.0e-04 in the worst"),
        (unless_traced(lambda x: x.sort().values), MismatchError, "on a random input"),
    ],
)
def test_a_failure_is_explained_and_keeps_the_earlier_file(path, module, error, message):
    path.write_bytes(b"earlier")
    with pytest.raises(error, match=message):
        export(module, LINE, path)
    assert [(file, file.read_bytes()) for file in path.parent.iterdir()] == [(path, b"earlier")]


def test_a_refusal_lists_all_that_is_missing_and_only_what_the_output_needs(path):
    def forward(x, first, second, third, unused):
        return third(second(first(x)).cumsum(1)[:, :1].erf()), unused(x)

    module = Lambda(forward, nn.Hardswish(), nn.Hardswish(), nn.Softsign(), nn.Hardshrink())
    with pytest.raises(UnsupportedError) as refusal:
        export(module, LINE, path, output=0)
    lines = str(refusal.value).splitlines()
    assert [line.split(",")[0] for line in lines] == [
        "Lambda.layers.0 uses aten.hardswish.default",
        "Lambda uses aten.cumsum.default",
        "Lambda uses aten.erf.default",
    ]
    assert lines[0].endswith("(also in Lambda.layers.1)")


@pytest.mark.parametrize("output", ["next", "more.1"])
def test_one_of_several_outputs_is_chosen_by_its_name(path, output):
    export(Lambda(lambda x: {"loss": x.sum(), "next": 2 * x, "more": (None, 3 * x)}), LINE, path, output=output)
    assert_agrees(Engine(path, "cpu").predict(LINE).prediction, (2 if output == "next" else 3) * LINE, 1e-6)


def weather(side):
    """A pressure in pascals, beside a faint tracer."""
    return torch.cat([1e5 + 1e3 * torch.randn(2, 1, side, side), 1e-4 * torch.rand(2, 1, side, side)], 1)


@pytest.mark.parametrize("wrong", [lambda x: x * torch.tensor([1, 1.01])[:, None, None], lambda x: x + (x > 1) * 5])
def test_neither_a_large_channel_nor_a_large_value_hides_an_error(path, wrong):
    with pytest.raises(MismatchError, match=r"in channel [01], or in that channel's increment"):
        export(unless_traced(wrong), weather(8), path)


def test_a_faint_channel_that_depends_on_the_grid_ties_the_file_to_it(path):
    def diffuse(x):
        tracer = x[:, 1:]
        return torch.cat([x[:, :1], tracer + 1e-3 * x.shape[-1] ** 2 * (tracer.roll(1, -1) - tracer)], 1)

    export(Lambda(diffuse), weather(16), path)
    with pytest.raises(ValueError, match="only with 16 cells on axis 1"):
        Engine(path, "cpu").predict(weather(32))


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: 2 * torch.randn_like(x),
        lambda x: 2 * torch.randn(x.shape[1:]),
        lambda x: torch.empty_like(x).normal_(0, 2),
        lambda x: torch.normal(x, 2.0) - x,
        lambda x: 2**0.5 * (torch.randn(len(x), 1, 1, 1) + torch.randn_like(x)),
    ],
)
def test_normal_noise_follows_the_seed_and_gives_an_ensemble_its_spread(path, noise):
    export(Lambda(lambda x: x + noise(x)), torch.randn(2, 1, 8, 8), path)
    engine = Engine(path, "cpu")
    still = np.zeros((400, 1, 6, 10))
    first, again, other = (engine.predict(still, seed=seed).prediction for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert (first != other).all()
    assert first.std(0).mean() == pytest.approx(2, rel=0.1)


def test_a_final_squeeze_and_a_large_grid_with_two_last_axes_of_channels_export(path):
    export(Lambda(lambda x: (2 * x).squeeze()), torch.randn(2, 1, 8, 8), path)
    module = Lambda(lambda x, layer: layer(x.flatten(3)).movedim(-1, 1), nn.Linear(6, 1))
    export(module, torch.randn(1, 130, 130, 2, 3), path)
    assert Engine(path, "cpu").channels == 6


def test_the_error_is_that_of_the_layout_which_the_module_uses(path):
    module = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Hardshrink())
    with pytest.raises(UnsupportedError, match=r"Sequential\.2 uses aten\.hardshrink"):
        export(module, torch.randn(1, 5, 6, 3), path)


class Payload:
    def __reduce__(self):
        return pytest.fail, ("the checkpoint was unpickled",)


def test_a_checkpoint_is_never_opened(path):
    checkpoint = path.with_suffix(".pt")
    checkpoint.write_bytes(pickle.dumps(Payload()))
    for given in (checkpoint, str(checkpoint), Corners(2, 2, [3]).state_dict()):
        with pytest.raises(TypeError, match=r"takes a live torch\.nn\.Module.* load its weights yourself"):
            export(given, LINE, path)


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        (LINE.numpy(), {}, "argument 0 of the example is ndarray"),
        (LINE.long(), {}, "is torch.int64 of"),
        (LINE / 0, {}, "argument 0 of the example is not finite"),
        (LINE.flatten(), {}, "It needs fields on one grid"),
        ((LINE, torch.ones(3)), {}, "one number of samples"),
        (LINE, {"dt": 0}, "`dt` is 0"),
        (LINE, {"dt": 1}, r"turns the channels and grid \[2, 256\] into \[3, 256\]"),
        (LINE, {"parameters": {"nu": (0, 1)}}, "has 1 names, and the example has 0"),
        (LINE, {"periodic": [True, True]}, "`periodic` needs one entry for each axis"),
    ],
)
def test_a_wrong_argument_is_named(path, example, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        export(nn.Conv1d(2, 3, 1), example, path, **options)
    assert not any(path.parent.iterdir())

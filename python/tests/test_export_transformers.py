"""The field's transformers, exported unmodified, against their own output. `-s` prints the differences."""

import pytest
import torch
from torch import nn

from atca import Engine
from atca.exporting import export
from atca.exporting.modelfile import manifest_of
from atca.peers import published
from atca.peers.published import enlivened
from foreign import Lambda
from harness import assert_agrees
from test_export_models import MODEL, assert_exports, assert_matches, kinds_of_field, ops_of

pytestmark = pytest.mark.filterwarnings("ignore")
FULL = pytest.mark.full


def attentions(atca):
    return [op["attention"] for op in ops_of(atca) if "attention" in op]


def assert_exports_with_time(atca, module, channels, grid, others=(), rest=()):
    """The same for a module that also takes a number for each sample, and perhaps the `rest` of its arguments."""

    def function(fields):
        result = module(fields, torch.full([len(fields)], 0.375), *rest)
        return result if isinstance(result, torch.Tensor) else result[0]

    example = (torch.randn(2, channels, *grid), torch.tensor([0.25, 0.5]), *rest)
    export(module, example, atca.folder / MODEL, parameters={"time": (0, 1)})
    fields = kinds_of_field(channels, grid)
    assert_matches(atca, fields, function(fields), "--param=time=0.375")
    for other in others:
        fields = kinds_of_field(channels, other)
        found = Engine(atca.folder / MODEL, "cpu").predict(fields, parameters={"time": 0.375}).prediction
        for sample, wanted in zip(found, function(fields).detach(), strict=True):
            assert_agrees(sample, wanted, 1e-4)


@pytest.mark.parametrize("version", ["swin", "swin, fused", pytest.param("swin v2", marks=FULL)])
def test_timms_swin_blocks_export_with_their_shift_and_mask(atca, version):
    from timm.models.swin_transformer import SwinTransformerBlock
    from timm.models.swin_transformer_v2 import SwinTransformerV2Block

    block = SwinTransformerV2Block if version == "swin v2" else SwinTransformerBlock
    blocks = [block(16, (8, 12), 2, window_size=4, shift_size=shift, dynamic_mask=True) for shift in (0, 2)]
    for one in blocks:
        one.attn.fused_attn = version == "swin, fused"
    others = [[12, 8], [16, 20]]
    assert assert_exports(atca, enlivened(nn.Sequential(*blocks)), 16, [8, 12], others, True) == others
    assert [op["window"] for op in attentions(atca)] == [[4, 4]] * 2


@FULL
def test_a_whole_stage_of_a_pretrained_swin_agrees(atca):
    import timm

    stage = timm.create_model("swin_tiny_patch4_window7_224.ms_in1k", pretrained=True).layers[1].eval()
    fields = kinds_of_field(96, [56, 56])[:2]
    export(stage, fields.movedim(1, -1), atca.folder / MODEL)
    assert_matches(atca, fields[1:], stage(fields[1:].movedim(1, -1)).movedim(-1, 1))


def test_a_vit_block_with_heads_of_128_exports(atca):
    from timm.models.vision_transformer import Block

    module = enlivened(Block(256, 2, mlp_ratio=0.5, qkv_bias=True, qk_norm=True))
    assert assert_exports(atca, module, 256, [9], [[70], [2]], True) == [[70], [2]]


@pytest.mark.parametrize("grid", [[32, 48], pytest.param([32, 32, 48], marks=FULL)], ids=str)
def test_the_wells_avit_exports(atca, grid):
    module = enlivened(published.avit(grid, 2, hidden_dim=48, num_heads=2, processor_blocks=2))
    assert_exports(atca, module, 2, grid, [], True)
    assert len(attentions(atca)) == 2 * len(grid)


@FULL
def test_poseidons_scot_exports(atca):
    sizes = {"embed_dim": 16, "depths": [2, 2], "num_heads": [1, 2], "skip_connections": [1, 0], "window_size": 4}
    assert_exports_with_time(atca, enlivened(published.scot(32, 3, **sizes)), 3, [32, 32])
    assert sum("layer_norm" in op for op in ops_of(atca)) > 2 * len(attentions(atca))


@FULL
@pytest.mark.parametrize("periodic", [True, False])
def test_the_pde_transformer_exports(atca, periodic):
    sizes = {"hidden_size": 16, "num_heads": 2, "depth": [2, 1, 1], "window_size": 4, "patch_size": 2}
    module = published.pde_transformer_module("pde_transformer").PDEImpl(2, 2, periodic=periodic, **sizes)
    assert_exports_with_time(atca, enlivened(module), 2, [16, 32], [[32, 16], [48, 48]], rest=[None])


@pytest.mark.parametrize(("grid", "slices"), [([12, 10], 8), pytest.param([18, 17], 12, marks=FULL)], ids=str)
def test_physicsnemos_transolver_exports(atca, grid, slices):
    module = enlivened(published.transolver(grid, 3, n_layers=2, n_hidden=24, n_head=2, slice_num=slices, ref=2))
    assert_exports(atca, module, 3, grid, [], True)


@FULL
def test_physicsnemos_dpot_exports(atca):
    from physicsnemo.models.dpot.dpot import DPOTNet

    sizes = {"embed_dim": 32, "out_layer_dim": 8, "depth": 2, "modes": 3, "normalize": True}
    module = enlivened(DPOTNet(16, 4, in_channels=2, out_channels=2, in_timesteps=3, **sizes))
    export(module, torch.randn(1, 16, 16, 3, 2), atca.folder / MODEL)
    fields = kinds_of_field(6, [16, 16])
    expected = module(fields.movedim(1, -1).unflatten(-1, (3, 2))).flatten(3).movedim(-1, 1)
    assert_matches(atca, fields, expected)


@FULL
def test_physicsnemos_swinrnn_exports(atca):
    from physicsnemo.models.swinvrnn import SwinRNN

    module = SwinRNN((2, 16, 24), (2, 1, 1), 2, 2, embed_dim=8, num_groups=2, num_heads=1, window_size=4)
    # Its decoders have twelve blocks each, which repeat the first two.
    for name, child in module.named_children():
        if "decoder" in name:
            del child.layer.blocks[2:]
    export(enlivened(module), torch.randn(1, 2, 2, 16, 24), atca.folder / MODEL)
    fields = kinds_of_field(4, [16, 24])
    assert_matches(atca, fields, module(fields.unflatten(1, (2, 2))))


@FULL
@pytest.mark.parametrize(
    "options",
    [{}, {"embedding_type": "fourier", "encoder_type": "residual", "resample_filter": [1, 3, 3, 1]}],
    ids=["DDPM++", "NCSN++"],
)
def test_both_of_physicsnemos_song_unets_export(atca, options):
    from physicsnemo.models.diffusion import SongUNet

    sizes = {"model_channels": 16, "channel_mult": [1, 5], "num_blocks": 1, "attn_resolutions": [8]}
    module = enlivened(SongUNet(16, 2, 2, **sizes, **options))
    assert_exports_with_time(atca, module, 2, [16, 16], [[32, 16]], rest=[None])


def by_matmul(q, k, v):
    return (q @ k.mT / 8**0.5).softmax(-1) @ v


def by_einsum(q, k, v):
    return torch.einsum("bhji,bhjd->bhid", torch.einsum("bhid,bhjd->bhji", q, k).mul_(0.3).softmax(2), v)


def by_bmm(q, k, v):
    weights = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2)).softmax(2)
    return torch.bmm(weights, v.flatten(0, 1)).unflatten(0, q.shape[:2])


def causal(q, k, v):
    scores = (q @ k.mT).masked_fill(torch.ones(q.shape[2], q.shape[2]).triu(1).bool(), -torch.inf)
    return scores.softmax(-1) @ v + nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def narrow_heads(q, k, v):
    return by_matmul(q[..., :3], k[..., :3], v[..., :5]).repeat(1, 1, 1, 2)[..., :8]


def pooled_keys(q, k, v):
    return by_matmul(q, k[:, :, ::2], v[:, :, 1::2])


@pytest.mark.parametrize("attend", [by_matmul, by_einsum, by_bmm, causal, narrow_heads, pooled_keys])
def test_attention_is_one_op_however_it_is_spelled(atca, attend):
    def block(x, layer):
        q, k, v = layer(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return attend(q, k, v).transpose(1, 2).flatten(2)

    assert_exports(atca, enlivened(Lambda(block, nn.Linear(5, 48))), 5, [12], [], True)
    assert len(attentions(atca)) == 1 + (attend is causal)
    assert not any("softmax" in op for op in ops_of(atca))


@pytest.mark.parametrize("attend", [by_matmul, nn.functional.scaled_dot_product_attention])
def test_attention_among_the_heads_of_a_cell_is_a_window_on_a_finer_grid(atca, attend):
    def block(x, layer):
        return attend(*layer(x).unflatten(-1, (3, 3, 8)).unbind(-3)).flatten(-2)

    assert assert_exports(atca, enlivened(Lambda(block, nn.Linear(5, 72))), 5, [4, 6], [[7, 5]], True) == [[7, 5]]
    assert [op["window"] for op in attentions(atca)] == [[1, 3]]


def test_linear_attention_sums_over_the_cells_of_any_grid(atca):
    def block(x, layer):
        q, k, v = layer(x).flatten(2).unflatten(1, (3, 2, 6)).unbind(1)
        context = torch.einsum("bhdn,bhen->bhde", k.softmax(2), v)
        return torch.einsum("bhde,bhdn->bhen", context, q).reshape(len(x), 12, *x.shape[2:]) / 100

    module = enlivened(Lambda(block, nn.Conv2d(3, 36, 1)))
    assert assert_exports(atca, module, 3, [6, 7], [[20, 17]]) == [[20, 17]]
    assert manifest_of(atca.folder / MODEL)["grid"] == [6, 7]

//! The chains that a GPU has kernels for: a whole small network, and an estimator's head.

use crate::compile::program::{
    AffineLayer, ChainForm, Combine, EpilogueOp, FusedKernel, HiddenLayer, Layout, MAX_CHAIN_CHANNELS, MainOp, Network,
    NetworkShape, PlanarChannel, PooledHead, Residual, TanhForm, Tensor, Tiles,
};
use crate::domain::{AXES, ONE_CELL};
use crate::model::graph::{PadMode, PoolKind, Unary};
use crate::model::shape::ConvGeometry;

/// A hidden layer's scales go into its 16-bit weights, which a larger one might overflow.
const MAX_FOLDED_SCALE: f32 = 16.0;
/// With fewer strips of 16 columns, most of a block's work would be on its margins.
const MIN_STRIPS: usize = 2;

/// The length and the form of the chain that starts the `run`. It must store no tensor that `is_needed` but in its
/// last layer, or as a network's features.
pub fn find(run: &[&FusedKernel], is_needed: impl Fn(usize, &Tensor) -> bool) -> Option<(usize, ChainForm)> {
    let (length, form, features) = match network(run) {
        Some(mut network) => {
            let length = network.hidden.len() + 1;
            let features = Some(network.head.conv.source).filter(|features| is_needed(length, features));
            network.features = features;
            (length, ChainForm::Network(Box::new(network)), features)
        }
        None => (3, ChainForm::PooledHead(Box::new(pooled_head(run)?)), None),
    };
    let mut inner = run[..length - 1].iter().flat_map(|fused| fused.stores());
    inner.all(|tensor| Some(tensor) == features || !is_needed(length, &tensor)).then_some((length, form))
}

/// A convolution with the scales and shifts that follow it, and the rest of its epilogue.
fn affine(fused: &FusedKernel) -> Option<(AffineLayer, &[EpilogueOp])> {
    let MainOp::Conv(conv) = &fused.main_op else { return None };
    let is_plain = conv.geometry.groups == 1 && conv.geometry.dilation == ONE_CELL && conv.joined.is_none();
    let (scales, shifts, rest) = fused.leading_scales_and_shifts();
    is_plain.then(|| (AffineLayer { conv: conv.clone(), scales, shifts }, rest))
}

/// The tensors in which a hidden layer stores its value.
#[derive(Clone, Copy)]
struct Stored {
    before_activation: Option<Tensor>,
    activated: Tensor,
}

/// `two_before` is what the layer before the last one has stored.
fn hidden_layer(fused: &FusedKernel, two_before: Option<Stored>) -> Option<(HiddenLayer, Stored)> {
    let (layer, mut rest) = affine(fused)?;
    let mut residual = None;
    if let [EpilogueOp::Tensor(Combine::Add, added), later @ ..] = rest {
        residual = Some(match two_before? {
            stored if stored.before_activation == Some(*added) => Residual::BeforeActivation,
            stored if stored.activated == *added => Residual::AfterActivation,
            _ => return None,
        });
        rest = later;
    }
    let mut before_activation = None;
    if let [EpilogueOp::Store(tensor), later @ ..] = rest {
        before_activation = Some(*tensor).filter(is_rounded);
        rest = later;
    }
    let &[EpilogueOp::Unary(function), EpilogueOp::Store(activated)] = rest else { return None };
    let activation = TanhForm::of(function)?;
    let fits = is_rounded(&activated) && layer.scales.iter().all(|scale| scale.abs() <= MAX_FOLDED_SCALE);
    fits.then_some((HiddenLayer { layer, residual, activation }, Stored { before_activation, activated }))
}

/// A planar tensor is in f32 because its values may leave the range of f16.
fn is_rounded(tensor: &Tensor) -> bool {
    tensor.layout != Layout::Planar
}

fn network(run: &[&FusedKernel]) -> Option<Network> {
    let mut hidden: Vec<HiddenLayer> = Vec::new();
    let mut stored: Vec<Stored> = Vec::new();
    for fused in run {
        let Some((layer, own)) = hidden_layer(fused, stored.iter().rev().nth(1).copied()) else { break };
        hidden.push(layer);
        stored.push(own);
    }
    let (head, rest) = affine(run.get(hidden.len())?)?;
    let (added, output) = match *rest {
        [EpilogueOp::Store(output)] => (None, output),
        [EpilogueOp::Tensor(Combine::Add, added), EpilogueOp::Store(output)] => (Some(added), output),
        _ => return None,
    };
    let (stem, layers) = hidden.split_first()?;
    let edges = layers.first()?.layer.conv.geometry.edges;
    let input = stem.layer.conv.planar.as_ref()?;
    let field = input.fields[0].shape.extent;
    let stride = stem.layer.conv.geometry.stride[2];
    let extent = run[0].shape.extent;

    let is_plain_channel = |channel: &PlanarChannel| {
        channel.minus.is_none()
            && !channel.is_constant()
            && channel.field.strides().sample == input.fields[0].strides().sample
    };
    let reads_a_field = input.channels.len() <= MAX_CHAIN_CHANNELS && input.channels.iter().all(is_plain_channel);
    let is_field = |tensor: &Tensor| tensor.layout == Layout::Planar && tensor.shape == output.shape;
    let writes_a_field = output.shape.channels <= MAX_CHAIN_CHANNELS && added.iter().chain([&output]).all(is_field);
    let convs = || layers.iter().map(|hidden| &hidden.layer.conv).chain([&head.conv]);
    let is_linked = convs().zip(&stored).all(|(conv, before)| conv.source == before.activated);
    let keeps_grid = |geometry: ConvGeometry| {
        geometry.kernel == [1, 3, 3] && geometry.padding == [0, 1, 1] && fits_window(geometry, 1, false, edges)
    };
    let has_geometry = field == [1, stride * extent[1], stride * extent[2]]
        && output.shape.extent == field
        && run[..hidden.len()].iter().all(|fused| fused.shape.extent == extent)
        && edges[1..].iter().all(|edge| matches!(edge, PadMode::Zeros | PadMode::Circular))
        && fits_window(stem.layer.conv.geometry, stride, false, edges)
        && layers.iter().all(|hidden| keeps_grid(hidden.layer.conv.geometry))
        && fits_window(head.conv.geometry, stride, stride > 1, edges);
    // Only the stem and the layers that end a residual block can keep a value for a later one.
    let can_keep = |index: usize| index == 0 || hidden[index].residual.is_some();
    let residuals_are_kept = (2..hidden.len()).all(|index| hidden[index].residual.is_none() || can_keep(index - 2));

    let width = hidden.iter().map(|hidden| hidden.layer.conv.geometry.outputs).max()?;
    let shape = NetworkShape::all().find(|shape| shape.stride == stride && shape.width >= width)?;
    let fits_shape = shape.strips(layers.len()) >= MIN_STRIPS && extent[1] >= shape.rows;
    let Tiles::Dense { samples } = run[0].tiles else { return None };
    (reads_a_field && writes_a_field && is_linked && has_geometry && residuals_are_kept && fits_shape)
        .then_some(Network { shape, samples, extent, hidden, features: None, head, added, output })
}

/// Whether a 2D layer has this stride, and reaches at most half of it, or one cell, past the cells that it steps over.
fn fits_window(geometry: ConvGeometry, stride: usize, transposed: bool, edges: [PadMode; 3]) -> bool {
    let reach = (stride / 2).max(1);
    let fits = |axis: usize| {
        let before = geometry.padding[axis];
        let after = geometry.kernel[axis].saturating_sub(before + stride);
        before.max(after) <= reach && (before + after == 0 || geometry.edges[axis] == edges[axis])
    };
    let is_flat = geometry.kernel[0] == 1 && geometry.padding[0] == 0;
    is_flat && geometry.transposed == transposed && geometry.stride == [1, stride, stride] && fits(1) && fits(2)
}

fn pooled_head(run: &[&FusedKernel]) -> Option<PooledHead> {
    let &[first, second, pool, ..] = run else { return None };
    let (hidden, stored) = hidden_layer(first, None)?;
    let (head, &[EpilogueOp::Unary(Unary::Exp), EpilogueOp::Store(exponentials)]) = affine(second)? else {
        return None;
    };
    let MainOp::Pool { source, kind: PoolKind::Mean, size: patch } = pool.main_op else { return None };
    let is_pointwise = |layer: &AffineLayer, [inputs, outputs]: [usize; 2]| {
        let geometry = layer.conv.geometry;
        let keeps_cells = geometry.kernel == ONE_CELL
            && geometry.stride == ONE_CELL
            && geometry.padding == [0; 3]
            && geometry.trailing == [0; 3];
        let fits = geometry.inputs <= inputs && geometry.outputs <= outputs;
        keeps_cells && fits && !geometry.transposed && layer.conv.planar.is_none()
    };
    let fits = is_pointwise(&hidden.layer, [32, 16])
        && is_pointwise(&head, [16, 8])
        && head.scales.iter().all(|scale| scale.abs() <= MAX_FOLDED_SCALE);
    let is_linked = head.conv.source == stored.activated && source == exponentials;
    let has_whole_patches = AXES.map(|axis| pool.shape.extent[axis] * patch[axis]) == source.shape.extent;
    let earlier = Vec::from_iter(first.stores().chain(second.stores()));
    let needs_only_means = pool.epilogue_tensors().all(|tensor| !earlier.contains(tensor));
    (fits && is_linked && has_whole_patches && needs_only_means).then(|| PooledHead {
        hidden,
        head,
        pool: pool.clone(),
        patch,
    })
}

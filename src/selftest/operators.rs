//! Spectral layers, a transformer's layers, and recurrences of both.

use super::Case;
use super::graph_builder::{GraphBuilder, Value};
use super::layers::layer;
use crate::error::Result;
use crate::model::Model;
use crate::model::graph::{Binary, Op, Source, Unary};
use crate::model::manifest::RecurrentDepth;

fn on(grid: &[usize], channels: usize) -> GraphBuilder {
    GraphBuilder::new(grid, &vec![true; grid.len()], channels)
}

fn fourier_layer(builder: &mut GraphBuilder, x: Value, modes: &[usize]) -> Value {
    let mixed = builder.spectral(x, x.channels, modes, true);
    let shifted = builder.channelwise(Op::Shift, mixed, 0.1);
    builder.unary(Unary::Gelu, shifted)
}

/// A lift from one channel, a Fourier layer of `modes` frequencies of each sign, and a projection back to one.
pub fn single_fourier_layer(channels: usize, modes: usize, grid: &[usize]) -> Result<Model> {
    layer("Fourier layer", on(grid, 1), |builder, x| {
        let lifted = builder.conv(x, channels, 1);
        let hidden = fourier_layer(builder, lifted, &[vec![2 * modes; grid.len() - 1], vec![modes]].concat());
        builder.conv(hidden, 1, 1)
    })
}

/// The same for a LayerNorm and attention.
pub fn single_attention(heads: usize, width: usize, tokens: usize) -> Result<Model> {
    layer("attention", on(&[tokens], 1), |builder, x| {
        let lifted = builder.conv(x, heads * width, 1);
        let normalised = builder.layer_norm(lifted);
        let hidden = builder.attention(normalised, heads, width);
        builder.conv(hidden, 1, 1)
    })
}

/// A Perceiver's two attentions: learned `tokens` read a cloud of `points`, and the points then read those tokens.
pub fn single_perceiver(heads: usize, width: usize, tokens: usize, points: usize) -> Result<Model> {
    layer("cross-attention", on(&[points], 1), |builder, x| {
        let hidden = perceiver(builder, x, [heads, width], &[tokens]);
        builder.conv(hidden, 1, 1)
    })
}

fn perceiver(builder: &mut GraphBuilder, x: Value, [heads, width]: [usize; 2], tokens: &[usize]) -> Value {
    let queries = builder.constant(heads * width, tokens);
    let latent = builder.cross_attention(queries, x, heads, width);
    builder.cross_attention(x, latent, heads, width)
}

pub(super) fn cases() -> Result<Vec<Case>> {
    // The name, the grid, the modes, inputs and outputs, whether it has a bypass, and the samples.
    type Row = (&'static str, &'static [usize], &'static [usize], [usize; 2], bool, usize);
    let spectral: [Row; 6] = [
        ("spectral 1D, prime", &[127], &[9], [37, 70], true, 2),
        ("spectral 1D, every mode", &[66], &[34], [3, 5], false, 2),
        ("spectral 1D, many samples", &[10], &[3], [9, 9], true, 70),
        ("spectral 2D", &[13, 22], &[7, 5], [10, 19], true, 2),
        ("spectral 2D, more modes than cells", &[6, 5], &[10, 6], [4, 8], false, 3),
        ("spectral 3D", &[5, 8, 7], &[4, 6, 3], [3, 11], true, 2),
    ];
    let spectral = spectral.into_iter().map(|(name, grid, modes, [inputs, outputs], bypass, samples)| {
        (layer(name, on(grid, inputs), |builder, x| builder.spectral(x, outputs, modes, bypass)), samples)
    });
    let attention = [("ragged", 131, 3, 24), ("one token", 1, 2, 8), ("wide heads", 70, 2, 64)].map(
        |(name, tokens, heads, width)| {
            (layer(&format!("attention, {name}"), on(&[tokens], 6), |builder, x| builder.attention(x, heads, width)), 2)
        },
    );
    // The name, the grid, the learned tokens, and the heads and their width.
    type CrossRow = (&'static str, &'static [usize], &'static [usize], [usize; 2]);
    let cross: [CrossRow; 3] = [
        ("cross-attention, ragged", &[131], &[37], [3, 24]),
        ("cross-attention, one token", &[9], &[1], [2, 8]),
        ("cross-attention 2D, more tokens than cells", &[3, 5], &[10, 7], [1, 64]),
    ];
    let cross = cross.map(|(name, grid, tokens, heads)| {
        (layer(name, on(grid, 6), |builder, x| perceiver(builder, x, heads, tokens)), 2)
    });
    let norms = [5, 43, 300].map(|channels| {
        let model = layer(&format!("LayerNorm of {channels}"), on(&[3, 7], channels), |builder, x| {
            let positions = builder.tensor(&[channels, 3, 7], 1.0, 1.0);
            let placed = builder.op(Op::CellShift(positions), &[x], channels);
            builder.layer_norm(placed)
        });
        (model, 3)
    });
    let recurrences = [
        recurrence("recurrence, Fourier", on(&[9, 12], 2), |builder, x| fourier_layer(builder, x, &[4, 3])),
        recurrence("recurrence, transformer", on(&[21], 2), |builder, x| {
            let normalised = builder.layer_norm(x);
            builder.attention(normalised, 2, 8)
        }),
        recurrence("recurrence, cross-attention", on(&[21], 2), |builder, x| perceiver(builder, x, [2, 8], &[5])),
        recurrence("recurrence, convolution and GroupNorm", on(&[8, 8], 2), |builder, x| {
            let hidden = builder.conv(x, x.channels, 3);
            let normalised = builder.norm(hidden, 2);
            builder.norm(normalised, 4)
        }),
    ];
    let all = spectral.chain(attention).chain(cross).chain(norms).chain(recurrences.map(|model| (model, 5)));
    all.map(|(model, samples)| Ok(Case { model: model?, samples, for_every_variant: false })).collect()
}

fn recurrence(
    name: &str,
    mut builder: GraphBuilder,
    block: impl FnOnce(&mut GraphBuilder, Value) -> Value,
) -> Result<Model> {
    const WIDTH: usize = 16;
    let a = builder.input(Source::A, builder.channels);
    builder.conv(a, WIDTH, 1);
    let encode = builder.take();

    let [z, c] = [Source::Z, Source::C].map(|source| builder.input(source, WIDTH));
    let scaled = builder.channelwise(Op::Scale, z, 0.4);
    let merged = builder.binary(Binary::Add, scaled, c);
    block(&mut builder, merged);
    let step = builder.take();

    let z = builder.input(Source::Z, WIDTH);
    builder.conv(z, builder.channels, 1);
    builder.recurrence = Some(RecurrentDepth { step, decode: builder.take(), depth: 3, max_depth: 6 });
    builder.finish(name, encode, None)
}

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

/// A model of one LayerNorm and one attention.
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

/// Sums the cells into tokens and spreads those again, as Transolver does.
fn slices(builder: &mut GraphBuilder, x: Value, [heads, tokens, width]: [usize; 3]) -> Value {
    let scores = builder.conv(x, heads * tokens, 1);
    let weights = builder.op(Op::Softmax { groups: Some(heads) }, &[scores], scores.channels);
    let values = builder.conv(x, heads * width, 1);
    let sums = builder.op(Op::ToTokens { heads }, &[weights, values], values.channels);
    builder.op(Op::FromTokens { heads }, &[weights, sums], values.channels)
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
    // The name, the grid, a window, and the heads, their width and the kinds of window in the bias.
    type WindowRow = (&'static str, &'static [usize], &'static [usize], [usize; 3]);
    let windowed: [WindowRow; 5] = [
        ("windows, with masks", &[4, 9], &[2, 3], [2, 8, 4]),
        ("windows, over a lot of keys", &[9, 16], &[9, 8], [3, 24, 1]),
        ("windows 3D", &[4, 2, 6], &[2, 2, 3], [1, 16, 8]),
        ("windows of one column", &[7, 3], &[7, 1], [2, 40, 0]),
        ("windows, heads in parts", &[67], &[67], [2, 136, 0]),
    ];
    let windowed = windowed.map(|(name, grid, window, heads)| {
        (layer(name, on(grid, 6), |builder, x| builder.windowed_attention(x, heads, window)), 2)
    });
    // The name, the grid, the learned tokens, and the heads and their width.
    type CrossRow = (&'static str, &'static [usize], &'static [usize], [usize; 2]);
    let cross: [CrossRow; 4] = [
        ("cross-attention, ragged", &[131], &[37], [3, 24]),
        ("cross-attention, one token", &[9], &[1], [2, 8]),
        ("cross-attention 2D, more tokens than cells", &[3, 5], &[10, 7], [1, 64]),
        ("cross-attention, a head in parts", &[3, 5], &[2, 3], [1, 72]),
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
    let of_heads = layer("norms of heads", on(&[3, 7], 6), |builder, x| {
        let wide = builder.conv(x, 120, 1);
        let centred = builder.op(Op::LayerNorm { epsilon: 1e-5, groups: Some(5) }, &[wide], 120);
        let scaled = builder.op(Op::RmsNorm { epsilon: 0.0, floor: 1e-6, groups: Some(3) }, &[centred], 120);
        builder.op(Op::Softmax { groups: Some(15) }, &[scaled], 120)
    });
    let softmax = layer("softmax", on(&[3, 7], 75), |builder, x| builder.op(Op::Softmax { groups: None }, &[x], 75));
    // The name, the grid, and the heads, their tokens and their width.
    let token_rows: [(&str, &[usize], [usize; 3]); 2] =
        [("tokens, in two chunks", &[17, 19], [3, 8, 24]), ("tokens, more than cells", &[5], [2, 56, 8])];
    let tokens =
        token_rows.map(|(name, grid, sizes)| (layer(name, on(grid, 6), |builder, x| slices(builder, x, sizes)), 2));
    let noise = layer("noise", on(&[5, 7], 3), |builder, x| {
        let of_cells = builder.op(Op::Noise { channels: 3, stream: 70 }, &[x], 3);
        let of_sample = builder.op(Op::Noise { channels: 3, stream: 71 }, &[], 3);
        let noisy = builder.binary(Binary::Add, x, of_cells);
        builder.binary(Binary::Mul, noisy, of_sample)
    });
    let reshapes = layer("reshapes", on(&[3, 5], 6), |builder, x| {
        let wide = builder.conv(x, 144, 1);
        [48, 72, 9, 20, 144].into_iter().fold(wide, |x, channels| builder.op(Op::Reshape(channels), &[x], channels))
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
    let layers = spectral.chain(attention).chain(windowed).chain(cross).chain(norms).chain(tokens);
    let layers = layers.chain([(of_heads, 2), (softmax, 2), (noise, 3), (reshapes, 2)]);
    let all = layers.chain(recurrences.map(|model| (model, 5)));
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

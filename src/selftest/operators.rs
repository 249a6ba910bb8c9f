//! Spectral layers, a transformer's layers, and recurrences of both.

use super::Case;
use super::layers::layer;
use super::sketch::{Sketch, Value};
use crate::error::Result;
use crate::model::Model;
use crate::model::graph::{Binary, Op, Source, Unary};
use crate::model::manifest::Recurrence;

fn on(grid: &[usize], channels: usize) -> Sketch {
    Sketch::new(grid, &vec![true; grid.len()], channels)
}

fn fourier_layer(sketch: &mut Sketch, x: Value, modes: &[usize]) -> Value {
    let mixed = sketch.spectral(x, x.channels, modes, true);
    let shifted = sketch.channelwise(Op::Shift, mixed, 0.1);
    sketch.unary(Unary::Gelu, shifted)
}

/// A lift from one channel, a Fourier layer of `modes` frequencies of each sign, and a projection back to one.
pub fn single_fourier_layer(channels: usize, modes: usize, grid: &[usize]) -> Result<Model> {
    layer("Fourier layer", on(grid, 1), |sketch, x| {
        let lifted = sketch.conv(x, channels, 1);
        let hidden = fourier_layer(sketch, lifted, &[vec![2 * modes; grid.len() - 1], vec![modes]].concat());
        sketch.conv(hidden, 1, 1)
    })
}

/// The same for a LayerNorm and attention.
pub fn single_attention(heads: usize, width: usize, tokens: usize) -> Result<Model> {
    layer("attention", on(&[tokens], 1), |sketch, x| {
        let lifted = sketch.conv(x, heads * width, 1);
        let normalised = sketch.layer_norm(lifted);
        let hidden = sketch.attention(normalised, heads, width);
        sketch.conv(hidden, 1, 1)
    })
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
        (layer(name, on(grid, inputs), |sketch, x| sketch.spectral(x, outputs, modes, bypass)), samples)
    });
    let attention = [("ragged", 131, 3, 24), ("one token", 1, 2, 8), ("wide heads", 70, 2, 64)].map(
        |(name, tokens, heads, width)| {
            (layer(&format!("attention, {name}"), on(&[tokens], 6), |sketch, x| sketch.attention(x, heads, width)), 2)
        },
    );
    let norms = [5, 43, 300].map(|channels| {
        let model = layer(&format!("LayerNorm of {channels}"), on(&[3, 7], channels), |sketch, x| {
            let positions = sketch.tensor(&[channels, 3, 7], 1.0, 1.0);
            let placed = sketch.op(Op::CellShift(positions), &[x], channels);
            sketch.layer_norm(placed)
        });
        (model, 3)
    });
    let recurrences = [
        recurrence("recurrence, Fourier", on(&[9, 12], 2), |sketch, x| fourier_layer(sketch, x, &[4, 3])),
        recurrence("recurrence, transformer", on(&[21], 2), |sketch, x| {
            let normalised = sketch.layer_norm(x);
            sketch.attention(normalised, 2, 8)
        }),
        recurrence("recurrence, convolution and GroupNorm", on(&[8, 8], 2), |sketch, x| {
            let hidden = sketch.conv(x, x.channels, 3);
            let normalised = sketch.norm(hidden, 2);
            sketch.norm(normalised, 4)
        }),
    ];
    let all = spectral.chain(attention).chain(norms).chain(recurrences.map(|model| (model, 5)));
    all.map(|(model, samples)| Ok(Case { model: model?, samples, for_every_variant: false })).collect()
}

fn recurrence(name: &str, mut sketch: Sketch, block: impl FnOnce(&mut Sketch, Value) -> Value) -> Result<Model> {
    const WIDTH: usize = 16;
    let a = sketch.input(Source::A, sketch.channels);
    sketch.conv(a, WIDTH, 1);
    let encode = sketch.take();

    let [z, c] = [Source::Z, Source::C].map(|source| sketch.input(source, WIDTH));
    let scaled = sketch.channelwise(Op::Scale, z, 0.4);
    let merged = sketch.binary(Binary::Add, scaled, c);
    block(&mut sketch, merged);
    let step = sketch.take();

    let z = sketch.input(Source::Z, WIDTH);
    sketch.conv(z, sketch.channels, 1);
    sketch.recurrence = Some(Recurrence { step, decode: sketch.take(), depth: 3, max_depth: 6 });
    sketch.finish(name, encode, None)
}

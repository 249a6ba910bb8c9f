//! The kernels' arguments, mirroring `kernels/args.cuh`, which documents them. Device addresses are `u64`.

use bytemuck::{Pod, Zeroable};

use crate::compile::program::MOST_STAGES;
use crate::model::shape::{MOST_CONCAT_INPUTS, MOST_HEAD_CHANNELS};

pub const BLOCK_THREADS: usize = 256;
/// The shared memory of a sum over a block.
pub const BLOCK_SUM_BYTES: usize = BLOCK_THREADS / 32 * size_of::<f64>();
/// A thread's channels, and so the multiple to which cells are padded.
pub const VECTOR: usize = 8;
/// The cells that a convolution sums for a GroupNorm.
pub const MOMENT_ROWS: usize = 32;
/// The side of a block of a transform's result.
pub const TRANSFORM_TILE: usize = 32;
/// A block of a product: its rows and columns, the elements of K in a stage, and its stages.
pub const PRODUCT_BLOCK: [usize; 4] = [64, 32, 32, 3];
/// The queries of a block of attention, the keys of a stage, and the widest head.
pub const ATTENTION_SIDE: usize = MOST_HEAD_CHANNELS;

/// Declares the structs, and for the layout test, C++ assertions that the header's twins match them.
macro_rules! mirrored {
    ($($name:ident { $($field:ident: $type:ty),+ $(,)? })+) => {
        $(
            #[derive(Clone, Copy, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type),+ }
        )+

        #[cfg(test)]
        fn layout_assertions() -> Vec<String> {
            vec![$(
                format!("sizeof({}) == {}", stringify!($name), size_of::<$name>()),
                $(format!(
                    "offsetof({}, {}) == {}", stringify!($name), stringify!($field), std::mem::offset_of!($name, $field)
                ),)+
            )+]
        }
    };
}

macro_rules! numbered {
    ($name:ident { $($variant:ident),+ }) => {
        #[derive(Clone, Copy)]
        pub enum $name { $($variant),+ }

        #[cfg(test)]
        impl $name {
            fn assertions() -> Vec<String> {
                vec![$(format!("k{} == {}", stringify!($variant), Self::$variant as u32)),+]
            }
        }
    };
}

numbered!(Format { Planar, PackedF16, PackedBf16, PackedF32 });
numbered!(Operation {
    Add,
    Subtract,
    SubtractFrom,
    Multiply,
    Gelu,
    Tanh,
    Sin,
    Exp,
    Log,
    Mask,
    Store,
    LeakyRelu,
    Elu,
    Sigmoid,
    Silu,
    GeluTanh,
    Softplus,
    Sqrt,
    Reciprocal
});
numbered!(Equation { Burgers, Darcy, NavierStokes, ShallowWater });
numbered!(Pass { Residual, Gradient, Midpoint, Sensitivity });

pub type Pair = [i32; 2];

mirrored! {
    View {
        data: u64, sample_stride: i32, cell_stride: i32, channel_stride: i32, channels: i32, format: u32, unused: u32,
    }
    Stage { view: View, operation: u32, operand: u32 }
    Patches { extent: Pair, patch: Pair, counts: Pair }
    Chain { stages: [Stage; MOST_STAGES], length: i32, channels: i32, grid: Patches }
    Tiles {
        order: u64, count: u64, skipped: u64, depths: u64, grid: Patches, margin: Pair, fixed_count: i32, unused: i32,
    }
    Moments { sum: f64, square: f64 }
    ConvArgs {
        tiles: Tiles, chain: Chain, source: View, weights: u64, shapes: u64, moments: u64, source_extent: Pair,
        target_extent: Pair, taps: Pair, stride: Pair, padding: Pair, dilation: Pair, phases: Pair,
        periodic: Pair, resting_step: i32, k_tiles: i32, split_tiles: i32, shape: i32,
    }
    AddSplitsArgs { tiles: Tiles, chain: Chain, source: View, splits: i32, unused: i32 }
    ConcatArgs { tiles: Tiles, chain: Chain, sources: [View; MOST_CONCAT_INPUTS], source_count: i32, unused: i32 }
    PoolArgs { tiles: Tiles, chain: Chain, source: View, source_extent: Pair, size: Pair, takes_max: i32, unused: i32 }
    SelectArgs { tiles: Tiles, chain: Chain, source: View, listed: u64 }
    ResampleArgs { tiles: Tiles, chain: Chain, source: View, shares: u64, planes: i32, rows: i32 }
    DepthConvArgs {
        tiles: Tiles, chain: Chain, source: View, weights: u64, depths: u64, order: u64, grid: Patches,
        uniform_depth: i32, deepest: i32,
    }
    NormArgs {
        tiles: Tiles, chain: Chain, source: View, moments: u64, weight: u64, bias: u64, epsilon: f64, groups: i32,
        chunks: i32, units: i32, team: i32, slices: i32, unused: i32,
    }
    LayerNormArgs { tiles: Tiles, chain: Chain, source: View, epsilon: f32, floor: f32, centred: i32, team: i32 }
    Factor { data: u64, sample_stride: i32, batch_stride: i32, row_stride: i32, unused: i32 }
    Term { left: Factor, right: Factor, depth: i32, unused: i32 }
    ProductArgs {
        tiles: Tiles, chain: Chain, terms: [Term; 2], batches: i32, groups: i32, rows: i32, batch_cells: i32,
        row_cells: i32, group_cells: i32,
    }
    AttentionArgs { tiles: Tiles, chain: Chain, source: View, heads: i32, scale: f32 }
    CarryArgs {
        fresh: u64, control: u64, difficulty: u64, allowances: u64, remaining: u64, totals: u64, patches: i32,
        levels: i32, max_depth: i32, unused: i32,
    }
    SettleArgs {
        latent: View, next: View, control: u64, running: u64, change: u64, steps: u64, status: u64, cells: i32,
        unused: i32,
    }
    ScoreArgs {
        field: u64, minus: u64, control: u64, target: u64, grid: Patches, periodic: Pair, samples: i32, channels: i32,
        roughness: i32, unused: i32,
    }
    ScheduleArgs {
        difficulty: u64, divisors: u64, field: u64, control: u64, allowances: u64, priorities: u64, allocated: u64,
        status: u64, finished_blocks: u64, depths: u64, order: u64, rows: u64, counts: u64, samples: i32,
        patches: i32, max_depth: i32, levels: i32, pooled_samples: i32, field_values: i32,
    }
    Windows { order: u64, count: u64, grid: Patches, halo: Pair, periodic: Pair, fixed_count: i32, channels: i32 }
    GatherArgs { windows: Windows, source: u64, target: u64, one_cell: i32, unused: i32 }
    NoiseArgs { windows: Windows, control: u64, target: u64, sigma: f32, step: u32 }
    BlendArgs {
        windows: Windows, row_covers: u64, column_covers: u64, rows: u64, base: u64, refined: u64, target: u64,
        samples: i32, holds_fields: i32,
    }
    StencilArgs {
        before: u64, after: u64, parameter: u64, residual: u64, gradient: u64, stream: u64, potential: u64, depths: u64,
        target: u64, grid: Patches, density: [f32; 2], dt: f32, equation: u32, pass: u32, periodic: i32, channels: i32,
        samples: i32, step: u32, unused: i32,
    }
    TransformArgs {
        source: u64, matrix: u64, scale: u64, target: u64, points: i32, lines: i32, modes: i32, unused: i32
    }
    FiniteArgs { values: u64, verdicts: u64, count: u32, unused: i32 }
    PeakArgs { sink: u64, rounds: i32, unused: i32 }
}

/// Sizes that the compiler's limits keep within 31 bits.
pub fn pair(values: [usize; 2]) -> Pair {
    values.map(|value| value as i32)
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;
    use std::process::Command;

    use super::*;
    use crate::adapt::control::Control;
    use crate::adapt::windows::Cover;
    use crate::compile::program::{NORM_CHUNK_CELLS, Share, Status};
    use crate::physics::descent::MOST_TRIALS;

    #[test]
    fn the_header_has_the_same_layouts_and_constants() {
        let [rows, columns, depth, stages] = PRODUCT_BLOCK;
        let shared = vec![
            format!("kProductRows == {rows} && kProductColumns == {columns} && kProductDepth == {depth}"),
            format!("kProductStages == {stages} && kAttentionSide == {ATTENTION_SIDE}"),
            format!("offsetof(Control, frames) == {}", offset_of!(Control, frames)),
            format!("kBlockThreads == {BLOCK_THREADS} && kNormChunkCells == {NORM_CHUNK_CELLS}"),
            format!(
                "kMomentRows == {MOMENT_ROWS} && kTransformTile == {TRANSFORM_TILE} && kMostTrials == {MOST_TRIALS}"
            ),
            format!("kRefused == {} && kOutOfReach == {}", Status::Refused as u32, Status::OutOfReach as u32),
            format!("sizeof(Control) == {}", size_of::<Control>()),
            format!("sizeof(Share) == {} && offsetof(Share, cell) == {}", size_of::<Share>(), offset_of!(Share, cell)),
            format!("offsetof(Control, time) == {}", offset_of!(Control, time)),
            format!(
                "sizeof(Cover) == {} && offsetof(Cover, local) == {}",
                size_of::<Cover>(),
                offset_of!(Cover, local)
            ),
        ];
        let assertions = [
            layout_assertions(),
            Format::assertions(),
            Operation::assertions(),
            Equation::assertions(),
            Pass::assertions(),
            shared,
        ]
        .concat();
        let assertions: String = assertions.iter().map(|claim| format!("static_assert({claim});\n")).collect();
        let source = tempfile::NamedTempFile::with_suffix(".cpp").unwrap();
        std::fs::write(&source, format!("#include <cstddef>\n#include \"kernels/args.cuh\"\n{assertions}")).unwrap();
        let flags = ["-std=c++17", "-fsyntax-only", "-I", env!("CARGO_MANIFEST_DIR")];
        let output = Command::new("g++").args(flags).arg(source.path()).output().expect("the tests need g++");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

//! The kernels' arguments, mirroring `kernels/args.cuh`, which documents them. Device addresses are `u64`.

use bytemuck::{Pod, Zeroable};

use crate::compile::program::{
    MAX_CHAIN_CHANNELS, MAX_CHAIN_LAYERS, MAX_EPILOGUE_OPS, MAX_JOINED_INPUTS, MAX_PLANAR_INPUTS,
};
use crate::domain::{self, MAX_RANK, PatchGrid};
use crate::model::graph::{PadMode, Unary};
use crate::model::shape::MAX_CONCAT_INPUTS;

pub const BLOCK_THREADS: usize = 256;
/// The shared memory of a sum over a block.
pub const BLOCK_SUM_BYTES: usize = BLOCK_THREADS / 32 * size_of::<f64>();
/// A thread's channels, and so the multiple to which cells are padded.
pub const VECTOR: usize = 8;
/// The cells that a convolution sums for a GroupNorm.
pub const MOMENT_ROWS: usize = 32;
/// A block of a staged convolution: its rows and threads, its most bricks, and the shared memory of each.
pub const STAGED_ROWS: usize = 128;
pub const MAX_BRICKS: usize = 32;
pub const BRICK_BYTES: usize = 48;
/// The fields that one tabled convolution may write.
pub const MAX_FIELD_OUTPUTS: usize = 2;
/// The most single-cell layers in one launch, and the most ops in their epilogues. They fill its 4 KiB of arguments.
pub const MAX_SINGLE_CELL_LAYERS: usize = 24;
pub const MAX_SINGLE_CELL_OPS: usize = 64;
/// The cells that a thread takes through a prediction's bounds.
pub const BOUND_CELLS: usize = 8;
pub const MAX_WARMED_CHANNELS: usize = 8;
/// The totals that each block finds for a conserved sum.
pub const SUM_TOTALS: usize = crate::compile::program::Conserve::TOTALS;
/// The side of a block of a transform's result.
pub const TRANSFORM_TILE: usize = 32;
/// A block of a product: its rows and columns, the elements of K in a stage, and its stages.
pub const PRODUCT_BLOCK: [usize; 4] = [64, 32, 32, 3];
/// The queries of a block of attention, the keys of a stage, and the channels of a head that it takes at a time.
pub const ATTENTION_SIDE: usize = 64;
/// The tokens or cells that a thread computes in a product between the two.
pub const TOKEN_ROWS: usize = 4;

/// The scheduler's one launch: its threads and shared memory, and the most patches and the greatest depth that it
/// takes.
pub const SCHEDULE_THREADS: usize = 1024;
pub const SCHEDULE_BYTES: usize = 9216;
pub const MAX_PATCHES_AT_ONCE: usize = 16384;
pub const MAX_DEPTH_AT_ONCE: usize = 14;

/// The rounds in which a tolerance's search fixes the bits of a priority.
pub const TOLERANCE_ROUNDS: usize = 31;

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
numbered!(Operation { Add, Subtract, SubtractFrom, Min, Max, Multiply, Mask, QuickGelu, Store });
numbered!(Edge { Zeros, Circular, Reflect, Replicate });
numbered!(Equation { Burgers, WideBurgers, Darcy, NavierStokes, ShallowWater });
numbered!(SchedulePass { Allocate, Prioritise, Narrow, Assign, Count, Place });
numbered!(OperandKind { NoOperand, Channel, OneValue, Constant, Register });
numbered!(Pass { Residual, Gradient, Midpoint, Sensitivity });

/// The number of the operation that applies a function. These follow the other operations.
pub fn operation_of(function: Unary) -> u32 {
    Operation::Store as u32 + 1 + function.number() as u32
}

pub fn edge_of(mode: PadMode) -> u32 {
    let edge = match mode {
        PadMode::Zeros => Edge::Zeros,
        PadMode::Circular => Edge::Circular,
        PadMode::Reflect => Edge::Reflect,
        PadMode::Replicate => Edge::Replicate,
    };
    edge as u32
}

pub type Triple = [i32; 3];

mirrored! {
    View {
        data: u64, sample_stride: i32, cell_stride: i32, channel_stride: i32, channels: i32, format: u32, unused: u32,
    }
    EpilogueOp { view: View, operation: u32, operand: u32 }
    Extent { sides: Triple, multipliers: [u32; 3], shifts: Triple }
    Patches { extent: Extent, patch: Extent, counts: Extent }
    Epilogue { ops: [EpilogueOp; MAX_EPILOGUE_OPS], length: i32, channels: i32, grid: Patches, unused: i32 }
    Tiles {
        order: u64, count: u64, skipped: u64, slots: u64, filled: u64, extent: Extent, walked: Extent, grid: Patches,
        start: Triple, margin: Triple, fixed_count: i32,
    }
    Moments { sum: f64, square: f64 }
    MomentTable { data: u64, chunks: i32, units: i32, unit_shift: i32, first_channel: i32 }
    GroupNorm {
        tables: [MomentTable; MAX_JOINED_INPUTS], weight: u64, bias: u64, epsilon: f64, value_share: f64, groups: i32,
        width: i32, team_shift: i32, unused: i32,
    }
    ConvSource { view: View, readable: u64, grid: Patches, margin: Triple, edges: [u32; 3], has_rings: i32 }
    ConvArgs {
        tiles: Tiles, epilogue: Epilogue, source: ConvSource, weights: u64, shapes: u64, moments: u64,
        target_sides: Triple, phases: Extent, taps: Triple, stride: Triple, padding: Triple, dilation: Triple,
        k_tiles: i32, split_tiles: i32, shape: i32, band_inputs: i32, band_outputs: i32, unused: i32,
    }
    PlanarChannel {
        field: u64, minus: u64, sample_stride: i32, minus_stride: i32, shift: f32, scale: f32, cell_stride: i32,
        unused: i32,
    }
    Column { cell: i32, channel: i32 }
    StagedArgs {
        tiles: Tiles, epilogue: Epilogue, source: ConvSource, planar: [PlanarChannel; MAX_PLANAR_INPUTS], joined: u64,
        norm: GroupNorm, activation: EpilogueOp, weights: u64, distances: u64, columns: u64, bias: u64, moments: u64,
        bundle: Extent, brick: Extent, bricks: Extent, reach_of_brick: Extent, column_blocks: Extent, step: Triple,
        reach: Triple, before: Triple, target_sides: Triple, target_margin: Triple, planar_inputs: i32,
        block_bricks: i32, input_cells: i32, vectors: i32, team_shift: i32, skew_shift: i32, k_tiles: i32,
        is_activated: i32, source_cells: i32, unused: i32,
    }
    Activation { linear: u32, cubic: u32 }
    TabledCell { origin: u16, in_ring: u16, distance: i32 }
    HalfOp { data: u64, activation: Activation, operation: u32, unused: i32 }
    FieldOutput { data: u64, tiles: u64 }
    FieldWrite {
        added: u64, outputs: [FieldOutput; MAX_FIELD_OUTPUTS], gains: [f32; VECTOR], offsets: [f32; VECTOR],
        added_stride: i32, output_stride: i32, channels: i32, unused: i32,
    }
    TabledArgs {
        staged: StagedArgs, ops: [HalfOp; MAX_EPILOGUE_OPS], field: FieldWrite, cells: u64, counts: Extent,
        neighbours: Extent, parts: Extent, periodic: Triple, source_steps: Triple, target_steps: Triple, has_rings: i32,
        target_has_slots: i32, target_cells: i32, target_vectors: i32, op_count: i32, origins_at: i32, row_blocks: i32,
        unused: i32,
    }
    ChainLayer {
        weights: u64, activation: Activation, shown_at: i32, kept_at: i32, added_at: i32, added_factor: u32,
        keeps_activated: i32, unused: i32,
    }
    ChainArgs {
        layers: [ChainLayer; 1 + MAX_CHAIN_LAYERS], head_weights: u64, inputs: [u64; MAX_CHAIN_CHANNELS], added: u64,
        output: u64, features: u64, scales: [f32; MAX_CHAIN_CHANNELS], shifts: [f32; MAX_CHAIN_CHANNELS],
        gains: [f32; MAX_CHAIN_CHANNELS], offsets: [f32; MAX_CHAIN_CHANNELS], blocks: Extent, sides: [i32; 2],
        periodic: [i32; 2], input_stride: i32, added_stride: i32, output_stride: i32, outputs: i32, feature_planes: i32,
        head_rows: i32, block_rows: i32, block_columns: i32, strips: i32, margin: i32, hidden_layers: i32,
        field_lag: i32, head_lag: i32,
    }
    PooledHeadArgs {
        epilogue: Epilogue, features: u64, weights: u64, grid: Patches, activation: Activation, patches: i32,
        pitch: i32, hidden: i32, cell_share: f32, unused: i32,
    }
    AddSplitsArgs { tiles: Tiles, epilogue: Epilogue, source: View, splits: i32, unused: i32 }
    ConcatSource { view: View, margin: Triple, has_slots: i32 }
    ConcatArgs {
        tiles: Tiles, epilogue: Epilogue, sources: [ConcatSource; MAX_CONCAT_INPUTS], source_count: i32, unused: i32,
    }
    PoolArgs {
        tiles: Tiles, epilogue: Epilogue, source: View, window: Extent, source_sides: Triple, takes_max: i32,
        team_shift: i32,
    }
    SelectArgs { tiles: Tiles, epilogue: Epilogue, source: View, listed: u64 }
    ReshapeArgs { tiles: Tiles, epilogue: Epilogue, source: View, source_channels: i32, channels: i32 }
    ResampleArgs { tiles: Tiles, epilogue: Epilogue, source: ConvSource, shares: u64 }
    PerDepthDecoderArgs {
        tiles: Tiles, epilogue: Epilogue, source: View, weights: u64, depths: u64, order: u64, grid: Patches,
        uniform_depth: i32, deepest: i32, unused: i32,
    }
    SingleCellLayer { source: View, weights: u64, channels: i32, first_op: i32, end_op: i32, waits: i32 }
    SingleCellArgs {
        layers: [SingleCellLayer; MAX_SINGLE_CELL_LAYERS], ops: [EpilogueOp; MAX_SINGLE_CELL_OPS], layer_count: i32,
        unused: i32,
    }
    MomentArgs { tiles: Tiles, source: View, table: MomentTable }
    NormArgs { tiles: Tiles, epilogue: Epilogue, source: View, norm: GroupNorm, slices: i32, unused: i32 }
    CellNormArgs {
        tiles: Tiles, epilogue: Epilogue, source: View, epsilon: f32, floor: f32, centred: i32, team: i32, groups: i32,
        width: i32,
    }
    TokenArgs {
        tiles: Tiles, epilogue: Epilogue, weights: View, values: View, tokens: i32, width: i32, cells: i32, unused: i32,
    }
    Factor { data: u64, sample_stride: i32, batch_stride: i32, row_stride: i32, unused: i32 }
    Term { left: Factor, right: Factor, depth: i32, unused: i32 }
    ProductArgs {
        tiles: Tiles, epilogue: Epilogue, terms: [Term; 2], items: Extent, groups: i32, rows: i32, batch_cells: i32,
        row_cells: i32, group_cells: i32,
    }
    AttentionArgs {
        tiles: Tiles, epilogue: Epilogue, queries: View, context: View, items: Extent, keys: i32, key_channel: i32,
        value_channel: i32, scale: f32, unused: i32,
    }
    WindowedArgs {
        attention: AttentionArgs, corners: u64, kinds: u64, offsets: u64, bias: u64, heads: i32, queries: i32,
    }
    CarryArgs {
        fresh: u64, control: u64, difficulty: u64, allowances: u64, remaining: u64, totals: u64, patches: i32,
        levels: i32, max_depth: i32, unused: i32,
    }
    SettleArgs {
        latent: View, next: View, control: u64, running: u64, change: u64, steps: u64, status: u64, cells: i32,
        unused: i32,
    }
    ScoreArgs {
        field: u64, minus: u64, control: u64, target: u64, grid: Patches, periodic: Triple, samples: i32,
        channels: i32, roughness: i32, unused: i32,
    }
    Search { threshold: u64, allowed_squares: f64, rank: u32, least_priority: u32, is_refused: u32, is_done: u32 }
    Evidence { squares: f64, counts: [u32; BLOCK_THREADS] }
    ScheduleArgs {
        difficulty: u64, divisors: u64, field: u64, control: u64, allowances: u64, priorities: u64, allocated: u64,
        status: u64, finished_blocks: u64, depths: u64, order: u64, rows: u64, counts: u64, searches: u64,
        evidence: u64, sizes: u64, samples: i32, patches: i32, max_depth: i32, levels: i32, pooled_samples: i32,
        field_values: i32, slices: i32, pass: u32, round: i32, candidate_shift: i32, by_threshold: i32, slots: u32,
        demand: u64, costs: u64, refusals: u64,
    }
    Windows {
        order: u64, count: u64, grid: Patches, extent: Extent, halo: Triple, periodic: Triple, fixed_count: i32,
        channels: i32,
    }
    GatherArgs { windows: Windows, source: u64, target: u64, one_cell: i32, unused: i32 }
    NoiseArgs { windows: Windows, control: u64, target: u64, sigma: f32, step: u32, origin: [u32; 3], last: [u32; 3] }
    BlendArgs {
        windows: Windows, covers: [u64; 3], rows: u64, base: u64, refined: u64, target: u64,
        samples: i32, holds_fields: i32,
    }
    ScatterArgs { tiles: Tiles, values: View, onto: View, target: u64 }
    Instruction { op: EpilogueOp, kind: u32, replaces: i32 }
    BoundArgs {
        warmed: [View; MAX_WARMED_CHANNELS], instructions: u64, warmed_count: i32, length: i32, samples: i32,
        cells: i32,
    }
    RemapChannel { values: [u32; 6], sides_with_values: u32, axis: i32 }
    RemapArgs {
        source: u64, target: u64, origins: u64, channels: u64, extent: Extent, source_sides: Triple, planes: i32,
        channel_count: i32,
    }
    ConserveArgs {
        before: View, field: View, mask: View, depths: u64, terms: u64, starts: u64, totals: u64, grid: Patches,
        sums: i32, slices: i32, run: i32,
    }
    EnlistArgs {
        depths: u64, readers: u64, own: u64, grid: Patches, patches: i32, least_depth: u32, further_depths: u32,
        steps: i32, outer_lists: i32, least_reader: u32, read_rings: i32,
    }
    StencilArgs {
        before: u64, after: u64, parameter: u64, residual: u64, gradient: u64, stream: u64, potential: u64, depths: u64,
        target: u64, grid: Patches, density: [f32; 2], dt: f32, equation: u32, pass: u32, periodic: i32, channels: i32,
        samples: i32, step: u32,
    }
    TransformArgs {
        source: u64, matrix: u64, scale: u64, target: u64, points: i32, lines: i32, modes: i32, unused: i32
    }
    ScheduleAtOnceArgs { schedule: ScheduleArgs, enlist: EnlistArgs }
    FeedbackArgs { input: u64, prediction: u64, samples: u32, history: u32, frame_values: u32, input_values: u32 }
    FiniteArgs { values: u64, verdicts: u64, count: u32, keeps: i32 }
    RestrideArgs {
        packed: u64, strided: u64, strides: [u64; MAX_RANK], sides: [i32; MAX_RANK], count: i32, packs: i32,
        unused: i32,
    }
    PeakArgs { sink: u64, rounds: i32, unused: i32 }
}

/// Sizes that the compiler's limits keep within 31 bits.
pub fn triple(values: [usize; 3]) -> Triple {
    values.map(|value| value as i32)
}

impl From<domain::Extent> for Extent {
    fn from(sides: domain::Extent) -> Self {
        let shift = |side: usize| side.next_power_of_two().ilog2();
        let multiplier = |side: usize| ((((1 << shift(side)) - side as u64) << 32) / side as u64 + 1) as u32;
        Self { sides: triple(sides), multipliers: sides.map(multiplier), shifts: sides.map(|side| shift(side) as i32) }
    }
}

impl From<PatchGrid> for Patches {
    fn from(grid: PatchGrid) -> Self {
        Self { extent: grid.extent.into(), patch: grid.patch.into(), counts: grid.counts().into() }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;
    use std::process::Command;

    use super::*;
    use crate::adapt::control::Control;
    use crate::adapt::windows::Cover;
    use crate::compile::program::{NORM_CHUNK_CELLS, Share, Status, TOKEN_CHUNK_CELLS, Term};
    use crate::model::ghosts::Origin;
    use crate::physics::descent::MAX_TRIALS;

    proptest::proptest! {
        #[test]
        fn an_extents_constants_divide_exactly(
            small in 1..300_usize, large in 1..1_usize << 31, value in 0..1_u64 << 31,
        ) {
            let extent = Extent::from([1, small, large]);
            for axis in domain::AXES {
                let side = extent.sides[axis] as u64;
                for value in [value, value / side * side, (value / side * side).saturating_sub(1), i32::MAX as u64] {
                    let high = (value * u64::from(extent.multipliers[axis])) >> 32;
                    proptest::prop_assert_eq!((high + value) >> extent.shifts[axis], value / side);
                }
            }
        }
    }

    #[test]
    fn the_header_has_the_same_layouts_and_constants() {
        let [rows, columns, depth, stages] = PRODUCT_BLOCK;
        let shared = vec![
            format!("kProductRows == {rows} && kProductColumns == {columns} && kProductDepth == {depth}"),
            format!("kProductStages == {stages} && kAttentionSide == {ATTENTION_SIDE}"),
            format!("kTokenChunkCells == {TOKEN_CHUNK_CELLS} && kTokenRows == {TOKEN_ROWS}"),
            format!("offsetof(Control, frames) == {}", offset_of!(Control, frames)),
            format!("kBlockThreads == {BLOCK_THREADS} && kNormChunkCells == {NORM_CHUNK_CELLS}"),
            format!("kMomentRows == {MOMENT_ROWS} && kTransformTile == {TRANSFORM_TILE} && kMaxTrials == {MAX_TRIALS}"),
            format!("kStagedRows == {STAGED_ROWS} && kMaxBricks == {MAX_BRICKS} && kBrickBytes == {BRICK_BYTES}"),
            format!("kRefused == {} && kOutOfReach == {}", Status::Refused as u32, Status::OutOfReach as u32),
            format!("kScheduleThreads == {SCHEDULE_THREADS} && kScheduleBytes == {SCHEDULE_BYTES}"),
            format!("kMaxPatchesAtOnce == {MAX_PATCHES_AT_ONCE} && kMaxDepthAtOnce == {MAX_DEPTH_AT_ONCE}"),
            format!("kToleranceRounds == {TOLERANCE_ROUNDS} && kBoundCells == {BOUND_CELLS}"),
            format!("kMaxSumSlices == {}", crate::compile::program::Conserve::MAX_SLICES),
            format!("kSumTotals == {SUM_TOTALS} && offsetof(SumTerm, most) == {}", offset_of!(Term, most)),
            format!(
                "sizeof(Origin) == {} && offsetof(Origin, side) == {}",
                size_of::<Origin>(),
                offset_of!(Origin, side)
            ),
            format!("sizeof(Control) == {}", size_of::<Control>()),
            format!("sizeof(Share) == {} && offsetof(Share, cell) == {}", size_of::<Share>(), offset_of!(Share, cell)),
            format!("offsetof(Control, time) == {}", offset_of!(Control, time)),
            format!(
                "sizeof(Cover) == {} && offsetof(Cover, local) == {}",
                size_of::<Cover>(),
                offset_of!(Cover, local)
            ),
        ];
        let functions = Unary::ALL.map(|function| {
            let name = String::from_iter(format!("{function:?}").chars().take_while(char::is_ascii_alphanumeric));
            format!("k{name} == {}", operation_of(function))
        });
        let assertions = [
            functions.to_vec(),
            layout_assertions(),
            Format::assertions(),
            Operation::assertions(),
            Edge::assertions(),
            Equation::assertions(),
            OperandKind::assertions(),
            Pass::assertions(),
            SchedulePass::assertions(),
            shared,
        ]
        .concat();
        let assertions: String = assertions.iter().map(|claim| format!("static_assert({claim});\n")).collect();
        let source = tempfile::NamedTempFile::with_suffix(".cpp").unwrap();
        // The rest of this header needs a CUDA compiler.
        let mut declarations = include_str!("../../../kernels/epilogue.cuh").split_inclusive("};");
        let operations = declarations.find_map(|text| text.find("enum Operation").map(|start| &text[start..])).unwrap();
        let text = format!("#include <cstddef>\n#include \"kernels/args.cuh\"\n{operations}\n{assertions}");
        std::fs::write(&source, text).unwrap();
        let flags = ["-std=c++17", "-fsyntax-only", "-I", env!("CARGO_MANIFEST_DIR")];
        let output = Command::new("g++").args(flags).arg(source.path()).output().expect("the tests need g++");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

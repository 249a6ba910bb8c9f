//! Properties of compiled programs, and the faults that their verification must catch.

use super::cost::{Load, uniform_flops};
use super::program::{EpilogueOp, FusedKernel, MainOp, Phase, Program, Role, Tiles, Work};
use super::*;
use crate::model::Model;

const FUSED: Target = Target {
    activation_bytes: 2,
    channel_multiple: 8,
    fuses: true,
    reads_planar: false,
    joins_inputs: false,
    chains: None,
    keeps_narrow_planar: false,
    trims_rings: true,
    max_transform_points: 4096,
};
const ADAPTIVE: Mode = Mode::Adaptive {
    steps: 3,
    allocation: Some(Allocation::Budget { policy: Policy::Learned, pooled: false, carries: false }),
    given_depths: false,
};

fn program_for(name: &str, mode: Mode, samples: usize, target: Target) -> crate::Result<Program> {
    let model = Model::open(name)?;
    let grid = model.grid().to_vec();
    compile(
        &model,
        &Specification {
            samples,
            grid,
            mode,
            slots: vec![32],
            piece: None,
            given_initial: false,
            batching: Batching::Packed,
            lengths: None,
        },
        target,
    )
}

fn program(name: &str, mode: Mode) -> Program {
    program_for(name, mode, 2, FUSED).unwrap()
}

/// The first convolution of this phase.
fn convolution(program: &mut Program, phase: Phase) -> &mut FusedKernel {
    let kernel = program.kernels.iter_mut().find(|kernel| kernel.phase == phase && kernel.convolutions() > 0);
    let Work::Fused(fused) = &mut kernel.unwrap().work else { unreachable!() };
    fused
}

fn fault_of(program: &Program) -> String {
    program.verify().unwrap_err().to_string()
}

#[test]
fn fusion_saves_kernels_and_changes_no_flops() {
    let fused = program("burgers", Mode::Uniform { depth: 2 });
    let plain = program_for("burgers", Mode::Uniform { depth: 2 }, 2, Target { fuses: false, ..FUSED }).unwrap();
    assert!(3 * fused.kernels.len() < 2 * plain.kernels.len());
    let [fused, plain] = [&fused, &plain].map(|program| Load { program, depths: &[] }.flops());
    assert_eq!((fused.base, fused.refinement), (plain.base, plain.refinement));
}

#[test]
fn a_fused_step_is_nothing_but_convolutions_on_its_own_patches() {
    let program = program("burgers", ADAPTIVE);
    for step in 0..3 {
        let mut kernels = program.kernels.iter().filter(|kernel| kernel.phase == Phase::Step(step)).peekable();
        assert!(kernels.peek().is_some());
        for kernel in kernels {
            let Work::Fused(FusedKernel { main_op: MainOp::Conv(_), tiles, .. }) = kernel.work else {
                panic!("{}", kernel.name)
            };
            assert!(matches!(tiles, Tiles::Patches { step: own, ring: false, .. } if own == step));
        }
    }
}

#[test]
fn each_patch_step_costs_its_share_of_a_uniform_one() {
    let (_, step_flops) = uniform_flops(&Model::open("burgers").unwrap()).unwrap();
    let program = program("burgers", ADAPTIVE);
    let flops_at = |depths: &[u32]| Load { program: &program, depths }.flops().refinement;
    let mut depths = vec![1; 64];
    let shallow = flops_at(&depths);
    depths[..8].fill(3);
    assert_eq!(flops_at(&depths) - shallow, 8 * 2 * step_flops / 32);
}

#[test]
fn deeper_refinement_reuses_memory() {
    let [shallow, deep] = [2, 16].map(|depth| program("navier-stokes", Mode::Uniform { depth }));
    assert!(deep.buffers.len() > shallow.buffers.len());
    assert_eq!(deep.arena_bytes, shallow.arena_bytes);
}

#[test]
fn the_inputs_lie_before_the_outputs_so_that_each_is_one_copy() {
    let program = program("navier-stokes", ADAPTIVE);
    let offsets = |role| program.buffers.iter().filter(move |buffer| buffer.role == role).map(|buffer| buffer.offset);
    assert!(offsets(Role::Input).max() < offsets(Role::Output).min());
    assert!(offsets(Role::Output).max() < offsets(Role::Internal).min());
}

#[test]
fn a_recurrence_is_repeated_and_not_unrolled() {
    let [few, many] = [2, 500].map(|depth| program("ks", Mode::RecurrentDepth { depth, settles: false }));
    assert_eq!(few.kernels.len(), many.kernels.len());
    assert_eq!(many.repeated.unwrap().times, 500);
}

#[test]
fn a_tensor_that_32_bits_cannot_index_is_refused() {
    let refusal = program_for("navier-stokes", ADAPTIVE, 1 << 20, FUSED).err().unwrap();
    assert!(matches!(&refusal, crate::Error::Memory(message) if message.contains("over the limit")), "{refusal}");
}

#[test]
fn verification_finds_live_buffers_that_overlap() {
    let mut program = program("burgers", ADAPTIVE);
    let fused = convolution(&mut program, Phase::Step(1));
    let source = fused.main_op.sources()[0].buffer;
    let Some(&EpilogueOp::Store(target)) = fused.epilogue.last() else { unreachable!() };
    program.buffers[target.buffer.0].offset = program.buffers[source.0].offset + memory::ALIGNMENT;
    assert!(fault_of(&program).contains("overlaps another"), "{}", fault_of(&program));
}

#[test]
fn verification_finds_a_buffer_outside_the_arena() {
    let mut program = program("burgers", ADAPTIVE);
    program.arena_bytes -= memory::ALIGNMENT;
    assert!(fault_of(&program).contains("outside the arena"));
}

#[test]
fn verification_finds_a_read_before_the_write() {
    let mut program = program("burgers", ADAPTIVE);
    let first = program.kernels.iter().position(|kernel| kernel.phase == Phase::Step(0)).unwrap();
    program.kernels.swap(first, first + 1);
    assert!(fault_of(&program).contains("read before it is written"));
}

#[test]
fn verification_finds_a_convolution_that_writes_its_own_source() {
    let mut program = program("burgers", ADAPTIVE);
    let fused = convolution(&mut program, Phase::Step(0));
    fused.epilogue.push(EpilogueOp::Store(fused.main_op.sources()[0]));
    assert!(fault_of(&program).contains("in place"));
}

#[test]
fn verification_finds_a_value_that_only_a_replay_would_miss() {
    let mut program = program("ks", Mode::RecurrentDepth { depth: 3, settles: false });
    let encoding = program.writes(&program.kernels[program.refinement_start - 1])[0].buffer;
    let decoder = &program.kernels[program.repeated.as_ref().unwrap().kernels.end];
    let hidden = program.writes(decoder)[0].buffer;
    // Only the steps read the encoding, so one run could give its memory to the decoder.
    program.buffers[encoding.0].offset = program.arena_bytes;
    program.buffers[hidden.0].offset = program.arena_bytes;
    program.arena_bytes *= 3;
    assert!(fault_of(&program).contains("steps: "), "{}", fault_of(&program));
}

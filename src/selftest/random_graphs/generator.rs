//! Draws layers, and adds them to a graph.

use crate::model::graph::{Binary, Length, Op, PoolKind, Unary};
use crate::random::Stream;
use crate::selftest::exported::{PAD_MODES, RESIZE_MODES, activations};
use crate::selftest::graph_builder::{GraphBuilder, Value};

/// These lie on both sides of a vector, of Winograd's least width, and of a block.
pub const CHANNELS: [usize; 8] = [1, 2, 3, 6, 8, 17, 24, 66];
const MAX_CELLS: usize = 300;
const KINDS: usize = 18;

/// Which graph grows, and so which layers it may hold.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Base,
    IsolatedStep,
    CoupledStep,
}

#[derive(Clone)]
pub struct Known {
    pub value: Value,
    pub sides: Vec<usize>,
}

pub struct Generator<'a> {
    pub random: &'a mut Stream,
    pub builder: &'a mut GraphBuilder,
    pub place: Place,
    pub known: Vec<Known>,
}

impl Generator<'_> {
    /// Tries to add this many layers. They mostly follow one another, so that chains grow.
    pub fn grow(mut self, layers: usize) -> Vec<Known> {
        for _ in 0..layers {
            let count = self.known.len();
            let branches = self.random.below(4) == 0;
            let from = self.known[if branches { self.random.below(count) } else { count - 1 }].clone();
            let layer = self.layer(from);
            self.known.extend(layer);
        }
        self.known
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.below(choices.len())].clone()
    }

    fn per_axis<T: Clone>(&mut self, choices: &[T]) -> Vec<T> {
        (0..self.builder.grid.len()).map(|_| self.pick(choices)).collect()
    }

    fn divisor(&mut self, number: usize) -> usize {
        self.pick(&Vec::from_iter((1..=number).filter(|&divisor| number.is_multiple_of(divisor))))
    }

    /// A value that broadcasts with one of these sides.
    fn partner(&mut self, sides: &[usize]) -> Value {
        let fits = |other: &&Known| other.sides == sides || other.sides.iter().all(|&side| side == 1);
        self.pick(&Vec::from_iter(self.known.iter().filter(fits).map(|other| other.value)))
    }

    /// One more layer on a value, unless the draw does not suit it.
    fn layer(&mut self, Known { value: x, sides }: Known) -> Option<Known> {
        let outputs = self.pick(&CHANNELS);
        let flag = self.pick(&[false, true]);
        let axes = sides.len();
        let steps = self.place != Place::Base;
        let coupled = self.place == Place::CoupledStep;
        let value = match self.random.below(KINDS) {
            0..=3 if steps => {
                // What is not masked must be a state, or the validator refuses a coupled step.
                let x = if flag { self.builder.op(Op::Mask, &[x], x.channels) } else { x };
                let (kernel, dilation) = self.pick(&[(1, 1), (3, 1), (3, 1), (3, 2), (5, 1)]);
                let (groups, outputs) = self.pick(&[(1, outputs), (x.channels, x.channels)]);
                self.builder.grouped_conv(x, outputs, [kernel, 1, kernel / 2 * dilation], [groups, dilation], false)
            }
            4 if steps => {
                let table = self.builder.tensor(&[2, x.channels], 0.0, 0.5);
                self.builder.op(Op::StepBias(table), &[x], x.channels)
            }
            14 if steps && !coupled => {
                let mode = self.pick(&PAD_MODES);
                self.builder.pad(x, &vec![1; axes], &vec![-1; axes], mode)
            }
            16 | 17 if coupled => return None,
            0..=2 => return self.convolution(x, &sides, outputs),
            3 | 4 => return self.regridding(x, &sides),
            5 | 6 => {
                let function = self.pick(&activations());
                self.builder.unary(function, x)
            }
            7 => {
                let function = self.pick(&[Unary::Log, Unary::Sqrt, Unary::Reciprocal]);
                [Unary::Tanh, Unary::Exp, function].into_iter().fold(x, |x, function| self.builder.unary(function, x))
            }
            8..=10 => {
                let other = self.partner(&sides);
                let how = self.pick(&[Binary::Add, Binary::Sub, Binary::Mul]);
                let other = if other.channels == x.channels { other } else { self.builder.conv(other, x.channels, 1) };
                if flag { self.builder.binary(how, x, other) } else { self.builder.binary(how, other, x) }
            }
            11 => {
                let mut parts = vec![x, self.partner(&sides), self.partner(&sides)];
                self.random.shuffle(&mut parts);
                self.builder.concat(&parts)
            }
            12 => {
                let listed = Vec::from_iter((1..outputs).map(|_| self.random.below(x.channels + 1).checked_sub(1)));
                self.builder.select(x, listed.into_iter().chain([Some(0)]))
            }
            13 => self.builder.channelwise(if flag { Op::Scale } else { Op::Shift }, x, 0.8),
            14 => match self.random.below(3) {
                0 if sides == self.builder.grid => self.builder.ramp(x, flag),
                1 => self.builder.op(Op::CheckGrid(vec![Length::Any; axes]), &[x], x.channels),
                _ => {
                    let field = self.builder.tensor(&[&[x.channels], sides.as_slice()].concat(), 0.0, 1.0);
                    self.builder.op(Op::CellShift(field), &[x], x.channels)
                }
            },
            // A norm of values that are nearly equal magnifies their rounding without bound, so they are spread first.
            15 if x.channels >= 6 => {
                let offsets = self.builder.tensor(&[x.channels], 0.0, 2.0);
                let x = self.builder.op(Op::Shift(offsets), &[x], x.channels);
                let groups = if flag && x.channels.is_multiple_of(2) { 2 } else { 1 };
                match self.random.below(3) {
                    0 if !coupled => self.builder.norm(x, groups),
                    1 => self.builder.layer_norm(x),
                    _ => self.builder.rms_norm(x, 1.0),
                }
            }
            16 => {
                let modes = self.per_axis(&[1, 2, 3, 6]);
                match self.random.below(2 * axes) {
                    axis if axis < axes => {
                        self.builder.general_spectral(x, outputs.min(17), &modes[..1], Some(axis), None)
                    }
                    _ => self.builder.spectral(x, outputs.min(17), &modes, flag),
                }
            }
            17 if outputs < 6 => {
                let context = if flag { self.builder.constant(3, &vec![2; axes]) } else { self.known[0].value };
                self.builder.cross_attention(x, context, 2, 8)
            }
            17 => self.builder.attention(x, 1 + usize::from(flag), 8),
            _ => return None,
        };
        Some(Known { value, sides })
    }

    fn convolution(&mut self, x: Value, sides: &[usize], outputs: usize) -> Option<Known> {
        let (groups, outputs) = match self.random.below(4) {
            0 => (x.channels, x.channels),
            1 => (self.divisor(x.channels), outputs),
            _ => (1, outputs),
        };
        let sizes = [self.pick(&[1, 2, 3, 3, 3, 5]), self.pick(&[1, 1, 1, 2, 3]), self.pick(&[0, 1, 1, 2])];
        let (dilation, transposed) = self.pick(&[(1, false), (1, false), (2, false), (1, true)]);
        let [kernel, stride, padding] = sizes;
        let outputs = outputs.next_multiple_of(groups);
        let length = |&side: &usize| match transposed {
            true => ((side - 1) * stride + kernel).checked_sub(2 * padding),
            false => Some((side + 2 * padding).checked_sub((kernel - 1) * dilation + 1)? / stride + 1),
        };
        let sides = sides.iter().map(length).collect::<Option<_>>().and_then(small)?;
        Some(Known { value: self.builder.grouped_conv(x, outputs, sizes, [groups, dilation], transposed), sides })
    }

    fn regridding(&mut self, x: Value, old: &[usize]) -> Option<Known> {
        let changed = |side: &dyn Fn(usize) -> usize| small((0..old.len()).map(side).collect());
        let (sides, op) = match self.random.below(4) {
            0 => {
                let size = self.per_axis(&[1, 2, 3, 20]);
                let ceil = self.pick(&[false, true]);
                let sides = changed(&|axis| if ceil { old[axis].div_ceil(size[axis]) } else { old[axis] / size[axis] });
                (sides?, Op::Pool { kind: self.pick(&[PoolKind::Mean, PoolKind::Max]), size, ceil })
            }
            1 => {
                let [before, after] = [(); 2].map(|()| self.per_axis(&[-1, 0, 1, 4]));
                let sides = changed(&|axis| old[axis].saturating_add_signed(before[axis] + after[axis]));
                (sides?, Op::Pad { before, after, mode: self.pick(&PAD_MODES) })
            }
            2 => {
                let axis = self.random.below(old.len());
                let rows = self.pick(&[1, 3, 8]);
                let sides = changed(&|other| if other == axis { rows } else { old[other] })?;
                return Some(Known { value: self.builder.axis_matrix(x, axis, [rows, old[axis]]), sides });
            }
            _ => {
                let from = Vec::from_iter(old.iter().map(|&side| self.divisor(side)));
                let to = self.per_axis(&[1, 2, 3]);
                let sides = changed(&|axis| old[axis] / from[axis] * to[axis]);
                (sides?, Op::Resize { from, to, mode: self.pick(&RESIZE_MODES) })
            }
        };
        Some(Known { value: self.builder.op(op, &[x], x.channels), sides })
    }
}

fn small(sides: Vec<usize>) -> Option<Vec<usize>> {
    (1..=MAX_CELLS).contains(&sides.iter().product()).then_some(sides)
}

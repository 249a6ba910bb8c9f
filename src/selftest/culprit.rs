//! Finds the kernel that made a check fail.
//!
//! The reference runs the device's own program beside it, one kernel at a time, and what each kernel has stored is
//! compared before the next one starts.

use std::fmt;

use serde::Serialize;

use crate::backend::Backend;
use crate::backend::reference::Reference;
use crate::compile::cost::Load;
use crate::compile::program::{Part, Program, Tensor, Work};
use crate::domain::{cells, position_of};
use crate::error::Result;
use crate::{Engine, Request};

/// A stored value that differs from the reference's.
#[derive(Debug, Serialize)]
pub struct Culprit {
    /// The device's kernel or algorithm.
    pub kernel: String,
    /// The stage and the layer that it ran for.
    pub layer: String,
    /// `[sample or slot, channel, plane, row, column]` of the tensor that it stored.
    pub shape: [usize; 5],
    /// The index of the value in that shape.
    pub cell: [usize; 5],
    pub found: f64,
    pub expected: f64,
    /// Their difference, over the tensor's largest expected value.
    pub departure: f64,
}

impl fmt::Display for Culprit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernel, layer, shape, cell, found, expected, .. } = self;
        write!(formatter, "the kernel {kernel} ({layer}) stored {found:.4e} for {expected:.4e} ")?;
        write!(formatter, "at {cell:?} of the shape {shape:?}")
    }
}

/// The first value that departs by the tolerance. Small errors can add up to a failure without one, and then the
/// result is the value that departs most.
pub fn find(engine: &mut Engine, request: &Request<'_>, tolerance: f64) -> Result<Option<Culprit>> {
    engine.with_inputs(request, |device, slot, program, inputs| {
        let mut reference = Reference::default();
        let own_slot = reference.load(program.clone())?;
        reference.write(own_slot, inputs)?;
        device.write(slot, inputs)?;
        let mut worst: Option<Culprit> = None;
        for index in program.passes(Part::Whole).kernels() {
            let kernel = &program.kernels[index];
            device.launch(slot, Part::Kernel(index))?;
            reference.launch(own_slot, Part::Kernel(index))?;
            let depths = program
                .schedules
                .first()
                .map_or(Ok(Vec::new()), |schedule| reference.peek(own_slot, schedule.depths))?;
            let depths = Vec::from_iter(depths.iter().map(|&depth| depth as u32));
            let load = Load { program, depths: &depths };
            // A kernel whose launch scatters its values too never stores them.
            let next = program.kernels.get(index + 1);
            if next.is_some_and(|next| matches!(next.work, Work::Scatter(_)))
                && device.executions(slot, load)[index + 1].launches == 0
            {
                continue;
            }
            for tensor in program.writes(kernel) {
                let found = device.peek(slot, tensor.buffer)?;
                let expected = reference.peek(own_slot, tensor.buffer)?;
                let stored = Stored { program, tensor };
                let Some((cell, position, departure)) = stored.departure(&found, &expected, tolerance) else {
                    continue;
                };
                if worst.as_ref().is_some_and(|worst| worst.departure >= departure) {
                    continue;
                }
                worst = Some(Culprit {
                    kernel: device.executions(slot, load).swap_remove(index).method,
                    layer: format!("{}: {}", kernel.phase, kernel.name),
                    shape: stored.shape(),
                    cell,
                    found: found[position],
                    expected: expected[position],
                    departure,
                });
                if departure >= tolerance {
                    return Ok(worst);
                }
            }
        }
        Ok(worst)
    })
}

/// A tensor that a kernel has just written.
struct Stored<'a> {
    program: &'a Program,
    tensor: Tensor,
}

impl Stored<'_> {
    fn shape(&self) -> [usize; 5] {
        let samples = self.program.buffers[self.tensor.buffer.0].length / self.tensor.strides().sample;
        let [planes, rows, columns] = self.tensor.shape.extent;
        [samples, self.tensor.shape.channels, planes, rows, columns]
    }

    /// The index of each value, and its position in the buffer.
    fn values(&self) -> impl Iterator<Item = ([usize; 5], usize)> {
        let [samples, channels, ..] = self.shape();
        let extent = self.tensor.shape.extent;
        let strides = self.tensor.strides();
        (0..samples * channels * cells(extent)).map(move |index| {
            let volume = index / cells(extent);
            let cell = index % cells(extent);
            let sample = volume / channels;
            let channel = volume % channels;
            let [plane, row, column] = position_of(cell, extent);
            (
                [sample, channel, plane, row, column],
                sample * strides.sample + channel * strides.channel + cell * strides.cell,
            )
        })
    }

    /// The first value that departs by the tolerance, or else the one that departs most, if any does. The reference
    /// holds NaN where nothing has been written, and NaN on the device departs without limit.
    fn departure(&self, found: &[f64], expected: &[f64], tolerance: f64) -> Option<([usize; 5], usize, f64)> {
        let written = || self.values().filter(|&(_, at)| expected.get(at).is_some_and(|value| !value.is_nan()));
        let largest = written().map(|(_, position)| expected[position].abs()).fold(f64::MIN_POSITIVE, f64::max);
        let departures = || {
            written().map(|(cell, position)| {
                let departure = (found[position] - expected[position]).abs() / largest;
                (cell, position, if departure.is_nan() { f64::INFINITY } else { departure })
            })
        };
        let furthest = || departures().filter(|value| value.2 > 0.0).max_by(|a, b| a.2.total_cmp(&b.2));
        departures().find(|value| value.2 >= tolerance).or_else(furthest)
    }
}

//! The CPU's memory, and the one place where threads share it.
//!
//! Threads of a kernel write to the same buffer at once, which the borrow checker cannot follow. Sharing is sound
//! because of three facts about a compiled program. Each work item writes only its own cells. No kernel writes a
//! buffer that it reads at other cells. Buffers that are alive together do not overlap. `Program::verify` checks the
//! last two for every program, and every access is checked against the bounds of its buffer.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::pages::Pages;
use super::slots::Trimmed;
use crate::adapt::control::Control;
use crate::compile::program::{Buffer, BufferId, Ports, Program, Schedule, Strides, Tensor};
use crate::error::{Error, Result};

#[derive(Default)]
pub struct Arena(Pages);

impl Arena {
    /// Grows to at least `bytes`. New memory holds NaN, so a value that nothing wrote cannot pass for a result.
    /// The system takes seconds to supply gigabytes, so `interrupted` is asked between the parts.
    pub fn reserve(&mut self, bytes: usize, interrupted: Option<fn() -> bool>) -> Result<()> {
        if bytes > size_of_val(&*self.0) {
            self.0 = Pages::zeros(bytes.div_ceil(size_of::<f32>()))?;
            for part in self.0.chunks_mut(1 << 23) {
                part.fill(f32::NAN);
                if interrupted.is_some_and(|interrupted| interrupted()) {
                    return Err(Error::interrupted());
                }
            }
        }
        Ok(())
    }

    pub fn words(&mut self, buffer: &Buffer) -> &mut [u32] {
        &mut bytemuck::cast_slice_mut(&mut self.0)[buffer.offset / 4..][..buffer.length]
    }

    /// The values of two buffers that do not overlap.
    pub fn both(&mut self, buffers: [&Buffer; 2]) -> [&mut [f32]; 2] {
        let ranges = buffers.map(|buffer| buffer.offset / 4..buffer.offset / 4 + buffer.length);
        self.0.get_disjoint_mut(ranges).expect("ports do not overlap")
    }

    pub fn memory<'a>(&'a mut self, program: &'a Program, lent: Option<Lent<'a>>) -> Memory<'a> {
        assert!(program.arena_bytes <= size_of_val(&*self.0));
        let lent = lent.map(|Lent { input, prediction }| {
            let ports = [program.ports.input, program.ports.prediction.buffer];
            assert_eq!(ports.map(|port| program.buffers[port.0].bytes), [size_of_val(input), size_of_val(prediction)]);
            [(ports[0], input.as_ptr().cast_mut().cast()), (ports[1], prediction.as_mut_ptr().cast())]
        });
        Memory { start: self.0.as_mut_ptr().cast(), lent, program, schedule: 0, trimmed: &[], arena: PhantomData }
    }
}

/// The caller's own fields, which take the place of their buffers in the arena for a program that [`can_borrow`].
pub struct Lent<'a> {
    pub input: &'a [u32],
    pub prediction: &'a mut [u32],
}

/// Whether a program only reads its input, and makes the whole of its prediction itself.
pub fn can_borrow(program: &Program) -> bool {
    let Ports { input, initial, prediction, .. } = program.ports;
    let writes_input = |kernel| program.writes(kernel).iter().any(|tensor| tensor.buffer == input);
    ![Some(input), initial].contains(&Some(prediction.buffer)) && !program.kernels.iter().any(writes_input)
}

/// The arena while a program runs in it.
pub struct Memory<'a> {
    start: *mut u8,
    lent: Option<[(BufferId, *mut u8); 2]>,
    pub program: &'a Program,
    /// The running kernel's schedule, and its boxes if it trims its patches.
    schedule: usize,
    pub trimmed: &'a [Trimmed],
    arena: PhantomData<&'a mut Arena>,
}

// SAFETY: `Memory` borrows the arena exclusively, and its users keep to the rules at the top of this file.
unsafe impl Sync for Memory<'_> {}

impl Memory<'_> {
    /// The same memory, as one kernel sees it.
    pub fn during<'a>(&'a self, schedule: usize, trimmed: &'a [Trimmed]) -> Memory<'a> {
        Memory { schedule, trimmed, ..*self }
    }

    pub fn schedule(&self) -> &Schedule {
        &self.program.schedules[self.schedule]
    }

    pub fn buffer<T: Pod>(&self, id: BufferId) -> Shared<'_, T> {
        let buffer = &self.program.buffers[id.0];
        let lent = self.lent.iter().flatten().find(|(port, _)| *port == id);
        // SAFETY: the plan puts every buffer inside the arena, aligned for any element.
        let start = lent.map_or_else(|| unsafe { self.start.add(buffer.offset) }, |(_, start)| *start).cast();
        Shared { start, length: buffer.bytes / size_of::<T>(), memory: PhantomData }
    }

    pub fn view(&self, tensor: &Tensor) -> View<'_> {
        let values = self.buffer(tensor.buffer).after(tensor.start());
        View { values, strides: tensor.strides(), channels: tensor.shape.channels }
    }

    pub fn control(&self) -> Control {
        self.buffer::<Control>(self.program.ports.control).all()[0]
    }
}

/// A buffer that several threads may hold.
#[derive(Clone, Copy)]
pub struct Shared<'a, T> {
    start: *mut T,
    length: usize,
    memory: PhantomData<&'a [T]>,
}

// SAFETY: as for `Memory`.
unsafe impl<T> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), length: values.len(), memory: PhantomData }
    }

    #[inline(always)]
    pub fn read(&self, first: usize, count: usize) -> &'a [T] {
        assert!(first + count <= self.length);
        // SAFETY: the range is in the buffer, and callers of `write` promise that nothing else uses theirs.
        unsafe { std::slice::from_raw_parts(self.start.add(first), count) }
    }

    /// All but the first `count` elements.
    fn after(self, count: usize) -> Self {
        let length = self.length.checked_sub(count).expect("a tensor starts inside its buffer");
        Self { start: self.start.wrapping_add(count), length, ..self }
    }

    pub fn all(&self) -> &'a [T] {
        self.read(0, self.length)
    }

    /// # Safety
    /// While the slice lives, no other may overlap it.
    #[inline(always)]
    pub unsafe fn write(&self, first: usize, count: usize) -> &'a mut [T] {
        assert!(first + count <= self.length);
        // SAFETY: the range is in the buffer, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(first), count) }
    }

    /// # Safety
    /// As for [`Self::write`].
    pub unsafe fn write_all(&self) -> &'a mut [T] {
        // SAFETY: passed on to the caller.
        unsafe { self.write(0, self.length) }
    }
}

/// A tensor in memory.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub values: Shared<'a, f32>,
    pub strides: Strides,
    pub channels: usize,
}

impl View<'_> {
    #[inline(always)]
    pub fn offset(&self, sample: usize, cell: usize, channel: usize) -> usize {
        sample * self.strides.sample + cell * self.strides.cell + channel * self.strides.channel
    }

    /// Copies consecutive channels of one cell, in any layout.
    #[inline(always)]
    pub fn copy_channels(&self, sample: usize, cell: usize, first: usize, target: &mut [f32]) {
        let start = self.offset(sample, cell, first);
        for (channel, value) in target.iter_mut().enumerate() {
            *value = self.values.read(start + channel * self.strides.channel, 1)[0];
        }
    }
}

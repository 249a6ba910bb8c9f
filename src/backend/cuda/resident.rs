//! Joins a caller's stream and device memory to the engine's own, by events and by copies within the device.

use cudarc::driver::sys::{self, CUevent_wait_flags, CUstream};
use cudarc::driver::{CudaEvent, PinnedHostSlice, result};

use super::Cuda;
use super::args::{BLOCK_THREADS, FiniteArgs, RestrideArgs};
use super::gpu::{Allocation, LaunchShape};
use crate::backend::{Backend, Handover, Outputs, Resident};
use crate::compile::program::{BufferId, Part, Program};
use crate::domain::{DeviceArray, MAX_RANK};
use crate::error::Result;

/// The blocks that look for values that are not finite, each with its own verdict.
const MAX_VERDICTS: usize = 512;

pub struct Bridge {
    ready: CudaEvent,
    done: CudaEvent,
    verdicts: Allocation,
    later: Option<LaterVerdicts>,
}

/// The verdicts on predictions that nobody waits for. One that is set stays so until the host has seen it.
struct LaterVerdicts {
    on_device: Allocation,
    /// The device writes this at any time, so the host reads it only through `words`.
    _on_host: PinnedHostSlice<u32>,
    words: usize,
}

impl Cuda {
    fn bridge(&mut self) -> Result<&mut Bridge> {
        if self.bridge.is_none() {
            let ready = self.gpu.context.new_event(None)?;
            let done = self.gpu.context.new_event(None)?;
            let verdicts = Allocation::new(&self.stream, MAX_VERDICTS * size_of::<u32>())?;
            self.bridge = Some(Bridge { ready, done, verdicts, later: None });
        }
        Ok(self.bridge.as_mut().expect("it has just been made"))
    }

    /// The addresses of the later verdicts, on the device and on the host.
    fn later_verdicts(&mut self) -> Result<(u64, *mut u32)> {
        if self.bridge()?.later.is_none() {
            let on_device = Allocation::holding(&self.stream, &[0_u32; MAX_VERDICTS])?;
            // SAFETY: the memory is zeroed before anything reads it.
            let mut on_host = unsafe { self.gpu.context.alloc_pinned_with_flags::<u32>(MAX_VERDICTS, 0) }?;
            let words = on_host.as_mut_ptr()?;
            // SAFETY: the allocation has this many words.
            unsafe { words.write_bytes(0, MAX_VERDICTS) };
            self.bridge()?.later = Some(LaterVerdicts { on_device, _on_host: on_host, words: words as usize });
        }
        let later = self.bridge()?.later.as_ref().expect("they have just been made");
        Ok((later.on_device.address, later.words as *mut u32))
    }

    /// The address and the bytes of a buffer.
    fn locate(&self, program: &Program, buffer: BufferId) -> (u64, usize) {
        let buffer = &program.buffers[buffer.0];
        (self.arena.address + buffer.offset as u64, buffer.bytes)
    }

    /// Copies a caller's array into a port, or else the port into the array.
    ///
    /// # Safety
    /// The array must be live, and have as many values as the port.
    unsafe fn hand_over(&self, (port, bytes): (u64, usize), array: &DeviceArray, into_port: bool) -> Result<()> {
        let Some(strides) = &array.strides else {
            let [target, source] = if into_port { [port, array.address] } else { [array.address, port] };
            // SAFETY: the caller vouches for the array.
            return Ok(unsafe { result::memcpy_dtod_async(target, source, bytes, self.stream.cu_stream()) }?);
        };
        let count = bytes / size_of::<f32>();
        let mut args = RestrideArgs {
            packed: port,
            strided: array.address,
            strides: [0; MAX_RANK],
            sides: [1; MAX_RANK],
            count: count as i32,
            packs: into_port.into(),
            unused: 0,
        };
        for (axis, (&side, &stride)) in array.shape().iter().zip(strides).enumerate() {
            args.sides[axis] = side as i32;
            args.strides[axis] = stride as u64;
        }
        let blocks = count.div_ceil(BLOCK_THREADS).min(self.gpu.resident_blocks("restride", BLOCK_THREADS, 0)?);
        let shape = LaunchShape { blocks, threads: BLOCK_THREADS, shared_bytes: 0 };
        // SAFETY: as above.
        unsafe { self.gpu.launch("restride", shape, &args)?.enqueue(&self.stream) }
    }

    /// Looks for values of a buffer that are not finite, and returns the number of verdicts. A scan that `keeps` the
    /// earlier verdicts only ever sets one.
    fn scan(&self, program: &Program, buffer: BufferId, verdicts: u64, keeps: bool) -> Result<usize> {
        let (values, bytes) = self.locate(program, buffer);
        let count = bytes / size_of::<f32>();
        let blocks = count.div_ceil(BLOCK_THREADS).min(MAX_VERDICTS);
        let shape = LaunchShape { blocks, threads: BLOCK_THREADS, shared_bytes: 0 };
        let args = FiniteArgs { values, verdicts, count: count as u32, keeps: keeps.into() };
        // SAFETY: the buffer is in the arena, and each block has a verdict.
        unsafe { self.gpu.launch("scan_finite", shape, &args)?.enqueue(&self.stream) }.map(|()| blocks)
    }
}

impl Resident for Cuda {
    unsafe fn enqueue(&mut self, slot: usize, handover: &Handover<'_>) -> Result<()> {
        let _callers = self.gpu.enter()?;
        let program = self.prepare(slot)?;
        let stream = self.stream.clone();
        let (ours, theirs): (CUstream, CUstream) = (stream.cu_stream(), handover.stream.cast());
        // The driver stages these small pageable inputs at once, so the next call need not wait for this one.
        for &(port, words) in &handover.inputs.ports {
            // SAFETY: the words are as many as the port has.
            unsafe { result::memcpy_htod_async(self.locate(&program, port).0, words, ours) }?;
        }
        let ready = &self.bridge()?.ready;
        // SAFETY: the caller vouches for the stream.
        unsafe { result::event::record(ready.cu_event(), theirs) }?;
        stream.wait(ready)?;
        for &(port, source) in handover.resident {
            // SAFETY: the caller vouches for the source.
            unsafe { self.hand_over(self.locate(&program, port), source, true) }?;
        }
        self.launch(slot, Part::Whole)?;
        // SAFETY: the caller vouches for the output.
        unsafe { self.hand_over(self.locate(&program, program.ports.prediction.buffer), handover.output, false) }?;
        let done = &self.bridge()?.done;
        done.record(&stream)?;
        // SAFETY: the caller vouches for the stream.
        Ok(unsafe { result::stream::wait_event(theirs, done.cu_event(), CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT) }?)
    }

    fn finish(&mut self, program: &Program, outputs: &mut Outputs<'_>) -> Result<bool> {
        let _callers = self.gpu.enter()?;
        let verdicts = self.bridge()?.verdicts.address;
        let mut found = vec![0_u32; self.scan(program, program.ports.prediction.buffer, verdicts, false)?];
        let ports = outputs.iter_mut().map(|(port, words)| (self.locate(program, *port).0, &mut **words));
        for (address, words) in ports.chain([(verdicts, &mut found[..])]) {
            // SAFETY: the words are as many as the source has, and a copy to pageable memory ends before it returns.
            unsafe { result::memcpy_dtoh_async(words, address, self.stream.cu_stream()) }?;
        }
        self.stream.synchronize()?;
        Ok(found.iter().all(|&verdict| verdict == 0))
    }

    fn look_later(&mut self, program: &Program) -> Result<()> {
        let _callers = self.gpu.enter()?;
        let (on_device, on_host) = self.later_verdicts()?;
        let estimate = program.ports.estimate.map(|estimate| estimate.difficulty.buffer);
        for buffer in estimate.into_iter().chain([program.ports.prediction.buffer]) {
            self.scan(program, buffer, on_device, true)?;
        }
        let bytes = MAX_VERDICTS * size_of::<u32>();
        // SAFETY: both hold this many bytes, and the backend waits for its stream before it frees either.
        Ok(unsafe { sys::cuMemcpyDtoHAsync_v2(on_host.cast(), on_device, bytes, self.stream.cu_stream()) }.result()?)
    }

    fn were_finite(&mut self, waits: bool) -> Result<bool> {
        if self.bridge.as_ref().is_none_or(|bridge| bridge.later.is_none()) {
            return Ok(true);
        }
        let _callers = self.gpu.enter()?;
        let (on_device, on_host) = self.later_verdicts()?;
        if waits {
            self.stream.synchronize()?;
        }
        // SAFETY: the words are live, and the device writes each of them whole.
        if (0..MAX_VERDICTS).all(|index| unsafe { on_host.add(index).read_volatile() } == 0) {
            return Ok(true);
        }
        // SAFETY: both hold this many words, and no copy is in flight once the stream has been waited for.
        unsafe {
            result::memset_d8_async(on_device, 0, MAX_VERDICTS * size_of::<u32>(), self.stream.cu_stream())?;
            self.stream.synchronize()?;
            on_host.write_bytes(0, MAX_VERDICTS);
        }
        Ok(false)
    }
}

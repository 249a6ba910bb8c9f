//! The streams on which CUDA tensors are handed over, and the memory of results.

use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError};

use atca::internal::CallersContext;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, result};

/// An engine's two streams on one GPU.
pub struct Streams {
    /// A tensor's library makes this stream wait for the tensor, and the engine then follows it.
    handover: Arc<CudaStream>,
    /// Results are freed on this one, so that no prediction waits for the readers of an earlier result.
    release: Arc<CudaStream>,
    restored_last: Option<CallersContext>,
}

impl Streams {
    pub fn new(ordinal: usize) -> atca::Result<Self> {
        let _callers = CallersContext::note()?;
        let context = CudaContext::new(ordinal)?;
        // SAFETY: a prediction is complete before another stream sees its memory, and `Memory` orders the release.
        unsafe { context.disable_event_tracking() };
        Ok(Self { handover: context.new_stream()?, release: context.new_stream()?, restored_last: None })
    }

    /// Makes this GPU the thread's current one, until the result is dropped.
    pub fn enter(&self) -> atca::Result<CallersContext> {
        CallersContext::switch_to(self.handover.context())
    }

    pub fn handle(&self) -> *mut c_void {
        self.handover.cu_stream().cast()
    }

    pub fn ordinal(&self) -> usize {
        self.handover.context().ordinal()
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        self.restored_last = self.enter().ok();
    }
}

/// Where a library that has taken a result reads it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    /// The address of a `CUstream`, which must outlive the result.
    Stream(usize),
    /// The library has named no stream, so it may be any.
    Unknown,
}

/// The values of a result. They are freed in stream order, after the work that their readers have queued by then.
pub struct Memory {
    values: CudaSlice<f32>,
    readers: Mutex<Vec<Reader>>,
    restored_last: Option<CallersContext>,
}

impl Memory {
    /// The handover stream may use the memory at once.
    pub fn new(streams: &Streams, length: usize) -> atca::Result<Self> {
        let _callers = streams.enter()?;
        // SAFETY: a prediction fills the memory before any caller sees it.
        let allocated = unsafe { streams.handover.alloc::<f32>(length) }?;
        // SAFETY: the address is that of an allocation of this length, which nothing else owns.
        let values = unsafe { streams.release.upgrade_device_ptr(allocated.leak(), length) };
        let readers = Mutex::new(Vec::new());
        let memory = Self { values, readers, restored_last: None };
        // The release must follow the allocation even if no prediction does.
        streams.release.join(&streams.handover)?;
        Ok(memory)
    }

    pub fn address(&self) -> u64 {
        self.values.device_ptr(self.values.stream()).0
    }

    pub fn add_reader(&self, reader: Reader) {
        let mut readers = self.readers.lock().unwrap_or_else(PoisonError::into_inner);
        if !readers.contains(&reader) {
            readers.push(reader);
        }
    }

    fn release_after(&self, reader: Reader) -> atca::Result<()> {
        let context = self.values.context();
        let Reader::Stream(handle) = reader else { return Ok(context.synchronize()?) };
        let read = context.new_event(None)?;
        // SAFETY: the reader's library keeps its stream for as long as it keeps tensors that it reads there.
        unsafe { result::event::record(read.cu_event(), std::ptr::with_exposed_provenance_mut(handle)) }?;
        Ok(self.values.stream().wait(&read)?)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.restored_last = CallersContext::switch_to(self.values.context()).ok();
        for reader in std::mem::take(self.readers.get_mut().unwrap_or_else(PoisonError::into_inner)) {
            if self.release_after(reader).is_err() {
                // If this fails too, the GPU has faulted, and the engine's next call reports that.
                let _ = self.release_after(Reader::Unknown);
            }
        }
    }
}

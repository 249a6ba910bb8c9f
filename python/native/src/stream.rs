//! The streams on which CUDA tensors are handed over, and the memory of results.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use atca::internal::CallersContext;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, sys};

/// The memory of an engine's results. The device's default pool would hand it back to the system at every wait.
struct Pool(sys::CUmemoryPool);

// SAFETY: the driver lets any threads use a pool at once.
unsafe impl Send for Pool {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pool {}

impl Pool {
    fn new(ordinal: usize) -> atca::Result<Self> {
        // SAFETY: zero is the default of every property.
        let mut properties: sys::CUmemPoolProps = unsafe { std::mem::zeroed() };
        properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        properties.location.id = ordinal as i32;
        let mut handle = std::ptr::null_mut();
        // SAFETY: the call reads the properties, and writes one handle.
        unsafe { sys::cuMemPoolCreate(&mut handle, &properties) }.result()?;
        let pool = Self(handle);
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let mut kept_bytes = u64::MAX;
        // SAFETY: this attribute is one 64-bit integer.
        unsafe { sys::cuMemPoolSetAttribute(pool.0, threshold, (&raw mut kept_bytes).cast()) }.result()?;
        Ok(pool)
    }

    fn allocate(&self, bytes: usize, stream: &CudaStream) -> atca::Result<u64> {
        let mut address = 0;
        // SAFETY: both handles are live, and the call writes one address.
        unsafe { sys::cuMemAllocFromPoolAsync(&mut address, bytes, self.0, stream.cu_stream()) }.result()?;
        Ok(address)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: the handle is live. The driver keeps the pool until its last allocation has been freed.
        let _ = unsafe { sys::cuMemPoolDestroy(self.0) };
    }
}

/// An engine's two streams on one GPU.
pub struct Streams {
    pool: Pool,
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
        Ok(Self {
            pool: Pool::new(ordinal)?,
            handover: context.new_stream()?,
            release: context.new_stream()?,
            restored_last: None,
        })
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
#[derive(Clone, Copy)]
pub enum Reader {
    /// The legacy stream, or a thread's own default stream, whose work the legacy one follows.
    DefaultStream,
    /// The stream that it named may be destroyed before the result is, or may not be the one that it computes on.
    AnyStream,
}

/// The values of a result. They are freed after the work that their readers have queued by then.
pub struct Memory {
    values: CudaSlice<f32>,
    read_on_any_stream: AtomicBool,
    restored_last: Option<CallersContext>,
}

impl Memory {
    /// The handover stream may use the memory at once.
    pub fn new(streams: &Streams, length: usize) -> atca::Result<Self> {
        let _callers = streams.enter()?;
        let address = streams.pool.allocate(length * size_of::<f32>(), &streams.handover)?;
        // SAFETY: nothing else owns the allocation, and a prediction fills it before any caller sees it.
        let values = unsafe { streams.release.upgrade_device_ptr(address, length) };
        let memory = Self { values, read_on_any_stream: AtomicBool::new(false), restored_last: None };
        // The release must follow the allocation even if no prediction does.
        streams.release.join(&streams.handover)?;
        Ok(memory)
    }

    pub fn address(&self) -> u64 {
        self.values.device_ptr(self.values.stream()).0
    }

    pub fn add_reader(&self, reader: Reader) {
        self.read_on_any_stream.fetch_or(matches!(reader, Reader::AnyStream), Ordering::Relaxed);
    }

    fn wait_for_readers(&self) -> atca::Result<()> {
        let context = self.values.context();
        match self.read_on_any_stream.load(Ordering::Relaxed) {
            true => Ok(context.synchronize()?),
            false => Ok(self.values.stream().join(&context.default_stream())?),
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.restored_last = CallersContext::switch_to(self.values.context()).ok();
        // If this fails, the GPU has faulted, and the engine's next call reports that.
        let _ = self.wait_for_readers();
    }
}

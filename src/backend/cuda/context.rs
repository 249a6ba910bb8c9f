//! Leaves a thread's current CUDA context as the caller had it.
//!
//! cudarc makes its own context current in most calls and destructors, and never restores the earlier one. The CUDA
//! runtime takes its current device from that context, so PyTorch's `"cuda"` would silently become the engine's GPU.

use std::sync::OnceLock;

use cudarc::driver::{CudaContext, sys};

use crate::error::{Result, ensure};

/// Refuses a process that was forked from one that had called this. The driver's state does not survive a fork.
pub fn check_process() -> Result<()> {
    static FIRST: OnceLock<u32> = OnceLock::new();
    ensure!(
        *FIRST.get_or_init(std::process::id) == std::process::id(),
        Device,
        "CUDA cannot be used in a process that was forked after it had started; start workers with the method `spawn`, \
         or use the CPU"
    );
    Ok(())
}

/// The context that a thread had when this was made. Dropping this makes it current again, so do that on the same
/// thread.
///
/// A type that owns driver objects has an `Option` of this as its last field, and fills it in its `Drop`. Fields drop
/// in order, so the context is restored after all the others have gone.
#[must_use]
pub struct CallersContext(usize);

impl CallersContext {
    /// Notes the thread's context, or that it has none. The driver must have been initialised.
    pub fn note() -> Result<Self> {
        check_process()?;
        let mut current = std::ptr::null_mut();
        // SAFETY: the call writes one handle.
        unsafe { sys::cuCtxGetCurrent(&mut current) }.result()?;
        Ok(Self(current.expose_provenance()))
    }

    /// Makes `context` current until the result is dropped.
    pub fn switch_to(context: &CudaContext) -> Result<Self> {
        let callers = Self::note()?;
        context.bind_to_thread()?;
        Ok(callers)
    }
}

impl Drop for CallersContext {
    fn drop(&mut self) {
        // SAFETY: the handle is null or the caller's own, which the engine never destroys.
        // This fails only while the driver shuts down, when no context matters.
        let _ = unsafe { sys::cuCtxSetCurrent(std::ptr::with_exposed_provenance_mut(self.0)) };
    }
}

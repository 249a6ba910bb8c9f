//! A CUDA graph that runs launches one after another.
//!
//! It is built node by node, and not captured from a stream, because any thread that synchronises the context breaks
//! a capture, whatever the mode of that capture.

use cudarc::driver::{CudaStream, result, sys};

use super::gpu::Launch;
use crate::error::Result;

/// It must be built, launched and dropped with its GPU's context current.
pub struct Graph(sys::CUgraphExec);

// SAFETY: the driver lets any thread use a graph as long as no two do so at once, and `Graph` is not `Sync`.
unsafe impl Send for Graph {}

/// The graph's description, which the executable form does not need.
struct Template(sys::CUgraph);

impl Graph {
    /// # Safety
    /// As for [`Launch::enqueue`], for as long as the graph can run.
    pub unsafe fn of<'a>(launches: impl Iterator<Item = &'a Launch>) -> Result<Self> {
        let mut handle = std::ptr::null_mut();
        // SAFETY: the call writes one handle.
        unsafe { sys::cuGraphCreate(&mut handle, 0) }.result()?;
        let template = Template(handle);
        let mut last = None;
        for launch in launches {
            last = Some(template.append(launch, last)?);
        }
        // SAFETY: the template is live.
        Ok(Self(unsafe { result::graph::instantiate(template.0, sys::CUgraphInstantiate_flags(0)) }?))
    }

    pub fn launch(&self, stream: &CudaStream) -> Result<()> {
        // SAFETY: both handles are live, and the caller of `of` vouched for the addresses.
        Ok(unsafe { result::graph::launch(self.0, stream.cu_stream()) }?)
    }
}

impl Template {
    fn append(&self, launch: &Launch, after: Option<sys::CUgraphNode>) -> Result<sys::CUgraphNode> {
        let mut args = [launch.args.as_ptr().cast_mut().cast()];
        let parameters = sys::CUDA_KERNEL_NODE_PARAMS {
            func: launch.function.cu_function(),
            gridDimX: launch.shape.blocks as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: launch.shape.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shape.shared_bytes as u32,
            kernelParams: args.as_mut_ptr(),
            extra: std::ptr::null_mut(),
            kern: std::ptr::null_mut(),
            ctx: std::ptr::null_mut(),
        };
        let dependencies = after.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        let mut node = std::ptr::null_mut();
        // SAFETY: the dependency is a node of this graph, and the driver copies the kernel's one struct of arguments.
        unsafe { sys::cuGraphAddKernelNode_v2(&mut node, self.0, dependencies, after.iter().len(), &parameters) }
            .result()?;
        Ok(node)
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        // SAFETY: the handle is live. A fault that makes this fail is also the result of the next call.
        let _ = unsafe { result::graph::destroy(self.0) };
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: as for `Template`. The driver keeps a graph that is in flight until it has run.
        let _ = unsafe { result::graph::exec_destroy(self.0) };
    }
}

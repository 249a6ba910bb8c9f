//! Finding and opening a GPU, and the thin layer over the driver that the rest of the backend uses.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{CudaContext, CudaFunction, CudaModule, CudaSlice, CudaStream, DevicePtr, DriverError, result};
use cudarc::nvrtc::Ptx;

use super::context::{CallersContext, check_process};
use crate::backend::Hardware;
use crate::error::{Error, Result, ensure};

static FATBIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin"));
/// The release of the nvcc that compiled the kernels, or nothing in a CPU-only build.
pub const NVCC_RELEASE: &str = env!("ATCA_NVCC_RELEASE");

#[doc(hidden)]
impl From<DriverError> for Error {
    fn from(DriverError(code): DriverError) -> Self {
        // Printing a `DriverError` calls the driver again, which may be what is broken.
        match code {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Self::Memory("the GPU is out of memory; use a smaller batch".into()),
            CUresult::CUDA_ERROR_NOT_INITIALIZED => Self::Device(
                "the CUDA driver reported CUDA_ERROR_NOT_INITIALIZED, as it does in a process that was forked after \
                 CUDA had started; start workers with the method `spawn`, or use the CPU"
                    .into(),
            ),
            code => Self::Device(format!(
                "the CUDA driver reported {code:?}; `atca selftest` checks this GPU, and --device cpu does without it"
            )),
        }
    }
}

pub fn kernels_checksum() -> u32 {
    static CHECKSUM: LazyLock<u32> = LazyLock::new(|| crc32fast::hash(FATBIN));
    *CHECKSUM
}

fn has_driver() -> bool {
    // SAFETY: this only tries to load the driver's library, whose initialisers have no preconditions.
    unsafe { sys::is_culib_present() }
}

/// How many GPUs the driver sees. Without a driver there are none.
pub fn count() -> Result<usize> {
    if !has_driver() {
        return Ok(0);
    }
    check_process()?;
    match CudaContext::device_count() {
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY)) => Ok(0),
        count => Ok(count? as usize),
    }
}

/// An opened GPU with the kernels loaded.
pub struct Gpu {
    pub context: Arc<CudaContext>,
    module: Arc<CudaModule>,
    functions: Mutex<HashMap<String, CudaFunction>>,
    pub hardware: Hardware,
    pub multiprocessors: usize,
    /// The most shared memory that one block may have.
    pub shared_bytes: usize,
    pub cache_bytes: usize,
    restored_last: Option<CallersContext>,
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.restored_last = self.enter().ok();
    }
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Self> {
        ensure!(has_driver(), Device, "no NVIDIA driver (libcuda) is installed");
        let count = count()?;
        ensure!(ordinal < count, Device, "there is no GPU {ordinal}: the driver sees {count}");
        ensure!(
            !FATBIN.is_empty(),
            Device,
            "this build has no CUDA kernels, since nvcc was not found; run `scripts/setup cuda` and build again"
        );
        let driver = Some(driver_version()?);

        let _callers = CallersContext::note()?;
        let context = CudaContext::new(ordinal)?;
        // SAFETY: the only buffers that two streams use are the lanes', which order those uses themselves.
        unsafe { context.disable_event_tracking() };
        let name = context.name()?;
        let (major, minor) = context.compute_capability()?;
        ensure!(major >= 8, Device, "{name} has compute capability {major}.{minor}; the kernels need 8.0 or later");
        let attribute = |which| context.attribute(which).map(|value| value as usize);
        let mhz = |which| attribute(which).ok().map(|khz| khz as u64 / 1000);
        let clock_mhz = mhz(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE);
        let memory_clock_mhz = mhz(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
        Ok(Self {
            module: context.load_module(Ptx::from_binary(FATBIN.to_vec()))?,
            functions: Mutex::default(),
            hardware: Hardware { name, driver, clock_mhz, memory_clock_mhz },
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            cache_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            context,
            restored_last: None,
        })
    }

    /// Makes this GPU's context current until the result is dropped. Every entry to the backend begins with this.
    pub fn enter(&self) -> Result<CallersContext> {
        CallersContext::switch_to(&self.context)
    }

    /// A launch of the named kernel. `args` must be the struct that the kernel declares.
    pub fn launch(&self, kernel: &str, shape: LaunchShape, args: &impl Pod) -> Result<Launch> {
        let function = self.function(kernel)?;
        Ok(Launch { kernel: kernel.to_owned(), function, shape, args: bytemuck::bytes_of(args).to_vec() })
    }

    /// How many blocks of a kernel the whole GPU runs at once. Only the driver knows the kernel's registers, and the
    /// shared memory that it reserves for each block.
    pub fn resident_blocks(&self, kernel: &str, threads: usize, shared_bytes: usize) -> Result<usize> {
        let function = self.function(kernel)?;
        let each = function.occupancy_max_active_blocks_per_multiprocessor(threads as u32, shared_bytes, None)?;
        ensure!(each > 0, Device, "{} has no room for a block of the kernel {kernel}", self.hardware.name);
        Ok(each as usize * self.multiprocessors)
    }

    fn function(&self, kernel: &str) -> Result<CudaFunction> {
        let mut functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        if !functions.contains_key(kernel) {
            let function = self.module.load_function(kernel)?;
            let opt_in = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            function.set_attribute(opt_in, self.shared_bytes as i32 - function.shared_size_bytes()?)?;
            functions.insert(kernel.to_owned(), function);
        }
        Ok(functions[kernel].clone())
    }
}

/// A driver loads only code from a compiler of its own major version or an earlier one.
fn driver_version() -> Result<String> {
    let mut version = 0;
    // SAFETY: the library is present, and the call writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    let major = version / 1000;
    let minor = version % 1000 / 10;
    let needed = NVCC_RELEASE.split('.').next().and_then(|major| major.parse().ok()).unwrap_or(12);
    ensure!(
        major >= needed,
        Device,
        "the driver supports CUDA {major}.{minor}, but the kernels were compiled with CUDA {NVCC_RELEASE}; \
         upgrade the driver, or build with ATCA_NVCC set to an nvcc that it supports (CUDA 12 or later)"
    );
    Ok(format!("CUDA {major}.{minor}"))
}

#[derive(Clone, Copy)]
pub struct LaunchShape {
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
}

/// A kernel with its arguments.
pub struct Launch {
    pub kernel: String,
    pub(super) function: CudaFunction,
    pub shape: LaunchShape,
    pub(super) args: Vec<u8>,
}

impl Launch {
    /// # Safety
    /// The addresses in the arguments must be of live allocations that are as large as the kernel takes them to
    /// be, for as long as the launch, or any graph that holds it, can run.
    pub unsafe fn enqueue(&self, stream: &CudaStream) -> Result<()> {
        let LaunchShape { blocks, threads, shared_bytes } = self.shape;
        let grid = (blocks as u32, 1, 1);
        let block = (threads as u32, 1, 1);
        let mut args = [self.args.as_ptr().cast_mut().cast()];
        // SAFETY: every kernel takes one struct, which the driver copies; the caller vouches for its addresses.
        let launched = unsafe {
            result::launch_kernel(
                self.function.cu_function(),
                grid,
                block,
                shared_bytes as u32,
                stream.cu_stream(),
                &mut args,
            )
        };
        Ok(launched?)
    }
}

/// Device memory, and its address.
pub struct Allocation {
    pub bytes: CudaSlice<u8>,
    pub address: u64,
}

impl Allocation {
    pub fn new(stream: &Arc<CudaStream>, size: usize) -> Result<Self> {
        // SAFETY: any bits are a valid byte, and kernels write each value before they use it.
        let bytes = unsafe { stream.alloc::<u8>(size.max(1)) }?;
        let address = bytes.device_ptr(stream).0;
        Ok(Self { bytes, address })
    }

    pub fn holding(stream: &Arc<CudaStream>, values: &[impl Pod]) -> Result<Self> {
        let mut allocation = Self::new(stream, size_of_val(values))?;
        // A copy from pageable memory has read its source by the time that the call returns.
        stream.memcpy_htod(bytemuck::cast_slice::<_, u8>(values), &mut allocation.bytes)?;
        Ok(allocation)
    }
}

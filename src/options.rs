//! Where and how an engine runs.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::backend::Backend;
use crate::backend::cpu::{Cpu, Isa, thread_pool};
use crate::backend::cuda::gpu::{self, Gpu};
use crate::backend::cuda::{Cuda, Submission, Variant};
use crate::backend::reference::Reference;
use crate::domain::Precision;
use crate::error::{Error, Result, ensure, fail};

const MAX_THREADS: usize = 1024;

/// The hardware to run on. It parses from `auto`, `cpu`, `cuda`, `cuda:N` and `reference`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The first GPU if it can be used, and otherwise the CPU. [`crate::Engine::notice`] says if a GPU was passed over.
    #[default]
    Auto,
    /// The SIMD CPU backend.
    Cpu,
    /// The GPU with this ordinal. It is an error if that cannot be used.
    Cuda(usize),
    /// Plain f64 loops, for checking results. It is far too slow for anything else.
    Reference,
}

/// Settings for [`crate::Engine::new`]. The default is [`Device::Auto`] in its own precision, on all cores.
#[derive(Clone, Debug, Default)]
pub struct Options {
    device: Device,
    precision: Option<Precision>,
    threads: Option<usize>,
    no_graph: bool,
    tune: bool,
    pub(crate) regardless: bool,
    pub(crate) memory: Option<usize>,
}

/// A backend, with what its user should know about it.
pub(crate) struct Opened {
    pub backend: Box<dyn Backend>,
    pub device: Device,
    pub precision: Precision,
    pub notice: Option<String>,
}

impl Options {
    /// Chooses the hardware.
    #[must_use]
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Chooses the precision. It is an error if the device does not have it.
    #[must_use]
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision: Some(precision), ..self }
    }

    /// Sets the CPU backend's threads. Results do not depend on them.
    #[must_use]
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Whether a GPU replays each prediction as one CUDA graph, as it does by default. Without one it launches the
    /// kernels one by one, each inside an NVTX range that names its layer and step.
    #[must_use]
    pub fn graph(self, graph: bool) -> Self {
        Self { no_graph: !graph, ..self }
    }

    /// Whether a GPU times the block shapes of each convolution that it has no saved choice for, and saves the
    /// fastest. Saved choices are used either way. Results do not depend on them.
    #[must_use]
    pub fn tune(self, tune: bool) -> Self {
        Self { tune, ..self }
    }

    /// Whether to go on, with a warning, where an input is far from what the model was trained on. By default that is
    /// an error.
    #[must_use]
    pub fn regardless(self, regardless: bool) -> Self {
        Self { regardless, ..self }
    }

    /// The most bytes that a prediction may take on its device. A batch that needs more runs a few samples at a time,
    /// and a field that needs more runs in pieces. By default it is what the device has free.
    #[must_use]
    pub fn memory(self, bytes: usize) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    pub(crate) fn pool(&self) -> Result<rayon::ThreadPool> {
        let valid = self.threads.is_none_or(|threads| (1..=MAX_THREADS).contains(&threads));
        ensure!(valid, Input, "the number of threads must be from 1 to {MAX_THREADS}");
        thread_pool(self.threads)
    }

    pub(crate) fn open(&self) -> Result<Opened> {
        let (ordinal, notice) = match self.device {
            Device::Cuda(ordinal) => (Some(ordinal), None),
            Device::Auto => match gpu::count() {
                Ok(count) => ((count > 0).then_some(0), None),
                Err(cause) => (None, Some(cause)),
            },
            Device::Cpu | Device::Reference => (None, None),
        };
        let cause = match ordinal.map(|ordinal| self.open_gpu(ordinal)) {
            Some(Ok(opened)) => return Ok(opened),
            Some(Err(cause)) if self.device != Device::Auto => fail!(Device, "cannot use {}: {cause}", self.device),
            Some(Err(cause)) => Some(cause),
            None => notice,
        };
        let notice = cause.map(|cause| format!("running on the CPU, since the GPU cannot be used: {cause}"));
        if let Some(precision @ (Precision::F16 | Precision::Bf16)) = self.precision {
            let notice = notice.map_or(String::new(), |notice| format!("; {notice}"));
            fail!(Device, "{precision} needs a GPU, and the CPU computes in f32{notice}");
        }
        let (backend, device): (Box<dyn Backend>, _) = match self.device {
            Device::Reference => (Box::new(Reference::default()), Device::Reference),
            _ => (Box::new(Cpu::new(Isa::fastest(), Arc::new(self.pool()?))), Device::Cpu),
        };
        Ok(Opened { backend, device, precision: Precision::F32, notice })
    }

    fn open_gpu(&self, ordinal: usize) -> Result<Opened> {
        let precision = self.precision.unwrap_or(Precision::F16);
        let submission = if self.no_graph { Submission::Kernels } else { Submission::Graph };
        let variant = Variant { submission, tune: self.tune, ..Variant::default() };
        let backend = Box::new(Cuda::new(&Arc::new(Gpu::open(ordinal)?), precision, variant)?);
        Ok(Opened { backend, device: Device::Cuda(ordinal), precision, notice: None })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => formatter.write_str("auto"),
            Self::Cpu => formatter.write_str("cpu"),
            Self::Cuda(ordinal) => write!(formatter, "cuda:{ordinal}"),
            Self::Reference => formatter.write_str("reference"),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text, text.strip_prefix("cuda:").map(str::parse)) {
            ("auto", _) => Ok(Self::Auto),
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(0)),
            ("reference", _) => Ok(Self::Reference),
            (_, Some(Ok(ordinal))) => Ok(Self::Cuda(ordinal)),
            _ => fail!(Input, "the device must be auto, cpu, cuda, cuda:N or reference"),
        }
    }
}

//! The ways in which a device runs the cases.

use std::sync::Arc;

use rayon::ThreadPool;

use crate::backend::Backend;
use crate::backend::cpu::{Cpu, Isa};
use crate::backend::cuda::gpu::Gpu;
use crate::backend::cuda::{BlockShape, Cuda, Submission, Variant};
use crate::domain::Precision;
use crate::error::{Result, fail};
use crate::options::{Device, Opened, Options};

pub struct Setup {
    pub label: String,
    pub precision: Precision,
    device: Device,
    processor: Processor,
}

enum Processor {
    Cpu(Isa, Arc<ThreadPool>),
    Gpu(Arc<Gpu>, Variant),
}

impl Setup {
    /// A CPU has one setup for each instruction set. A GPU runs every precision unless some are named.
    pub fn all(device: Device, precisions: &[Precision], options: &Options) -> Result<Vec<Self>> {
        match device {
            Device::Cuda(ordinal) => {
                let gpu = Arc::new(Gpu::open(ordinal)?);
                let every = [Precision::F16, Precision::Bf16, Precision::F32];
                let mut setups = Vec::new();
                for &precision in if precisions.is_empty() { &every } else { precisions } {
                    for (label, variant) in variants(precision) {
                        setups.push(Self { label, precision, device, processor: Processor::Gpu(gpu.clone(), variant) });
                    }
                }
                Ok(setups)
            }
            Device::Reference => fail!(Input, "the reference is what devices are tested against; choose cpu or cuda"),
            Device::Cpu | Device::Auto => {
                let pool = Arc::new(options.pool()?);
                let setup = |isa: Isa| {
                    let processor = Processor::Cpu(isa, pool.clone());
                    Self { label: isa.name().into(), precision: Precision::F32, device, processor }
                };
                Ok(Isa::available().into_iter().map(setup).collect())
            }
        }
    }

    /// A setup that forces a block shape runs only the cases that are made for it.
    pub fn runs_every_case(&self) -> bool {
        !matches!(self.processor, Processor::Gpu(_, Variant { block_shape: Some(_), .. }))
    }

    /// Whether a memory checker would see an overrun from one buffer into another. The CPU checks its own bounds.
    pub fn isolates_buffers(&self) -> bool {
        !matches!(self.processor, Processor::Gpu(_, Variant { separate_buffers: false, .. }))
    }

    pub fn open(&self) -> Result<Opened> {
        let backend: Box<dyn Backend> = match &self.processor {
            Processor::Cpu(isa, pool) => Box::new(Cpu::new(*isa, pool.clone())),
            Processor::Gpu(gpu, variant) => Box::new(Cuda::new(gpu, self.precision, *variant)?),
        };
        Ok(Opened { backend, device: self.device, precision: self.precision, notice: None })
    }
}

/// The graph comes last, since a fault inside one does not name its kernel.
fn variants(precision: Precision) -> Vec<(String, Variant)> {
    let watched = Variant { separate_buffers: true, submission: Submission::Synchronous, ..Variant::default() };
    // The scheduler's passes run whole and in slices, and so does its one launch. Only f32 is compared under a
    // tolerance.
    let schedule_slices = match precision {
        Precision::F16 => Some(3),
        Precision::Bf16 => Some(1),
        Precision::F32 => Some(3),
    };
    let mut variants = vec![(
        format!("{precision}, separate buffers, no graph"),
        Variant {
            schedule_slices,
            schedules_in_passes: precision != Precision::F16,
            wide_staging: Some(true),
            ..watched
        },
    )];
    for shape in BlockShape::all(precision) {
        // The largest shape's kernel has a copy of each smaller shape.
        for (splits, label) in [(1, ""), (3, ", split K")] {
            let variant =
                Variant { block_shape: Some(shape), splits: Some(splits), widest_launch: splits > 1, ..watched };
            variants.push((format!("{precision}, {shape} blocks{label}"), variant));
        }
    }
    variants.push((precision.to_string(), Variant::default()));
    variants
}

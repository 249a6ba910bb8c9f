//! The block of settings that a program reads from the device.

use bytemuck::{Pod, Zeroable};

/// The settings that change from one run of a program to the next.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Control {
    /// The budget of each sample, or of the batch if it is pooled, in steps.
    pub steps: u32,
    pub seed: [u32; 2],
    pub time: u32,
    /// The index that keys the noise of the batch's first sample.
    pub first_sample: u32,
    /// The relative error that a forecast must meet, or the relative change at which a latent has settled.
    pub tolerance: f32,
    /// The share of the last frame's difficulty that this one keeps.
    pub carry: f32,
    /// The frames that share their budgets, or 0 if each has its own.
    pub frames: u32,
    /// The least priority of a step that a threshold takes.
    pub threshold: f32,
}

impl Control {
    pub fn seed(&self) -> u64 {
        u64::from(self.seed[1]) << 32 | u64::from(self.seed[0])
    }
}

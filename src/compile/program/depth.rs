//! A step that is repeated, and the parts of a program that can run alone.

use std::iter::repeat_n;
use std::ops::Range;

use super::{Estimate, Program, Tensor};

/// Kernels that run `times` times in a row. With a schedule, they may stop once it lists no sample.
#[derive(Clone, Debug)]
pub struct RecurrentSteps {
    pub kernels: Range<usize>,
    pub times: usize,
}

/// Ends a step of each running sample: takes its new latent, counts the step, and stops the sample if the latent's
/// relative change is within the tolerance. The schedule's depths are 1 for the samples that still run.
pub struct Settle {
    /// The latent and the new one. Without them, every sample starts.
    pub latents: Option<[Tensor; 2]>,
    /// Each sample's last change and its steps. It is out of reach for as long as it runs.
    pub estimate: Estimate,
}

#[derive(Clone, Copy)]
pub enum Part {
    Whole,
    Base,
    Refinement,
    /// All that comes before the repeated kernels.
    Start,
    Steps(usize),
    /// All that follows them. It leaves the latent as it is.
    Finish,
    /// The kernel with this index alone.
    Kernel(usize),
}

/// The kernels of a part, in order.
pub struct Passes {
    pub before: Range<usize>,
    pub repeated: RecurrentSteps,
    pub after: Range<usize>,
}

impl Passes {
    pub fn kernels(self) -> impl Iterator<Item = usize> {
        self.before.chain(repeat_n(self.repeated.kernels, self.repeated.times).flatten()).chain(self.after)
    }
}

impl Program {
    pub fn passes(&self, part: Part) -> Passes {
        let split = self.refinement_start;
        let end = self.kernels.len();
        let RecurrentSteps { kernels, times } =
            self.repeated.clone().unwrap_or(RecurrentSteps { kernels: end..end, times: 0 });
        let (before, times, after) = match part {
            Part::Whole => (0..kernels.start, times, kernels.end..end),
            Part::Base => (0..split, 0, 0..0),
            Part::Refinement => (split..kernels.start, times, kernels.end..end),
            Part::Start => (0..kernels.start, 0, 0..0),
            Part::Steps(times) => (0..0, times, 0..0),
            Part::Finish => (0..0, 0, kernels.end..end),
            Part::Kernel(index) => (index..index + 1, 0, 0..0),
        };
        Passes { before, repeated: RecurrentSteps { kernels, times }, after }
    }
}

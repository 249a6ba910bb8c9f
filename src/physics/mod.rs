//! The equations as the engine needs them: residuals, their gradients, and descent along those.

pub mod descent;
pub mod poisson;
pub mod region;
pub mod residual;

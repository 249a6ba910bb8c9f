//! An x86 takes about a hundred cycles over each denormal, so the vector kernels treat those as zero.

/// The thread flushes denormals until this is dropped.
pub struct Flushed(u32);

impl Flushed {
    #[inline(always)]
    pub fn new() -> Self {
        const INPUTS_AND_RESULTS: u32 = 1 << 6 | 1 << 15;
        Self(replace_mode(|mode| mode | INPUTS_AND_RESULTS))
    }
}

impl Drop for Flushed {
    #[inline(always)]
    fn drop(&mut self) {
        replace_mode(|_| self.0);
    }
}

/// Returns the mode that it has replaced.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn replace_mode(change: impl FnOnce(u32) -> u32) -> u32 {
    let mut mode = 0_u32;
    // SAFETY: these read and write the thread's own MXCSR, and no code under the guard depends on a denormal's value.
    unsafe {
        std::arch::asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack));
        std::arch::asm!("ldmxcsr [{}]", in(reg) &change(mode), options(nostack));
    }
    mode
}

#[cfg(not(target_arch = "x86_64"))]
fn replace_mode(_: impl FnOnce(u32) -> u32) -> u32 {
    0
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn denormals_are_zero_only_under_the_guard() {
        let doubled = || black_box(black_box(f32::from_bits(3)) * 2.0).to_bits();
        let guard = Flushed::new();
        assert_eq!(doubled(), 0);
        drop(guard);
        assert_eq!(doubled(), 6);
    }
}

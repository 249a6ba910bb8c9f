//! Floats in whole pages, so that no vector straddles two cache lines.

use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;

use crate::error::{Error, Result};

/// Floats in a cache line.
pub const LINE: usize = 16;

#[derive(Default)]
pub struct Pages(Option<MmapMut>);

impl Pages {
    pub fn zeros(floats: usize) -> Result<Self> {
        let bytes = floats * size_of::<f32>();
        let refuse =
            |_| Error::Memory(format!("this batch needs {} MiB, which is not free; use a smaller one", bytes >> 20));
        let mapping = MmapMut::map_anon(bytes).map_err(refuse)?;
        // Each row of a patch lies in another small page. This is only advice, and a system may decline it.
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::HugePage);
        Ok(Self(Some(mapping)))
    }
}

impl Deref for Pages {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        self.0.as_ref().map_or(&[], |mapping| bytemuck::cast_slice(mapping))
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [f32] {
        self.0.as_mut().map_or(&mut [], |mapping| bytemuck::cast_slice_mut(mapping))
    }
}

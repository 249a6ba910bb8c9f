//! A caller's array in a GPU's memory.

#[cfg(feature = "cust")]
use super::element_count;
use crate::error::{Result, ensure};

/// A field has at most this many axes: the samples, the channels and three of space.
pub const MAX_RANK: usize = 5;

/// Describes f32 values in a GPU's memory. It neither owns nor touches them.
#[derive(Clone, Debug)]
pub struct DeviceArray {
    pub(crate) address: u64,
    shape: Vec<usize>,
    /// They are `None` in row-major order.
    pub(crate) strides: Option<Vec<usize>>,
}

impl DeviceArray {
    /// Values in row-major order. `address` is a `CUdeviceptr`.
    pub fn new(address: u64, shape: impl Into<Vec<usize>>) -> Self {
        Self { address, shape: shape.into(), strides: None }
    }

    /// The same array in another order, such as Fortran's: the values that one step along each axis moves by. A kernel
    /// then takes the place of each copy within the device, and is slower than that.
    pub fn strided(self, strides: impl Into<Vec<usize>>) -> Result<Self> {
        let strides = strides.into();
        let fit = strides.len() == self.shape.len() && strides.len() <= MAX_RANK;
        ensure!(fit, Input, "the strides {strides:?} do not suit a field of the shape {:?}", self.shape);
        Ok(Self { strides: Some(strides), ..self })
    }

    /// Describes a buffer of the `cust` crate, which must have as many values as `shape` describes.
    #[cfg(feature = "cust")]
    pub fn from_cust(buffer: &cust::memory::DeviceSlice<f32>, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let shape = shape.into();
        let count = buffer.len();
        ensure!(element_count(&shape) == Some(count), Input, "{count} values do not fill the shape {shape:?}");
        Ok(Self::new(buffer.as_device_ptr().as_raw(), shape))
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }
}

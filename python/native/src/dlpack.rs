//! CUDA tensors that come in and go out through DLPack.

use std::ffi::c_void;
use std::sync::Arc;

use atca::DeviceArray;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use dlpark::ffi::{DLDevice, DLManagedTensor, DLManagedTensorVersioned};
use dlpark::metadata::Dynamic;
use dlpark::python::consumer::stream;
use dlpark::python::{
    DlpackExporter, DlpackStream, ExportRequest, ImportRequest, ImportedDlpack, StreamArg, export_dlpack,
};
use dlpark::{DlpackElement, DlpackFlags, Managed, ManagedTensorBase};
use pyo3::exceptions::{PyBufferError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

/// A tensor's library makes this stream wait for the tensor, and the engine then follows it.
pub struct Stream(Arc<CudaStream>);

/// A caller's tensor, which lives at least as long as this does.
pub struct Borrowed {
    pub array: DeviceArray,
    pub read_only: bool,
    _owner: ImportedDlpack,
}

// SAFETY: the handle is live for as long as `self`, and `borrow` has checked the device.
unsafe impl DlpackStream for Stream {
    fn as_python_arg(&self, _: Python<'_>, _: DLDevice) -> PyResult<StreamArg> {
        Ok(stream::cuda(self.handle()))
    }
}

impl Stream {
    pub fn new(ordinal: usize) -> atca::Result<Self> {
        let context = CudaContext::new(ordinal)?;
        // SAFETY: a prediction is complete before another stream sees its memory.
        unsafe { context.disable_event_tracking() };
        Ok(Self(context.new_stream()?))
    }

    pub fn handle(&self) -> *mut c_void {
        self.0.cu_stream().cast()
    }

    fn device(&self) -> DLDevice {
        DLDevice::cuda(self.0.context().ordinal() as i32)
    }

    pub fn borrow(&self, what: &str, tensor: &Bound<'_, PyAny>) -> PyResult<Borrowed> {
        let request = ImportRequest::new(tensor.as_borrowed())?;
        let (theirs, ours) = (request.device()?.device_id, self.device().device_id);
        if theirs != ours {
            return Err(PyValueError::new_err(format!("{what} is on cuda:{theirs}, but the engine is on cuda:{ours}")));
        }
        let owner = request.import(Some(self), None)?;
        let view = owner.validate().map_err(invalid)?;
        if view.dtype() != f32::DTYPE {
            return Err(PyTypeError::new_err(format!("{what} is on a GPU, so it must be float32; convert it first")));
        }
        if !is_row_major(view.shape(), &view.strides_or_compact().map_err(invalid)?) {
            return Err(PyValueError::new_err(format!("{what} is on a GPU, so it must be contiguous; copy it first")));
        }
        let shape = Vec::from_iter(view.shape().iter().map(|&length| length as usize));
        let array = DeviceArray::new(view.data_ptr() as u64 + view.byte_offset(), shape);
        Ok(Borrowed { array, read_only: owner.flags().contains(DlpackFlags::READ_ONLY), _owner: owner })
    }
}

/// An axis of length one may have any stride.
fn is_row_major(shape: &[i64], strides: &[i64]) -> bool {
    let step = |span: i64, (&length, &stride): (&i64, &i64)| (length == 1 || stride == span).then_some(span * length);
    shape.iter().zip(strides).rev().try_fold(1, step).is_some()
}

fn invalid(cause: impl std::error::Error) -> PyErr {
    PyBufferError::new_err(cause.to_string())
}

struct Memory(CudaSlice<f32>);

impl Drop for Memory {
    /// DLPack does not say which streams still read the memory, so this waits for all of them, as `cudaFree` does.
    fn drop(&mut self) {
        let context = self.0.context();
        context.record_err(context.synchronize());
    }
}

/// A finished float32 prediction on a GPU. `torch.from_dlpack` and its kin take it without a copy.
#[pyclass(frozen, module = "atca._native")]
pub struct CudaArray {
    memory: Arc<Memory>,
    shape: Vec<i64>,
    device: DLDevice,
}

impl CudaArray {
    pub fn new(stream: &Stream, shape: Vec<usize>) -> atca::Result<Self> {
        // SAFETY: a prediction fills the memory before any caller sees it.
        let memory = Arc::new(Memory(unsafe { stream.0.alloc(shape.iter().product()) }?));
        Ok(Self { memory, shape: shape.iter().map(|&length| length as i64).collect(), device: stream.device() })
    }

    fn export<M: ManagedTensorBase>(&self) -> PyResult<Managed<M>> {
        let (slice, layout) = (&self.memory.0, Dynamic::compact(self.shape.as_slice()));
        let mut tensor = layout.prepare_as::<M>().map_err(invalid)?.initialize(self.memory.clone());
        tensor
            .set_device(self.device)
            .set_dtype(f32::DTYPE)
            .set_data(slice.device_ptr(slice.stream()).0 as *mut c_void);
        // SAFETY: the tensor describes the memory that it holds.
        Ok(unsafe { tensor.finish() })
    }
}

impl DlpackExporter for CudaArray {
    fn device(&self) -> DLDevice {
        self.device
    }

    fn flags(&self) -> DlpackFlags {
        DlpackFlags::empty()
    }

    /// The prediction has been waited for, so it is ready on every stream.
    fn prepare_export(&self, _: Python<'_>, _: &ExportRequest<'_>) -> PyResult<()> {
        Ok(())
    }

    fn export_legacy(&self, _: Python<'_>) -> PyResult<Managed<DLManagedTensor>> {
        self.export()
    }

    fn export_versioned(&self, _: Python<'_>) -> PyResult<Managed<DLManagedTensorVersioned>> {
        self.export()
    }
}

#[pymethods]
impl CudaArray {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        (self.device.device_type.0, self.device.device_id)
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        export_dlpack(self, py, ExportRequest::parse(stream.as_ref(), max_version, dl_device, copy)?)
    }
}

//! CUDA tensors that come in and go out through DLPack.

use std::ffi::c_void;
use std::sync::Arc;

use atca::DeviceArray;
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

use crate::stream::{Memory, Reader, Streams};

/// A caller's tensor, which lives at least as long as this does.
pub struct Borrowed {
    pub array: DeviceArray,
    pub read_only: bool,
    /// Absent for one of the engine's own results, which the caller of `borrow` holds.
    _owner: Option<ImportedDlpack>,
}

// SAFETY: the handle is live for as long as `self`, and `borrow` has checked the device.
unsafe impl DlpackStream for Streams {
    fn as_python_arg(&self, _: Python<'_>, _: DLDevice) -> PyResult<StreamArg> {
        Ok(stream::cuda(self.handle()))
    }
}

impl Streams {
    fn device(&self) -> DLDevice {
        DLDevice::cuda(self.ordinal() as i32)
    }

    /// The GPU must be the thread's current one, since PyTorch exports tensors of no other.
    pub fn borrow(&self, what: &str, tensor: &Bound<'_, PyAny>) -> PyResult<Borrowed> {
        let request = ImportRequest::new(tensor.as_borrowed())?;
        let theirs = request.device()?.device_id;
        let ours = self.device().device_id;
        if theirs != ours {
            return Err(PyValueError::new_err(format!("{what} is on cuda:{theirs}, but the engine is on cuda:{ours}")));
        }
        // The engine has finished reading when it returns, so it need not become a reader.
        if let Ok(result) = tensor.cast::<CudaArray>() {
            return Ok(Borrowed { array: result.get().described(), read_only: false, _owner: None });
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
        Ok(Borrowed { array, read_only: owner.flags().contains(DlpackFlags::READ_ONLY), _owner: Some(owner) })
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

/// DLPack numbers the legacy default stream 1 and a thread's own default stream 2, and has -1 for "do not ask".
fn reader_of(request: &ExportRequest<'_>) -> Reader {
    let number = request.stream().map(|stream| stream.extract::<isize>().unwrap_or(-1));
    match number {
        None | Some(0..=2) => Reader::DefaultStream,
        Some(_) => Reader::AnyStream,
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
    pub fn new(streams: &Streams, shape: Vec<usize>) -> atca::Result<Self> {
        let memory = Arc::new(Memory::new(streams, shape.iter().product())?);
        Ok(Self { memory, shape: shape.iter().map(|&length| length as i64).collect(), device: streams.device() })
    }

    fn described(&self) -> DeviceArray {
        DeviceArray::new(self.memory.address(), Vec::from_iter(self.shape.iter().map(|&length| length as usize)))
    }

    fn export<M: ManagedTensorBase>(&self) -> PyResult<Managed<M>> {
        let layout = Dynamic::compact(self.shape.as_slice());
        let mut tensor = layout.prepare_as::<M>().map_err(invalid)?.initialize(self.memory.clone());
        tensor.set_device(self.device).set_dtype(f32::DTYPE).set_data(self.memory.address() as *mut c_void);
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

    /// The prediction has been waited for, so it is ready on every stream. Only its release must wait.
    fn prepare_export(&self, _: Python<'_>, request: &ExportRequest<'_>) -> PyResult<()> {
        self.memory.add_reader(reader_of(request));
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

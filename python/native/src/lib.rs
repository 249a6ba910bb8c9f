//! `atca._native`. The typed interface that users see is in `atca/engine.py`, and this one changes without notice.

mod data;
mod dlpack;
mod engine;
mod slabs;
mod stream;

use std::ffi::OsString;
use std::path::PathBuf;

use atca::{Error, Model};
use pyo3::exceptions::{PyFloatingPointError, PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

/// The built-in exception that suits an error.
fn raised(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Io { source, .. } => std::io::Error::new(source.kind(), message).into(),
        Error::Model(_) | Error::Input(_) => PyValueError::new_err(message),
        Error::Numerical(_) => PyFloatingPointError::new_err(message),
        Error::Memory(_) => PyMemoryError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}

#[pyfunction]
fn command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| atca::internal::main(arguments))
}

#[pyfunction]
fn gpu_count() -> PyResult<usize> {
    atca::internal::gpu_count().map_err(raised)
}

/// A model's file, in the present format.
#[pyfunction]
fn read_model(model: PathBuf) -> PyResult<Vec<u8>> {
    Ok(atca::internal::model_file(&Model::open(model).map_err(raised)?)?)
}

#[pyfunction]
fn reach(model: PathBuf) -> PyResult<Vec<usize>> {
    Model::open(model).and_then(|model| atca::internal::reach(&model)).map_err(raised)
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        command, data::DataSet, data::Scores, dlpack::CudaArray, engine::Engine, gpu_count, reach, read_model,
        slabs::Slabs,
    };
}

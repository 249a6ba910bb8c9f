//! A rank's share of a field that is split along one axis. `atca.distributed` moves the cells.

use atca::internal::{self, Output, Reduction};
use atca::{Error, Request};
use numpy::{PyArray1, PyReadonlyArray1, PyReadonlyArrayDyn, PyReadwriteArrayDyn, PyUntypedArrayMethods};
use pyo3::prelude::*;

use crate::engine::{Engine, Predicted, RawTensor, Settings};
use crate::raised;

#[pyclass(frozen, module = "atca._native")]
pub struct Slabs(internal::Slabs);

/// A rank's input with its ghost cells, and its output.
#[derive(FromPyObject)]
enum Fields<'py> {
    Host(PyReadonlyArrayDyn<'py, f32>, PyReadwriteArrayDyn<'py, f32>),
    /// The last is the stream.
    Device(RawTensor, RawTensor, usize),
}

#[pymethods]
impl Slabs {
    #[new]
    fn new(engine: &Engine, settings: Settings, grid: Vec<usize>, axis: usize) -> PyResult<Self> {
        let depths = settings.depths()?;
        let request = settings.apply(Request::borrowing(&[0], &[]).map_err(raised)?, depths.as_ref())?;
        internal::Slabs::new(engine.model(), &request, &grid, axis).map(Self).map_err(raised)
    }

    #[getter]
    fn unit(&self) -> usize {
        self.0.unit()
    }

    #[getter]
    fn most(&self) -> usize {
        self.0.most()
    }

    fn held(&self, rows: [usize; 2]) -> [isize; 2] {
        let held = self.0.held(rows[0]..rows[1]);
        [held.start, held.end]
    }

    #[staticmethod]
    fn work(engine: &Engine) -> PyResult<Vec<f64>> {
        internal::Slabs::work(engine.model()).map_err(raised)
    }

    /// `reduce` is called with some numbers, whether their greatest is wanted, and any failure of this rank.
    fn predict<'py>(
        &self,
        py: Python<'py>,
        engine: &Engine,
        fields: Fields<'py>,
        rows: [usize; 2],
        settings: Settings,
        reduce: Py<PyAny>,
    ) -> PyResult<Predicted<'py>> {
        let depths = settings.depths()?;
        let run = |engine: &mut atca::Engine, request: &Request<'_>, output: Output<'_>| {
            // SAFETY: the package passes only live tensors of the engine's GPU, and their stream.
            unsafe {
                self.0.predict(engine, request, rows[0]..rows[1], output, &mut |values, how, failure| {
                    call(&reduce, values, how, failure)
                })
            }
        };
        let found = match fields {
            Fields::Host(input, mut output) => {
                let shape = input.shape().to_vec();
                let request =
                    settings.apply(Request::borrowing(&shape, input.as_slice()?).map_err(raised)?, depths.as_ref())?;
                let output = output.as_slice_mut()?;
                engine.compute(py, |engine| run(engine, &request, Output::Host(output)))?
            }
            Fields::Device(input, output, stream) => {
                let [input, output] = [input.described()?, output.described()?];
                let request = settings.apply(Request::on_device(&input), depths.as_ref())?;
                engine.compute(py, |engine| run(engine, &request, Output::Device(&output, stream as *mut _)))?
            }
        };
        Predicted::beside(py.None().into_bound(py), found)
    }
}

/// An exception is left as the thread's own, which the engine's caller then raises.
fn call(reduce: &Py<PyAny>, values: &mut [f64], how: Reduction, failure: Option<Error>) -> atca::Result<()> {
    Python::attach(|py| {
        let failure = failure.map(|failure| PyErr::take(py).unwrap_or_else(|| raised(failure)).into_value(py));
        let reduced = reduce.bind(py).call1((PyArray1::from_slice(py, values), how == Reduction::Max, failure));
        let copied = reduced.and_then(|reduced| {
            values.copy_from_slice(reduced.extract::<PyReadonlyArray1<'_, f64>>()?.as_slice()?);
            Ok(())
        });
        copied.map_err(|error| {
            error.restore(py);
            Error::Device("a rank has failed".into())
        })
    })
}

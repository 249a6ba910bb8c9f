//! The command line's readers and scores, for training and for `atca.evaluate`.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use atca::Model;
use atca::internal::{self, FieldKind, InputLayout, Needs, Selection};
use numpy::PyReadonlyArrayDyn;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::engine::{from_numpy, to_numpy};
use crate::raised;

#[pyclass(frozen, module = "atca._native")]
pub struct DataSet {
    data: Mutex<internal::DataSet>,
    #[pyo3(get)]
    facts: Facts,
}

#[derive(Clone, IntoPyObject)]
struct Facts {
    samples: usize,
    frames: usize,
    history: usize,
    statics: usize,
    channel_names: Vec<String>,
    grid: Vec<usize>,
    dt: Option<f64>,
    steady: bool,
    parameters: Vec<(String, Vec<f32>)>,
    warnings: Vec<String>,
}

/// What a file is read for: a model, or one that is still to be trained.
#[derive(FromPyObject)]
enum Reader {
    Model(PathBuf),
    #[pyo3(from_item_all)]
    Planned {
        name: String,
        grid: Vec<usize>,
        channels: usize,
        outputs: usize,
        history: usize,
        statics: usize,
        dt: Option<f64>,
        parameters: Vec<(String, Option<f64>)>,
        /// Of each side of the domain, if the model will have an equation.
        #[pyo3(default)]
        length: Option<f64>,
    },
}

impl Reader {
    fn needs(self) -> atca::Result<Needs> {
        match self {
            Self::Model(path) => Needs::of(&Model::open(path)?),
            Self::Planned { name, grid, channels, outputs, history, statics, dt, parameters, length } => {
                let (kind, steady) = (FieldKind { channels, dimensions: grid.len() }, dt.is_none());
                Ok(Needs {
                    name,
                    kind,
                    layout: InputLayout { history, statics },
                    outputs,
                    grid: Some(grid),
                    dt,
                    steady,
                    length,
                    unit_cells: false,
                    takes_length: false,
                    parameters,
                })
            }
        }
    }
}

#[pymethods]
impl DataSet {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, flags: Vec<String>, reader: Option<Reader>) -> PyResult<Self> {
        let open = || {
            let needs = reader.map(Reader::needs).transpose()?;
            internal::DataSet::open_for(&path, &Selection::parse(flags)?, needs.as_ref())
        };
        let data = py.detach(open).map_err(raised)?;
        let facts = Facts {
            samples: data.samples(),
            frames: data.frames(),
            history: data.history(),
            statics: data.statics(),
            channel_names: data.channel_names(),
            grid: data.grid().into(),
            dt: data.dt(),
            steady: data.is_steady(),
            parameters: data.parameters().into(),
            warnings: data.warnings().into(),
        };
        Ok(Self { data: Mutex::new(data), facts })
    }

    fn read<'py>(&self, py: Python<'py>, samples: [usize; 2], frames: [usize; 2]) -> PyResult<Bound<'py, PyAny>> {
        let read = || self.lock().read_with_statics(samples[0]..samples[1], frames[0]..frames[1]);
        to_numpy(py, py.detach(read).map_err(raised)?)
    }

    fn read_targets<'py>(&self, py: Python<'py>, samples: [usize; 2]) -> PyResult<Bound<'py, PyAny>> {
        to_numpy(py, py.detach(|| self.lock().read_targets(samples[0]..samples[1])).map_err(raised)?)
    }
}

impl DataSet {
    fn lock(&self) -> MutexGuard<'_, internal::DataSet> {
        self.data.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Its state and its summary travel as JSON.
#[pyclass(module = "atca._native")]
#[derive(Default)]
pub struct Scores(internal::Scores);

fn invalid(cause: serde_json::Error) -> PyErr {
    PyValueError::new_err(cause.to_string())
}

#[pymethods]
impl Scores {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn add_frame(
        &mut self,
        time: usize,
        prediction: PyReadonlyArrayDyn<'_, f32>,
        truth: PyReadonlyArrayDyn<'_, f32>,
    ) -> PyResult<()> {
        self.0.add_frame(time, &from_numpy(&prediction)?, &from_numpy(&truth)?).map_err(raised)
    }

    fn state(&self) -> PyResult<String> {
        serde_json::to_string(&self.0).map_err(invalid)
    }

    fn merge(&mut self, state: &str) -> PyResult<()> {
        self.0.merge(&serde_json::from_str(state).map_err(invalid)?).map_err(raised)
    }

    fn summary(&self, channel_names: Vec<String>) -> PyResult<String> {
        serde_json::to_string(&self.0.summary(&channel_names)).map_err(invalid)
    }
}

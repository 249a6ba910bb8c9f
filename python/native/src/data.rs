//! The command line's readers and scores, for training and for `atca.evaluate`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use atca::Model;
use atca::internal::{
    self, Attribute, DataFile, FieldKind, ForeignArray, ForeignFile, InputLayout, Needs, Purpose, Selection,
};
use numpy::{PyReadonlyArray1, PyReadonlyArrayDyn};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::engine::{Engine, from_numpy, to_numpy};
use crate::raised;

#[pyclass(frozen, module = "atca._native")]
pub struct DataSet {
    data: Mutex<internal::DataSet>,
    needs: Option<Needs>,
    #[pyo3(get)]
    facts: Facts,
}

/// One value for each sample, by name.
type Parameters = Vec<(String, Vec<f32>)>;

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
    parameters: Parameters,
    warnings: Vec<String>,
    /// A manifest's `field`, as JSON.
    field: String,
}

/// A file, or labelled arrays as `atca._labelled` describes them.
#[derive(FromPyObject)]
enum Source {
    File(PathBuf),
    #[pyo3(from_item_all)]
    Labelled {
        name: String,
        arrays: Vec<Labelled>,
        attributes: Attributes,
        read: Py<PyAny>,
    },
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Labelled {
    name: String,
    dimensions: Vec<(String, usize)>,
    dtype: String,
    texts: Option<Vec<String>>,
    attributes: Attributes,
}

type Attributes = BTreeMap<String, Value>;

#[derive(FromPyObject)]
enum Value {
    Text(String),
    Numbers(Vec<f64>),
}

fn converted(attributes: Attributes) -> BTreeMap<String, Attribute> {
    let convert = |value| match value {
        Value::Text(text) => Attribute::Texts(vec![text]),
        Value::Numbers(numbers) => Attribute::Numbers(numbers),
    };
    attributes.into_iter().map(|(name, value)| (name, convert(value))).collect()
}

impl Source {
    fn open(self) -> atca::Result<DataFile> {
        let (name, arrays, attributes, reader) = match self {
            Self::File(path) => return DataFile::open(&path),
            Self::Labelled { name, arrays, attributes, read } => (name, arrays, attributes, read),
        };
        let array = |Labelled { name, dimensions, dtype, texts, attributes }| ForeignArray {
            name,
            dimensions,
            dtype,
            texts,
            attributes: converted(attributes),
        };
        let read = move |index: usize, block: &[Range<usize>]| {
            let ends = Vec::from_iter(block.iter().map(|range| (range.start, range.end)));
            let values = Python::attach(|py| -> PyResult<Vec<f64>> {
                let values = reader.bind(py).call1((index, ends))?;
                Ok(values.extract::<PyReadonlyArray1<'_, f64>>()?.as_slice()?.to_vec())
            });
            values.map_err(|cause| cause.to_string())
        };
        let arrays = arrays.into_iter().map(array).collect();
        DataFile::foreign(ForeignFile { name, arrays, attributes: converted(attributes), read: Box::new(read) })
    }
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
        /// The length of each side of the domain, if the model will have an equation.
        #[pyo3(default)]
        length: Option<f64>,
    },
}

impl Reader {
    fn needs(self) -> atca::Result<Needs> {
        match self {
            Self::Model(path) => Needs::of(&Model::open(path)?),
            Self::Planned { name, grid, channels, outputs, history, statics, dt, parameters, length } => {
                let mut needs = Needs::new(&name, FieldKind { channels, dimensions: grid.len() }, outputs);
                needs.layout = InputLayout { history, statics };
                needs.grid = Some(grid);
                needs.steady = dt.is_none();
                needs.dt = dt;
                needs.length = length;
                needs.parameters = parameters;
                Ok(needs)
            }
        }
    }
}

#[pymethods]
impl DataSet {
    /// Without a `reader`, the data is for a model that is still to be designed, so its holes become a mask.
    #[new]
    fn new(
        py: Python<'_>,
        source: Source,
        flags: Vec<String>,
        reader: Option<Reader>,
        needs_truths: bool,
    ) -> PyResult<Self> {
        let purpose = if needs_truths { Purpose::Truth } else { Purpose::Frames };
        let open = || {
            let needs = reader.map(Reader::needs).transpose()?;
            let mut data = internal::DataSet::new(source.open()?, &Selection::parse(flags)?, needs.as_ref(), purpose)?;
            if needs.is_none() {
                data.mask_holes()?;
            }
            Self::of(data, needs)
        };
        py.detach(open).map_err(raised)
    }

    /// The data as what an engine's rollout starts from.
    #[staticmethod]
    fn start(py: Python<'_>, source: Source, flags: Vec<String>, engine: &Engine) -> PyResult<Self> {
        let open = || {
            let needs = Needs::of(engine.model())?;
            let data = internal::DataSet::new(source.open()?, &Selection::parse(flags)?, Some(&needs), Purpose::Start)?;
            Self::of(data, Some(needs))
        };
        py.detach(open).map_err(raised)
    }

    /// Each sample's input and parameters, and as JSON the labels of what follows from them.
    /// With `rows`, only those of the first axis are read.
    #[pyo3(signature = (rows = None))]
    fn inputs<'py>(
        &self,
        py: Python<'py>,
        rows: Option<[usize; 2]>,
    ) -> PyResult<(Bound<'py, PyAny>, Parameters, String)> {
        let needs = self.needs.as_ref().ok_or_else(|| PyValueError::new_err("the data was opened for no model"))?;
        let read = || {
            let mut data = self.lock();
            Ok((within(&mut data, rows, |data| data.read_inputs(0..self.facts.samples))?, data.labels(needs)?))
        };
        let ((inputs, parameters), labels) = py.detach(read).map_err(raised)?;
        Ok((to_numpy(py, inputs)?, parameters, labels.to_json()))
    }

    /// The name and the `[sample, time]` or `[sample, time, *space]` values of each forcing but those `given`.
    #[pyo3(signature = (steps, given, rows = None))]
    fn forcing<'py>(
        &self,
        py: Python<'py>,
        steps: usize,
        given: Vec<String>,
        rows: Option<[usize; 2]>,
    ) -> PyResult<Vec<(String, Bound<'py, PyAny>)>> {
        let read = py
            .detach(|| within(&mut self.lock(), rows, |data| data.read_named_forcing(steps, &given)))
            .map_err(raised)?;
        read.into_iter().map(|(name, values)| Ok((name, to_numpy(py, values)?))).collect()
    }

    fn read<'py>(&self, py: Python<'py>, samples: [usize; 2], frames: [usize; 2]) -> PyResult<Bound<'py, PyAny>> {
        let read = || self.lock().read_with_statics(samples[0]..samples[1], frames[0]..frames[1]);
        to_numpy(py, py.detach(read).map_err(raised)?)
    }

    fn read_truth<'py>(&self, py: Python<'py>, samples: [usize; 2], steps: [usize; 2]) -> PyResult<Bound<'py, PyAny>> {
        let read = || self.lock().read_truth(samples[0]..samples[1], steps[0]..steps[1]);
        to_numpy(py, py.detach(read).map_err(raised)?)
    }
}

fn within<T>(
    data: &mut internal::DataSet,
    rows: Option<[usize; 2]>,
    read: impl FnOnce(&mut internal::DataSet) -> atca::Result<T>,
) -> atca::Result<T> {
    match rows {
        Some([start, end]) => data.within_rows(start..end, read),
        None => read(data),
    }
}

impl DataSet {
    fn of(data: internal::DataSet, needs: Option<Needs>) -> atca::Result<Self> {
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
            field: serde_json::json!(data.description()?).to_string(),
        };
        Ok(Self { data: Mutex::new(data), needs, facts })
    }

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

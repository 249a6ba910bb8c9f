//! An engine that any Python thread may call. It computes without the GIL.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use atca::{Array, Device, DeviceArray, Model, Options, Prediction, Refinement, Request, internal};
use numpy::{Element, PyArray, PyArrayDyn, PyArrayMethods, PyReadonlyArrayDyn, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::dlpack::CudaArray;
use crate::raised;
use crate::stream::Streams;

#[pyclass(frozen, module = "atca._native")]
pub struct Engine {
    engine: Mutex<atca::Engine>,
    model: Model,
    options: Options,
    /// On a GPU, callers' tensors are handed over on these streams.
    streams: Option<Streams>,
    #[pyo3(get)]
    facts: Facts,
}

#[derive(Clone, IntoPyObject)]
struct Facts {
    name: String,
    grid: Vec<usize>,
    channels: usize,
    history: usize,
    statics: usize,
    /// The exported module's arguments, as JSON.
    arguments: String,
    /// The description of the field, as JSON.
    field: String,
    parameters: Vec<String>,
    dt: Option<f64>,
    max_depth: usize,
    threshold: Option<f64>,
    device: String,
    precision: String,
    notice: Option<String>,
}

/// All of a request but its fields.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Settings {
    budget: Option<f64>,
    threshold: Option<f64>,
    uniform: Option<usize>,
    tolerance: Option<f64>,
    depths: Option<(Vec<usize>, Vec<u32>)>,
    policy: String,
    pooled: bool,
    parameters: Vec<(String, Vec<f32>)>,
    seed: u64,
    position: (u32, u32),
    every: usize,
    /// The input holds a rollout's own predictions.
    follows: bool,
}

impl Settings {
    pub fn depths(&self) -> PyResult<Option<Array<u32>>> {
        self.depths.clone().map(|(shape, values)| Array::new(shape, values)).transpose().map_err(raised)
    }

    pub fn apply<'a>(&'a self, request: Request<'a>, depths: Option<&'a Array<u32>>) -> PyResult<Request<'a>> {
        let policy = self.policy.parse().map_err(raised)?;
        let (sample, time) = self.position;
        let request = request.policy(policy).pooled(self.pooled).seed(self.seed).position(sample, time);
        let request = internal::following(request.every(self.every), self.follows);
        let request = depths.into_iter().fold(request, Request::depths);
        let request = self.budget.into_iter().fold(request, Request::budget);
        let request = self.threshold.into_iter().fold(request, Request::threshold);
        let request = self.uniform.into_iter().fold(request, Request::uniform);
        let request = self.tolerance.into_iter().fold(request, Request::tolerance);
        Ok(self.parameters.iter().fold(request, |request, (name, values)| request.parameter(name, values)))
    }
}

/// A tensor that its caller keeps alive on the engine's GPU: its address, its shape, and its strides unless it is
/// contiguous.
#[derive(FromPyObject)]
pub struct RawTensor(u64, Vec<usize>, Option<Vec<usize>>);

impl RawTensor {
    pub fn described(self) -> PyResult<DeviceArray> {
        let Self(address, shape, strides) = self;
        strides.into_iter().try_fold(DeviceArray::new(address, shape), DeviceArray::strided).map_err(raised)
    }
}

#[derive(IntoPyObject)]
pub struct Predicted<'py> {
    prediction: Bound<'py, PyAny>,
    steps: Bound<'py, PyAny>,
    difficulty: Option<Bound<'py, PyAny>>,
    out_of_reach: Vec<usize>,
    warnings: Vec<String>,
}

impl<'py> Predicted<'py> {
    fn of(py: Python<'py>, result: Prediction) -> PyResult<Self> {
        Ok(Self {
            prediction: to_numpy(py, result.field)?,
            steps: to_numpy(py, result.steps)?,
            difficulty: result.difficulty.map(|difficulty| to_numpy(py, difficulty)).transpose()?,
            out_of_reach: result.out_of_reach,
            warnings: result.warnings,
        })
    }

    /// The field has gone to `prediction` already.
    pub fn beside(prediction: Bound<'py, PyAny>, result: Refinement) -> PyResult<Self> {
        let py = prediction.py();
        Ok(Self {
            prediction,
            steps: to_numpy(py, result.steps)?,
            difficulty: result.difficulty.map(|difficulty| to_numpy(py, difficulty)).transpose()?,
            out_of_reach: result.out_of_reach,
            warnings: result.warnings,
        })
    }
}

/// A copy of an array in C order.
pub fn from_numpy(array: &PyReadonlyArrayDyn<'_, f32>) -> PyResult<Array> {
    Array::new(array.shape(), array.to_vec()?).map_err(raised)
}

pub fn to_numpy<T: Element>(py: Python<'_>, array: Array<T>) -> PyResult<Bound<'_, PyAny>> {
    let shape = array.shape().to_vec();
    Ok(PyArray::from_vec(py, array.into_values()).reshape(shape)?.into_any())
}

#[pymethods]
impl Engine {
    #[new]
    fn new(
        py: Python<'_>,
        model: PathBuf,
        device: &str,
        precision: Option<&str>,
        threads: Option<usize>,
        regardless: bool,
        memory: Option<usize>,
    ) -> PyResult<Self> {
        let open = || {
            let options = threads.into_iter().fold(Options::default().device(device.parse()?), Options::threads);
            let options = precision.map(str::parse).transpose()?.into_iter().fold(options, Options::precision);
            Self::open(Model::open(model)?, memory.into_iter().fold(options.regardless(regardless), Options::memory))
        };
        py.detach(open).map_err(raised)
    }

    /// Another engine like this one, for a process that was forked while a thread was predicting with it.
    fn replacement(this: Bound<'_, Self>) -> PyResult<Self> {
        let replacement = Self::open(this.get().model.clone(), this.get().options.clone());
        // That thread is gone, and may have left the engine in a state that is not safe to drop.
        std::mem::forget(this);
        replacement.map_err(raised)
    }

    /// Another engine like this one, between other boundaries.
    fn with_boundaries(&self, py: Python<'_>, rules: &str) -> PyResult<Self> {
        py.detach(|| Self::open(self.model.with_boundaries(rules)?, self.options.clone())).map_err(raised)
    }

    /// Another engine like this one, on a GPU.
    fn on_gpu(&self, py: Python<'_>, ordinal: usize, precision: Option<&str>) -> PyResult<Self> {
        let open = || {
            let options = self.options.clone().device(Device::Cuda(ordinal));
            Self::open(
                self.model.clone(),
                precision.map(str::parse).transpose()?.into_iter().fold(options, Options::precision),
            )
        };
        py.detach(open).map_err(raised)
    }

    fn prediction_shape(&self, input: Vec<usize>) -> PyResult<Vec<usize>> {
        self.model.prediction_shape(&input).map_err(raised)
    }

    fn check_rollout(&self, frames: usize, grid: Vec<usize>) -> PyResult<()> {
        internal::check_rollout(&self.model, frames, &grid).map_err(raised)
    }

    /// The channel that a forcing sets, unless it is a parameter, and its shape as `[sample, step, cell]`.
    fn forcing(&self, name: &str, shape: Vec<usize>, input: Vec<usize>) -> PyResult<(Option<usize>, [usize; 3])> {
        internal::forcing(&self.model, name, &shape, &input).map_err(raised)
    }

    /// Queues a prediction on a caller's `stream`, and returns its warnings without waiting.
    fn enqueue(
        &self,
        py: Python<'_>,
        input: RawTensor,
        output: RawTensor,
        stream: usize,
        settings: Settings,
    ) -> PyResult<Vec<String>> {
        let input = input.described()?;
        let output = output.described()?;
        let depths = settings.depths()?;
        let request = settings.apply(Request::on_device(&input), depths.as_ref())?;
        // SAFETY: the package passes only live tensors of this GPU, whose library orders their release on that stream.
        self.compute(py, |engine| unsafe { engine.enqueue(&request, &output, stream as *mut _) }?.detach())
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        self.compute(py, atca::Engine::synchronize)
    }

    fn save_model(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.model.save(path)).map_err(raised)
    }

    fn predict<'py>(
        &self,
        py: Python<'py>,
        input: PyReadonlyArrayDyn<'py, f32>,
        initial: Option<PyReadonlyArrayDyn<'py, f32>>,
        out: Option<Bound<'py, PyArrayDyn<f32>>>,
        settings: Settings,
    ) -> PyResult<Predicted<'py>> {
        // The shape lives in the array's object, where another thread may change it once the GIL is released.
        let shape = input.shape().to_vec();
        let request = Request::borrowing(&shape, input.as_slice()?).map_err(raised)?;
        let initial = initial.as_ref().map(from_numpy).transpose()?;
        let depths = settings.depths()?;
        let request = settings.apply(initial.iter().fold(request, Request::initial), depths.as_ref())?;
        let Some(out) = out else { return Predicted::of(py, self.compute(py, |engine| engine.predict(&request))?) };

        let expected = self.model.prediction_shape(&shape).map_err(raised)?;
        if out.shape() != expected {
            return Err(PyValueError::new_err(format!("`out` has the shape {:?}, not {expected:?}", out.shape())));
        }
        let mut output = out.try_readwrite().map_err(|cause| PyValueError::new_err(format!("`out`: {cause}")))?;
        let values = output.as_slice_mut()?;
        let result = self.compute(py, |engine| engine.predict_into(&request, values))?;
        Predicted::beside(out.into_any(), result)
    }

    fn rollout<'py>(
        &self,
        py: Python<'py>,
        input: PyReadonlyArrayDyn<'py, f32>,
        frames: usize,
        forcing: Vec<(String, PyReadonlyArrayDyn<'py, f32>)>,
        settings: Settings,
    ) -> PyResult<Predicted<'py>> {
        let values: Vec<_> = forcing.iter().map(|(_, values)| from_numpy(values)).collect::<PyResult<_>>()?;
        let forcing = Vec::from_iter(forcing.iter().map(|(name, _)| name.as_str()).zip(&values));
        let shape = input.shape().to_vec();
        let depths = settings.depths()?;
        let request =
            settings.apply(Request::borrowing(&shape, input.as_slice()?).map_err(raised)?, depths.as_ref())?;
        Predicted::of(py, self.compute(py, |engine| engine.forced_rollout(&request, frames, &forcing))?)
    }

    /// Predicts from CUDA tensors. The prediction goes to `out`, or else to new memory.
    fn predict_on_device<'py>(
        &self,
        input: Bound<'py, PyAny>,
        initial: Option<Bound<'py, PyAny>>,
        out: Option<Bound<'py, PyAny>>,
        settings: Settings,
    ) -> PyResult<Predicted<'py>> {
        let py = input.py();
        let device = &self.facts.device;
        let refusal = || PyValueError::new_err(format!("the tensor is on a GPU, but this engine runs on {device}"));
        let streams = self.streams.as_ref().ok_or_else(refusal)?;
        let _callers = streams.enter().map_err(raised)?;
        let input = streams.borrow("the input", &input)?;
        let initial = initial.as_ref().map(|initial| streams.borrow("`initial`", initial)).transpose()?;
        let prediction = match out {
            Some(out) => out,
            None => {
                let array =
                    self.model.prediction_shape(input.array.shape()).and_then(|shape| CudaArray::new(streams, shape));
                Bound::new(py, array.map_err(raised)?)?.into_any()
            }
        };
        let output = streams.borrow("`out`", &prediction)?;
        if output.read_only {
            return Err(PyValueError::new_err("`out` is read-only"));
        }
        let request = initial
            .iter()
            .map(|initial| &initial.array)
            .fold(Request::on_device(&input.array), Request::initial_on_device);
        let depths = settings.depths()?;
        let request = settings.apply(request, depths.as_ref())?;
        let target = &output.array;
        // SAFETY: the tensors' owners gave these shapes, for this GPU and stream, and keep them until after the wait.
        let result =
            py.detach(|| unsafe { self.lock().enqueue(&request, target, streams.handle())?.wait() }).map_err(raised)?;
        Predicted::beside(prediction, result)
    }
}

/// Runs Python's signal handlers, and leaves any exception of theirs, such as Ctrl-C's, as the thread's own.
fn is_interrupted() -> bool {
    Python::try_attach(|py| py.check_signals().map_err(|error| error.restore(py)).is_err()).unwrap_or(false)
}

impl Engine {
    pub fn model(&self) -> &Model {
        &self.model
    }

    fn open(model: Model, options: Options) -> atca::Result<Self> {
        let mut engine = atca::Engine::new(&model, &options)?;
        engine.watch(is_interrupted);
        let facts = Facts {
            name: model.name().into(),
            grid: model.grid().into(),
            channels: model.channels(),
            history: internal::input_layout(&model).history,
            statics: internal::input_layout(&model).statics,
            arguments: internal::arguments(&model),
            field: internal::field(&model),
            parameters: internal::parameter_names(&model),
            dt: model.dt(),
            max_depth: model.max_depth(),
            threshold: model.threshold(),
            device: engine.device().to_string(),
            precision: engine.precision().to_string(),
            notice: engine.notice().map(Into::into),
        };
        let streams = if let Device::Cuda(ordinal) = engine.device() { Some(Streams::new(ordinal)?) } else { None };
        let options = options.device(engine.device());
        Ok(Self { engine: Mutex::new(engine), model, options, streams, facts })
    }

    /// Runs `work` without the GIL.
    pub fn compute<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut atca::Engine) -> atca::Result<T> + Send,
    ) -> PyResult<T> {
        // An interruption has left its own exception.
        py.detach(|| work(&mut self.lock())).map_err(|error| PyErr::take(py).unwrap_or_else(|| raised(error)))
    }

    /// Never call this with the GIL, which the holder of the lock may be waiting for.
    fn lock(&self) -> MutexGuard<'_, atca::Engine> {
        self.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

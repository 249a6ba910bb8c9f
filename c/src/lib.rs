//! The engine as a C library. cbindgen writes `include/atca.h` from these files.

mod field;
mod status;

use std::ffi::{c_char, c_void};
use std::slice;
use std::sync::{Mutex, MutexGuard, PoisonError};

use atca::{Error, Model, Result};

use self::field::{Field, Layout};
use self::status::{given, guarded, text};

/// The model's own threshold or budget.
pub const ATCA_EFFORT_DEFAULT: i32 = 0;
/// Every step whose priority is at least the amount.
pub const ATCA_EFFORT_THRESHOLD: i32 = 1;
/// So many steps a patch on average.
pub const ATCA_EFFORT_BUDGET: i32 = 2;
/// Steps until the forecast relative L2 error is at most the amount.
pub const ATCA_EFFORT_TOLERANCE: i32 = 3;
/// So many steps on the whole field.
pub const ATCA_EFFORT_UNIFORM: i32 = 4;

/// A model on a device. Threads that share one take turns.
pub struct Engine {
    model: Model,
    state: Mutex<State>,
}

struct State {
    engine: atca::Engine,
    /// Copies of the fields in the engine's order, where they are needed.
    input: Vec<f32>,
    output: Vec<f32>,
}

/// Where and how an engine runs.
#[repr(C)]
pub struct Options {
    /// "auto", "cpu", "cuda" or "cuda:N". Null is "auto".
    pub device: *const c_char,
    /// "f16", "bf16" or "f32". Null is the device's own.
    pub precision: *const c_char,
    /// A local model's boundary rules, such as "wall,periodic". Null keeps the model's own.
    pub boundaries: *const c_char,
    /// The CPU's threads. Zero is one for each core.
    pub threads: usize,
    /// The most bytes that a prediction takes on its device. Zero is what is free.
    pub memory: usize,
    /// Unless it is zero, an input that is far from the training data is a warning and no error.
    pub regardless: i32,
}

/// What a caller needs to know of a model.
#[repr(C)]
pub struct Facts {
    /// The axes of its grid.
    pub axes: usize,
    /// The grid that it was trained on.
    pub sides: [usize; 3],
    /// The channels of an input.
    pub channels: usize,
    /// The channels of a prediction.
    pub outputs: usize,
    /// The time that a prediction advances, or zero for a steady model.
    pub dt: f64,
}

/// One of the equation's parameters.
#[repr(C)]
pub struct Parameter {
    /// Its name.
    pub name: *const c_char,
    /// One value, or one for each sample, in the host's memory.
    pub values: *const f32,
    /// How many values there are.
    pub count: usize,
}

/// The settings of one prediction.
#[repr(C)]
pub struct Request {
    /// One of `ATCA_EFFORT_*`.
    pub effort: i32,
    /// The number of the frame in a rollout, which keys a model's noise.
    pub frame: u32,
    /// The threshold, the budget, the tolerance or the depth.
    pub amount: f64,
    /// The seed of a model's noise.
    pub seed: u64,
    /// Any parameters that differ from the model's defaults.
    pub parameters: *const Parameter,
    /// How many of those there are.
    pub parameter_count: usize,
    /// The `CUstream` or `cudaStream_t` that fields in device memory are ordered on. Null is the default stream.
    pub stream: *mut c_void,
}

/// Opens a shipped model by its name, or a model file. `options` may be null. On failure, `*engine` is null.
///
/// # Safety
/// Each pointer is null, or points to what its type says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn atca_open(model: *const c_char, options: *const Options, engine: *mut *mut Engine) -> i32 {
    guarded(|| {
        let engine = given(std::ptr::NonNull::new(engine), "engine")?;
        // SAFETY: the caller vouches for the pointers.
        unsafe {
            engine.write(std::ptr::null_mut());
            let opened = Engine::open(given(text(model, "model")?, "model")?, options.as_ref())?;
            let warnings = opened.lock().engine.notice().map(String::from).into_iter().collect();
            engine.write(Box::into_raw(Box::new(opened)));
            Ok(warnings)
        }
    })
}

/// Fills in what a caller needs to know of an engine's model.
///
/// # Safety
/// Each pointer is null, or points to what its type says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn atca_describe(engine: *const Engine, facts: *mut Facts) -> i32 {
    guarded(|| {
        // SAFETY: the caller vouches for the pointer.
        let model = &given(unsafe { engine.as_ref() }, "engine")?.model;
        let grid = model.grid();
        let outputs = model.prediction_shape(&[&[model.channels()], grid].concat())?[1];
        let sides = [0, 1, 2].map(|axis| grid.get(axis).copied().unwrap_or(0));
        let found =
            Facts { axes: grid.len(), sides, channels: model.channels(), outputs, dt: model.dt().unwrap_or(0.0) };
        // SAFETY: as above.
        unsafe { given(std::ptr::NonNull::new(facts), "facts")?.write(found) };
        Ok(Vec::new())
    })
}

/// Predicts one frame from `input` into `output`, which may be the same memory. `request` may be null.
///
/// In the host's memory the prediction is complete on return, and a failure leaves the input as it was. In device
/// memory it is only queued on the request's stream. One that is not finite is then the error of a later call, or of
/// `atca_synchronize`.
///
/// # Safety
/// Each pointer is null, or points to what its type says. A field's data is as large as its shape.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn atca_predict(
    engine: *const Engine,
    input: *const Field,
    output: *const Field,
    request: *const Request,
) -> i32 {
    // SAFETY: the caller vouches for the pointers.
    guarded(|| unsafe {
        let engine = given(engine.as_ref(), "engine")?;
        let input = Layout::of(given(input.as_ref(), "input")?, "input")?;
        let output = Layout::of(given(output.as_ref(), "output")?, "output")?;
        engine.predict(&input, &output, request.as_ref())
    })
}

/// Waits for the predictions in device memory, and reports one that was not finite.
///
/// # Safety
/// The pointer is null, or points to an open engine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn atca_synchronize(engine: *const Engine) -> i32 {
    // SAFETY: the caller vouches for the pointer.
    guarded(|| given(unsafe { engine.as_ref() }, "engine")?.lock().engine.synchronize().map(|()| Vec::new()))
}

/// Frees an engine. Null is ignored.
///
/// # Safety
/// The pointer is null, or points to an open engine that no other thread is using.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn atca_close(engine: *mut Engine) {
    if !engine.is_null() {
        guarded(|| {
            // SAFETY: `atca_open` has made the box, and the caller gives it up.
            drop(unsafe { Box::from_raw(engine) });
            Ok(Vec::new())
        });
    }
}

impl Engine {
    /// # Safety
    /// The strings of the options are null or live.
    unsafe fn open(model: &str, given: Option<&Options>) -> Result<Self> {
        let mut model = Model::open(model)?;
        let mut options = atca::Options::default();
        if let Some(given) = given {
            // SAFETY: the caller vouches for the strings.
            let [device, precision, boundaries] = unsafe {
                [
                    text(given.device, "device")?,
                    text(given.precision, "precision")?,
                    text(given.boundaries, "boundaries")?,
                ]
            };
            options = options.device(device.unwrap_or("auto").parse()?).regardless(given.regardless != 0);
            options = precision.map(str::parse).transpose()?.into_iter().fold(options, atca::Options::precision);
            options = if given.threads > 0 { options.threads(given.threads) } else { options };
            options = if given.memory > 0 { options.memory(given.memory) } else { options };
            model = boundaries.map_or(Ok(model.clone()), |rules| model.with_boundaries(rules))?;
        }
        let state = State { engine: atca::Engine::new(&model, &options)?, input: Vec::new(), output: Vec::new() };
        Ok(Self { model, state: Mutex::new(state) })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// The fields and the request's pointers are live.
    unsafe fn predict(&self, input: &Layout, output: &Layout, settings: Option<&Request>) -> Result<Vec<String>> {
        let model = &self.model;
        if input.shape.len() != 2 + model.grid().len() || input.shape[1] != model.channels() {
            let wanted =
                format!("{} takes {} channel(s) on {} axes", model.name(), model.channels(), model.grid().len());
            return Err(Error::Input(format!("`input` has the shape {:?}, but {wanted}", input.shape)));
        }
        let shape = model.prediction_shape(&input.shape)?;
        if output.shape != shape {
            return Err(Error::Input(format!("`output` has the shape {:?}, and not {shape:?}", output.shape)));
        }
        if input.is_on_device != output.is_on_device {
            return Err(Error::Input("`input` and `output` must be in the same kind of memory".into()));
        }
        let State { engine, input: packed_input, output: packed_output } = &mut *self.lock();
        if input.is_on_device {
            let field = input.on_device()?;
            let stream = settings.map_or(std::ptr::null_mut(), |settings| settings.stream);
            // SAFETY: the caller vouches for the fields, the stream and the parameters.
            return unsafe {
                engine.enqueue(&applied(settings, atca::Request::on_device(&field))?, &output.on_device()?, stream)
            }?
            .detach();
        }

        // SAFETY: the caller vouches for the input.
        let mut values = unsafe { slice::from_raw_parts(input.data, input.count) };
        if !input.has_own_order() {
            packed_input.resize(input.count, 0.0);
            input.for_each_value(|own, theirs| packed_input[own] = values[theirs]);
            values = packed_input;
        }
        // SAFETY: and for the parameters.
        let request = unsafe { applied(settings, atca::Request::borrowing(&input.shape, values)?) }?;
        // SAFETY: and for the output. Where that overlaps the input, this is called only once that has been read.
        let target = || unsafe { slice::from_raw_parts_mut(output.data, output.count) };
        if output.has_own_order() && !output.overlaps(input) {
            return Ok(engine.predict_into(&request, target())?.warnings);
        }
        packed_output.resize(output.count, 0.0);
        let warnings = engine.predict_into(&request, packed_output)?.warnings;
        let target = target();
        output.for_each_value(|own, theirs| target[theirs] = packed_output[own]);
        Ok(warnings)
    }
}

/// # Safety
/// The pointers of the settings are live for `'a`.
unsafe fn applied<'a>(settings: Option<&'a Request>, request: atca::Request<'a>) -> Result<atca::Request<'a>> {
    let Some(settings) = settings else { return Ok(request) };
    let amount = settings.amount;
    let mut request = match settings.effort {
        ATCA_EFFORT_DEFAULT => request,
        ATCA_EFFORT_THRESHOLD => request.threshold(amount),
        ATCA_EFFORT_BUDGET => request.budget(amount),
        ATCA_EFFORT_TOLERANCE => request.tolerance(amount),
        ATCA_EFFORT_UNIFORM if amount >= 0.0 && amount.fract() == 0.0 => request.uniform(amount as usize),
        effort => return Err(Error::Input(format!("the effort {effort} with the amount {amount} is impossible"))),
    };
    for index in 0..settings.parameter_count {
        // SAFETY: the caller vouches for each pointer that is not null.
        unsafe {
            let parameter =
                &*given(std::ptr::NonNull::new(settings.parameters.cast_mut()), "parameters")?.as_ptr().add(index);
            let name = given(text(parameter.name, "a parameter's name")?, "a parameter's name")?;
            let values = given(std::ptr::NonNull::new(parameter.values.cast_mut()), name)?;
            request = request.parameter(name, slice::from_raw_parts(values.as_ptr(), parameter.count));
        }
    }
    Ok(request.seed(settings.seed).position(0, settings.frame))
}

//! A prediction between a program's own cust buffers, on its own stream. It needs a GPU and `--features cust`.

use atca::{Array, Device, DeviceArray, Engine, Model, Options, Request};
use cust::context::Context;
use cust::memory::{AsyncCopyDestination, DeviceBuffer};
use cust::stream::{Stream, StreamFlags};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = Model::open("burgers")?;
    let mut engine = Engine::new(&model, &Options::default().device(Device::Cuda(0)))?;
    let wave = Vec::from_iter((0..256).map(|cell| (std::f32::consts::TAU * cell as f32 / 256.0).sin()));
    let mut next = vec![0.0; 256];

    cust::init(cust::CudaFlags::empty())?;
    let _context = Context::new(cust::device::Device::get_device(0)?)?;
    let stream = Stream::new(StreamFlags::DEFAULT, None)?;
    // SAFETY: both buffers and both vectors outlive the wait for the stream.
    // The output is written before it is read.
    let refinement = unsafe {
        let mut source = DeviceBuffer::uninitialized(256)?;
        let target = DeviceBuffer::uninitialized(256)?;
        source.async_copy_from(&wave, &stream)?;
        let input = DeviceArray::from_cust(&source, [256])?;
        let output = DeviceArray::from_cust(&target, model.prediction_shape(input.shape())?)?;
        let enqueued = engine.enqueue(&Request::on_device(&input).budget(1.0), &output, stream.as_inner().cast())?;
        target.async_copy_to(&mut next, &stream)?;
        stream.synchronize()?;
        enqueued.wait()?
    };

    let expected = engine.predict(&Request::new(&Array::new([256], wave)?).budget(1.0))?;
    assert_eq!((next.as_slice(), &refinement.steps), (expected.field.values(), &expected.steps));
    println!("the prediction stayed on the device, and has the bits of one through the host");
    Ok(())
}

//! A rollout between a program's own cudarc buffers, on its own stream. It needs a GPU.

use atca::{Array, Device, DeviceArray, Engine, Model, Options, Request};
use cudarc::driver::{CudaContext, DevicePtr};

const FRAMES: usize = 3;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut engine = Engine::new(&Model::open("burgers")?, &Options::default().device(Device::Cuda(0)))?;
    let wave = Vec::from_iter((0..256).map(|cell| (std::f32::consts::TAU * cell as f32 / 256.0).sin()));

    let stream = CudaContext::new(0)?.new_stream()?;
    let buffer = stream.clone_htod(&wave)?;
    let field = DeviceArray::new(buffer.device_ptr(&stream).0, [1, 1, 256]);
    for _ in 0..FRAMES {
        // SAFETY: the buffer has 256 values, and is used and freed on this stream alone.
        unsafe { engine.enqueue(&Request::on_device(&field).budget(1.0), &field, stream.cu_stream().cast()) }?;
    }
    let last = stream.clone_dtoh(&buffer)?;

    let step = |field: Array, _| engine.predict(&Request::new(&field).budget(1.0)).map(|next| next.field);
    assert_eq!(last, (0..FRAMES).try_fold(Array::new([256], wave)?, step)?.values());
    println!("{FRAMES} frames stayed on the device, and have the bits of those through the host");
    Ok(())
}

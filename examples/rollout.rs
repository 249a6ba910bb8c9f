//! Follows a sine wave until it breaks, and shows where the steps go: `cargo run --release --example rollout`.

use std::f32::consts::PI;

use atca::{Array, Engine, Model, Options, Request};

fn main() -> atca::Result<()> {
    let model = Model::open("burgers")?;
    let mut engine = Engine::new(&model, &Options::default())?;
    if let Some(notice) = engine.notice() {
        eprintln!("note: {notice}");
    }

    let cells = model.grid()[0];
    let wave = (0..cells).map(|cell| (2.0 * PI * (cell as f32 + 0.5) / cells as f32).sin());
    let field = Array::new([cells], wave.collect())?;
    let rollout = engine.rollout(&Request::new(&field).budget(0.5).parameter("nu", &[0.003]), 10)?;
    for (frame, steps) in (1..).zip(rollout.steps.values().chunks(rollout.steps.shape()[2])) {
        let depths: String = steps.iter().map(|depth| depth.to_string().replace('0', ".")).collect();
        println!("frame {frame:2}, steps in each patch: {depths}");
    }
    Ok(())
}

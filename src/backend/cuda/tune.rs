//! Block shapes that were timed on this GPU, and the file that keeps them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::blocks::{BlockShape, Problem};
use super::gpu::{Gpu, kernels_checksum};
use crate::error::{Error, Result};
use crate::output::Destination;

const TRIALS: usize = 3;

/// The launch that a shape runs in.
#[derive(Clone, Copy)]
pub enum Setting {
    Dense,
    /// A list that holds every tile. Its shape fixes the launch.
    LongestList,
    /// A shorter list, in the launch that this shape has fixed.
    ListWithin(BlockShape),
}

pub struct Tuning {
    path: Option<PathBuf>,
    /// The name of the fastest shape for each [`key`].
    choices: BTreeMap<String, String>,
    changed: bool,
}

impl Tuning {
    /// A file that is missing or damaged holds no choices. Each kind of GPU and each build of the kernels has its own.
    pub fn open(gpu: &Gpu) -> Self {
        let device = crc32fast::hash(format!("{} {}", gpu.hardware.name, gpu.multiprocessors).as_bytes());
        let path = crate::cache::folder()
            .map(|folder| folder.join(format!("blocks-{device:08x}-{:08x}.json", kernels_checksum())));
        let saved = path.as_ref().and_then(|path| serde_json::from_slice(&std::fs::read(path).ok()?).ok());
        Self { path, choices: saved.unwrap_or_default(), changed: false }
    }

    pub fn choice(&self, key: &str, shapes: &[BlockShape]) -> Option<BlockShape> {
        let name = self.choices.get(key)?;
        shapes.iter().copied().find(|shape| shape.to_string() == *name)
    }

    /// Finds and remembers the shape for which `time` is least.
    pub fn race(
        &mut self,
        key: String,
        shapes: &[BlockShape],
        time: impl Fn(BlockShape) -> Result<f64>,
    ) -> Result<BlockShape> {
        let mut best = (f64::INFINITY, shapes[0]);
        for &shape in shapes.iter().cycle().take(TRIALS * shapes.len()) {
            let ms = time(shape)?;
            best = if ms < best.0 { (ms, shape) } else { best };
        }
        self.choices.insert(key, best.1.to_string());
        self.changed = true;
        Ok(best.1)
    }

    pub fn save(&mut self) -> Result<()> {
        let (true, Some(path)) = (std::mem::take(&mut self.changed), &self.path) else { return Ok(()) };
        path.parent().map_or(Ok(()), |folder| std::fs::create_dir_all(folder).map_err(Error::io(folder)))?;
        Destination::new(path, &[])?.write(|file| Ok(serde_json::to_writer_pretty(file, &self.choices)?))
    }
}

/// Lists are timed at the lengths 1, 2, 3, 4, 6, 8, 12 and so on. This is the one that stands for `tiles`.
pub fn timed_length(tiles: usize) -> usize {
    let power = tiles.next_power_of_two();
    if power >= 4 && tiles <= power / 4 * 3 { power / 4 * 3 } else { power }
}

/// All that the fastest shape depends on.
pub fn key(problem: &Problem, setting: Setting, tiles: usize) -> String {
    let Problem { precision, area, outputs, band, taps, phases, k_tiles, split_tiles } = problem;
    let setting = match setting {
        Setting::Dense => "dense".into(),
        Setting::LongestList => "longest list".into(),
        Setting::ListWithin(largest) => format!("list within {largest}"),
    };
    format!(
        "{precision}, {setting}, {tiles} x {area} cells, {outputs} outputs in bands of {}, \
         {phases} x {taps} taps, K {split_tiles}/{k_tiles}",
        band.outputs
    )
}

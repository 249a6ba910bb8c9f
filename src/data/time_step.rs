//! The time between a file's chosen frames.

use std::ops::Range;

use super::parameters::ParameterReader;
use super::requirements::SLACK;
use super::store::DataFile;
use crate::error::{Result, ensure};

#[derive(Default)]
pub struct TimeStep {
    pub dt: Option<f64>,
    /// Why a file that has times has no one step between them, and the remedy.
    pub uneven: Option<String>,
    pub warning: Option<String>,
}

impl TimeStep {
    /// Reads the time step from the times of every `stride`th of the `chosen` frames, or else from a `dt`.
    pub fn read(
        file: &mut DataFile,
        reader: &ParameterReader<'_>,
        frames: usize,
        chosen: Range<usize>,
        stride: usize,
    ) -> Result<Self> {
        let shown = file.path.display().to_string();
        // The step of each sample, or of all.
        let mut steps = Vec::new();
        if let Some(index) = reader.metadata.time_for(file, frames) {
            if chosen.len() <= stride {
                return Ok(Self::default());
            }
            let note = |times: &[f32]| steps.push(even_step(&Vec::from_iter(times.iter().copied().step_by(stride))));
            reader.samples.each_row(file, index, chosen, note)?;
        } else if let [(_, values)] = &mut reader.read(file, Some(&["dt"]))?[..] {
            values.dedup();
            for &dt in values.iter() {
                ensure!(dt > 0.0 && dt.is_finite(), Input, "{shown}: dt is {dt}; it must be positive");
                steps.push(Some(rounded(f64::from(dt) * stride as f64)));
            }
        } else {
            let unused = |times| format!("{shown} has {times} times for {frames} frames, so they were not used");
            let warning = reader.metadata.times(file).filter(|_| frames > 1).map(unused);
            return Ok(Self { warning, ..Self::default() });
        }

        let uneven = match steps.into_iter().collect::<Option<Vec<f64>>>() {
            None => format!("the frames of {shown} are unevenly spaced; choose even ones with --frames"),
            Some(steps) => match steps.iter().find(|step| (*step / steps[0] - 1.0).abs() >= SLACK) {
                None => return Ok(Self { dt: Some(steps[0]), ..Self::default() }),
                Some(other) => format!(
                    "the samples of {shown} have different time steps, such as {} and {other}; choose some that agree \
                     with --samples",
                    steps[0]
                ),
            },
        };
        Ok(Self { uneven: Some(uneven), ..Self::default() })
    }
}

/// The step between evenly rising times, to the digits that f32 holds.
fn even_step(times: &[f32]) -> Option<f64> {
    let (first, last) = (f64::from(*times.first()?), f64::from(*times.last()?));
    let step = (last - first) / (times.len() - 1) as f64;
    let slack = 0.01 * step + 2.0 * f64::from(f32::EPSILON) * first.abs().max(last.abs());
    let even =
        times.iter().zip(0..).all(|(&time, index)| (f64::from(time) - first - f64::from(index) * step).abs() <= slack);
    (even && step > 0.0).then(|| rounded(step))
}

/// To six digits, so that the f32 nearest to 0.05 gives 0.05.
fn rounded(value: f64) -> f64 {
    format!("{value:.5e}").parse().expect("a printed number")
}

//! The time between a file's chosen frames.

use std::ops::Range;

use super::parameters::ParameterReader;
use super::requirements::SLACK;
use super::store::DataFile;
use super::units::{rounded, without_epoch};
use crate::error::{Result, ensure};

#[derive(Default)]
pub struct TimeStep {
    pub dt: Option<f64>,
    /// The unit of the file's times and of `dt`, with any epoch.
    pub units: Option<String>,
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
        let times = reader.metadata.time_for(file, frames);
        let units = times.or(file.find("dt")).map(|index| file.unit(index)).transpose()?.flatten();
        // The step of each sample, or of all.
        let mut steps = Vec::new();
        if let Some(index) = times.filter(|_| frames > 1) {
            let rounding = file.variables[index].rounding();
            // A lone frame is as far from the next as the file's frames are from each other, if that is one distance.
            let is_lone = chosen.len() <= stride;
            let (points, every) = if is_lone { (0..frames, 1) } else { (chosen, stride) };
            reader.samples.each_row(file, index, points, |times| {
                let step = even_step(&Vec::from_iter(times.iter().copied().step_by(every)), rounding);
                steps.push(step.map(|step| rounded(step * (stride / every) as f64)));
            })?;
            if is_lone && steps.iter().any(|step| step.is_none() || *step != steps[0]) {
                return Ok(Self { units, ..Self::default() });
            }
        } else if let [(_, values)] = &mut reader.read(file, Some(&["dt"]))?[..] {
            values.dedup();
            for &dt in values.iter() {
                ensure!(dt > 0.0 && dt.is_finite(), Input, "{shown}: dt is {dt}; it must be positive");
                steps.push(Some(rounded(f64::from(dt) * stride as f64)));
            }
        } else {
            let unused = |times| format!("{shown} has {times} times for {frames} frames, so they were not used");
            let warning = reader.metadata.times(file).filter(|_| frames > 1).map(unused);
            return Ok(Self { units, warning, ..Self::default() });
        }

        let uneven = match steps.into_iter().collect::<Option<Vec<f64>>>() {
            None => format!("the frames of {shown} are unevenly spaced; choose even ones with --frames"),
            Some(steps) => match steps.iter().find(|step| (*step / steps[0] - 1.0).abs() >= SLACK) {
                None => return Ok(Self { dt: Some(steps[0]), units, ..Self::default() }),
                Some(other) => format!(
                    "the samples of {shown} have different time steps, such as {} and {other}; choose some that agree \
                     with --samples",
                    steps[0]
                ),
            },
        };
        Ok(Self { uneven: Some(uneven), units, ..Self::default() })
    }

    pub fn unit(&self) -> Option<&str> {
        self.units.as_deref().map(without_epoch)
    }
}

/// The step between evenly rising values, of each of which the share `rounding` may have been lost.
pub fn even_step(values: &[f64], rounding: f64) -> Option<f64> {
    let &first = values.first()?;
    let &last = values.last()?;
    let step = (last - first) / (values.len() - 1) as f64;
    let slack = 0.01 * step + 2.0 * rounding * first.abs().max(last.abs());
    let even = values.iter().zip(0..).all(|(value, index)| (value - first - f64::from(index) * step).abs() <= slack);
    (even && step > 0.0).then_some(step)
}

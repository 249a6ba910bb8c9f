//! Judges one benchmark's times against another's.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, ensure};

/// The share by which the order of a sum may move an error.
const ROUNDING: f64 = 0.005;

/// What makes two rows the same measurement.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    pub model: String,
    pub label: String,
    pub batch: usize,
    pub grid: Vec<usize>,
    pub patch: Option<Vec<usize>>,
    pub halo: Option<usize>,
    pub precision: String,
    budget: f64,
    graph: bool,
    cache: String,
}

#[derive(Deserialize)]
struct Stored {
    #[serde(flatten)]
    key: Key,
    hardware: String,
    #[serde(default)]
    rival: bool,
    error: Option<f64>,
    increment_error: Option<f64>,
    pooled_error: Option<f64>,
    refine_ms: f64,
    total_ms: f64,
    refine_interval_ms: [f64; 2],
    total_interval_ms: [f64; 2],
}

/// The verdicts are in rising order of concern.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The medians differ by less than the threshold.
    WithinNoise,
    Faster,
    /// They differ by more, but their confidence intervals overlap.
    Ambiguous,
    Slower,
}

#[derive(Debug, Serialize)]
pub struct Judged {
    #[serde(flatten)]
    pub key: Key,
    /// New times over old.
    pub refine_ratio: f64,
    pub total_ratio: f64,
    /// New errors over old, where both runs have them.
    pub error_ratio: Option<f64>,
    pub increment_error_ratio: Option<f64>,
    pub pooled_error_ratio: Option<f64>,
    /// The worse of the two times'.
    pub verdict: Verdict,
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub verdict: Verdict,
    pub threshold: f64,
    pub warnings: Vec<String>,
    pub rows: Vec<Judged>,
}

impl Judged {
    /// Whether an error has changed by more than rounding would explain.
    pub fn changes_error(&self) -> bool {
        let ratios = [self.error_ratio, self.increment_error_ratio, self.pooled_error_ratio];
        ratios.into_iter().flatten().any(|ratio| (ratio - 1.0).abs() > ROUNDING)
    }
}

fn read(path: &Path) -> Result<Vec<Stored>> {
    #[derive(Deserialize)]
    struct Results {
        rows: Vec<Stored>,
    }
    let text = std::fs::read_to_string(path).map_err(Error::io(path))?;
    let refuse = |cause| Error::Input(format!("{} is not the output of `atca bench --json`: {cause}", path.display()));
    Ok(serde_json::from_str::<Results>(text.trim_start_matches('\u{feff}')).map_err(refuse)?.rows)
}

/// `threshold` is the share by which a median may change without being called a change.
pub fn compare(old_path: &Path, new_path: &Path, threshold: f64) -> Result<Comparison> {
    let old = read(old_path)?;
    let new = read(new_path)?;
    let models = own_model(&old).zip(own_model(&new)).filter(|(old, new)| old != new);
    let is_counterpart = |old: &Stored, new: &Stored| {
        let Key { model, patch, halo, .. } = new.key.clone();
        let across_models = models.is_some() && !old.rival && !new.rival;
        old.key == new.key || across_models && Key { model, patch, halo, ..old.key.clone() } == new.key
    };
    let counterpart = |new: &Stored| old.iter().find(|old| is_counterpart(old, new));
    let pairs = Vec::from_iter(new.iter().filter_map(|new| Some((counterpart(new)?, new))));
    let old_name = old_path.display();
    let new_name = new_path.display();
    ensure!(!pairs.is_empty(), Input, "{old_name} and {new_name} have no row in common; give both runs the same flags");

    let mut warnings = Vec::from_iter(models.map(|(old, new)| format!("the models differ: {old} against {new}")));
    for (rows, name) in [(old.len(), old_name), (new.len(), new_name)] {
        if rows > pairs.len() {
            warnings.push(format!("{} of the rows of {name} are not in the other file", rows - pairs.len()));
        }
    }
    if let Some((old, new)) = pairs.iter().find(|(old, new)| old.hardware != new.hardware) {
        warnings.push(format!("the hardware differs: {} against {}", old.hardware, new.hardware));
    }
    let judged = |(old, new): (&Stored, &Stored)| {
        let refine = judge([old.refine_ms, new.refine_ms], [old.refine_interval_ms, new.refine_interval_ms], threshold);
        let total = judge([old.total_ms, new.total_ms], [old.total_interval_ms, new.total_interval_ms], threshold);
        // The base alone has no refinement to time.
        let refine = if old.key.budget == 0.0 && (old.rival || old.key.label == "uniform K=0") {
            (1.0, Verdict::WithinNoise)
        } else {
            refine
        };
        let ratio = |old: Option<f64>, new: Option<f64>| Some(new? / old?).filter(|ratio| ratio.is_finite());
        Judged {
            key: new.key.clone(),
            refine_ratio: refine.0,
            total_ratio: total.0,
            error_ratio: ratio(old.error, new.error),
            increment_error_ratio: ratio(old.increment_error, new.increment_error),
            pooled_error_ratio: ratio(old.pooled_error, new.pooled_error),
            verdict: refine.1.max(total.1),
        }
    };
    let rows = Vec::from_iter(pairs.into_iter().map(judged));
    let changed = rows.iter().filter(|row| row.changes_error()).count();
    if changed > 0 {
        warnings.push(format!(
            "the error differs in {changed} of {} rows, so their times are not like for like",
            rows.len()
        ));
    }
    let verdict = rows.iter().map(|row| row.verdict).max().unwrap_or(Verdict::WithinNoise);
    Ok(Comparison { verdict, threshold, warnings, rows })
}

fn own_model(rows: &[Stored]) -> Option<&str> {
    rows.iter().find(|row| !row.rival).map(|row| row.key.model.as_str())
}

/// Each pair is old and then new.
fn judge(medians: [f64; 2], [old, new]: [[f64; 2]; 2], threshold: f64) -> (f64, Verdict) {
    let ratio = medians[1] / medians[0];
    let verdict = if (1.0 / (1.0 + threshold)..=1.0 + threshold).contains(&ratio) {
        Verdict::WithinNoise
    } else if new[0] > old[1] {
        Verdict::Slower
    } else if new[1] < old[0] {
        Verdict::Faster
    } else {
        Verdict::Ambiguous
    };
    (ratio, verdict)
}

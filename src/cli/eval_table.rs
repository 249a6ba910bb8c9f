//! What `atca eval` prints.

use std::collections::BTreeSet;

use serde::Serialize;

use super::findings::Findings;
use super::print::{self, Column, optional, percent, significant};
use crate::measure::diagnosis::{Concentration, Diagnosis, MAX_USEFUL_RATIO};
use crate::measure::figures::Block;
use crate::measure::matching::Saving;
use crate::measure::record::{Details, Row, Setting, Tolerance};
use crate::measure::scores::Summary;
use crate::measure::theory::Expected;

#[derive(Serialize)]
pub struct Record {
    #[serde(flatten)]
    pub setting: Setting,
    /// The number of pairs, or of rollouts.
    pub test_samples: usize,
    pub trajectories: usize,
    /// The frames of each rollout, if rollouts were measured.
    pub frames: Option<usize>,
    #[serde(skip)]
    pub is_steady: bool,
    #[serde(flatten)]
    pub diagnosis: Option<Diagnosis>,
    pub savings: Vec<Saving>,
    pub warnings: Vec<String>,
    #[serde(flatten)]
    pub findings: Findings,
}

fn details(row: &Row) -> &Details {
    row.details.as_ref().expect("eval works out the details of each row")
}

fn score(row: &Row, figure: impl Fn(&Summary) -> Option<f64>) -> Option<String> {
    Some(format!("{:.2e}", figure(details(row).scores.as_ref()?)?))
}

impl Record {
    pub fn blocks(&self) -> Vec<Block> {
        let method = Block::Text(format!("{}\n{}", print::heading(&self.setting, None), self.method()));
        let mut blocks = vec![method, self.table(), self.tolerances(), self.pdebench(), self.the_well()];
        blocks.extend(self.physical());
        blocks.extend(self.diagnosis.as_ref().map(|diagnosis| Block::Text(diagnosis.text())));
        blocks.extend(self.savings());
        blocks.extend(self.findings.frontier_table());
        blocks.push(Block::Text(self.findings.sentences().join("\n")));
        blocks
    }

    fn method(&self) -> String {
        let Self { test_samples, trajectories, .. } = self;
        let (over, horizon) = match self.frames {
            _ if self.is_steady => (format!("{test_samples} samples"), ""),
            None => (format!("{test_samples} pairs of {trajectories} trajectories"), ""),
            Some(frames) => (
                format!("{trajectories} rollouts of {frames} frames"),
                "\nThe horizon is the time until the correlation with the truth falls under 0.70 to 0.99, on average.",
            ),
        };
        format!(
            "The errors are over {over}: pooled, and as the mean relative L2. Intervals are 95%, and costs are \
             those of one prediction.{horizon}"
        )
    }

    fn table(&self) -> Block {
        let rows = &self.findings.rows;
        let (unit, size) = print::flop_unit(rows.iter().map(|row| row.total_flops).max().unwrap_or(0));
        let hundredths = |share: f64| significant(100.0 * share);
        let interval = |ends: Option<[f64; 2]>| Some(ends?.map(hundredths).join(" to "));
        let horizon = |time: Option<f64>| time.filter(|_| !self.is_steady).map(significant);
        let columns: [Column<'_>; _] = [
            ("mode", &|row| Some(row.label.clone())),
            ("steps", &|row| Some(format!("{:.2}", row.budget))),
            ("pooled %", &|row| row.errors.pooled_error.map(hundredths)),
            ("interval", &|row| interval(row.errors.pooled_error_interval)),
            ("error %", &|row| row.errors.error.map(hundredths)),
            ("% of base", &|row| details(row).share_of_base.filter(|_| self.frames.is_none()).map(hundredths)),
            ("% of increment", &|row| row.errors.increment_error.map(hundredths)),
            ("MSE", &|row| row.errors.mse.map(|mse| format!("{mse:.2e}"))),
            ("horizon", &|row| horizon(details(row).mean_horizon)),
            ("worst", &|row| horizon(details(row).worst_horizon)),
            (unit, &|row| Some(significant(row.total_flops as f64 / size))),
            ("ms", &|row| row.ms().map(significant)),
        ];
        print::columns(rows.iter(), &columns)
    }

    fn tolerances(&self) -> Block {
        let sentence = |Tolerance { requested, out_of_reach, met }| {
            let rest = met.map_or(String::new(), |met| format!(", and met on {} of the others", percent(met)));
            format!("The tolerance {requested} was out of reach for {} of the samples{rest}.", percent(out_of_reach))
        };
        let tolerances = self.findings.rows.iter().filter(|row| !row.rival).filter_map(|row| details(row).tolerance);
        Block::Text(Vec::from_iter(tolerances.map(sentence)).join("\n"))
    }

    fn pdebench(&self) -> Block {
        let columns: [Column<'_>; _] = [
            ("PDEBench's", &|row| Some(row.label.clone())),
            ("RMSE", &|row| score(row, |scores| Some(scores.rmse))),
            ("nRMSE", &|row| score(row, |scores| scores.nrmse)),
            ("cRMSE", &|row| score(row, |scores| Some(scores.crmse))),
            ("max", &|row| score(row, |scores| Some(scores.max_error))),
            ("bRMSE", &|row| score(row, |scores| Some(scores.brmse))),
            ("fRMSE low", &|row| score(row, |scores| scores.frmse_low)),
            ("mid", &|row| score(row, |scores| scores.frmse_mid)),
            ("high", &|row| score(row, |scores| scores.frmse_high)),
        ];
        print::columns(self.findings.rows.iter(), &columns)
    }

    fn the_well(&self) -> Block {
        let rows = self.findings.rows.iter();
        let channels = rows.clone().find_map(|row| details(row).scores.as_ref()).map(|scores| &scores.channels[..]);
        let channels = channels.filter(|channels| channels.len() > 1).unwrap_or_default();
        let of_channel = |channel: usize| move |row: &Row| score(row, |scores| scores.channels[channel].vrmse);
        let cells = Vec::from_iter((0..channels.len()).map(of_channel));
        let mut columns: Vec<Column<'_>> =
            vec![("The Well's", &|row| Some(row.label.clone())), ("VRMSE", &|row| score(row, |scores| scores.vrmse))];
        columns.extend(channels.iter().zip(&cells).map(|(channel, cell)| -> Column<'_> { (&channel.name, cell) }));
        print::columns(rows, &columns)
    }

    fn physical(&self) -> Option<Block> {
        let rows = self.findings.rows.iter();
        let gas = |row: &Row| details(row).physical.gas;
        let names = BTreeSet::from_iter(rows.clone().flat_map(|row| details(row).physical.drifts.keys()));
        let drift = |name: &String| {
            let own = name.clone();
            (format!("{name} drift"), move |row: &Row| Some(format!("{:.1e}", details(row).physical.drifts.get(&own)?)))
        };
        let drifts = Vec::from_iter(names.into_iter().map(drift));
        let fixed: [Column<'_>; _] = [
            ("worst of any frame", &|row| Some(row.label.clone())),
            ("density", &|row| Some(format!("{:.3}", gas(row)?.min_density))),
            ("pressure", &|row| Some(format!("{:.3}", gas(row)?.min_pressure))),
            ("mass drift", &|row| Some(format!("{:.1e}", gas(row)?.mass_drift))),
            ("energy drift", &|row| Some(format!("{:.1e}", gas(row)?.energy_drift))),
            ("values at a bound, in all", &|row| Some(details(row).physical.at_bounds?.to_string())),
        ];
        let mut columns = fixed.to_vec();
        columns.extend(drifts.iter().map(|(heading, cell)| -> Column<'_> { (heading, cell) }));
        Some(print::columns(rows, &columns)).filter(|table| matches!(table, Block::Table(lines) if lines[0].len() > 1))
    }

    fn savings(&self) -> Vec<Block> {
        if !self.findings.rows.iter().any(|row| row.strategy.is_adaptive()) || self.savings.is_empty() {
            return Vec::new();
        }
        let times = |ratio: Option<f64>| ratio.map(|ratio| format!("{ratio:.2}x"));
        let columns: [Column<'_, Saving>; _] = [
            ("baseline", &|saving| Some(saving.baseline.clone())),
            ("cheapest match", &|saving| Some(optional(saving.adaptive.clone()))),
            ("fewer FLOPs", &|saving| times(saving.total_flops_ratio)),
            ("in refinement", &|saving| times(saving.refine_flops_ratio)),
            ("holds", &|saving| Some(if saving.found.as_ref()?.holds { "yes" } else { "no" }.into())),
        ];
        let caution = "These baselines share the weights, which flatters adaptivity. Add specialists with --against.";
        let is_alone = !self.findings.rows.iter().any(|row| row.rival);
        [print::columns(self.savings.iter(), &columns)]
            .into_iter()
            .chain(is_alone.then(|| Block::Text(caution.into())))
            .collect()
    }
}

impl Diagnosis {
    fn text(&self) -> String {
        let held = |part: &Concentration| {
            format!("the worst {} of the patches hold {}", percent(part.patches), percent(part.error))
        };
        let mut lines =
            vec![format!("Of the base's squared error, {}.", self.concentration.each_ref().map(held).join(", and "))];
        let rhos =
            Vec::from_iter(self.spearman.iter().filter_map(|one| Some(format!("{} {:.2}", one.policy, one.rho?))));
        lines.extend(
            (!rhos.is_empty()).then(|| format!("Spearman's rho with the patches' true errors: {}.", rhos.join(", "))),
        );
        lines.extend(self.residual_ratio.map(|ratio| {
            let verdict = if ratio < MAX_USEFUL_RATIO { "can" } else { "cannot be expected to" };
            format!("The truth has {} times the residual of the base, so descent {verdict} help.", significant(ratio))
        }));
        lines.extend(self.decay_rate.map(|rate| match rate > 0.0 {
            true => format!(
                "Uniform steps lower the error as (1 + K)^-{rate:.2}. At that rate, with the true errors known:"
            ),
            false => "Uniform steps do not lower the error, so no allocation of them is expected to.".into(),
        }));
        lines.extend(self.theory.iter().map(|&Expected { budget, uniform, adaptive }| {
            format!(
                "  b={budget} leaves {} of the base's error if spread evenly, and {} at best",
                percent(uniform),
                percent(adaptive)
            )
        }));
        lines.join("\n")
    }
}

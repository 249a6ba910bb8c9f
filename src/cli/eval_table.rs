//! What `atca eval` prints.

use serde::Serialize;

use super::print::{self, optional, percent, significant};
use super::rivalry::Rivalry;
use crate::measure::eval::{Row, Saving, Tolerance};
use crate::measure::record::Setting;
use crate::measure::residual_ratio::MAX_USEFUL_RATIO;
use crate::measure::scores::Summary;
use crate::measure::theory::Expected;

#[derive(Serialize)]
pub struct Findings {
    #[serde(flatten)]
    pub setting: Setting,
    pub test_samples: usize,
    pub trajectories: usize,
    pub spearman: Vec<Correlation>,
    pub concentration: [Concentration; 2],
    /// The residual's norm at the truth over that at the base's prediction.
    pub residual_ratio: Option<f64>,
    pub decay_rate: Option<f64>,
    pub theory: Vec<Expected>,
    pub savings: Vec<Saving>,
    #[serde(flatten)]
    pub rivalry: Rivalry,
    pub warnings: Vec<String>,
    pub rows: Vec<Row>,
}

#[derive(Serialize)]
pub struct Correlation {
    pub policy: String,
    pub rho: Option<f64>,
}

/// The worst share of the `patches` holds this share of the squared `error`.
#[derive(Serialize)]
pub struct Concentration {
    pub patches: f64,
    pub error: f64,
}

type Labelled<'a> = (&'a String, &'a Option<Summary>);

/// The metrics of PDEBench and of The Well, for each labelled row.
pub fn scores<'a>(rows: impl Iterator<Item = Labelled<'a>> + Clone) -> String {
    format!("{}\n\n{}", pdebench(rows.clone()), by_channel(rows))
}

fn by_channel<'a>(rows: impl Iterator<Item = Labelled<'a>> + Clone) -> String {
    let channels = rows.clone().find_map(|(_, scores)| scores.as_ref()).map_or(&[][..], |scores| &scores.channels);
    let names = if channels.len() > 1 { Vec::from_iter(channels.iter().map(|one| one.name.clone())) } else { vec![] };
    let header = [&["The Well's".to_owned(), "VRMSE".to_owned()], &names[..]].concat();
    let line = |(label, scores): Labelled<'_>| {
        let of_channel = |channel: usize| scores.as_ref()?.channels[channel].vrmse;
        let figures = [scores.as_ref().and_then(|one| one.vrmse)].into_iter().chain((0..names.len()).map(of_channel));
        let cells = figures.map(|figure| optional(figure.map(|figure| format!("{figure:.2e}"))));
        [label.clone()].into_iter().chain(cells).collect()
    };
    let table = print::table(&Vec::from_iter([header].into_iter().chain(rows.map(line))), 1);
    let caution = "The relative L2 error adds the channels up in their own units, so the largest leads it. VRMSE and \
                   the increment error weigh each by its own size.";
    if names.is_empty() { table } else { format!("{table}\n{caution}") }
}

fn pdebench<'a>(rows: impl Iterator<Item = Labelled<'a>>) -> String {
    let header = ["PDEBench's", "RMSE", "nRMSE", "cRMSE", "max", "bRMSE", "fRMSE low", "mid", "high"].map(String::from);
    let line = |(label, scores): (&String, &Option<Summary>)| {
        let figures = scores.as_ref().map_or([None; 8], |one| {
            let [rmse, crmse, max_error, brmse] = [one.rmse, one.crmse, one.max_error, one.brmse].map(Some);
            [rmse, one.nrmse, crmse, max_error, brmse, one.frmse_low, one.frmse_mid, one.frmse_high]
        });
        let cells = figures.map(|figure| optional(figure.map(|figure| format!("{figure:.2e}"))));
        [label.clone()].into_iter().chain(cells).collect()
    };
    print::table(&Vec::from_iter([header.to_vec()].into_iter().chain(rows.map(line))), 1)
}

impl Findings {
    pub fn text(&self) -> String {
        let heading = format!(
            "{}\nError is the mean relative L2 over {} pairs of {} trajectories. \
             Intervals are 95%, and FLOPs are of one sample.",
            print::heading(&self.setting, None),
            self.test_samples,
            self.trajectories
        );
        let tolerances =
            self.rows.iter().filter_map(|row| row.tolerance).map(|Tolerance { requested, out_of_reach, met }| {
                let rest = met.map_or(String::new(), |met| format!(", and met on {} of the others", percent(met)));
                format!(
                    "The tolerance {requested} was out of reach for {} of the samples{rest}.",
                    percent(out_of_reach)
                )
            });
        let scores = scores(self.rows.iter().map(|row| (&row.label, &row.scores)));
        let rivalry = self.rivalry.text();
        let tolerances = Vec::from_iter(tolerances).join("\n");
        let paragraphs = [heading, self.table(), tolerances, scores, self.diagnosis(), self.verdict(), rivalry];
        Vec::from_iter(paragraphs.into_iter().filter(|text| !text.is_empty())).join("\n\n")
    }

    fn table(&self) -> String {
        let (unit, size) = print::flop_unit(self.rows.iter().map(|row| row.total_flops as u64).max().unwrap_or(0));
        let (refine, total) = (format!("refine {unit}"), format!("total {unit}"));
        let header =
            ["mode", "steps", "error %", "interval", "% of base", "interval", &refine, &total, "% of increment"]
                .map(String::from);
        let hundredths = |share: f64| significant(100.0 * share);
        let interval = |ends: Option<[f64; 2]>| optional(ends.map(|ends| ends.map(hundredths).join(" to ")));
        let line = |row: &Row| {
            vec![
                row.label.clone(),
                format!("{:.2}", row.budget),
                hundredths(row.error),
                interval(row.error_interval),
                hundredths(row.share_of_base),
                interval(row.share_interval),
                significant(row.refine_flops / size),
                significant(row.total_flops / size),
                optional(row.increment_error.map(hundredths)),
            ]
        };
        print::table(&Vec::from_iter([header.to_vec()].into_iter().chain(self.rows.iter().map(line))), 1)
    }

    fn diagnosis(&self) -> String {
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

    fn verdict(&self) -> String {
        let line = |saving: &Saving| {
            let Some(adaptive) = &saving.adaptive else {
                return format!("  {}: no budget here matches it", saving.baseline);
            };
            let [refine, total] = [saving.refine_flops_ratio, saving.total_flops_ratio]
                .map(|ratio| optional(ratio.map(|r| format!("{r:.2}x"))));
            format!("  {}: {adaptive}, refinement {refine}, total {total}", saving.baseline)
        };
        let mut lines =
            vec!["The cheapest budget with no more error, and the baseline's FLOPs over its own:".to_owned()];
        lines.extend(self.savings.iter().map(line));
        if !self.rivalry.has_rivals() {
            lines.push(
                "These baselines share the weights, which flatters adaptivity. Add specialists with --against.".into(),
            );
        }
        lines.join("\n")
    }
}

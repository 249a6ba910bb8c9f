//! What commands print: results on stdout; notes and progress on stderr.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::backend::Ceilings;
use crate::error::{Error, Result};
use crate::measure::figures::Block;
pub use crate::measure::figures::{flop_unit, precise_percent, significant};
use crate::measure::record::{Row, Setting};

/// A command's result, for people and for scripts.
pub struct Report {
    pub text: String,
    pub json: serde_json::Value,
    /// Set where the result is worth printing although the command failed.
    pub failure: Option<Error>,
}

impl Report {
    pub fn new(text: String, json: serde_json::Value) -> Self {
        Self { text, json, failure: None }
    }
}

/// Writes a line to stdout. A reader such as `head` may stop early, which is no error.
pub fn line(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => Err(Error::io("stdout".as_ref())(cause)),
        _ => Ok(()),
    }
}

/// Writes `label: message` to stderr. A closed stderr is no reason to stop.
pub fn aside(label: &str, message: impl Display) {
    let _ = writeln!(std::io::stderr(), "{label}: {}", plain(&message.to_string()));
}

/// Spells out control characters, so that a name in a file cannot break a line or command the terminal.
pub fn plain(text: &str) -> String {
    let spell = |letter: char| if letter.is_control() { letter.escape_default().collect() } else { letter.to_string() };
    text.chars().map(spell).collect()
}

/// A bar on stderr, drawn only on a terminal and erased when it is dropped.
pub fn progress(activity: &'static str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}, {eta} left").expect("a valid template");
    ProgressBar::new(total).with_style(style).with_message(activity).with_finish(ProgressFinish::AndClear)
}

/// Shows the progress of one stage of a command, which reports the share of its work that is done.
pub fn stage<T>(activity: &'static str, work: impl FnOnce(&dyn Fn(f64)) -> T) -> T {
    let bar = progress(activity, 100);
    bar.tick();
    work(&|share| bar.set_position((100.0 * share) as u64))
}

/// Lines up cells in columns. The first `left_aligned` columns hold text, the rest numbers.
pub fn table(rows: &[Vec<String>], left_aligned: usize) -> String {
    let rows = Vec::from_iter(rows.iter().map(|row| Vec::from_iter(row.iter().map(|cell| plain(cell)))));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
            if column < left_aligned { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// A heading, and the cell that a row has under it, if any.
pub type Column<'a, T = Row> = (&'a str, &'a dyn Fn(&T) -> Option<String>);

/// Makes a table of the columns in which some row has a cell.
pub fn columns<'a, T: 'a>(rows: impl Iterator<Item = &'a T> + Clone, columns: &[Column<'_, T>]) -> Block {
    let filled = Vec::from_iter(columns.iter().filter(|(_, cell)| rows.clone().any(|row| cell(row).is_some())));
    let header = filled.iter().map(|(heading, _)| heading.to_string()).collect();
    let lines = rows.map(|row| filled.iter().map(|(_, cell)| optional(cell(row))).collect());
    Block::Table([header].into_iter().chain(lines).collect())
}

/// Sets blocks for a terminal, with an empty line between them.
pub fn blocks(blocks: &[Block]) -> String {
    let set = |block: &Block| match block {
        Block::Text(text) => text.clone(),
        Block::Table(lines) => table(lines, 1),
    };
    Vec::from_iter(blocks.iter().map(set).filter(|text| !text.is_empty())).join("\n\n")
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

pub fn optional(cell: Option<String>) -> String {
    cell.unwrap_or("-".into())
}

/// Sides as in 128x128.
pub fn sides(lengths: &[usize]) -> String {
    Vec::from_iter(lengths.iter().map(usize::to_string)).join("x")
}

/// Two lines on what ran and where.
pub fn heading(setting: &Setting, ceilings: Option<Ceilings>) -> String {
    let Setting { model, grid, patch, halo, precision, hardware, .. } = setting;
    let kind = halo.map_or("coupled".into(), |halo| format!("isolated, halo {halo}"));
    let patches = patch.as_ref().map_or(String::new(), |patch| format!(" in patches of {}, {kind}", sides(patch)));
    let peaks = ceilings.map_or(String::new(), |Ceilings { flops, bytes }| {
        format!("; measured peaks {} GFLOP/s and {} GB/s", significant(flops / 1e9), significant(bytes / 1e9))
    });
    format!("{model}, {} cells{patches}\n{}, {precision}{peaks}", sides(grid), hardware.name)
}

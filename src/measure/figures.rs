//! Numbers as tables and charts show them.

/// A part of what a command says, in a form that a terminal, Markdown and a page can each set.
#[derive(Clone)]
pub enum Block {
    /// One paragraph, of one line or several.
    Text(String),
    /// The first line is the header. The first column holds text, and the rest hold numbers.
    Table(Vec<Vec<String>>),
}

/// `value` to three significant digits, without an exponent.
pub fn significant(value: f64) -> String {
    let decimals = if value != 0.0 { (2.0 - value.abs().log10().floor()).clamp(0.0, 9.0) as usize } else { 0 };
    format!("{value:.decimals$}")
}

/// Formats a share with three significant digits.
pub fn precise_percent(share: f64) -> String {
    format!("{}%", significant(100.0 * share))
}

/// The name and the size of the unit in which to show FLOPs up to `largest`.
pub fn flop_unit(largest: u64) -> (&'static str, f64) {
    if largest >= 1_000_000_000 { ("GFLOP", 1e9) } else { ("MFLOP", 1e6) }
}

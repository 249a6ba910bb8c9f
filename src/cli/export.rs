//! Tables as CSV and as Markdown. A name from a user's file stays text in both.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::{Map, Value};

/// One line for each record, with a column for each field. A list is one cell, with spaces between its values.
pub fn csv(sink: impl Write, records: &[impl Serialize]) -> io::Result<()> {
    let records: Vec<Map<String, Value>> = serde_json::from_value(serde_json::to_value(records)?)?;
    let mut writer = csv::Writer::from_writer(sink);
    records.first().map_or(Ok(()), |first| writer.write_record(first.keys()))?;
    records.iter().try_for_each(|record| writer.write_record(record.values().map(cell)))?;
    writer.flush()
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        // A spreadsheet would run such text as a formula.
        Value::String(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => format!("'{text}"),
        Value::String(text) => text.clone(),
        Value::Array(values) => Vec::from_iter(values.iter().map(cell)).join(" "),
        other => other.to_string(),
    }
}

/// Text that Markdown shows as it is, on one line.
pub fn markdown_text(text: &str) -> String {
    let escaped = text.chars().map(|letter| match letter {
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '#' | '&' | '~' | '$' => format!("\\{letter}"),
        letter if letter.is_control() => " ".into(),
        letter => letter.into(),
    });
    escaped.collect()
}

/// The first line is the header. The first column holds text, the rest numbers.
pub fn markdown_table(lines: &[Vec<String>]) -> String {
    let line = |cells: &Vec<String>| {
        format!("| {} |\n", Vec::from_iter(cells.iter().map(|cell| markdown_text(cell))).join(" | "))
    };
    let rule = format!("|---|{}\n", "--:|".repeat(lines[0].len() - 1));
    line(&lines[0]) + &rule + &String::from_iter(lines[1..].iter().map(line))
}

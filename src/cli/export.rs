//! Tables as CSV and as Markdown. A name from a user's file stays text in both.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::{Map, Value};

use crate::measure::figures::Block;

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
fn markdown_text(text: &str) -> String {
    let escaped = text.chars().map(|letter| match letter {
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '#' | '&' | '~' | '$' => format!("\\{letter}"),
        letter if letter.is_control() => " ".into(),
        letter => letter.into(),
    });
    escaped.collect()
}

/// Each line of a text becomes an item of a list.
pub fn markdown(blocks: &[Block]) -> String {
    let line = |cells: &Vec<String>| {
        format!("| {} |\n", Vec::from_iter(cells.iter().map(|cell| markdown_text(cell))).join(" | "))
    };
    let set = |block: &Block| match block {
        Block::Text(text) => text.lines().map(|line| format!("- {}\n", markdown_text(line))).collect(),
        Block::Table(lines) => {
            let rule = format!("|---|{}\n", "--:|".repeat(lines[0].len() - 1));
            line(&lines[0]) + &rule + &String::from_iter(lines[1..].iter().map(line))
        }
    };
    Vec::from_iter(blocks.iter().map(set).filter(|text| !text.is_empty())).join("\n")
}

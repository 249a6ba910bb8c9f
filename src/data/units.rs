//! Units as files spell them. Those of time and of length convert, and any others are only the same or different.

use std::collections::BTreeMap;

use crate::model::magnitude::shown;

/// The spellings of each unit in the singular, with its symbol first, and its size in seconds.
const TIMES: [(&[&str], f64); 8] = [
    (&["ns", "nanosecond"], 1e-9),
    (&["us", "µs", "microsecond"], 1e-6),
    (&["ms", "millisecond", "msec"], 1e-3),
    (&["s", "second", "sec"], 1.0),
    (&["min", "minute"], 60.0),
    (&["h", "hour", "hr"], 3600.0),
    (&["d", "day"], 86_400.0),
    (&["week"], 604_800.0),
];
/// Likewise, in metres.
const LENGTHS: [(&[&str], f64); 5] = [
    (&["um", "µm", "micrometre", "micrometer", "micron"], 1e-6),
    (&["mm", "millimetre", "millimeter"], 1e-3),
    (&["cm", "centimetre", "centimeter"], 1e-2),
    (&["m", "metre", "meter"], 1.0),
    (&["km", "kilometre", "kilometer"], 1e3),
];
const OTHERS: [&[&str]; 6] = [
    &["K", "kelvin", "degk"],
    &["degC", "°C", "celsius", "degree_c", "degrees_c", "degree_celsius", "degrees_celsius"],
    &["degree", "deg", "degree_east", "degrees_east", "degree_north", "degrees_north"],
    &["Pa", "pascal"],
    &["kg", "kilogram"],
    &["1", "none", "dimensionless", "unitless"],
];

/// The unit of a time coordinate, without the epoch that the CF conventions add, as in "hours since 2020-01-01".
pub fn without_epoch(units: &str) -> &str {
    units.split_once(" since ").map_or(units, |(unit, _)| unit).trim()
}

/// How many of the unit `to` make one of `from`, if both measure the same thing.
pub fn factor(from: &str, to: &str) -> Option<f64> {
    let size = |table: &[(&[&str], f64)], unit: &str| {
        table.iter().find(|(spellings, _)| is_spelt(unit, spellings)).map(|&(_, size)| size)
    };
    let ratio = |table| Some(size(table, from)? / size(table, to)?);
    ratio(&TIMES[..]).or(ratio(&LENGTHS[..])).or((powers(from) == powers(to)).then_some(1.0))
}

/// A symbol's case matters, as between mm and Mm, and a word's does not.
fn is_spelt(unit: &str, spellings: &[&str]) -> bool {
    let word = unit.to_lowercase();
    let is = |known: &&str| unit == *known || known.len() > 2 && (word == *known || word == format!("{known}s"));
    spellings.iter().any(is)
}

/// The power of each symbol in a product such as `m/s`, `m s-1` or `m s**-1`.
fn powers(unit: &str) -> BTreeMap<String, i32> {
    let known = TIMES.iter().chain(&LENGTHS).map(|(spellings, _)| *spellings).chain(OTHERS);
    let mut powers = BTreeMap::new();
    for (part, text) in unit.replace("**", "").replace('^', "").split('/').enumerate() {
        for term in text.split([' ', '*', '.', '·', '(', ')']).filter(|term| !term.is_empty()) {
            let name = term.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '-');
            // A bare number is a factor, and has no power.
            let (name, power) =
                if name.is_empty() { (term, 1) } else { (name, term[name.len()..].parse().unwrap_or(1)) };
            let symbol = known.clone().find(|spellings| is_spelt(name, spellings)).map_or(name, |found| found[0]);
            let total: &mut i32 = powers.entry(symbol.to_owned()).or_default();
            *total = if part == 0 { total.saturating_add(power) } else { total.saturating_sub(power) };
        }
    }
    powers.retain(|symbol, power| symbol != "1" && *power != 0);
    powers
}

/// A number and its unit if it has one, for a message.
pub fn quantity(value: f64, unit: Option<&str>) -> String {
    let value = shown(rounded(value));
    unit.map_or(value.clone(), |unit| format!("{value} {unit}"))
}

/// Rounds to six digits, so that the f32 nearest to 0.05 gives 0.05.
pub fn rounded(value: f64) -> f64 {
    format!("{value:.5e}").parse().expect("a printed number")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_unit_agree_and_other_units_do_not() {
        let cases = [
            ("m/s", "m s-1", Some(1.0)),
            ("m s**-1", "metres/second", Some(1.0)),
            ("kg/(m s^2)", "kg m-1 s-2", Some(1.0)),
            ("Kelvin", "K", Some(1.0)),
            ("Days", "h", Some(24.0)),
            ("km", "meters", Some(1e3)),
            ("K", "degC", None),
            ("ms", "m", None),
            ("1e-3", "1", None),
            ("km/h", "m/s", None),
        ];
        for (from, to, expected) in cases {
            assert_eq!(factor(from, to), expected, "{from} to {to}");
        }
    }
}

//! Which part of a file is meant, and how to read it. Every command takes these flags, and so does Python.

use std::ops::Range;
use std::str::FromStr;

use clap::builder::RangedU64ValueParser;
use clap::{Args, FromArgMatches};

use super::axes::Axes;
use crate::domain::InputLayout;
use crate::error::{Error, Result};

const HEADING: &str = "Reading a data file";

/// The flags that choose from a data file. The default is all of it, as its layout says.
#[derive(Args, Clone, Debug, Default, PartialEq)]
#[command(about = None, long_about = None)]
pub struct Selection {
    /// The arrays to read, joined as channels [default: those of the file's layout, or its only field]
    #[arg(long, help_heading = HEADING, value_delimiter = ',', value_name = "NAME,..")]
    pub(crate) variable: Vec<String>,
    /// The arrays that hold a steady problem's solution
    #[arg(long, help_heading = HEADING, value_delimiter = ',', value_name = "NAME,..")]
    pub(crate) target: Vec<String>,
    /// The arrays that a model reads anew at each frame, and does not predict [default: as the model file says]
    #[arg(long, help_heading = HEADING, value_delimiter = ',', value_name = "NAME,..")]
    pub(crate) forcing: Vec<String>,
    /// The arrays that a model predicts, and does not read [default: as the model file says]
    #[arg(long, help_heading = HEADING, value_delimiter = ',', value_name = "NAME,..")]
    pub(crate) diagnostic: Vec<String>,
    /// A letter for each axis, of s(ample), t(ime), c(hannel), x, y and z; one word for all arrays, or one for each
    #[arg(long, help_heading = HEADING, value_delimiter = ',', value_name = "stcxy,..")]
    pub(crate) axes: Vec<Axes>,
    /// The first N samples, or those from A up to B; a negative number counts from the end
    #[arg(long, help_heading = HEADING, value_name = "N|A:B", allow_hyphen_values = true)]
    pub(crate) samples: Option<Span>,
    /// The first N frames, or those from A up to B
    #[arg(long, help_heading = HEADING, value_name = "N|A:B", allow_hyphen_values = true)]
    pub(crate) frames: Option<Span>,
    /// Take every Nth of those frames
    #[arg(long, help_heading = HEADING, value_name = "N", value_parser = positive())]
    pub(crate) time_stride: Option<usize>,
    /// Take every Nth cell along each axis of the grid
    #[arg(long, help_heading = HEADING, value_name = "N", value_parser = positive())]
    pub(crate) space_stride: Option<usize>,
    /// Give the model the last N frames as its channels, oldest first [default: as the model file says]
    #[arg(long, help_heading = HEADING, value_name = "N", value_parser = positive())]
    pub(crate) history: Option<usize>,
    /// The last N channels never change, and the model gets them once [default: as the model file says]
    #[arg(long = "static", help_heading = HEADING, value_name = "N")]
    pub(crate) statics: Option<usize>,
    /// An equation parameter, such as nu=0.003 [default: the file's]
    #[arg(long, help_heading = HEADING, value_name = "NAME=VALUE")]
    pub(crate) param: Vec<Assignment>,
    /// Go on, with a warning, where the data is not what the model was trained for
    #[arg(long, help_heading = HEADING)]
    pub(crate) regardless: bool,
}

pub fn positive() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=u32::MAX.into())
}

impl Selection {
    /// Parses the flags as they are typed, such as `["--samples=:100", "--axes", "sxt"]`.
    pub fn parse(flags: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        let command = Self::augment_args(clap::Command::new("selection").no_binary_name(true).disable_help_flag(true));
        let matches = command.try_get_matches_from(flags.into_iter().map(Into::into));
        matches.and_then(|matches| Self::from_arg_matches(&matches)).map_err(|cause| {
            let cause = cause.to_string();
            Error::Input(cause.lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned())
        })
    }

    pub(super) fn input_layout(&self) -> InputLayout {
        InputLayout { history: self.history.unwrap_or(1), statics: self.statics.unwrap_or(0) }
    }

    /// The N of `--samples N`, where there is no file and so the other flags mean nothing.
    pub(crate) fn count_alone(&self, remedy: &str) -> Result<Option<usize>> {
        let alone = *self == Self { samples: self.samples, regardless: self.regardless, ..Self::default() };
        match self.samples {
            None if alone => Ok(None),
            Some(Span { start: 0, end: Some(count @ 1..) }) if alone => Ok(Some(count as usize)),
            _ => Err(Error::Input(format!(
                "of the flags that read a file, only --samples N works without one; {remedy}"
            ))),
        }
    }
}

/// `N` or `A:B`, as in Python: either end may be left out, or be negative to count from the end.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Span {
    start: i64,
    end: Option<i64>,
}

impl Span {
    /// The indices that it takes from this many.
    pub fn within(self, length: usize) -> Range<usize> {
        let place = |index: i64| match index.unsigned_abs() as usize {
            distance if index < 0 => length.saturating_sub(distance),
            distance => distance.min(length),
        };
        place(self.start)..self.end.map_or(length, place)
    }
}

impl FromStr for Span {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let index = |text: &str| if text.is_empty() { Some(None) } else { text.parse().ok().map(Some) };
        let parsed = match text.split_once(':') {
            Some((start, end)) => index(start).zip(index(end)),
            None => text.parse().ok().filter(|&count| count > 0).map(|count| (None, Some(count))),
        };
        let (start, end) = parsed.ok_or("write a count from 1 up, or a range such as 10:20, 10: or -5:")?;
        Ok(Self { start: start.unwrap_or(0), end })
    }
}

/// `NAME=VALUE`.
#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    pub name: String,
    pub value: f64,
}

impl FromStr for Assignment {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = text.split_once('=').and_then(|(name, value)| Some((name.trim(), value.trim().parse().ok()?)));
        parsed
            .map(|(name, value)| Self { name: name.to_owned(), value })
            .ok_or("write a name and a number, as in nu=0.003")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_takes_what_python_would() {
        for (text, taken) in [("3", 0..3), ("30", 0..10), ("2:5", 2..5), ("4:", 4..10), ("-3:", 7..10), (":-1", 0..9)] {
            assert_eq!(Selection::parse(["--samples", text]).unwrap().samples.unwrap().within(10), taken, "{text}");
        }
        for text in ["0", "-3", "", "1:2:3", "a:"] {
            assert!(Selection::parse([format!("--frames={text}")]).unwrap_err().to_string().contains("--frames"));
        }
    }
}

//! NetCDF's conventions for what a stored number stands for. HDF5 files follow them too.

use std::ops::Range;

use super::{Attribute, Attributes};

/// What NetCDF leaves in a value that is never written, unless the variable has a `_FillValue`. Bytes have none.
const DEFAULT_FILLS: [(&str, f64); 8] = [
    ("int16", -32_767.0),
    ("uint16", 65_535.0),
    ("int32", -2_147_483_647.0),
    ("uint32", 4_294_967_295.0),
    ("int64", -9_223_372_036_854_775_806.0),
    ("uint64", 18_446_744_073_709_551_614.0),
    ("float32", 9.969_209_968_386_869e36),
    ("float64", 9.969_209_968_386_869e36),
];

/// A value is `stored × scale_factor + add_offset`, or is missing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Packing {
    scale: Option<f64>,
    offset: Option<f64>,
    /// The stored numbers that mark a missing value.
    holes: Vec<f64>,
    /// The range that the stored bits really cover, where `_Unsigned` overrides the sign of their type.
    wrapped: Option<Range<f64>>,
}

impl Packing {
    /// The error names an attribute that cannot be applied.
    pub fn new(attributes: &Attributes, dtype: &str, is_netcdf: bool) -> Result<Self, String> {
        let numbers = |name: &str| match attributes.get(name) {
            None => Ok(Vec::new()),
            Some(Attribute::Numbers(values)) => Ok(values.clone()),
            Some(Attribute::Texts(texts)) => {
                let parse = |text: &String| text.trim().parse().map_err(|_| format!("its `{name}` is not a number"));
                texts.iter().map(parse).collect()
            }
        };
        let single = |name: &str| match numbers(name)?[..] {
            [] => Ok(None),
            [value] => Ok(Some(value)),
            _ => Err(format!("its `{name}` has several values")),
        };

        let mut holes = numbers("_FillValue")?;
        if holes.is_empty() && is_netcdf {
            holes.extend(DEFAULT_FILLS.iter().filter(|(name, _)| *name == dtype).map(|&(_, fill)| fill));
        }
        holes.extend(numbers("missing_value")?);
        // The attribute may be more precise than the values that it marks.
        for hole in &mut holes {
            *hole = match dtype {
                "float16" => half::f16::from_f64(*hole).into(),
                "float32" => f64::from(*hole as f32),
                _ => *hole,
            };
        }
        holes.retain(|hole| !hole.is_nan());

        let bits = dtype.trim_start_matches('u').strip_prefix("int").and_then(|bits| bits.parse().ok());
        let unsigned = attributes.get("_Unsigned").and_then(Attribute::text);
        let wrapped = bits.zip(unsigned).map(|(bits, unsigned)| {
            let count = 2_f64.powi(bits);
            if unsigned.eq_ignore_ascii_case("true") { 0.0..count } else { -count / 2.0..count / 2.0 }
        });
        Ok(Self { scale: single("scale_factor")?, offset: single("add_offset")?, holes, wrapped })
    }

    pub fn has_holes(&self) -> bool {
        !self.holes.is_empty()
    }

    /// A missing value becomes NaN.
    pub fn unpack(&self, stored: f64) -> f64 {
        let number = match &self.wrapped {
            Some(range) if stored < range.start => stored + (range.end - range.start),
            Some(range) if stored >= range.end => stored - (range.end - range.start),
            _ => stored,
        };
        if self.holes.iter().any(|&hole| hole == stored || hole == number) {
            return f64::NAN;
        }
        let scaled = self.scale.map_or(number, |scale| number * scale);
        self.offset.map_or(scaled, |offset| scaled + offset)
    }
}

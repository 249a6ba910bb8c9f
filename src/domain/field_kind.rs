//! The shape of a field.

use crate::error::{Result, ensure};

/// What a field must look like.
#[derive(Clone, Copy)]
pub struct FieldKind {
    /// The channels of one input.
    pub channels: usize,
    /// The axes of its grid.
    pub dimensions: usize,
}

impl FieldKind {
    /// Restores the axes of length one that `shape` leaves out of `[*leading, channel, *space]`.
    /// Leading axes are taken to be left out from the front.
    pub fn full_shape(self, shape: &[usize], leading: &[&str]) -> Result<Vec<usize>> {
        let refuse = || {
            let space = ["x", "y", "z"][..self.dimensions].join(", ");
            let leading = leading.join(", ");
            let channels = self.channels;
            crate::Error::Input(format!(
                "the shape {shape:?} is not [{leading}, channel, {space}] with {channels} channel{}; \
                 only axes of length one may be left out",
                if channels == 1 { "" } else { "s" }
            ))
        };
        ensure!(!shape.contains(&0), Input, "the shape {shape:?} holds no values");
        let (outer, space) = shape.split_at(shape.len().checked_sub(self.dimensions).ok_or_else(refuse)?);
        let outer = match outer.split_last() {
            Some((&channels, outer)) if channels == self.channels => outer,
            _ if self.channels == 1 => outer,
            _ => return Err(refuse()),
        };
        let missing = leading.len().checked_sub(outer.len()).ok_or_else(refuse)?;
        Ok([&vec![1; missing], outer, &[self.channels], space].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_of_length_one_may_be_left_out() {
        type Shape = &'static [usize];
        let cases: [(usize, usize, Shape, Option<Shape>); 11] = [
            (1, 1, &[256], Some(&[1, 1, 256])),
            (1, 1, &[1, 256], Some(&[1, 1, 256])),
            (1, 1, &[5, 256], Some(&[5, 1, 256])),
            (1, 1, &[5, 1, 256], Some(&[5, 1, 256])),
            (1, 1, &[5, 2, 256], None),
            (1, 1, &[0, 256], None),
            (1, 1, &[], None),
            (3, 2, &[3, 8, 9], Some(&[1, 3, 8, 9])),
            (3, 2, &[3, 3, 8, 9], Some(&[3, 3, 8, 9])),
            (3, 2, &[8, 9], None),
            (3, 2, &[2, 8, 9, 3], None),
        ];
        for (channels, dimensions, shape, full) in cases {
            let found = FieldKind { channels, dimensions }.full_shape(shape, &["sample"]).ok();
            assert_eq!(found.as_deref(), full, "{shape:?}");
        }
    }
}

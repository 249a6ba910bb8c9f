//! Packs the patches of a whole batch deepest first, so that those still active at a step are a prefix.

/// The packed schedule. Patches are numbered across the batch, and a row is a place in the packing.
pub struct Packing<'a> {
    /// The patch in each row. Patches of equal depth keep their order.
    pub order: &'a mut [u32],
    /// The row of each patch.
    pub rows: &'a mut [u32],
    /// For each step j, how many patches have a depth over j.
    pub counts: &'a mut [u32],
}

/// No depth may exceed the number of `counts`.
pub fn pack(depths: &[u32], packing: Packing<'_>) {
    let mut row = 0;
    for depth in (0..=packing.counts.len()).rev() {
        if let Some(count) = packing.counts.get_mut(depth) {
            *count = row;
        }
        for patch in (0..depths.len()).filter(|&patch| depths[patch] as usize == depth) {
            packing.order[row as usize] = patch as u32;
            packing.rows[patch] = row;
            row += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deep_patches_come_first_and_equal_ones_keep_their_order() {
        let (mut order, mut rows, mut counts) = ([0; 6], [0; 6], [9; 4]);
        pack(&[1, 0, 3, 1, 0, 2], Packing { order: &mut order, rows: &mut rows, counts: &mut counts });
        assert_eq!((order, rows, counts), ([2, 5, 0, 3, 1, 4], [2, 4, 0, 3, 5, 1], [4, 2, 1, 0]));
    }
}

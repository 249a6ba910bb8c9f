//! The launches that fill ghost cells and restore conserved sums.

use bytemuck::Zeroable;

use super::args::{BLOCK_SUM_BYTES, ConserveArgs, RemapArgs, RemapChannel, SUM_TOTALS, triple};
use super::encoder::Encoder;
use crate::compile::program::{Conserve, Remap};
use crate::domain::PatchGrid;
use crate::error::Result;

impl Encoder<'_> {
    pub(super) fn remap(&mut self, remap: &Remap) -> Result<()> {
        let channel = |(index, axis): (usize, &Option<usize>)| {
            let values = remap.values.each_ref().map(|side| side[index]);
            RemapChannel {
                values: values.map(|value| value.unwrap_or(0.0).to_bits()),
                sides_with_values: values.iter().rev().fold(0, |bits, value| bits << 1 | u32::from(value.is_some())),
                axis: axis.map_or(-1, |axis| axis as i32),
            }
        };
        let shape = remap.target.shape;
        let args = RemapArgs {
            source: self.at(remap.source.buffer),
            target: self.at(remap.target.buffer),
            origins: self.table(&remap.origins.concat())?,
            channels: self.table(&Vec::from_iter(remap.axes.iter().enumerate().map(channel)))?,
            extent: shape.extent.into(),
            source_sides: triple(remap.source.shape.extent),
            planes: (remap.samples * shape.channels) as i32,
            channel_count: shape.channels as i32,
        };
        self.launch_grid_stride("remap", remap.samples * shape.elements(), &args)
    }

    pub(super) fn conserve(&mut self, conserve: &Conserve) -> Result<()> {
        let extent = conserve.field.shape.extent;
        let slices = Conserve::slices(extent);
        let blocks = conserve.samples * slices;
        let sums = conserve.sums.len();
        let starts =
            Vec::from_iter((0..=sums).map(|sum| conserve.sums[..sum].iter().map(Vec::len).sum::<usize>() as i32));
        let totals = match conserve.sharing {
            Some(sharing) => self.at(sharing.buffer),
            None => self.workspace(sums * SUM_TOTALS * blocks * size_of::<f64>())?,
        };
        let grid = conserve.depths.map_or(PatchGrid::whole(extent), |(_, grid)| grid);
        let args = ConserveArgs {
            before: self.view(&conserve.before),
            field: self.view(&conserve.field),
            mask: conserve.mask.map_or(Zeroable::zeroed(), |mask| self.view(&mask)),
            depths: conserve.depths.map_or(0, |(depths, _)| self.at(depths)),
            terms: self.table(&conserve.sums.concat())?,
            starts: self.table(&starts)?,
            totals,
            grid: grid.into(),
            sums: sums as i32,
            slices: slices as i32,
            run: if extent[2].is_multiple_of(4) && grid.patch[2].is_multiple_of(4) { 4 } else { 1 },
        };
        if conserve.sharing.is_none_or(|sharing| !sharing.is_given) {
            self.launch("total_sums", sums * blocks, SUM_TOTALS * BLOCK_SUM_BYTES, &args)?;
        }
        if conserve.sharing.is_none_or(|sharing| sharing.is_given) {
            self.launch("spread_sums", blocks, SUM_TOTALS * BLOCK_SUM_BYTES, &args)?;
        }
        Ok(())
    }
}

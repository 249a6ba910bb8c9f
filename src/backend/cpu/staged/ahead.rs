//! What a thread fetches during a brick's product: the operands of its epilogue, and the next brick's inputs.

use super::Brick;
use super::plan::Cut;
use crate::backend::cpu::arena::Memory;
use crate::backend::cpu::fetch::{Fetcher, distinct_operands};
use crate::backend::cpu::parts::Parts;
use crate::compile::program::{Conv, FusedKernel, Layout};
use crate::domain::index_of;

pub fn operands(fetcher: &mut Fetcher, memory: &Memory<'_>, fused: &FusedKernel, brick: &Brick) {
    let margin = fused.tiles.walked_part(fused.shape.extent).0;
    let [planes, rows, columns] = &brick.reach.outputs;
    for tensor in distinct_operands(fused) {
        let view = memory.view(tensor);
        let streams = if tensor.layout == Layout::Planar { view.channels } else { 1 };
        for z in planes.clone() {
            for y in rows.clone() {
                let cell = index_of([z + margin[0], y + margin[1], columns.start + margin[2]], fused.shape.extent);
                for channel in 0..streams {
                    fetcher.add_cells(&view, [brick.reach.sample, cell, channel], columns.len());
                }
            }
        }
    }
}

pub fn inputs(fetcher: &mut Fetcher, memory: &Memory<'_>, conv: &Conv, cut: &Cut, parts: &Parts<'_>, brick: &Brick) {
    parts.for_each(&brick.reach, &mut |part| {
        let Some((sample, first)) = part.source else { return };
        let mut add = |tensor, channel| {
            let view = memory.view(tensor);
            part.for_each_line(cut.staged, conv.source.shape.extent, |_, distance| {
                fetcher.add_cells(&view, [sample, first + distance, channel], part.sides[2]);
            });
        };
        let Some(planar) = &conv.planar else { return add(&conv.source, 0) };
        for input in planar.channels.iter().filter(|input| !input.is_constant()) {
            add(&input.field, input.channel);
        }
    });
}

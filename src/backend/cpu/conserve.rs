//! Restores conserved sums: one pass finds each sum's defect and the room for it, and a second spreads the defect.
//!
//! Both take a line in pieces that stay in the L1 cache. A piece is summed in f32, and the pieces in f64 and in order.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::arena::{Memory, Shared, View};
use super::parallel_for;
use super::simd::{Isa, dot, update};
use crate::compile::program::{Conserve, Sharing, Spread, Term, Totals};
use crate::domain::{PatchGrid, cells, pieces, position_of};

const PIECE: usize = 512;
/// The pieces of a work item.
const PIECES: usize = 32;
/// What one term costs on one cell, in multiply-adds.
const VALUE_COST: usize = 32;

/// Room for each work item's totals.
pub fn totals(conserve: &Conserve) -> Vec<Totals> {
    vec![Totals::default(); conserve.samples * items(conserve) * conserve.sums.len()]
}

/// Counts the work items of a sample.
fn items(conserve: &Conserve) -> usize {
    cells(conserve.field.shape.extent).div_ceil(PIECE * PIECES)
}

pub fn run(isa: Isa, memory: &Memory<'_>, conserve: &Conserve, totals: &mut [Totals]) {
    let items = items(conserve);
    let sums = conserve.sums.len();
    let cost = PIECE * PIECES * VALUE_COST * conserve.sums.iter().map(Vec::len).sum::<usize>();
    let run_item = |item: usize, pass: Pass<'_>| {
        isa.dispatch(Item { memory, conserve, sample: item / items, first: item % items * PIECE * PIECES, pass });
    };
    if conserve.sharing.is_none_or(|sharing| !sharing.is_given) {
        let shared = Shared::new(totals);
        parallel_for(conserve.samples * items, cost, &|item| {
            // SAFETY: each item writes its own totals.
            run_item(item, Pass::Add(unsafe { shared.write(item * sums, sums) }))
        });
        // A sample's first item gets the totals of them all.
        for (whole, later) in totals.chunks_mut(items * sums).map(|sample| sample.split_at_mut(sums)) {
            for (index, part) in later.iter_mut().enumerate() {
                whole[index % sums].numbers().iter_mut().zip(part.numbers()).for_each(|(whole, part)| *whole += *part);
            }
        }
    }
    if let Some(sharing) = conserve.sharing {
        share(memory, conserve, sharing, totals.chunks_mut(items * sums));
    }
    if conserve.sharing.is_none_or(|sharing| sharing.is_given) {
        let whole = |item: usize| &totals[item / items * items * sums..][..sums];
        parallel_for(conserve.samples * items, cost, &|item| run_item(item, Pass::Spread(whole(item))));
    }
}

/// Reads each sample's totals from the port, or writes them there.
fn share<'a>(
    memory: &Memory<'_>,
    conserve: &Conserve,
    sharing: Sharing,
    samples: impl Iterator<Item = &'a mut [Totals]>,
) {
    // SAFETY: only this thread uses the buffer now.
    let words = unsafe { memory.buffer::<u32>(sharing.buffer).write_all() };
    for (sample, totals) in samples.enumerate() {
        for (sum, totals) in totals[..conserve.sums.len()].iter_mut().enumerate() {
            for (number, slices) in totals.numbers().iter_mut().zip(conserve.shared_words(sample, sum)) {
                let slices = &mut words[slices];
                if sharing.is_given {
                    *number = Sharing::total_of(slices);
                } else {
                    slices.fill(0);
                    slices[..Sharing::WORDS].copy_from_slice(&Sharing::words_of(*number));
                }
            }
        }
    }
}

enum Pass<'a> {
    Add(&'a mut [Totals]),
    Spread(&'a [Totals]),
}

struct Item<'a> {
    memory: &'a Memory<'a>,
    conserve: &'a Conserve,
    sample: usize,
    first: usize,
    pass: Pass<'a>,
}

impl WithSimd for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { memory, conserve, sample, first, mut pass } = self;
        if let Pass::Add(totals) = &mut pass {
            totals.fill(Totals::default());
        }
        let sample = Sample {
            before: memory.view(&conserve.before),
            field: memory.view(&conserve.field),
            mask: conserve.mask.map(|mask| memory.view(&mask)),
            index: sample,
        };
        let depths =
            conserve.depths.map(|(depths, grid)| (&memory.buffer(depths).all()[sample.index * grid.count()..], grid));
        let mut scratch = [0.0; PIECE];
        let end = cells(conserve.field.shape.extent).min(first + PIECE * PIECES);
        for piece in pieces(first..end, PIECE) {
            for (index, terms) in conserve.sums.iter().enumerate() {
                match &mut pass {
                    Pass::Add(totals) => {
                        let Totals { defect, rooms: [all, refined] } = &mut totals[index];
                        *defect += sample.defect(simd, terms, piece.clone(), &mut scratch);
                        sample.add_rooms(simd, terms, piece.clone(), &mut scratch, all);
                        for run in refined_runs(depths, piece.clone()) {
                            sample.add_rooms(simd, terms, run, &mut scratch, refined);
                        }
                    }
                    Pass::Spread(totals) => {
                        let spread = totals[index].spread(terms);
                        if !spread.only_refined {
                            sample.spread(terms, spread, piece.clone(), &mut scratch);
                            continue;
                        }
                        for run in refined_runs(depths, piece.clone()) {
                            sample.spread(terms, spread, run, &mut scratch);
                        }
                    }
                }
            }
        }
    }
}

/// The runs of some cells that lie in refined patches, given one sample's depths.
#[inline(always)]
fn refined_runs(depths: Option<(&[u32], PatchGrid)>, mut cells: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let (depths, grid) = depths?;
        let side = grid.patch[2];
        while !cells.is_empty() {
            let start = position_of(cells.start, grid.extent);
            let line_end = cells.end.min(cells.start + grid.extent[2] - start[2]);
            let corner = cells.start - start[2] % side;
            let line = &depths[grid.patch_of(start)..][..(line_end - corner).div_ceil(side)];
            let resting = line.iter().take_while(|&&depth| depth == 0).count();
            let refined = line[resting..].iter().take_while(|&&depth| depth > 0).count();
            let run = cells.start.max(corner + resting * side)..line_end.min(corner + (resting + refined) * side);
            cells.start = run.end;
            if refined > 0 {
                return Some(run);
            }
        }
        None
    })
}

/// Each method takes at most a piece of its cells, and has a piece of `scratch` memory.
struct Sample<'a> {
    before: View<'a>,
    field: View<'a>,
    mask: Option<View<'a>>,
    index: usize,
}

impl<'a> Sample<'a> {
    #[inline(always)]
    fn channel(&self, view: &View<'a>, channel: u32, cells: &Range<usize>) -> &'a [f32] {
        view.values.read(view.offset(self.index, cells.start, channel as usize), cells.len())
    }

    /// It is 1 on the cells that count.
    #[inline(always)]
    fn counted(&self, cells: &Range<usize>) -> &'a [f32] {
        static ALL: [f32; PIECE] = [1.0; PIECE];
        self.mask.as_ref().map_or(&ALL[..cells.len()], |mask| self.channel(mask, 0, cells))
    }

    #[inline(always)]
    fn defect<S: Simd>(&self, simd: S, terms: &[Term], cells: Range<usize>, scratch: &mut [f32]) -> f64 {
        let lost = &mut scratch[..cells.len()];
        let mut defect = 0.0;
        for term in terms {
            let before = self.channel(&self.before, term.channel, &cells);
            let after = self.channel(&self.field, term.channel, &cells);
            for (lost, (&before, &after)) in lost.iter_mut().zip(before.iter().zip(after)) {
                *lost = before - term.bounded(after);
            }
            defect += f64::from(term.weight * dot(simd, lost, self.counted(&cells)));
        }
        defect
    }

    /// Finds how far each cell can move the sum.
    #[inline(always)]
    fn find_rooms(&self, terms: &[Term], rises: bool, cells: &Range<usize>, rooms: &mut [f32]) {
        rooms.fill(if Term::limit(terms, rises) { f32::INFINITY } else { 1.0 });
        for term in terms.iter().filter(|term| term.bound(rises).is_finite()) {
            for (room, &value) in rooms.iter_mut().zip(self.channel(&self.field, term.channel, cells)) {
                *room = room.min(((term.bound(rises) - term.bounded(value)) / term.weight).abs());
            }
        }
    }

    /// Adds the cells' room for the sum to fall and to rise.
    #[inline(always)]
    fn add_rooms<S: Simd>(
        &self,
        simd: S,
        terms: &[Term],
        cells: Range<usize>,
        scratch: &mut [f32],
        totals: &mut [f64; 2],
    ) {
        for (total, rises) in totals.iter_mut().zip([false, true]) {
            if self.mask.is_none() && !Term::limit(terms, rises) {
                *total += cells.len() as f64;
                continue;
            }
            let rooms = &mut scratch[..cells.len()];
            self.find_rooms(terms, rises, &cells, rooms);
            *total += f64::from(dot(simd, rooms, self.counted(&cells)));
        }
    }

    #[inline(always)]
    fn spread(&self, terms: &[Term], Spread { rises, rate, .. }: Spread, cells: Range<usize>, scratch: &mut [f32]) {
        let rooms = &mut scratch[..cells.len()];
        self.find_rooms(terms, rises, &cells, rooms);
        update(rooms, self.counted(&cells), |room, counted| room * counted);
        for term in terms {
            let start = self.field.offset(self.index, cells.start, term.channel as usize);
            // SAFETY: each item has its own cells.
            let values = unsafe { self.field.values.write(start, cells.len()) };
            update(values, rooms, |value, room| term.bounded(value) + rate as f32 * term.weight * room);
        }
    }
}

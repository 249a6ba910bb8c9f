//! Restores conserved sums: one pass finds each sum's defect and the room for it, and a second spreads the defect.
//!
//! Both take a line in pieces that stay in the L1 cache. A piece is summed in f32, and the pieces in f64 and in order.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::arena::{Memory, Shared, View};
use super::parallel_for;
use super::simd::{Isa, dot};
use crate::compile::program::{Conserve, Sharing, Spread, Term, Totals};
use crate::domain::{cells, position_of};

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
        let end = cells(conserve.field.shape.extent).min(first + PIECE * PIECES);
        for first in (first..end).step_by(PIECE) {
            let piece = Piece::new(memory, conserve, sample, first..end.min(first + PIECE));
            for (index, terms) in conserve.sums.iter().enumerate() {
                match &mut pass {
                    Pass::Add(totals) => piece.add(simd, terms, &mut totals[index]),
                    Pass::Spread(totals) => piece.spread(terms, totals[index].spread(terms)),
                }
            }
        }
    }
}

/// Some cells of a sample that follow each other.
struct Piece<'a> {
    before: View<'a>,
    field: View<'a>,
    sample: usize,
    cells: Range<usize>,
    /// It is 1 on the cells that count, and then on those of them that are refined.
    counted: [[f32; PIECE]; 2],
    is_refined: bool,
}

impl<'a> Piece<'a> {
    #[inline(always)]
    fn new(memory: &'a Memory<'a>, conserve: &Conserve, sample: usize, cells: Range<usize>) -> Self {
        let [before, field] = [&conserve.before, &conserve.field].map(|tensor| memory.view(tensor));
        let mut piece = Self { before, field, sample, cells, counted: [[1.0; PIECE], [0.0; PIECE]], is_refined: false };
        let count = piece.cells.len();
        if let Some(mask) = &conserve.mask {
            let mask = piece.channel(&memory.view(mask), 0);
            piece.counted[0][..count].copy_from_slice(mask);
        }
        let Some((depths, grid)) = conserve.depths else { return piece };
        let depths = &memory.buffer::<u32>(depths).all()[sample * grid.count()..];
        let [all, refined] = &mut piece.counted;
        let mut done = 0;
        while done < count {
            let start = position_of(piece.cells.start + done, grid.extent);
            let line_end = count.min(done + grid.extent[2] - start[2]);
            let mut length = grid.patch[2] - start[2] % grid.patch[2];
            for &depth in &depths[grid.patch_of(start)..] {
                let run = done..line_end.min(done + length);
                if depth > 0 {
                    refined[run.clone()].copy_from_slice(&all[run.clone()]);
                    piece.is_refined = true;
                }
                (done, length) = (run.end, grid.patch[2]);
                if done == line_end {
                    break;
                }
            }
        }
        piece
    }

    #[inline(always)]
    fn channel(&self, view: &View<'a>, channel: u32) -> &'a [f32] {
        view.values.read(view.offset(self.sample, self.cells.start, channel as usize), self.cells.len())
    }

    /// How far each cell can move the sum.
    #[inline(always)]
    fn room(&self, terms: &[Term], rises: bool) -> [f32; PIECE] {
        let mut room = [if Term::limit(terms, rises) { f32::INFINITY } else { 1.0 }; PIECE];
        for term in terms.iter().filter(|term| term.bound(rises).is_finite()) {
            for (room, &value) in room.iter_mut().zip(self.channel(&self.field, term.channel)) {
                *room = room.min(((term.bound(rises) - term.bounded(value)) / term.weight).abs());
            }
        }
        room
    }

    #[inline(always)]
    fn add<S: Simd>(&self, simd: S, terms: &[Term], totals: &mut Totals) {
        let count = self.cells.len();
        let mut lost = [0.0; PIECE];
        for term in terms {
            let pairs = self.channel(&self.before, term.channel).iter().zip(self.channel(&self.field, term.channel));
            for (lost, (&before, &after)) in lost.iter_mut().zip(pairs) {
                *lost += term.weight * (before - term.bounded(after));
            }
        }
        totals.defect += f64::from(dot(simd, &lost[..count], &self.counted[0][..count]));
        for rises in [false, true] {
            let room = self.room(terms, rises);
            for (total, counted) in totals.rooms.iter_mut().zip(&self.counted) {
                total[usize::from(rises)] += f64::from(dot(simd, &room[..count], &counted[..count]));
            }
        }
    }

    #[inline(always)]
    fn spread(&self, terms: &[Term], Spread { rises, only_refined, rate }: Spread) {
        if only_refined && !self.is_refined {
            return;
        }
        let room = self.room(terms, rises);
        for term in terms {
            let start = self.field.offset(self.sample, self.cells.start, term.channel as usize);
            // SAFETY: each item has its own cells.
            let values = unsafe { self.field.values.write(start, self.cells.len()) };
            for ((value, room), counted) in values.iter_mut().zip(&room).zip(&self.counted[usize::from(only_refined)]) {
                *value = term.bounded(*value) + rate as f32 * term.weight * room * counted;
            }
        }
    }
}

//! The reference's ghost cells and conserved sums.

use std::ops::Range;

use super::{Memory, Site};
use crate::compile::program::{Conserve, Remap, Sharing, Spread, Term, Tiles, Totals};
use crate::domain::{PatchGrid, positions};

impl Memory<'_> {
    pub(super) fn remap(&mut self, remap @ Remap { samples, source, target, .. }: &Remap) {
        for site in self.sites(Tiles::Dense { samples: *samples }, target.shape.extent) {
            for channel in 0..target.shape.channels {
                let (cell, value, turns) = remap.origin_of(site.cell, channel);
                let value = value.map_or_else(|| self.get(source, Site { cell, ..site }, channel), f64::from);
                self.set(target, site, channel, if turns { -value } else { value });
            }
        }
    }

    pub(super) fn conserve(&mut self, conserve @ Conserve { samples, before, field, sums, .. }: &Conserve) {
        for sample in 0..*samples {
            let sites = Vec::from_iter(positions(field.shape.extent).map(|cell| Site { sample, cell }));
            let mut spreads = Vec::new();
            for (sum, terms) in sums.iter().enumerate() {
                let mut totals = Totals::default();
                for &site in &sites {
                    let lost = |term: &Term| {
                        f64::from(term.weight)
                            * (self.get(before, site, term.channel as usize) - self.bounded(conserve, term, site))
                    };
                    totals.defect += self.counted(conserve, site, false) * terms.iter().map(lost).sum::<f64>();
                    for (only_refined, rooms) in [false, true].into_iter().zip(&mut totals.rooms) {
                        for (rises, room) in [false, true].into_iter().zip(rooms) {
                            *room +=
                                self.counted(conserve, site, only_refined) * self.room(conserve, terms, site, rises);
                        }
                    }
                }
                if let Some(sharing) = conserve.sharing {
                    self.share(sharing, conserve.shared_words(sample, sum), &mut totals);
                }
                spreads.extend(conserve.sharing.is_none_or(|sharing| sharing.is_given).then(|| totals.spread(terms)));
            }
            for (terms, Spread { rises, only_refined, rate }) in sums.iter().zip(spreads) {
                for &site in &sites {
                    // The bounds that follow clamp the cells that take no share.
                    if only_refined && !self.is_refined(conserve, site) {
                        continue;
                    }
                    let change =
                        rate * self.counted(conserve, site, only_refined) * self.room(conserve, terms, site, rises);
                    for term in terms {
                        let value = self.bounded(conserve, term, site) + change * f64::from(term.weight);
                        self.set(field, site, term.channel as usize, value);
                    }
                }
            }
        }
    }

    fn share(&mut self, sharing: Sharing, places: [Range<usize>; Conserve::TOTALS], totals: &mut Totals) {
        for (number, slices) in totals.numbers().iter_mut().zip(places) {
            if sharing.is_given {
                *number = Sharing::total_of(&Vec::from_iter(slices.map(|at| self.word(sharing.buffer, at) as u32)));
            } else {
                let words = Sharing::words_of(*number).into_iter().chain(std::iter::repeat(0));
                slices.zip(words).for_each(|(at, word)| self.put(sharing.buffer, at, word.into()));
            }
        }
    }

    fn bounded(&self, conserve: &Conserve, term: &Term, site: Site) -> f64 {
        let value = self.get(&conserve.field, site, term.channel as usize);
        if value.is_finite() { value.clamp(term.least.into(), term.most.into()) } else { value }
    }

    fn is_refined(&self, conserve: &Conserve, site: Site) -> bool {
        conserve.depths.is_some_and(|(depths, grid): (_, PatchGrid)| {
            self.word(depths, site.sample * grid.count() + grid.patch_of(site.cell)) > 0
        })
    }

    fn counted(&self, conserve: &Conserve, site: Site, only_refined: bool) -> f64 {
        let is_taken = !only_refined || self.is_refined(conserve, site);
        f64::from(u8::from(is_taken)) * conserve.mask.map_or(1.0, |mask| self.get(&mask, site, 0))
    }

    fn room(&self, conserve: &Conserve, terms: &[Term], site: Site, rises: bool) -> f64 {
        let room = |term: &Term| {
            ((f64::from(term.bound(rises)) - self.bounded(conserve, term, site)) / f64::from(term.weight)).abs()
        };
        if Term::limit(terms, rises) { terms.iter().map(room).fold(f64::INFINITY, f64::min) } else { 1.0 }
    }
}

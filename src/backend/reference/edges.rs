//! The reference's ghost cells and conserved sums.

use super::{Memory, Site};
use crate::compile::program::{Conserve, Remap, Spread, Term, Tiles, Totals};
use crate::domain::positions;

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
            for terms in sums {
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
                spreads.push(totals.spread(terms));
            }
            for (terms, Spread { rises, only_refined, rate }) in sums.iter().zip(spreads) {
                for &site in &sites {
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

    fn bounded(&self, conserve: &Conserve, term: &Term, site: Site) -> f64 {
        let value = self.get(&conserve.field, site, term.channel as usize);
        if value.is_finite() { value.clamp(term.least.into(), term.most.into()) } else { value }
    }

    fn counted(&self, conserve: &Conserve, site: Site, only_refined: bool) -> f64 {
        let is_taken = !only_refined || conserve.has_depths && self.depth_at(self.schedule().grid, site) > 0;
        f64::from(u8::from(is_taken)) * conserve.mask.map_or(1.0, |mask| self.get(&mask, site, 0))
    }

    fn room(&self, conserve: &Conserve, terms: &[Term], site: Site, rises: bool) -> f64 {
        let room = |term: &Term| {
            ((f64::from(term.bound(rises)) - self.bounded(conserve, term, site)) / f64::from(term.weight)).abs()
        };
        if Term::limit(terms, rises) { terms.iter().map(room).fold(f64::INFINITY, f64::min) } else { 1.0 }
    }
}

//! Philox 4x32-10 (Salmon et al., SC 2011). A value depends only on its key and counter, so noise is the
//! same however patches are packed. `kernels/patches.cu` and `atca.nn.noise` compute the same function.

use std::f64::consts::TAU;

/// Four random words for one counter.
pub fn philox(seed: u64, mut counter: [u32; 4]) -> [u32; 4] {
    let mut key = [seed as u32, (seed >> 32) as u32];
    for _ in 0..10 {
        let first = 0xD251_1F53 * u64::from(counter[0]);
        let second = 0xCD9E_8D57 * u64::from(counter[2]);
        counter = [
            (second >> 32) as u32 ^ counter[1] ^ key[0],
            second as u32,
            (first >> 32) as u32 ^ counter[3] ^ key[1],
            first as u32,
        ];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    counter
}

/// A number strictly between 0 and 1 that f32 holds exactly.
fn unit(word: u32) -> f64 {
    (f64::from(word >> 9) + 0.5) / f64::from(1 << 23)
}

/// Where and when noise is drawn.
#[derive(Clone, Copy)]
pub struct NoiseSite {
    pub sample: u32,
    pub time: u32,
    pub step: u32,
    pub channel: u32,
    /// The cell's row-major position in the field.
    pub cell: u32,
}

/// A standard normal value.
pub fn normal(seed: u64, site: NoiseSite) -> f64 {
    let words = philox(seed, [site.cell, site.step << 16 | site.channel, site.time, site.sample]);
    box_muller(unit(words[0]), unit(words[1]))
}

/// The random policy's difficulty for a patch. No refinement step has this counter.
pub fn random_difficulty(seed: u64, sample: u32, time: u32, patch: u32) -> f64 {
    unit(philox(seed, [patch, u32::MAX, time, sample])[0])
}

fn box_muller(radial: f64, angular: f64) -> f64 {
    (-2.0 * radial.ln()).sqrt() * (TAU * angular).cos()
}

/// A sequence of draws, for seeded weights, initial conditions and test input.
pub struct Stream {
    seed: u64,
    stream: u64,
    drawn: u64,
    words: [u32; 4],
}

impl Stream {
    /// Streams of one seed are independent of each other.
    pub fn new(seed: u64, stream: u64) -> Self {
        Self { seed, stream, drawn: 0, words: [0; 4] }
    }

    pub fn uniform(&mut self, low: f64, high: f64) -> f64 {
        let block = self.drawn / 4;
        let word = self.drawn % 4;
        if word == 0 {
            let counter = [block as u32, (block >> 32) as u32, self.stream as u32, (self.stream >> 32) as u32];
            self.words = philox(self.seed, counter);
        }
        self.drawn += 1;
        low + (high - low) * unit(self.words[word as usize])
    }

    pub fn normal(&mut self) -> f64 {
        box_muller(self.uniform(0.0, 1.0), self.uniform(0.0, 1.0))
    }

    /// A whole number in `0..count`.
    pub fn below(&mut self, count: usize) -> usize {
        self.uniform(0.0, count as f64) as usize
    }

    /// `count` values within `spread` of `centre`.
    pub fn around(&mut self, centre: f64, spread: f64, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.uniform(centre - spread, centre + spread) as f32).collect()
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn philox_gives_the_known_answers_of_random123() {
        assert_eq!(philox(0, [0; 4]), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        assert_eq!(philox(u64::MAX, [u32::MAX; 4]), [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
    }

    #[test]
    fn noise_is_standard_normal() {
        let site = |cell| NoiseSite { sample: 1, time: 2, step: 3, channel: 4, cell };
        let values: Vec<f64> = (0..100_000).map(|cell| normal(7, site(cell))).collect();
        let moment = |power| values.iter().map(|v| v.powi(power)).sum::<f64>() / values.len() as f64;
        assert!(moment(1).abs() < 0.01);
        assert!((moment(2) - 1.0).abs() < 0.02);
        assert!((moment(4) - 3.0).abs() < 0.1);
    }
}

//! How long to keep timing, and what a series of times says.

use std::time::{Duration, Instant};

use crate::error::Result;

/// Without a set number of rounds, timing goes on for this long, within these bounds.
pub const DURATION: Duration = Duration::from_secs(3);
pub const MIN_ROUNDS: usize = 5;
pub const MAX_ROUNDS: usize = 1000;

/// Calls `round` until there are enough. `tick` gets the share of the work that is done.
pub fn repeat(rounds: Option<usize>, tick: impl Fn(f64), mut round: impl FnMut() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    for finished in 1.. {
        round()?;
        let share_of = |rounds: usize| finished as f64 / rounds as f64;
        let by_time = start.elapsed().div_duration_f64(DURATION).max(share_of(MAX_ROUNDS));
        let done = rounds.map_or(by_time.min(share_of(MIN_ROUNDS)), share_of);
        tick(done.min(1.0));
        if done >= 1.0 {
            break;
        }
    }
    Ok(())
}

/// At least one time, in rising order.
pub struct Times(pub Vec<f64>);

impl FromIterator<f64> for Times {
    fn from_iter<Series: IntoIterator<Item = f64>>(series: Series) -> Self {
        let mut times = Vec::from_iter(series);
        times.sort_by(f64::total_cmp);
        Self(times)
    }
}

impl Times {
    pub fn quantile(&self, share: f64) -> f64 {
        let position = share.clamp(0.0, 1.0) * (self.0.len() - 1) as f64;
        let below = self.0[position.floor() as usize];
        let above = self.0[position.ceil() as usize];
        below + (above - below) * position.fract()
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// The interquartile range as a share of the median.
    pub fn spread(&self) -> f64 {
        if self.median() > 0.0 { (self.quantile(0.75) - self.quantile(0.25)) / self.median() } else { 0.0 }
    }

    /// A 95% confidence interval of the median, from the ranks alone.
    pub fn interval(&self) -> [f64; 2] {
        let reach = 0.98 / (self.0.len() as f64).sqrt();
        [self.quantile(0.5 - reach), self.quantile(0.5 + reach)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_moves_neither_the_median_nor_the_spread() {
        let times = Times::from_iter([11.0, 900.0, 10.0, 9.0, 8.0]);
        assert_eq!((times.median(), times.spread()), (10.0, 0.2));
    }

    #[test]
    fn the_interval_of_a_hundred_times_runs_from_the_fortieth_to_the_sixty_first() {
        let [low, high] = Times::from_iter((1..=100).map(f64::from)).interval();
        assert_eq!([low.floor(), high.ceil()], [40.0, 61.0]);
    }
}

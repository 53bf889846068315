//! What one more row adds to a step, and so how much of a draft is worth verifying.

use std::ops::Range;

use crate::backend::ExpertReads;

/// Rows that are taken to cost the same. The first few ride almost free on the weights that the
/// step reads anyway. The one that opens a new tile of 4 or 8 rows costs far more than its
/// neighbours.
const BANDS: [Range<usize>; 8] = [1..2, 2..3, 3..4, 4..5, 5..8, 8..9, 9..16, 16..usize::MAX];

/// The first estimates are low, so that drafts get tried and measured.
const FIRST_COSTS: [f32; BANDS.len()] = [0.2, 0.2, 0.2, 0.3, 0.3, 0.3, 0.3, 0.3];

/// The upper bound keeps confident drafts coming, which can correct an estimate that is too high.
const ROW_COSTS: Range<f32> = 0.01..0.9;

/// Variances: of a cost that was never measured, of a cost's drift in one step, and of the
/// logarithm of the ratio of two steps' times.
const UNKNOWN: f32 = 0.04;
const DRIFT: f32 = 2e-5;
const JITTER: f32 = 0.03;

/// A ratio is believed up to this error in its logarithm: the rest is a hiccup of the machine.
const CREDIBLE_ERROR: f32 = 0.3;

/// A step that only decoded.
#[derive(Clone, Copy)]
struct Timing {
    streams: usize,
    rows: usize,
    seconds: f32,
}

/// Costs are in units of a step with one row. A diagonal Kalman filter learns them from the ratio
/// between neighbouring steps, in which the machine's changing speed cancels out.
pub(crate) struct CostModel {
    row_costs: [f32; BANDS.len()],
    variances: [f32; BANDS.len()],
    previous: Option<Timing>,
    /// A running mean of the seconds in that unit.
    unit_seconds: Option<f32>,
}

impl CostModel {
    /// A row also costs the experts that it is the first to wake. The first estimates take rows to
    /// choose independently.
    pub fn new(ExpertReads { share, woken }: ExpertReads) -> Self {
        let first = |band: usize| {
            let still_asleep = (1.0 - woken).powi(BANDS[band].start as i32);
            (FIRST_COSTS[band] + share * still_asleep).min(ROW_COSTS.end)
        };
        Self {
            row_costs: std::array::from_fn(first),
            variances: [UNKNOWN; _],
            previous: None,
            unit_seconds: None,
        }
    }

    /// Records a step of `rows` for `streams` requests.
    pub fn observe(&mut self, streams: usize, rows: usize, seconds: f32) {
        let unit = seconds / self.cost(rows);
        self.unit_seconds = Some(self.unit_seconds.map_or(unit, |mean| 0.8 * mean + 0.2 * unit));
        self.variances = self.variances.map(|variance| (variance + DRIFT).min(UNKNOWN));
        let Some(then) = self.previous.replace(Timing { streams, rows, seconds }) else { return };
        if then.streams != streams || then.rows == rows || then.seconds.min(seconds) <= 0.0 {
            return;
        }
        let (cost_now, cost_then) = (self.cost(rows), self.cost(then.rows));
        let error = (seconds / then.seconds * cost_then / cost_now).ln();
        let error = error.clamp(-CREDIBLE_ERROR, CREDIBLE_ERROR);
        let slopes = BANDS
            .map(|band| rows_in(&band, rows) / cost_now - rows_in(&band, then.rows) / cost_then);
        let doubts =
            slopes.iter().zip(self.variances).map(|(slope, variance)| slope * slope * variance);
        let doubt = JITTER + doubts.sum::<f32>();
        for ((cost, variance), slope) in
            self.row_costs.iter_mut().zip(&mut self.variances).zip(slopes)
        {
            let gain = *variance * slope / doubt;
            *cost = (*cost + gain * error).clamp(ROW_COSTS.start, ROW_COSTS.end);
            *variance *= 1.0 - gain * slope;
        }
    }

    /// What a step of these many streams takes without drafts.
    pub fn seconds(&self, streams: usize) -> Option<f32> {
        self.unit_seconds.map(|unit| unit * self.cost(streams)).filter(|&seconds| seconds > 0.0)
    }

    /// Records that the next step has no neighbour to be compared with.
    pub fn interrupt(&mut self) {
        self.previous = None;
    }

    /// The chance below which no drafted token can pay in a step that has `rows` already.
    pub fn floor(&self, streams: usize, rows: usize) -> f32 {
        let reachable = BANDS.iter().zip(self.row_costs).filter(|(band, _)| band.end > rows);
        let cheapest = reachable.map(|(_, cost)| cost).fold(f32::MAX, f32::min);
        cheapest * streams as f32 / self.cost(streams)
    }

    /// How many drafted tokens to add to `rows`, given each one's chance in falling order: the
    /// number with which the streams expect the most tokens for their share of the step.
    pub fn worthwhile(
        &self,
        streams: usize,
        rows: usize,
        chances: impl Iterator<Item = f32>,
    ) -> usize {
        let others = self.cost(rows) - self.cost(streams);
        let mut tokens = streams as f32;
        let (mut best, mut best_rate) = (0, tokens / self.cost(streams));
        for (chance, count) in chances.zip(1..) {
            tokens += chance;
            let rate = tokens / (self.cost(rows + count) - others);
            if rate > best_rate {
                (best, best_rate) = (count, rate);
            }
        }
        best
    }

    fn cost(&self, rows: usize) -> f32 {
        let bands = BANDS.iter().zip(self.row_costs);
        1.0 + bands.map(|(band, cost)| rows_in(band, rows) * cost).sum::<f32>()
    }
}

/// How many of the first `rows` rows, numbered from 0, fall in `band`.
fn rows_in(band: &Range<usize>, rows: usize) -> f32 {
    rows.min(band.end).saturating_sub(band.start) as f32
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sampling::mix;

    /// Trains on a machine whose speed drifts and whose rows cost `row_cost` each.
    fn trained(row_cost: f32) -> CostModel {
        let mut model = CostModel::new(ExpertReads::default());
        for step in 0..200 {
            let rows = 1 + (mix(step) % 8) as usize;
            let drift = 1.5 + (step as f32 / 100.0).sin() / 2.0;
            model.observe(1, rows, drift * (1.0 + row_cost * (rows - 1) as f32));
        }
        model
    }

    #[test]
    fn drafts_are_as_long_as_their_measured_cost_allows() {
        let chances = [0.8, 0.6, 0.3, 0.2, 0.05, 0.02];
        for (row_cost, length) in [(0.05, 4), (0.3, 2), (0.7, 1)] {
            assert_eq!(trained(row_cost).worthwhile(1, 1, chances.into_iter()), length);
        }
    }

    #[test]
    fn experts_shorten_the_first_drafts() {
        let length = |share, woken| {
            let chances = [0.9, 0.7, 0.6, 0.5].into_iter();
            CostModel::new(ExpertReads { share, woken }).worthwhile(1, 1, chances)
        };
        assert_eq!(length(0.0, 0.0), 3);
        assert_eq!(length(0.6, 1.0 / 16.0), 1);
    }

    #[test]
    fn a_large_batch_takes_only_near_certain_drafts() {
        assert_eq!(trained(0.3).worthwhile(32, 32, [0.99, 0.5, 0.4].into_iter()), 1);
    }
}

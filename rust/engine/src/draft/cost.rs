//! What one more row adds to a step, and so how much of a draft is worth verifying.

use std::ops::Range;

/// Rows that are taken to cost the same. The first few ride almost free on the weights that the
/// step reads anyway. The one that opens a new tile of 4 or 8 rows costs far more than its
/// neighbours.
const BANDS: [Range<usize>; 8] = [1..2, 2..3, 3..4, 4..5, 5..8, 8..9, 9..16, 16..usize::MAX];

/// Low, so that longer drafts get tried and measured.
const FIRST_ESTIMATE: f32 = 0.2;

/// The upper bound keeps confident drafts coming, which can correct an estimate that is too high.
const ROW_COSTS: Range<f32> = 0.01..0.9;

/// One step's timing is believed up to this error in its logarithm: the rest is a hiccup.
const CREDIBLE_ERROR: f32 = 0.2;
const LEARNING_RATE: f32 = 0.08;

/// The speed-up is a mean over about this many steps.
const MEMORY: f32 = 48.0;

/// A step that only decoded.
#[derive(Clone, Copy)]
struct Timing {
    streams: usize,
    rows: usize,
    seconds: f32,
}

/// Costs are in units of a step with one row. They are learnt from the ratio between neighbouring
/// steps, in which the length of the context and the machine's mood cancel out.
pub(crate) struct CostModel {
    row_costs: [f32; BANDS.len()],
    previous: Option<Timing>,
    /// Recent tokens per stream and step, and the cost of those steps against undrafted ones.
    gain: f32,
    price: f32,
}

impl Default for CostModel {
    fn default() -> Self {
        Self { row_costs: [FIRST_ESTIMATE; BANDS.len()], previous: None, gain: 1.0, price: 1.0 }
    }
}

impl CostModel {
    /// Records a step in which `streams` requests got `tokens` out of `rows`.
    pub fn observe(&mut self, streams: usize, rows: usize, tokens: usize, seconds: f32) {
        self.gain += (tokens as f32 / streams as f32 - self.gain) / MEMORY;
        self.price += (self.cost(rows) / self.cost(streams) - self.price) / MEMORY;

        let now = Timing { streams, rows, seconds };
        let Some(then) = self.previous.replace(now) else {
            return;
        };
        if then.streams != streams || then.rows == rows || then.seconds.min(seconds) <= 0.0 {
            return;
        }
        let (cost_now, cost_then) = (self.cost(rows), self.cost(then.rows));
        let error = (seconds / then.seconds * cost_then / cost_now).ln();
        let slopes = BANDS
            .map(|band| rows_in(&band, rows) / cost_now - rows_in(&band, then.rows) / cost_then);
        let norm = slopes.iter().map(|slope| slope * slope).sum::<f32>().max(0.1);
        let step = LEARNING_RATE * error.clamp(-CREDIBLE_ERROR, CREDIBLE_ERROR) / norm;
        for (cost, slope) in self.row_costs.iter_mut().zip(slopes) {
            *cost = (*cost + step * slope).clamp(ROW_COSTS.start, ROW_COSTS.end);
        }
    }

    /// Records that the next step has no neighbour to be compared with.
    pub fn interrupt(&mut self) {
        self.previous = None;
    }

    /// The chance below which no drafted token can pay in a step that has `rows` already.
    pub fn floor(&self, streams: usize, rows: usize) -> f32 {
        let reachable = BANDS.iter().zip(self.row_costs).filter(|(band, _)| band.end > rows);
        self.rate(streams) * reachable.map(|(_, cost)| cost).fold(f32::MAX, f32::min)
    }

    /// How many drafted tokens to add to `rows`, given each one's chance in falling order: the
    /// number that most outweighs the tokens its time would yield otherwise.
    pub fn worthwhile(
        &self,
        streams: usize,
        rows: usize,
        chances: impl Iterator<Item = f32>,
    ) -> usize {
        let rate = self.rate(streams);
        let (mut expected, mut best, mut best_profit) = (0.0, 0, 0.0);
        for (chance, count) in chances.zip(1..) {
            expected += chance;
            let profit = expected - rate * (self.cost(rows + count) - self.cost(rows));
            if profit > best_profit {
                (best, best_profit) = (count, profit);
            }
        }
        best
    }

    /// Tokens per unit of cost.
    fn rate(&self, streams: usize) -> f32 {
        (self.gain / self.price).max(1.0) * streams as f32 / self.cost(streams)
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

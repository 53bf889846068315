//! Whether a sketch saves time. It gives the right token either way.

use std::fmt;

use citric_pool::Team;

use super::{Candidate, ExactHead, SketchHead};
use crate::rows::Rows;

/// A sketch that costs more than this share of the exact head is not worth its memory.
const WORTHWHILE: f32 = 0.8;

#[derive(Clone, Copy)]
pub struct Check {
    /// Of finding the best token, as a share of the exact head's cost.
    pub cost: f32,
}

impl Check {
    /// Counts the rows that each stage leaves in the running, for each of `states`.
    pub fn run(
        sketch: &mut SketchHead<&[u8]>,
        exact: &mut ExactHead,
        states: &Rows,
        team: &Team,
    ) -> Self {
        let (costs, vocab) = (sketch.costs(), exact.vocab_size());
        let (bounds, rescorer) = sketch.scan(team, exact, states, &Vec::from_iter(0..states.len()));
        let mut shares = vec![0.0; states.len()];
        team.for_each_mut(&mut shares, |row, share, worker| {
            let all = (0..vocab as u32).map(|token| Candidate { token, logit: 0.0 });
            let mut refined: Vec<_> = all.collect();
            rescorer.refine(row, &mut refined);
            let best = refined.iter().copied().max_by(|a, b| a.logit.total_cmp(&b.logit));
            let best = &mut [best.expect("a vocabulary is not empty")];
            rescorer.rescore(row, best, worker);

            let to_refine = bounds[row].iter().filter(|&&bound| bound >= best[0].logit).count();
            let to_rescore = refined.iter().filter(|other| other.logit >= best[0].logit).count();
            *share = costs.scan + costs.of(to_refine, to_rescore).min(1.0);
        });
        Self { cost: shares.iter().sum::<f32>() / shares.len() as f32 }
    }

    pub fn passed(self) -> bool {
        self.cost < WORTHWHILE
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let verdict = if self.passed() { "passed" } else { "failed" };
        let percent = 100.0 * self.cost;
        write!(f, "the sketch {verdict} its check, at {percent:.0}% of the exact head's cost")
    }
}

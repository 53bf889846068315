//! A softmax over the nominees and "none of them", trained on every generated token.

use super::evidence::{Features, Nominee, PRIOR};
use crate::draft::drafter::Guess;

const LEARNING_RATE: f32 = 0.01;

/// A linear model grows too sure of a long match, while real copies break off about once in 15
/// tokens. Without this bound, long drafts lose what the short ones gain.
const HIGHEST_CHANCE: f32 = 0.93;

pub(super) struct Ranker {
    weights: Features,
}

impl Default for Ranker {
    fn default() -> Self {
        Self { weights: PRIOR }
    }
}

impl Ranker {
    pub fn best(&self, nominees: &[Nominee]) -> Option<Guess> {
        let guesses = nominees.iter().zip(self.chances(nominees));
        let (nominee, chance) = guesses.max_by(|a, b| a.1.total_cmp(&b.1))?;
        Some(Guess { token: nominee.token, chance: chance.min(HIGHEST_CHANCE) })
    }

    /// One step of gradient descent on the log-loss of `token`.
    pub fn learn(&mut self, nominees: &[Nominee], token: u32) {
        for (nominee, chance) in nominees.iter().zip(self.chances(nominees)) {
            let step = LEARNING_RATE * (f32::from(nominee.token == token) - chance);
            for (weight, feature) in self.weights.iter_mut().zip(nominee.features) {
                *weight += step * feature;
            }
        }
    }

    fn chances(&self, nominees: &[Nominee]) -> Vec<f32> {
        let odds = nominees.iter().map(|nominee| {
            let terms = self.weights.iter().zip(nominee.features);
            let score: f32 = terms.map(|(weight, feature)| weight * feature).sum();
            score.min(30.0).exp()
        });
        let mut odds: Vec<f32> = odds.collect();
        let total = 1.0 + odds.iter().sum::<f32>();
        odds.iter_mut().for_each(|odds| *odds /= total);
        odds
    }
}

//! How often the draft model is right, by how sure it seems. It is learned as the engine runs.

use crate::sampling::{Choice, Noise};

const LEVELS: usize = 8;
const LEARNING_RATE: f32 = 0.02;

/// High enough that a new model gets tried.
const FIRST_MEAN: f32 = 0.65;

/// For each step in which the model rests, its mean moves this far back to [`FIRST_MEAN`]. So a
/// model that failed on one text is tried again on the next.
const FORGIVENESS: f32 = 0.001;

/// What is known of a drafted token before it is verified.
#[derive(Clone, Copy)]
pub struct Evidence {
    /// The token's share of the race among the model's best, from 0 to `LEVELS - 1`.
    level: usize,
    lookup_agrees: bool,
}

impl Evidence {
    pub fn new(choice: &Choice, temperature: f32, noise: Noise, lookup: Option<u32>) -> Self {
        let scores = choice
            .leaders
            .iter()
            .map(|it| (it.token, it.logit + temperature * noise.gumbel(it.token) as f32));
        let own = scores.clone().find(|&(token, _)| token == choice.token);
        let share = own.map_or(0.0, |(_, own)| {
            1.0 / scores.map(|(_, score)| (score - own).exp()).sum::<f32>()
        });
        let level = ((share * LEVELS as f32) as usize).min(LEVELS - 1);
        Self { level, lookup_agrees: lookup == Some(choice.token) }
    }
}

pub struct Trust {
    /// `[lookup_agrees][level]`
    chances: [[f32; LEVELS]; 2],
    /// The chance of a token that is yet to be drafted.
    pub mean: f32,
}

impl Default for Trust {
    fn default() -> Self {
        let alone: [f32; LEVELS] = std::array::from_fn(|level| 0.1 + 0.11 * level as f32);
        Self { chances: [alone, alone.map(|chance| 0.3 + 0.7 * chance)], mean: FIRST_MEAN }
    }
}

impl Trust {
    pub fn chance(&self, evidence: Evidence) -> f32 {
        self.chances[usize::from(evidence.lookup_agrees)][evidence.level]
    }

    pub fn learn(&mut self, evidence: Evidence, was_right: bool) {
        let own = &mut self.chances[usize::from(evidence.lookup_agrees)][evidence.level];
        for chance in [own, &mut self.mean] {
            *chance += LEARNING_RATE * (f32::from(was_right) - *chance);
        }
    }

    pub fn rest(&mut self) {
        self.mean += FORGIVENESS * (FIRST_MEAN - self.mean);
    }
}

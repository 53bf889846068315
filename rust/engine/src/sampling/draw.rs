//! A draw at a temperature above 0, as a race between noisy logits.

use super::Noise;
use super::scores::rank;
use crate::Params;
use crate::backend::{Candidate, Isa};

#[derive(Clone, Copy)]
pub(super) struct Draw {
    pub top: Candidate,
    noise: Noise,
    temperature: f32,
    top_p: f32,
    /// The least scaled logit that `min_p` allows.
    floor: f32,
}

impl Draw {
    pub fn new(params: &Params, noise: Noise, top: Candidate) -> Self {
        Self {
            top,
            noise,
            temperature: params.temperature,
            top_p: params.top_p,
            floor: params.min_p.ln(),
        }
    }

    /// Draws from the part of `pool` that passes `top_p` and `min_p`, without sorting it.
    ///
    /// A winner is in the nucleus if the tokens ranked above it fall short of `top_p`. If it is
    /// not, the whole nucleus is among those tokens, and they race again with the same noise.
    pub fn among(
        &self,
        pool: impl Iterator<Item = Candidate> + Clone,
        total_mass: impl FnOnce() -> f64,
    ) -> u32 {
        let (mut winner, _) = self.race(pool.clone());
        if self.top_p < 1.0 {
            let nucleus = f64::from(self.top_p) * total_mass();
            let above =
                |bar: Candidate| pool.clone().filter(move |other| rank(other, &bar).is_lt());
            while self.mass(above(winner)) >= nucleus {
                (winner, _) = self.race(above(winner));
            }
        }
        winner.token
    }

    /// The same for a pool that has all the probability.
    pub fn among_all(&self, pool: &[Candidate]) -> u32 {
        self.among(pool.iter().copied(), || self.mass(pool.iter().copied()))
    }

    /// The winner of a pool that holds the top token, and its score.
    pub fn race(&self, pool: impl Iterator<Item = Candidate>) -> (Candidate, f64) {
        let (mut winner, mut record) = (self.top, self.noise.gumbel(self.top.token));
        for candidate in pool {
            if self.score_ceiling(candidate.token, candidate.logit) < record as f32 {
                continue;
            }
            let score = f64::from(self.scale(candidate.logit)) + self.noise.gumbel(candidate.token);
            if score > record {
                (winner, record) = (candidate, score);
            }
        }
        (winner, record)
    }

    /// An upper bound on a token's score in the race; -inf if `min_p` keeps it out.
    #[inline(always)]
    pub fn score_ceiling(&self, token: u32, logit: f32) -> f32 {
        let (scaled, noise) = (self.scale(logit), self.noise.ceiling(token));
        if scaled < self.floor { f32::NEG_INFINITY } else { scaled + noise }
    }

    /// Probability in units of the top token's.
    pub fn mass(&self, pool: impl Iterator<Item = Candidate>) -> f64 {
        pool.map(|candidate| f64::from(self.scale(candidate.logit).exp())).sum()
    }

    /// The same for a whole row, with the vectorised kernel.
    pub fn whole_mass(&self, isa: Isa, logits: &[f32]) -> f64 {
        const NEGLIGIBLE: f32 = -80.0;
        let mut scaled = [0.0; 2048];
        let masses = logits.chunks(scaled.len()).map(|chunk| {
            for (scaled, &logit) in scaled.iter_mut().zip(chunk) {
                *scaled = self.scale(logit).clamp(NEGLIGIBLE, f32::MAX);
            }
            f64::from(isa.log_sum_exp(&scaled[..chunk.len()])).exp()
        });
        masses.sum()
    }

    #[inline(always)]
    fn scale(&self, logit: f32) -> f32 {
        (logit - self.top.logit) / self.temperature
    }
}

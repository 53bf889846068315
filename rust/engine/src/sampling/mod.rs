//! From a row of logits to a token.
//!
//! The order is that of `transformers`: penalties and biases, temperature, `top_k`, `top_p`,
//! `min_p`. The draw is `argmax(logit / T + g)` with Gumbel noise `g` keyed by seed, position and
//! token id. It has no state, so a row gives the same token whenever and wherever it is computed.

mod noise;
mod penalties;
mod scores;
#[cfg(test)]
mod tests;

pub(crate) use noise::{Noise, mix};
pub(crate) use penalties::{Adjustment, Penalties};
pub(crate) use scores::Scores;
use scores::rank;

use crate::backend::{Candidate, Isa, MAX_SHORTLIST_TOP_K};
use crate::grammar::Mask;
use crate::{Error, Logprobs, Params};

/// How many of the best tokens a choice passes on to the drafter.
const LEADERS: usize = 8;

/// Everything but the logits that goes into choosing one token.
pub(crate) struct Sampler<'a> {
    pub params: &'a Params,
    pub noise: Noise,
    pub adjustments: Vec<Adjustment>,
    /// The tokens that a grammar allows.
    pub mask: Option<&'a Mask>,
    /// How many of the best logits to report.
    pub report: usize,
}

pub(crate) struct Choice {
    pub token: u32,
    pub logprobs: Option<Logprobs>,
    /// The best tokens before any adjustment, as many as `Sampler::report`.
    pub reported: Vec<Candidate>,
    /// The best tokens after the adjustments.
    pub leaders: Vec<Candidate>,
}

impl Sampler<'_> {
    /// Leaves the logits as it found them.
    pub fn choose(&self, isa: Isa, mut scores: Scores) -> Result<Choice, Error> {
        let adjust = |adjustment: &Adjustment| {
            let logit = scores.logit_mut(adjustment.token);
            std::mem::replace(logit, adjustment.apply(*logit, self.params))
        };
        let originals: Vec<f32> = self.adjustments.iter().map(adjust).collect();
        let picked = match self.mask {
            None => self.pick(isa, &scores),
            Some(mask) => {
                let allowed = |it: Candidate| {
                    if mask.is_allowed(it.token) { it.logit } else { f32::NEG_INFINITY }
                };
                self.pick(
                    isa,
                    &Scores {
                        logits: &mut Vec::from_iter(scores.iter().map(allowed)),
                        tokens: scores.tokens,
                    },
                )
            }
        };
        for (adjustment, original) in self.adjustments.iter().zip(originals) {
            *scores.logit_mut(adjustment.token) = original;
        }

        let (token, leaders) = picked?;
        let logprobs = self.params.logprobs.map(|count| logprobs(isa, &mut scores, token, count));
        Ok(Choice {
            token,
            logprobs: logprobs.transpose()?,
            reported: scores.best(self.report)?,
            leaders,
        })
    }

    /// Whether the allowed tokens that a draw needs are among those that a shortlist is trusted
    /// to hold. If so, the grammar adds nothing to the sketch's chance of a miss.
    pub fn can_draw_from(&self, shortlist: &Scores) -> Result<bool, Error> {
        let Some(mask) = self.mask else { return Ok(true) };
        let needed = if self.params.is_greedy() { 1 } else { self.params.top_k };
        let trusted = shortlist.best(MAX_SHORTLIST_TOP_K)?;
        Ok(trusted.iter().filter(|candidate| mask.is_allowed(candidate.token)).count() >= needed)
    }

    fn pick(&self, isa: Isa, scores: &Scores) -> Result<(u32, Vec<Candidate>), Error> {
        let top_k = match self.params.top_k {
            _ if self.params.is_greedy() => Some(1),
            k if (1..scores.logits.len()).contains(&k) => Some(k),
            _ => None,
        };
        let mut best = scores.best(top_k.unwrap_or(0).max(LEADERS))?;
        let top = *best.first().ok_or(Error::NoTokenLeft)?;
        let draw = Draw { params: self.params, noise: self.noise, top };
        let token = match top_k {
            Some(1) => top.token,
            Some(k) => {
                let pool = best.iter().copied().take(k);
                draw.among(pool.clone(), || draw.mass(pool))
            }
            None => draw.among(scores.iter(), || draw.whole_mass(isa, scores.logits)),
        };
        best.truncate(LEADERS);
        Ok((token, best))
    }
}

/// A draw at a temperature above 0.
struct Draw<'a> {
    params: &'a Params,
    noise: Noise,
    top: Candidate,
}

impl Draw<'_> {
    /// Draws from the part of `pool` that passes `top_p` and `min_p`, without sorting it.
    ///
    /// A winner is in the nucleus if the tokens ranked above it fall short of `top_p`. If it is
    /// not, the whole nucleus is among those tokens, and they race again with the same noise.
    fn among(
        &self,
        pool: impl Iterator<Item = Candidate> + Clone,
        total_mass: impl FnOnce() -> f64,
    ) -> u32 {
        let mut winner = self.race(pool.clone());
        if self.params.top_p < 1.0 {
            let nucleus = f64::from(self.params.top_p) * total_mass();
            let above =
                |bar: Candidate| pool.clone().filter(move |other| rank(other, &bar).is_lt());
            while self.mass(above(winner)) >= nucleus {
                winner = self.race(above(winner));
            }
        }
        winner.token
    }

    /// The winner of a pool that holds the top token.
    fn race(&self, pool: impl Iterator<Item = Candidate>) -> Candidate {
        let floor = self.params.min_p.ln();
        let (mut winner, mut record) = (self.top, self.noise.gumbel(self.top.token));
        for candidate in pool {
            let scaled = self.scale(candidate.logit);
            if scaled < floor || f64::from(scaled) + self.noise.ceiling(candidate.token) < record {
                continue;
            }
            let score = f64::from(scaled) + self.noise.gumbel(candidate.token);
            if score > record {
                (winner, record) = (candidate, score);
            }
        }
        winner
    }

    /// Probability in units of the top token's.
    fn mass(&self, pool: impl Iterator<Item = Candidate>) -> f64 {
        pool.map(|candidate| f64::from(self.scale(candidate.logit).exp())).sum()
    }

    /// The same for a whole row, with the vectorised kernel.
    fn whole_mass(&self, isa: Isa, logits: &[f32]) -> f64 {
        const NEGLIGIBLE: f32 = -80.0;
        let mut scaled = [0.0; 2048];
        let masses = logits.chunks(scaled.len()).map(|chunk| {
            for (scaled, &logit) in scaled.iter_mut().zip(chunk) {
                *scaled = self.scale(logit).max(NEGLIGIBLE);
            }
            f64::from(isa.log_sum_exp(&scaled[..chunk.len()])).exp()
        });
        masses.sum()
    }

    fn scale(&self, logit: f32) -> f32 {
        (logit - self.top.logit) / self.params.temperature
    }
}

pub(crate) fn logprobs(
    isa: Isa,
    scores: &mut Scores,
    token: u32,
    count: usize,
) -> Result<Logprobs, Error> {
    let total = isa.log_sum_exp(scores.logits);
    let best = scores.best(count)?.into_iter();
    Ok(Logprobs {
        chosen: *scores.logit_mut(token) - total,
        best: best.map(|candidate| (candidate.token, candidate.logit - total)).collect(),
    })
}

//! From a row of logits to a token.
//!
//! The order is that of `transformers`: penalties and biases, temperature, `top_k`, `top_p`,
//! `min_p`. The draw is `argmax(logit / T + g)` with Gumbel noise `g` keyed by seed, position and
//! token id. It has no state, so a row gives the same token whenever and wherever it is computed.

mod bounded;
mod draw;
mod noise;
mod penalties;
mod scores;
mod search;
mod sieve;
#[cfg(test)]
mod tests;
mod workers;

use draw::Draw;
pub(crate) use noise::{Noise, mix};
pub(crate) use penalties::{Adjustment, Penalties};
pub(crate) use scores::Scores;
pub(crate) use search::Scanned;
pub use search::Work;
pub(crate) use workers::Workers;

use crate::backend::{Candidate, Isa};
use crate::grammar::Mask;
use crate::{Error, Params};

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
    pub work: Work,
}

/// A token's log-probability and the likeliest tokens in its place, before any penalty, bias or
/// temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub chosen: f32,
    pub best: Vec<(u32, f32)>,
}

impl Sampler<'_> {
    /// Leaves the logits as it found them.
    pub fn choose(&self, isa: Isa, scores: Scores) -> Result<Choice, Error> {
        let adjust = |adjustment: &Adjustment| {
            let logit = &mut scores.logits[adjustment.token as usize];
            std::mem::replace(logit, adjustment.apply(*logit, self.params))
        };
        let originals: Vec<f32> = self.adjustments.iter().map(adjust).collect();
        let picked = match self.mask {
            None => self.pick(isa, &scores),
            Some(mask) => {
                let allowed = |it: Candidate| {
                    if mask.is_allowed(it.token) { it.logit } else { f32::NEG_INFINITY }
                };
                self.pick(isa, &Scores { logits: &mut Vec::from_iter(scores.iter().map(allowed)) })
            }
        };
        for (adjustment, original) in self.adjustments.iter().zip(originals) {
            scores.logits[adjustment.token as usize] = original;
        }

        let (token, leaders) = picked?;
        let logprobs = self.params.logprobs.map(|count| logprobs(isa, &scores, token, count));
        Ok(Choice {
            token,
            logprobs: logprobs.transpose()?,
            reported: scores.best(self.report)?,
            leaders,
            work: Work::default(),
        })
    }

    /// How many of the best tokens may be chosen, unless all may.
    fn top_k(&self, vocab_size: usize) -> Option<usize> {
        match self.params.top_k {
            _ if self.params.is_greedy() => Some(1),
            k if (1..vocab_size).contains(&k) => Some(k),
            _ => None,
        }
    }

    fn pick(&self, isa: Isa, scores: &Scores) -> Result<(u32, Vec<Candidate>), Error> {
        let top_k = self.top_k(scores.logits.len());
        let mut best = scores.best(top_k.unwrap_or(0).max(LEADERS))?;
        let draw = Draw::new(self.params, self.noise, *best.first().ok_or(Error::NoTokenLeft)?);
        let token = match top_k {
            Some(1) => draw.top.token,
            Some(k) => draw.among_all(&best[..k.min(best.len())]),
            None => draw.among(scores.iter(), || draw.whole_mass(isa, scores.logits)),
        };
        best.truncate(LEADERS);
        Ok((token, best))
    }
}

pub(crate) fn logprobs(
    isa: Isa,
    scores: &Scores,
    token: u32,
    count: usize,
) -> Result<Logprobs, Error> {
    let total = isa.log_sum_exp(scores.logits);
    let best = scores.best(count)?.into_iter();
    Ok(Logprobs {
        chosen: scores.logits[token as usize] - total,
        best: best.map(|candidate| (candidate.token, candidate.logit - total)).collect(),
    })
}

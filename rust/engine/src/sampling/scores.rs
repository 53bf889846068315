//! One row of the exact head's logits.

use std::cmp::Ordering;

use crate::Error;
use crate::backend::Candidate;

/// Logits that are tested against the running threshold at once, with vector compares.
const SCAN: usize = 64;

pub(crate) struct Scores<'a> {
    pub logits: &'a mut [f32],
}

/// Puts higher logits first, and of equal ones the lower token id.
pub(super) fn rank(a: &Candidate, b: &Candidate) -> Ordering {
    let by_logit = b.logit.partial_cmp(&a.logit).unwrap_or(Ordering::Equal);
    by_logit.then(a.token.cmp(&b.token))
}

impl Scores<'_> {
    pub(super) fn iter(&self) -> impl Iterator<Item = Candidate> + Clone {
        (0..).zip(&*self.logits).map(|(token, &logit)| Candidate { token, logit })
    }

    /// The `count` best tokens in order, leaving out banned ones. Fails on NaN and +inf.
    pub(super) fn best(&self, count: usize) -> Result<Vec<Candidate>, Error> {
        let count = count.min(self.logits.len());
        if count == 0 {
            return Ok(Vec::new());
        }
        let mut kept = Vec::with_capacity(2 * count + SCAN);
        let mut threshold = f32::NEG_INFINITY;
        for (chunk, start) in self.logits.chunks(SCAN).zip((0..).step_by(SCAN)) {
            if chunk.iter().fold(true, |all, &logit| all & (logit <= threshold)) {
                continue;
            }
            for (&logit, token) in chunk.iter().zip(start..) {
                if logit.is_nan() || logit == f32::INFINITY {
                    return Err(Error::NotFinite);
                }
                if logit > threshold {
                    kept.push(Candidate { token, logit });
                }
            }
            if kept.len() >= 2 * count {
                threshold = kept.select_nth_unstable_by(count - 1, rank).1.logit;
                kept.truncate(count);
            }
        }
        kept.sort_unstable_by(rank);
        kept.truncate(count);
        Ok(kept)
    }
}

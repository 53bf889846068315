//! Choosing the exact head's token from upper bounds on the logits.
//!
//! Every cut (`top_k`, `top_p`, `min_p`) keeps the best tokens down to some rank. So the race is
//! run first, with no cut. If its winner passes the cuts, it is the answer; if not, the answer
//! ranks above it. Either way only the tokens above the winner need exact logits.

use super::draw::Draw;
use super::scores::rank;
use super::search::{Best, Goal, NeedsExactHead, Scanned, Search};
use super::sieve::Key;
use super::{Choice, LEADERS, Sampler, Work};
use crate::backend::Candidate;

/// Room for the rounding of a key, and of a total probability.
const KEY_SLACK: f32 = 1e-3;
const MASS_SLACK: f64 = 1e-4;

/// How far below the winner tokens are scored to learn the total probability, in temperatures.
const DEPTHS: [f32; 4] = [0.0, 2.0, 4.0, 6.0];

/// The token with the highest noisy logit, of those that pass `min_p`.
#[derive(Clone, Copy)]
struct Race {
    draw: Draw,
}

impl Key for Race {
    #[inline(always)]
    fn key(&self, token: u32, logit: f32) -> f32 {
        self.draw.score_ceiling(token, logit)
    }
}

impl Goal for Race {
    fn bar(&self, scored: &[Candidate]) -> f32 {
        self.draw.race(scored.iter().copied()).1 as f32 - KEY_SLACK
    }
}

impl Sampler<'_> {
    /// What [`Self::choose`] would give, or `None` if the exact head is the quicker way to it.
    pub fn choose_from_bounds(
        &self,
        scanned: Scanned,
        bounds: &mut [f32],
        work: &mut Work,
    ) -> Option<Choice> {
        let reported = self.report_from_bounds(scanned, bounds, work).ok()?;
        self.adjust_bounds(scanned, bounds);
        let adjust = |candidate| self.adjusted(candidate);
        let wanted = if self.params.is_greedy() { 1 } else { self.params.top_k };
        let mut search = Search::open(scanned, bounds, &adjust, wanted, work);
        search.settle(&Best::first(1)).ok()?;

        let top = *best_of(&search.scored, 1).first()?;
        let token = match self.top_k(search.bounds.len()) {
            Some(1) => top.token,
            top_k => self
                .draw(scanned, &mut search, &Draw::new(self.params, self.noise, top), top_k)
                .ok()?,
        };
        let leaders = best_of(&search.scored, LEADERS);
        Some(Choice { token, logprobs: None, reported, leaders, work: *work })
    }

    /// The likely best tokens, with no rescoring. That is enough for the drafter to learn from.
    pub fn guess_from_bounds(&self, scanned: Scanned, bounds: &mut [f32]) -> Option<Choice> {
        self.adjust_bounds(scanned, bounds);
        let (adjust, mut work) = (|candidate| self.adjusted(candidate), Work::default());
        let leaders =
            best_of(&Search::open(scanned, bounds, &adjust, 1, &mut work).refined, LEADERS);
        Some(Choice {
            token: leaders.first()?.token,
            logprobs: None,
            reported: Vec::new(),
            leaders,
            work,
        })
    }

    fn report_from_bounds(
        &self,
        scanned: Scanned,
        bounds: &[f32],
        work: &mut Work,
    ) -> Result<Vec<Candidate>, NeedsExactHead> {
        if self.report == 0 {
            return Ok(Vec::new());
        }
        let (mut bounds, unadjusted) = (bounds.to_vec(), |candidate: Candidate| candidate.logit);
        let mut search = Search::open(scanned, &mut bounds, &unadjusted, self.report, work);
        search.settle(&Best::first(self.report))?;
        Ok(best_of(&search.scored, self.report))
    }

    fn draw(
        &self,
        scanned: Scanned,
        search: &mut Search,
        draw: &Draw,
        top_k: Option<usize>,
    ) -> Result<u32, NeedsExactHead> {
        let race = Race { draw: *draw };
        // A fixed shortlist holds the best `top_k`, but noise can lift any other token.
        if let (Some(count), None) = (scanned.sketch.shortlist, top_k) {
            search.refine_best(&race, count);
        }
        search.settle(&race)?;
        let (winner, _) = draw.race(search.scored.iter().copied());
        if winner == draw.top || (top_k.is_none() && self.params.top_p == 1.0) {
            return Ok(winner.token);
        }

        let count = top_k.unwrap_or(usize::MAX);
        search.settle(&Best { count, floor: winner.logit })?;
        let mut pool = best_of(&search.scored, count);
        pool.retain(|candidate| rank(candidate, &winner).is_le());
        // `top_p` needs the total probability. It often decides alike for a range of totals.
        let given = |total: f64| draw.among(pool.iter().copied(), || total);
        let uncut = given(f64::INFINITY);
        for depth in DEPTHS {
            if depth > 0.0 {
                search.settle(&Best {
                    count,
                    floor: winner.logit - depth * self.params.temperature,
                })?;
            }
            let known = draw.mass(best_of(&search.scored, count).into_iter());
            let token = given(known * (1.0 - MASS_SLACK));
            if token == uncut {
                return Ok(token);
            }
            if top_k.is_some() {
                search.settle(&Best::first(count))?;
                return Ok(draw.among_all(&best_of(&search.scored, count)));
            }
            let unknown = draw.mass(search.refined.iter().copied())
                + draw.whole_mass(scanned.isa, search.bounds);
            if token == given((known + unknown) * (1.0 + MASS_SLACK)) {
                return Ok(token);
            }
        }
        Err(NeedsExactHead)
    }

    fn adjusted(&self, candidate: Candidate) -> f32 {
        let found = self.adjustments.binary_search_by_key(&candidate.token, |change| change.token);
        found.map_or(candidate.logit, |at| self.adjustments[at].apply(candidate.logit, self.params))
    }

    fn adjust_bounds(&self, scanned: Scanned, bounds: &mut [f32]) {
        for adjustment in &self.adjustments {
            let bound = &mut bounds[adjustment.token as usize];
            *bound = adjustment.apply(bound.min(f32::MAX), self.params);
        }
        let Some(mask) = self.mask else { return };
        scanned.isa.vectorized(
            #[inline(always)]
            || {
                for (bounds, &allowed) in bounds.chunks_mut(32).zip(mask.as_slice()) {
                    for (bit, bound) in bounds.iter_mut().enumerate() {
                        *bound = if allowed >> bit & 1 == 1 { *bound } else { f32::NEG_INFINITY };
                    }
                }
            },
        );
    }
}

/// In order.
fn best_of(candidates: &[Candidate], count: usize) -> Vec<Candidate> {
    let mut best = candidates.to_vec();
    best.retain(|candidate| candidate.logit.is_finite());
    if best.len() > count {
        best.select_nth_unstable_by(count, rank);
        best.truncate(count);
    }
    best.sort_unstable_by(rank);
    best
}

//! Finding the tokens that matter in a row of upper bounds, with few exact logits.
//!
//! Each token is at one of three stages: scanned, refined or scored. A search moves the most
//! promising tokens on, until none that is left behind could reach its goal.

use serde::Serialize;

use super::scores::rank;
use super::sieve::{self, Key};
use super::workers::Workers;
use crate::backend::{Candidate, Isa, Rescorer, Sketch};

/// Tokens that are refined before anything is known.
const OPENING: usize = 128;

/// The first batch of each stage. Each further one is four times as large.
const FIRST_REFINED: usize = 1024;
const FIRST_RESCORED: usize = 8;

/// After this many batches a goal's bar hardly rises, so the cost of the rest can be foreseen.
const HOPEFUL_BATCHES: u32 = 2;

/// What the sketch did beyond its scans.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Work {
    /// Rows of the head that were read at four bits.
    pub refined_rows: usize,
    /// Rows that were scored exactly.
    pub rescored_rows: usize,
    /// Positions that it left to the exact head.
    pub fallback_positions: usize,
}

impl std::ops::AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        self.refined_rows += other.refined_rows;
        self.rescored_rows += other.rescored_rows;
        self.fallback_positions += other.fallback_positions;
    }
}

/// What a search looks for: every token whose key reaches a bar.
pub(super) trait Goal: Key {
    /// The key that matters, given the exact logits so far. More of them can only raise it.
    fn bar(&self, scored: &[Candidate]) -> f32;
}

/// The `count` best tokens, leaving out those below `floor`.
#[derive(Clone, Copy)]
pub(super) struct Best {
    pub count: usize,
    pub floor: f32,
}

impl Best {
    pub fn first(count: usize) -> Self {
        Self { count, floor: f32::NEG_INFINITY }
    }
}

impl Key for Best {
    #[inline(always)]
    fn key(&self, _: u32, logit: f32) -> f32 {
        logit
    }
}

impl Goal for Best {
    fn bar(&self, scored: &[Candidate]) -> f32 {
        if scored.len() < self.count {
            return self.floor;
        }
        self.floor.max(scored.to_vec().select_nth_unstable_by(self.count - 1, rank).1.logit)
    }
}

/// The search would cost more than the exact head, or has met a broken logit.
pub(super) struct NeedsExactHead;

/// One row of a scan, and the means to work on it.
#[derive(Clone, Copy)]
pub(crate) struct Scanned<'a> {
    pub isa: Isa,
    pub sketch: Sketch,
    pub rescorer: &'a dyn Rescorer,
    pub row: usize,
    pub workers: Workers<'a>,
}

pub(super) struct Search<'a> {
    scanned: Scanned<'a>,
    /// Applies penalties and biases, which keep a bound above its logit.
    adjust: &'a dyn Fn(Candidate) -> f32,
    work: &'a mut Work,
    /// By token. Those that are banned or have moved on are at -inf.
    pub bounds: &'a mut [f32],
    pub refined: Vec<Candidate>,
    pub scored: Vec<Candidate>,
}

impl<'a> Search<'a> {
    /// Refines the most promising tokens. A fixed shortlist holds at least `wanted`. `bounds` must
    /// be adjusted already.
    pub fn open(
        scanned: Scanned<'a>,
        bounds: &'a mut [f32],
        adjust: &'a dyn Fn(Candidate) -> f32,
        wanted: usize,
        work: &'a mut Work,
    ) -> Self {
        let mut search =
            Self { scanned, adjust, work, bounds, refined: Vec::new(), scored: Vec::new() };
        let count = scanned.sketch.shortlist.map_or(OPENING, |fixed| fixed.max(wanted));
        search.refine_best(&Best::first(count), count);
        search
    }

    /// Refines the `count` scanned tokens with the highest keys.
    pub fn refine_best(&mut self, key: &impl Key, count: usize) {
        let Scanned { isa, workers, .. } = self.scanned;
        let cutoff = sieve::cutoff(isa, workers, self.bounds, key, count);
        let mut listed = sieve::list(isa, workers, self.bounds, key, cutoff);
        self.refine(take_best(&mut listed, key, cutoff, count).0);
    }

    /// Scores every token that reaches the goal.
    pub fn settle(&mut self, goal: &impl Goal) -> Result<(), NeedsExactHead> {
        let Scanned { isa, sketch, workers, .. } = self.scanned;
        self.rescore_contenders(goal)?;
        if sketch.shortlist.is_some() {
            return Ok(());
        }
        let mut listed = sieve::list(isa, workers, self.bounds, goal, goal.bar(&self.scored));
        for batch in 0.. {
            let count = FIRST_REFINED << (2 * batch);
            let (taken, contenders) = take_best(&mut listed, goal, goal.bar(&self.scored), count);
            if taken.is_empty() {
                break;
            }
            self.afford(if batch < HOPEFUL_BATCHES { taken.len() } else { contenders }, 0)?;
            self.refine(taken);
            self.rescore_contenders(goal)?;
        }
        Ok(())
    }

    /// Scores the refined tokens that could reach the goal.
    fn rescore_contenders(&mut self, goal: &impl Goal) -> Result<(), NeedsExactHead> {
        for batch in 0.. {
            let (bar, count) = (goal.bar(&self.scored), FIRST_RESCORED << (2 * batch));
            let (taken, contenders) = take_best(&mut self.refined, goal, bar, count);
            if taken.is_empty() {
                break;
            }
            self.afford(0, if batch < HOPEFUL_BATCHES { taken.len() } else { contenders })?;
            self.rescore(taken)?;
        }
        Ok(())
    }

    fn afford(&self, refined: usize, rescored: usize) -> Result<(), NeedsExactHead> {
        let Work { refined_rows, rescored_rows, .. } = *self.work;
        let Sketch { costs, shortlist } = self.scanned.sketch;
        let cost = costs.of(refined_rows + refined, rescored_rows + rescored);
        if cost <= 1.0 || shortlist.is_some() { Ok(()) } else { Err(NeedsExactHead) }
    }

    fn refine(&mut self, mut tokens: Vec<Candidate>) {
        let Scanned { rescorer, row, workers, .. } = self.scanned;
        workers.share(&mut tokens, 32, |part, _| rescorer.refine(row, part));
        self.work.refined_rows += tokens.len();
        for candidate in tokens {
            self.bounds[candidate.token as usize] = f32::NEG_INFINITY;
            self.refined.push(Candidate { logit: (self.adjust)(candidate), ..candidate });
        }
    }

    fn rescore(&mut self, mut tokens: Vec<Candidate>) -> Result<(), NeedsExactHead> {
        let Scanned { rescorer, row, workers, .. } = self.scanned;
        workers.share(&mut tokens, 4, |part, worker| rescorer.rescore(row, part, worker));
        self.work.rescored_rows += tokens.len();
        for candidate in tokens {
            if !candidate.logit.is_finite() {
                return Err(NeedsExactHead);
            }
            self.scored.push(Candidate { logit: (self.adjust)(candidate), ..candidate });
        }
        Ok(())
    }
}

/// Of the candidates whose key reaches `bar`, takes out the best `count`, and says how many
/// there were.
fn take_best(
    candidates: &mut Vec<Candidate>,
    key: &impl Key,
    bar: f32,
    count: usize,
) -> (Vec<Candidate>, usize) {
    let mut keyed = Vec::new();
    candidates.retain(|&candidate| {
        let key = key.key(candidate.token, candidate.logit);
        let reaches = key >= bar;
        keyed.extend(reaches.then_some((key, candidate)));
        !reaches
    });
    let contenders = keyed.len();
    if contenders > count {
        keyed.select_nth_unstable_by(count, |a, b| b.0.total_cmp(&a.0));
        candidates.extend(keyed.drain(count..).map(|(_, candidate)| candidate));
    }
    (keyed.into_iter().map(|(_, candidate)| candidate).collect(), contenders)
}

//! What a step asks of a source of drafts.

use citric_pool::Team;

use crate::Params;
use crate::backend::{Backend, PageId};
use crate::sampling::{Choice, Noise, Penalties, Sampler};

/// One drafter serves all the requests of an engine.
pub(crate) trait Drafter: Send {
    /// Appends a draft to each stream's tokens. Returns, for each drafted token, the chance that
    /// its draft is right up to there.
    ///
    /// `step_seconds` is what a step would take without drafts, once that is known.
    fn propose(
        &mut self,
        target: &mut dyn Backend,
        team: &Team,
        wanted: &mut [Wanted],
        step_seconds: Option<f32>,
    ) -> Vec<Vec<f32>>;

    /// Hears what the model chose in a step, with or without a draft.
    fn learn(&mut self, stream: Stream, step: Verified);

    /// Hears how far each sequence came in the step that `target` has just run.
    fn follow(&mut self, _target: &mut dyn Backend, _team: &Team, _advances: &[Advance]) {}

    /// Drops what it knows of a stream that has ended.
    fn forget(&mut self, ticket: u64);
}

/// The facts about a request that do not change while it runs.
#[derive(Clone, Copy)]
pub(crate) struct Stream {
    pub ticket: u64,
    pub prompt_len: usize,
    pub temperature: f32,
    pub seed: u64,
}

/// A stream that could use a draft.
pub(crate) struct Wanted<'a> {
    pub stream: Stream,
    pub tokens: &'a mut Vec<u32>,
    /// They reach as far as the stream's last token, before any draft.
    pub pages: &'a [Vec<Option<PageId>>],
    pub params: &'a Params,
    pub penalties: &'a Penalties,
    /// The most tokens that the reply may still get.
    pub remaining: usize,
    pub max_len: usize,
    /// The draft ends before its chance falls below this.
    pub min_chance: f32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Guess {
    pub token: u32,
    /// The estimated probability that the request picks this token.
    pub chance: f32,
}

/// The rows of a sequence that a step computed for good, and whose next tokens are known.
pub(crate) struct Advance<'a> {
    pub ticket: u64,
    pub pages: &'a [Vec<Option<PageId>>],
    /// Of the first of them, in the step and in the sequence.
    pub row: usize,
    pub position: usize,
    /// The token after each.
    pub next_tokens: &'a [u32],
}

impl Wanted<'_> {
    /// The request's parameters, without what would need the exact head.
    pub fn draft_params(&self) -> Params {
        Params { logprobs: None, exact_head: false, grammar: None, ..self.params.clone() }
    }

    /// It has the request's noise, so drafter and target agree wherever their logits are close.
    pub fn sampler<'a>(&self, params: &'a Params, vocab_size: usize) -> Sampler<'a> {
        let mut adjustments = self.penalties.adjustments(params, self.tokens);
        adjustments.retain(|adjustment| (adjustment.token as usize) < vocab_size);
        let noise = Noise::new(self.stream.seed, self.tokens.len());
        Sampler { params, noise, adjustments, mask: None, report: 0 }
    }

    /// Appends a guess to the draft whose `chances` these are. Returns whether more may follow.
    pub fn extend(&mut self, chances: &mut Vec<f32>, guess: Guess) -> bool {
        let chance = chances.last().unwrap_or(&1.0) * guess.chance;
        // Nothing follows a stop token, so it needs no row.
        if chance < self.min_chance || self.params.stop_tokens.contains(&guess.token) {
            return false;
        }
        self.tokens.push(guess.token);
        chances.push(chance);
        chances.len() < self.max_len
    }
}

/// One stream's part of a step.
pub(crate) struct Verified<'a> {
    /// They end in the draft.
    pub tokens: &'a [u32],
    /// One for the place of each drafted token, and one after the last.
    pub choices: Vec<Option<&'a Choice>>,
    /// Leading tokens of the draft that were right.
    pub accepted: usize,
}

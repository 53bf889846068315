//! What a step asks of a source of drafts.

use citric_pool::Team;

use crate::Params;
use crate::sampling::{Choice, Penalties};

/// One drafter serves all the requests of an engine.
pub(crate) trait Drafter: Send {
    /// Appends a draft to each stream's tokens. Returns, for each drafted token, the chance that
    /// its draft is right up to there.
    ///
    /// `step_seconds` is what a step would take without drafts, once that is known.
    fn propose(
        &mut self,
        team: &Team,
        wanted: &mut [Wanted],
        step_seconds: Option<f32>,
    ) -> Vec<Vec<f32>>;

    /// Hears what the model chose in a step, with or without a draft.
    fn learn(&mut self, stream: Stream, step: Verified);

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

impl Wanted<'_> {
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

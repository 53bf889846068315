//! What a step asks of a source of drafts.

use crate::sampling::Choice;

/// One drafter serves all the requests of an engine.
pub(crate) trait Drafter: Send {
    /// Appends a draft to each stream's tokens. Returns, for each drafted token, the chance that
    /// its draft is right up to there.
    fn propose(&mut self, wanted: &mut [Wanted]) -> Vec<Vec<f32>>;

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
    pub max_len: usize,
    /// The draft ends before its chance falls below this.
    pub min_chance: f32,
    /// It also ends before any of these: nothing follows a stop token, so it needs no row.
    pub stop_tokens: &'a [u32],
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

//! Requests that read the head after every token of a given text.

use std::ops::Range;

use citric_pool::Team;

use crate::backend::{Backend, Isa, Shape};
use crate::channel::pending::Promise;
use crate::head;
use crate::sampling::logprobs;
use crate::{Error, Logprobs};

/// One chunk of the text, as the latest step left it.
pub(crate) struct Chunk<'a> {
    pub shape: &'a Shape,
    /// The step's outputs for the chunk's tokens.
    pub outputs: Range<usize>,
    /// The position of its first token.
    pub position: usize,
}

/// Builds an answer from a text, chunk by chunk.
pub(crate) trait Measure: Send {
    type Answer: Send;

    fn read(&mut self, backend: &mut dyn Backend, team: &Team, chunk: Chunk) -> Result<(), Error>;
    fn take_answer(&mut self) -> Self::Answer;
}

/// A measure and the caller who waits for it, with their types hidden from the scheduler.
pub(crate) trait Evaluation: Send {
    fn read(&mut self, backend: &mut dyn Backend, team: &Team, chunk: Chunk, is_last: bool);
    fn fail(&mut self, error: Error);
    fn has_ended(&self) -> bool;
}

impl<M: Measure> Evaluation for (M, Promise<M::Answer>) {
    fn read(&mut self, backend: &mut dyn Backend, team: &Team, chunk: Chunk, is_last: bool) {
        let (measure, promise) = self;
        match measure.read(backend, team, chunk) {
            Ok(()) if is_last => promise.keep(Ok(measure.take_answer())),
            Ok(()) => {}
            Err(error) => promise.keep(Err(error)),
        }
    }

    fn fail(&mut self, error: Error) {
        self.1.keep(Err(error));
    }

    fn has_ended(&self) -> bool {
        !self.1.is_awaited()
    }
}

/// Every logit.
pub(crate) struct Logits(Vec<f32>);

impl Logits {
    pub fn new(tokens: usize, vocab_size: usize) -> Result<Self, Error> {
        let bytes = tokens * vocab_size * size_of::<f32>();
        let mut logits = Vec::new();
        let fits = citric_pool::available_memory().is_none_or(|free| bytes as u64 <= free);
        if !fits || logits.try_reserve_exact(tokens * vocab_size).is_err() {
            return Err(Error::LogitsTooLarge { tokens, bytes });
        }
        Ok(Self(logits))
    }
}

impl Measure for Logits {
    type Answer = Vec<f32>;

    fn read(&mut self, backend: &mut dyn Backend, team: &Team, chunk: Chunk) -> Result<(), Error> {
        for outputs in Vec::from_iter(chunk.outputs).chunks(head::EXACT_ROWS) {
            let logits = backend.logits(team, outputs)?;
            check_finite(chunk.shape.isa, logits)?;
            self.0.extend_from_slice(logits);
        }
        Ok(())
    }

    fn take_answer(&mut self) -> Vec<f32> {
        std::mem::take(&mut self.0)
    }
}

/// What `keep` makes of the log-probabilities at each position.
pub(crate) struct Score<T> {
    /// The token that follows each position.
    targets: Vec<u32>,
    alternatives: usize,
    keep: fn(Logprobs) -> T,
    kept: Vec<T>,
}

impl<T> Score<T> {
    pub fn new(targets: Vec<u32>, alternatives: usize, keep: fn(Logprobs) -> T) -> Self {
        Self { kept: Vec::with_capacity(targets.len()), targets, alternatives, keep }
    }
}

impl<T: Send> Measure for Score<T> {
    type Answer = Vec<T>;

    fn read(&mut self, backend: &mut dyn Backend, team: &Team, chunk: Chunk) -> Result<(), Error> {
        let &Shape { isa, vocab_size, .. } = chunk.shape;
        for outputs in Vec::from_iter(chunk.outputs).chunks(head::EXACT_ROWS) {
            let (targets, alternatives) = (&self.targets[self.kept.len()..], self.alternatives);
            let found =
                head::map_rows(team, backend.logits(team, outputs)?, vocab_size, |row, scores| {
                    check_finite(isa, scores.logits)?;
                    logprobs(isa, &scores, targets[row], alternatives)
                });
            for found in found {
                self.kept.push((self.keep)(found?));
            }
        }
        Ok(())
    }

    fn take_answer(&mut self) -> Vec<T> {
        std::mem::take(&mut self.kept)
    }
}

fn check_finite(isa: Isa, logits: &[f32]) -> Result<(), Error> {
    isa.max(logits).is_finite().then_some(()).ok_or(Error::NotFinite)
}

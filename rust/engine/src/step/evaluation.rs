//! Requests that read the model's outputs along a given text.

use std::collections::VecDeque;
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

/// What `keep` makes of the log-probabilities of given tokens.
pub(crate) struct Score<T> {
    /// For each output still to come, the tokens to score there.
    targets: VecDeque<Vec<Target>>,
    alternatives: usize,
    keep: fn(Logprobs) -> T,
    kept: Vec<Option<T>>,
}

struct Target {
    token: u32,
    /// In the answer.
    index: usize,
}

impl<T> Score<T> {
    /// The first output scores the first token of every ending. The later outputs score the rest,
    /// one ending after the other.
    pub fn new(endings: &[Vec<u32>], alternatives: usize, keep: fn(Logprobs) -> T) -> Self {
        let (mut targets, mut kept) = (VecDeque::from([Vec::new()]), Vec::new());
        for ending in endings {
            let mut own =
                ending.iter().zip(kept.len()..).map(|(&token, index)| Target { token, index });
            targets[0].extend(own.next());
            targets.extend(own.map(|target| vec![target]));
            kept.resize_with(kept.len() + ending.len(), || None);
        }
        Self { targets, alternatives, keep, kept }
    }
}

impl<T: Send> Measure for Score<T> {
    type Answer = Vec<T>;

    fn read(&mut self, backend: &mut dyn Backend, team: &Team, chunk: Chunk) -> Result<(), Error> {
        let (&Shape { isa, vocab_size, .. }, alternatives) = (chunk.shape, self.alternatives);
        for outputs in Vec::from_iter(chunk.outputs).chunks(head::EXACT_ROWS) {
            let targets = Vec::from_iter(self.targets.drain(..outputs.len()));
            let found =
                head::map_rows(team, backend.logits(team, outputs)?, vocab_size, |row, scores| {
                    check_finite(isa, scores.logits)?;
                    let score =
                        |target: &Target| logprobs(isa, &scores, target.token, alternatives);
                    targets[row].iter().map(score).collect::<Result<Vec<_>, _>>()
                });
            for (targets, found) in targets.iter().zip(found) {
                for (target, found) in targets.iter().zip(found?) {
                    self.kept[target.index] = Some((self.keep)(found));
                }
            }
        }
        Ok(())
    }

    fn take_answer(&mut self) -> Vec<T> {
        self.kept.drain(..).map(|kept| kept.expect("every output was read")).collect()
    }
}

/// A weighted sum of hidden states.
pub(crate) struct Pooled {
    /// For each output still to come.
    weights: std::vec::IntoIter<f64>,
    sum: Vec<f64>,
}

impl Pooled {
    pub fn new(weights: Vec<f64>) -> Self {
        Self { weights: weights.into_iter(), sum: Vec::new() }
    }
}

impl Measure for Pooled {
    type Answer = Vec<f32>;

    fn read(&mut self, backend: &mut dyn Backend, _: &Team, chunk: Chunk) -> Result<(), Error> {
        for (output, weight) in chunk.outputs.zip(&mut self.weights) {
            let state = backend.hidden_state(output);
            self.sum.resize(state.len(), 0.0);
            self.sum.iter_mut().zip(state).for_each(|(sum, &x)| *sum += weight * f64::from(x));
        }
        self.sum.iter().all(|sum| sum.is_finite()).then_some(()).ok_or(Error::NotFinite)
    }

    fn take_answer(&mut self) -> Vec<f32> {
        self.sum.drain(..).map(|sum| sum as f32).collect()
    }
}

fn check_finite(isa: Isa, logits: &[f32]) -> Result<(), Error> {
    isa.max(logits).is_finite().then_some(()).ok_or(Error::NotFinite)
}
